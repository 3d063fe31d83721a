"""Constraints along the last axis: `simplex`, `ordered` and `unit_norm`."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .base import Constraint, keeps_whole
from .numerics import bounded_exp, smallest_gap, tolerance, working_dtype


class _OfVectors(Constraint):
    def _misfit(self, shape: tuple[int, ...], dtype: Any) -> str | None:
        if shape and shape[-1]:
            return None
        return f"it is for vectors, and the shape is {shape}. Give a last axis of length 1 or more."

    def _at(self, index: tuple[Any, ...], shape: tuple[int, ...]) -> Constraint | None:
        return self if keeps_whole(index, shape, 1) else None


class Simplex(_OfVectors):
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
        return jnp.all(value > 0, axis=-1) & (
            jnp.abs(total - 1) <= tolerance(value, value.shape[-1])
        )

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return jnp.sum(jax.nn.log_softmax(_with_last_logit(free)))

    def __repr__(self) -> str:
        return "simplex"

    def _nudged(self, value: jax.Array) -> jax.Array:
        return jnp.where(value == 0, jnp.finfo(value.dtype).tiny, value)


def _with_last_logit(free: jax.Array) -> jax.Array:
    return jnp.pad(free, [(0, 0)] * (free.ndim - 1) + [(0, 1)])


class Ordered(_OfVectors):
    def to_free(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[..., :1], jnp.log(jnp.diff(value))], axis=-1)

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
        entries = jnp.moveaxis(value, -1, 0)
        _, later = jax.lax.scan(_above_previous, entries[0], entries[1:])
        return jnp.moveaxis(jnp.concatenate([entries[:1], later]), 0, -1)


def _above_previous(previous: jax.Array, entry: jax.Array) -> tuple[jax.Array, jax.Array]:
    gap = float(jnp.finfo(working_dtype(entry.dtype)).tiny)
    least = jnp.maximum(jnp.nextafter(previous, jnp.full_like(previous, jnp.inf)), previous + gap)
    entry = jnp.maximum(entry, least)
    return entry, entry


class UnitNorm(_OfVectors):
    def to_free(self, value: jax.Array) -> jax.Array:
        return value

    def from_free(self, free: jax.Array) -> jax.Array:
        # Scaled first, so that no square overflows. Zero has no direction, and is given one.
        largest = jax.lax.stop_gradient(jnp.abs(free).max(axis=-1, keepdims=True))
        scaled = free / jnp.where(largest == 0, 1, largest) + (largest == 0).astype(free.dtype)
        return scaled / jnp.sqrt(jnp.sum(scaled**2, axis=-1, keepdims=True))

    def contains(self, value: jax.Array) -> jax.Array:
        squares = jnp.sum(value.astype(working_dtype(value.dtype)) ** 2, axis=-1)
        return jnp.abs(jnp.sqrt(squares) - 1) <= tolerance(value, value.shape[-1])

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return -jnp.sum(free**2) / 2

    def __repr__(self) -> str:
        return "unit_norm"

    def _resumed(self, kept: jax.Array, value: jax.Array, agrees: jax.Array) -> jax.Array:
        # Entry by entry: in a long vector, some update is always rounded.
        length = jnp.linalg.norm(kept, axis=-1, keepdims=True)
        is_usable = jnp.isfinite(length) & (length > 0)
        edited = value.astype(kept.dtype) * jnp.where(is_usable, length, 1)
        return jnp.where(agrees & is_usable, kept, edited)
