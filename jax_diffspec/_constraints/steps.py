"""An optimizer's step in free coordinates, as an update that is added to the stored value.

`start` gives the first coordinates. At each step, `resume` checks that the coordinates which the
optimizer kept still lead to the buffer, and `take` turns their step into an update of that buffer.
An element is one member of a batch, such as one row of a buffer that holds a simplex in each row.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from .base import Constraint, free_of, value_of
from .numerics import each_all, each_or_nan, each_where, rounded_to, tolerance, with_slope_of


def start(constraint: Constraint, value: jax.Array) -> jax.Array:
    """The free coordinates of a value; NaN for an element that is outside the set, or `is_lost`."""
    inside = constraint.contains(value)
    free = free_of(constraint, value)
    batch_rank = inside.ndim
    leads_back = each_all(~is_lost(constraint, value), batch_rank)
    is_valid = inside & leads_back
    return each_or_nan(is_valid, _without_noise(constraint, value, free, batch_rank))


def is_lost(constraint: Constraint, value: jax.Array) -> jax.Array:
    """For each entry, whether its free coordinates lead back to another number.

    The way there and back rounds on the scale of the bounds. That error is allowed only while it
    is small beside the entry (or beside 1, for a smaller entry), and beside the largest entry.
    """
    free = free_of(constraint, value)
    size = jnp.abs(value.astype(free.dtype))
    error = jnp.abs(constraint.from_free(free) - value.astype(free.dtype))
    largest = jnp.max(size, initial=0)
    relative_error = math.sqrt(float(jnp.finfo(free.dtype).eps)) / 3  # about half of the digits
    beside_the_entry = relative_error * jnp.maximum(size, 1)
    beside_the_largest = jnp.where(largest > 0, largest / 1e3, 1)
    allowed = jnp.minimum(beside_the_entry, beside_the_largest)

    # A set of vectors or matrices accepts a value that is only near it, such as weights whose sum
    # is almost 1. The way back ends exactly on the set, so that much more error is allowed.
    is_entrywise = constraint.contains(value).ndim == value.ndim
    slack = 0 if is_entrywise else tolerance(value, max(value.shape[-2:]))
    return error > allowed + slack * jnp.maximum(size, jnp.minimum(largest, 1))


def _without_noise(
    constraint: Constraint, value: jax.Array, free: jax.Array, batch_rank: int
) -> jax.Array:
    """Sets to zero each coordinate that differs from zero only by rounding.

    SciPy would take the size of such a coordinate for the size of a step.
    """
    eps = float(jnp.finfo(free.dtype).eps)
    wide = value.astype(free.dtype)
    # A tiny coordinate goes if the value changes little, and a small one if it hardly changes.
    for largest_noise, allowed_change in [(4 * eps, 1e-4), (1e-2, 8 * eps)]:
        zeroed = jnp.where(jnp.abs(free) <= largest_noise, 0, free)
        change = jnp.abs(constraint.from_free(zeroed) - wide)
        is_same = each_all(change <= allowed_change * jnp.abs(wide), batch_rank)
        free = each_where(is_same, with_slope_of(zeroed, free), free)
    return free


def resume(constraint: Constraint, value: jax.Array, kept: jax.Array) -> jax.Array:
    """The coordinates to step from; NaN for an element that is outside the set.

    The `kept` ones hold more digits than the stored value, so they serve while they lead to it.
    """
    wide = value.astype(kept.dtype)
    expected = value_of(constraint, kept, value.dtype).astype(kept.dtype)
    error = jnp.abs(expected - wide)
    agrees = error <= 4 * float(jnp.finfo(kept.dtype).eps) * jnp.abs(wide)
    inside = constraint.contains(value)
    return each_or_nan(inside, constraint._resumed(kept, value, agrees))


def take(
    constraint: Constraint, value: jax.Array, free: jax.Array, step: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The update after which the stored value is inside the set, and the coordinates to keep."""
    moved = constraint._limited(free + step.astype(free.dtype), free, value.dtype)
    wide = value.astype(free.dtype)
    change = value_of(constraint, moved, value.dtype).astype(free.dtype) - wide
    update, went_all_the_way = _longest_update_inside(constraint, value, wide, change)
    kept = each_where(went_all_the_way, moved, free)
    batch_rank = went_all_the_way.ndim

    # A zero step, as `optax.MultiSteps` gives between its real ones, must not round the value.
    has_step = ~each_all(step == 0, batch_rank)
    update = with_slope_of(each_where(has_step, update, 0), update)
    # NaN is outside every set, so it has given a zero update so far. It must not be hidden.
    is_sound = each_all(jnp.isfinite(step) & ~jnp.isnan(free), batch_rank)
    return each_or_nan(is_sound, update), kept


def _longest_update_inside(
    constraint: Constraint, value: jax.Array, wide: jax.Array, change: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """As much of `change` as keeps each element inside the set, and whether that is all of it.

    A sum can round to the edge, as `1 + (1e-10 - 1)` does. Then the value goes almost all the way,
    or half of it, or stays. `wide` is the value in the dtype of `change`.
    """
    update = jnp.zeros_like(value)
    rounding = 2 * float(jnp.finfo(value.dtype).eps)
    # These products are exact, so a compiler that fuses one with the sum cannot change what is
    # checked. The whole change comes last, so it wins wherever it stays inside.
    for part in (change / 2, change - rounding * change, change):
        candidate = rounded_to(part, value.dtype)
        landing = rounded_to(wide + candidate.astype(wide.dtype), value.dtype)
        inside = constraint.contains(landing)
        update = each_where(inside, candidate, update)
    return update, inside
