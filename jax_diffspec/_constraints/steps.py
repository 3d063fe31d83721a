"""An optimizer's step in free coordinates, as an update that is added to the stored value."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from .base import Constraint, free_of, value_of
from .numerics import each_all, each_where, rounded_to, tolerance, with_slope_of


def start(constraint: Constraint, value: jax.Array) -> jax.Array:
    """The free coordinates of a value; NaN for an element that is outside the set, or is lost."""
    inside, free = constraint.contains(value), free_of(constraint, value)
    is_held = each_all(~is_lost(constraint, value), inside.ndim)
    return each_where(
        inside & is_held, _without_noise(constraint, value, free, inside.ndim), jnp.nan
    )


def is_lost(constraint: Constraint, value: jax.Array) -> jax.Array:
    """For each entry, whether its free coordinates lead back to another number.

    Rounding on the scale of a bound is allowed only while it is small beside the entry, or 1, and
    beside the buffer's largest entry.
    """
    free = free_of(constraint, value)
    size = jnp.abs(value.astype(free.dtype))
    error = jnp.abs(constraint.from_free(free) - value.astype(free.dtype))
    digits, largest = math.sqrt(float(jnp.finfo(free.dtype).eps)) / 3, jnp.max(size, initial=0)
    allowed = jnp.minimum(digits * jnp.maximum(size, 1), jnp.where(largest > 0, largest / 1e3, 1))
    # A set of vectors or matrices takes in what is only near it, and moves that onto itself.
    is_entrywise = constraint.contains(value).ndim == value.ndim
    slack = 0 if is_entrywise else tolerance(value, max(value.shape[-2:]))
    return error > allowed + slack * jnp.maximum(size, jnp.minimum(largest, 1))


def _without_noise(
    constraint: Constraint, value: jax.Array, free: jax.Array, batch_rank: int
) -> jax.Array:
    """Zero for a coordinate that is only rounding. SciPy would take it for the size of a step."""
    eps, wide = float(jnp.finfo(free.dtype).eps), value.astype(free.dtype)
    for coordinate, change in [(4 * eps, 1e-4), (1e-2, 8 * eps)]:
        rounded = jnp.where(jnp.abs(free) <= coordinate, 0, free)
        is_same = jnp.abs(constraint.from_free(rounded) - wide) <= change * jnp.abs(wide)
        free = each_where(each_all(is_same, batch_rank), with_slope_of(rounded, free), free)
    return free


def resume(constraint: Constraint, value: jax.Array, kept: jax.Array) -> jax.Array:
    """The coordinates that were kept, which are finer than the value, if they still lead to it."""
    wide = value.astype(kept.dtype)
    error = jnp.abs(value_of(constraint, kept, value.dtype).astype(kept.dtype) - wide)
    agrees = error <= 4 * float(jnp.finfo(kept.dtype).eps) * jnp.abs(wide)
    return each_where(constraint.contains(value), constraint._resumed(kept, value, agrees), jnp.nan)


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
        candidate = rounded_to(part, value.dtype)
        inside = constraint.contains(rounded_to(wide + candidate.astype(free.dtype), value.dtype))
        update = each_where(inside, candidate, update)
    kept = each_where(inside, moved, free)

    # No step, as between those of `MultiSteps`, must not round the value. NaN must not be hidden.
    update = each_where(~each_all(step == 0, inside.ndim), update, 0)
    is_sound = each_all(jnp.isfinite(step) & ~jnp.isnan(free), inside.ndim)
    return each_where(is_sound, update, jnp.nan), kept
