"""Constraints along the last axis: `simplex`, `ordered` and `unit_norm`."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp

from .._declare.types import DType, Shape
from .base import Constraint, IndexTuple, keeps_whole
from .numerics import bounded_exp, smallest_gap, tolerance, with_slope_of, working_dtype


class _OfVectors(Constraint):
    """A set of vectors. Any axes before the last are a batch."""

    _free_rank = 1

    def _misfit(self, shape: Shape, dtype: DType) -> str | None:
        if shape and shape[-1]:
            return None
        return f"it is for vectors, and the shape is {shape}. Give a last axis of length 1 or more."

    def _at(self, index: IndexTuple, shape: Shape) -> Constraint | None:
        return self if keeps_whole(index, shape, rank=1) else None


class Simplex(_OfVectors):
    """The value is a softmax. The last logit is held at zero, and the others are coordinates."""

    def to_free(self, value: jax.Array) -> jax.Array:
        others, last = jnp.split(jnp.log(value), [value.shape[-1] - 1], axis=-1)
        return others - last

    def from_free(self, free: jax.Array) -> jax.Array:
        logits = _with_last_logit(free)
        largest = jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True))
        weights = bounded_exp(logits - largest, least=smallest_gap(free.dtype))
        return weights / weights.sum(axis=-1, keepdims=True)

    def contains(self, value: jax.Array) -> jax.Array:
        total = value.sum(axis=-1, dtype=working_dtype(value.dtype))
        is_positive = jnp.all(value > 0, axis=-1)
        sums_to_one = jnp.abs(total - 1) <= tolerance(value, value.shape[-1])
        return is_positive & sums_to_one

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.log_softmax(_with_last_logit(free)))

    def __repr__(self) -> str:
        return "simplex"

    def _nudged(self, value: jax.Array) -> jax.Array:
        return jnp.where(value == 0, jnp.finfo(value.dtype).tiny, value)


def _with_last_logit(free: jax.Array) -> jax.Array:
    """Appends a zero to each vector."""
    batch_padding = [(0, 0)] * (free.ndim - 1)
    return jnp.pad(free, [*batch_padding, (0, 1)])


class Ordered(_OfVectors):
    """The coordinates are the first entry, and the logarithm of each gap after it."""

    def to_free(self, value: jax.Array) -> jax.Array:
        first = value[..., :1]
        log_gaps = jnp.log(jnp.diff(value))
        return jnp.concatenate([first, log_gaps], axis=-1)

    def from_free(self, free: jax.Array) -> jax.Array:
        gaps = bounded_exp(free[..., 1:], least=smallest_gap(free.dtype))
        return jnp.cumsum(jnp.concatenate([free[..., :1], gaps], axis=-1), axis=-1)

    def contains(self, value: jax.Array) -> jax.Array:
        increases = jnp.all(value[..., 1:] > value[..., :-1], axis=-1)
        return increases & jnp.all(jnp.isfinite(value), axis=-1)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return jnp.sum(free[..., 1:])

    def __repr__(self) -> str:
        return "ordered"

    def _nudged(self, value: jax.Array) -> jax.Array:
        # Raising one entry may bring it up to the next, so they are taken in turn.
        entries = jnp.moveaxis(value, -1, 0)
        _, later = jax.lax.scan(_above_previous, entries[0], entries[1:])
        return jnp.moveaxis(jnp.concatenate([entries[:1], later]), 0, -1)


def _above_previous(previous: jax.Array, entry: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of a scan, which raises an entry until it is above the one before it."""
    next_float = jnp.nextafter(previous, jnp.full_like(previous, jnp.inf))
    # Near zero the next float is so small that the hardware would flush it to zero.
    gap = float(jnp.finfo(working_dtype(entry.dtype)).tiny)
    least = jnp.maximum(next_float, previous + gap)
    entry = jnp.maximum(entry, least)
    return entry, entry


class UnitNorm(_OfVectors):
    """The coordinates are a vector of any length, and the value is its direction."""

    def to_free(self, value: jax.Array) -> jax.Array:
        return value

    def from_free(self, free: jax.Array) -> jax.Array:
        # The vector is scaled first, so that no square overflows. A zero vector has no direction,
        # so it is replaced by a vector of ones.
        largest = jax.lax.stop_gradient(jnp.abs(free).max(axis=-1, keepdims=True))
        scaled = free / jnp.where(largest == 0, 1, largest) + (largest == 0).astype(free.dtype)
        return scaled / jnp.sqrt(jnp.sum(scaled**2, axis=-1, keepdims=True))

    def contains(self, value: jax.Array) -> jax.Array:
        squares = jnp.sum(value.astype(working_dtype(value.dtype)) ** 2, axis=-1)
        return jnp.abs(jnp.sqrt(squares) - 1) <= tolerance(value, value.shape[-1])

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        # The value leaves the length open, so a sampler needs a density for it. This one makes the
        # coordinates standard normal, under which all directions are equally likely.
        return -jnp.sum(free**2) / 2

    def __repr__(self) -> str:
        return "unit_norm"

    def _spare_count(self, free_shape: Shape) -> int:
        return math.prod(free_shape[:-1])  # the length of each vector

    def _resumed(self, kept: jax.Array, value: jax.Array, agrees: jax.Array) -> jax.Array:
        # In a long vector, rounding always makes some entry disagree. So only those entries take
        # their coordinates from the value, scaled to the length of the kept vector.
        length = jnp.linalg.norm(kept, axis=-1, keepdims=True)
        is_usable = jnp.isfinite(length) & (length > 0)
        edited = value.astype(kept.dtype) * jnp.where(is_usable, length, 1)
        return with_slope_of(jnp.where(agrees & is_usable, kept, edited), edited)
