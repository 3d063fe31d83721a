"""An optimizer's step in free coordinates, as an update that is added to the stored value."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from .base import Constraint, free_of, value_of
from .numerics import each_all, each_where, narrowed


def start(constraint: Constraint, value: jax.Array) -> jax.Array:
    """The free coordinates of a value; NaN for an element that is outside the set."""
    return each_where(constraint.contains(value), free_of(constraint, value), jnp.nan)


def resume(constraint: Constraint, value: jax.Array, kept: jax.Array) -> jax.Array:
    """The coordinates that were kept, which are finer than the value, if they still lead to it."""
    inside = constraint.contains(value)
    wide = value.astype(kept.dtype)
    allowed = 4 * float(jnp.finfo(kept.dtype).eps) * jnp.abs(wide)
    if constraint._scale:
        allowed += float(jnp.finfo(value.dtype).eps) * constraint._scale
    error = jnp.abs(value_of(constraint, kept, value.dtype).astype(kept.dtype) - wide)
    is_current = each_all(error <= allowed, inside.ndim)
    return each_where(inside, each_where(is_current, kept, free_of(constraint, value)), jnp.nan)


def take(
    constraint: Constraint, value: jax.Array, free: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The update after which the stored value is inside the set, and the coordinates to keep."""
    moved = constraint._limited(free + step.astype(free.dtype), free, value.dtype)
    wide = value.astype(free.dtype)
    change = value_of(constraint, moved, value.dtype).astype(free.dtype) - wide

    # A sum can round to the edge, as 1 + (1e-10 - 1) does. Then the value goes a part of the way.
    # The products are exact, so fusing one with the sum cannot change what is checked.
    update, rounding = jnp.zeros_like(value), 2 * float(jnp.finfo(value.dtype).eps)
    for part in (change / 2, change - rounding * change, change):
        candidate = narrowed(part, value.dtype)
        inside = constraint.contains(narrowed(wide + candidate.astype(free.dtype), value.dtype))
        update = each_where(inside, candidate, update)
    kept = each_where(inside, moved, free)

    # No step, as between those of `MultiSteps`, must not round the value. NaN must not be hidden.
    update = each_where(~each_all(step == 0, inside.ndim), update, 0)
    is_sound = each_all(jnp.isfinite(step) & ~jnp.isnan(free), inside.ndim)
    return each_where(is_sound, update, jnp.nan), kept
