"""Telling the user of a value that is outside its set. A traced value cannot be checked."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._classes import errors
from .base import brief, free_of
from .entries import Only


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


def warn_of_a_lossy_start(only: Only, buffer: Any, place: str) -> None:
    """Bounds such as 1e20, given for "none", leave no digits for a value of ordinary size."""
    if only.constraint is None or isinstance(buffer, jax.core.Tracer):
        return
    with jax.ensure_compile_time_eval():
        value = only.of(jnp.asarray(buffer))
        back = only.constraint.from_free(free_of(only.constraint, value)).astype(value.dtype)
        error, size = (jnp.max(jnp.abs(x), initial=0) for x in (back - value, value))
        if isinstance(error, jax.core.Tracer) or not size or error <= size / 50:
            return
    errors.warn(
        f"{place} holds {brief(value)}, but its free coordinates under {only.constraint!r} lead "
        f"back to {brief(back)} in {value.dtype}. Give None for a bound that is not meant, or use "
        "a wider dtype; in a Constraint of your own, make to_free the inverse of from_free."
    )


def warn_if_it_left(only: Only, before: Any, after: Any, place: str) -> None:
    if isinstance(after, jax.core.Tracer):
        return
    cure = "Take updates from jax_diffspec.wrap_optimizer, which keeps to constraints, as they are."
    if (outside := first_outside(only, after)) and not first_outside(only, before):
        errors.warn(f"{place} has left {only.constraint!r}, and now holds {outside}. {cure}")
    if only.index and jnp.any(only.put(only.of(after), jnp.asarray(before)) != after):
        errors.warn(f"{place} has moved in entries that {only!r} holds fixed. {cure}")
