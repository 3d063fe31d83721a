"""Telling the user of a value that is outside its set.

A known value gets an error. A traced value cannot be checked, so it turns into NaN instead. Each
function takes the buffer's constraint as an `Only`, and `place` is how an error names the buffer.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import Buffer
from .base import brief, free_of, options_of
from .numerics import each_or_nan
from .only import Only
from .steps import is_lost, start

_CURE_FOR_AN_UPDATE = (
    "Take updates from jax_diffspec.wrap_optimizer as they are, and give apply_updates the "
    "same constraints= as that."
)


def _is_traced(only: Only, buffer: Buffer) -> bool:
    """Whether the buffer is a tracer, or one of the options of its set is, such as a bound."""
    options = jax.tree.leaves(options_of(only.constraint))
    return any(isinstance(array, jax.core.Tracer) for array in (buffer, *options))


def first_outside(only: Only, buffer: Buffer) -> str | None:
    """The first element of a buffer that is known to be outside the set, in words."""
    if only.constraint is None or _is_traced(only, buffer):
        return None
    with jax.ensure_compile_time_eval():
        value = only.of(jnp.asarray(buffer))
        inside = only.constraint.contains(value)
        if isinstance(inside, jax.core.Tracer) or jnp.all(inside):
            return None
        indices_outside = np.argwhere(~np.asarray(inside))
        index = tuple(indices_outside[0].tolist())
        shown = brief(np.asarray(value)[index])
    if not index:
        return shown
    if only.picks_entries:
        return f"{shown} at {list(index)} of the chosen entries"
    return f"{shown} at {list(index)}"


def refuse_outside(only: Only, buffer: Buffer, place: str) -> None:
    outside = first_outside(only, buffer)
    if outside:
        raise ValueError(
            f"{place} holds {outside}, which is outside {only.constraint!r} or on its edge. Start "
            "strictly inside the set. If this tree is a derivative, flatten it with "
            "constraints=False; the gradient of a vector comes from differentiating through "
            "unravel."
        )


def checked_start(only: Only, buffer: Buffer, place: str) -> jax.Array:
    """The free coordinates of a buffer; an error if it has none, or NaN if that is traced."""
    if _is_traced(only, buffer):
        return start(only.constraint, only.of(jnp.asarray(buffer)))

    # Everything is known, so the check runs now, even if the caller is inside `jit`.
    with jax.ensure_compile_time_eval():
        value = only.of(jnp.asarray(buffer))
    with jax.core.eval_context():
        # The cache of `jit` would keep a constraint's arrays alive. It would also miss a change in
        # anything that a user's own constraint reads from outside.
        package, _, _ = type(only.constraint).__module__.partition(".")
        has_arrays = any(np.ndim(option) for option in jax.tree.leaves(options_of(only.constraint)))
        may_cache = package == "jax_diffspec" and not has_arrays
        check = _compiled_start if may_cache else _start_and_failure
        free, has_failed = check(Only((), only.constraint), value)
    if not isinstance(has_failed, jax.core.Tracer) and has_failed:
        refuse_outside(only, buffer, place)
        _refuse_a_lost_start(only, buffer, place)
    return free


def _start_and_failure(whole: Only, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The free coordinates of a value, and whether any of its elements has none."""
    free = start(whole.constraint, value)
    has_nan = jnp.isnan(free).any()
    is_outside = ~jnp.all(whole.constraint.contains(value))
    return free, has_nan | is_outside


# This compiles one program for a new shape. Eagerly, each of its many operations would compile.
_compiled_start = jax.jit(_start_and_failure, static_argnums=0)


def _refuse_a_lost_start(only: Only, buffer: Buffer, place: str) -> None:
    """Refuses a value whose free coordinates lead back to another number.

    Bounds such as 1e20, given for "none", do that: they leave no digits for an ordinary value.
    """
    with jax.ensure_compile_time_eval():
        value = only.of(jnp.asarray(buffer))
        lost = is_lost(only.constraint, value)
        if not jnp.any(lost):
            return
        back = only.constraint.from_free(free_of(only.constraint, value))
        raise ValueError(
            f"{place} holds {brief(value[lost][0])}, but its free coordinates under "
            f"{only.constraint!r} lead back to {brief(back[lost][0])} in {value.dtype}. Give None "
            "for a bound that is not meant, or use a wider dtype; in a Constraint of your own, "
            "make to_free the inverse of from_free."
        )


def kept_inside(only: Only, before: Buffer, after: jax.Array, place: str) -> jax.Array:
    """A buffer after an update that keeps to its constraint; else an error, or NaN if traced."""
    if only.picks_entries:
        after = _with_other_entries_unmoved(only, before, after, place)
    if only.constraint is None:
        return after
    entries = only.of(after)
    inside = only.constraint.contains(entries)
    is_known = not isinstance(inside, jax.core.Tracer)
    if is_known and not jnp.all(inside) and not jnp.any(jnp.isnan(entries)):
        outside = first_outside(only, after)
        raise ValueError(
            f"{place} would leave {only.constraint!r}, and hold {outside}. {_CURE_FOR_AN_UPDATE}"
        )
    return only.put(each_or_nan(inside, entries), after)


def _with_other_entries_unmoved(
    only: Only, before: Buffer, after: jax.Array, place: str
) -> jax.Array:
    """`after`, if the entries that `only` holds fixed are as before; else an error, or NaN."""
    allowed = only.put(only.of(after), jnp.asarray(before, after.dtype))
    has_moved = jnp.abs(allowed - after) > 0
    if not isinstance(has_moved, jax.core.Tracer) and jnp.any(has_moved):
        raise ValueError(
            f"{place} would move in entries that {only!r} holds fixed. {_CURE_FOR_AN_UPDATE}"
        )
    return each_or_nan(~has_moved, after)
