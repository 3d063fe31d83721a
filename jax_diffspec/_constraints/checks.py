"""Telling the user of a value that is outside its set. A traced value cannot be checked."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .base import brief, free_of
from .numerics import each_where
from .only import Only
from .steps import is_lost, start


def first_outside(only: Only, buffer: Any) -> str | None:
    """The first element of a buffer that is known to be outside the set, in words."""
    if only.constraint is None or isinstance(buffer, jax.core.Tracer):
        return None
    with jax.ensure_compile_time_eval():
        value = only.of(jnp.asarray(buffer))
        inside = only.constraint.contains(value)
        if isinstance(inside, jax.core.Tracer) or jnp.all(inside):
            return None
        index = tuple(np.argwhere(~np.asarray(inside))[0].tolist())
        shown = brief(np.asarray(value)[index])
    if not index:
        return shown
    return f"{shown} at {list(index)}" + (" of the chosen entries" if only.index else "")


def refuse_outside(only: Only, buffer: Any, place: str) -> None:
    if outside := first_outside(only, buffer):
        raise ValueError(
            f"{place} holds {outside}, which is outside {only.constraint!r} or on its edge. Start "
            "strictly inside the set. If this tree is a derivative, flatten it with "
            "constraints=False; the gradient of a vector comes from differentiating through "
            "unravel."
        )


def checked_start(only: Only, buffer: Any, place: str) -> jax.Array:
    """The free coordinates of a buffer; an error if it has none, or NaN if that is traced."""
    options = jax.tree.leaves(getattr(only.constraint, "__dict__", {}))
    if any(isinstance(x, jax.core.Tracer) for x in (buffer, *options)):
        refuse_outside(only, buffer, place)
        return start(only.constraint, only.of(jnp.asarray(buffer)))
    with jax.ensure_compile_time_eval():
        value = only.of(jnp.asarray(buffer))
    with jax.core.eval_context():
        # `jit` would keep a constraint's arrays alive, and miss a change in what a user's reads.
        is_ours = type(only.constraint).__module__.partition(".")[0] == "jax_diffspec"
        may_cache = is_ours and not any(np.ndim(option) for option in options)
        check = _compiled_start if may_cache else _start_and_failure
        free, has_nan = check(Only((), only.constraint), value)
    if not isinstance(has_nan, jax.core.Tracer) and has_nan:
        refuse_outside(only, buffer, place)
        _refuse_a_lost_start(only, buffer, place)
    return free


def _start_and_failure(whole: Only, value: jax.Array) -> tuple[jax.Array, jax.Array]:
    free = start(whole.constraint, value)
    return free, jnp.isnan(free).any() | ~jnp.all(whole.constraint.contains(value))


# One program, where each of its many operations would compile by itself for a new shape.
_compiled_start = jax.jit(_start_and_failure, static_argnums=0)


def _refuse_a_lost_start(only: Only, buffer: Any, place: str) -> None:
    """Bounds such as 1e20, given for "none", leave no digits for a value of ordinary size."""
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


def kept_inside(only: Only, before: Any, after: jax.Array, place: str) -> jax.Array:
    """A buffer after an update that keeps to its constraint; else an error, or NaN if traced."""
    cure = (
        "Take updates from jax_diffspec.wrap_optimizer as they are, and give apply_updates the "
        "same constraints= as that."
    )
    if only.index:
        moved = jnp.abs(only.put(only.of(after), jnp.asarray(before, after.dtype)) - after) > 0
        if not isinstance(moved, jax.core.Tracer) and jnp.any(moved):
            raise ValueError(f"{place} would move in entries that {only!r} holds fixed. {cure}")
        after = jnp.where(moved, jnp.nan, after)
    if only.constraint is None:
        return after
    entries = only.of(after)
    inside = only.constraint.contains(entries)
    is_known = not isinstance(inside, jax.core.Tracer)
    if is_known and not jnp.all(inside) and not jnp.any(jnp.isnan(entries)):
        outside = first_outside(only, after)
        raise ValueError(f"{place} would leave {only.constraint!r}, and hold {outside}. {cure}")
    return only.put(each_where(inside, entries, jnp.nan), after)
