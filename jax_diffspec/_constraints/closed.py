"""`simplex` and `ordered` with their edges, in coordinates for a solver that takes bounds.

The usual coordinates of those sets are logarithms, which reach the edge only at infinity, and have
no slope left to come back with. `ravel(bounds="all")` uses the coordinates here instead.
"""

from __future__ import annotations

import abc
import math

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import Shape
from .base import Constraint
from .numerics import tolerance, working_dtype
from .vectors import Ordered, Simplex


class Closed(Constraint):
    """A set that includes its edge. The solver must keep its coordinates within `limits`."""

    _free_rank = 1

    @abc.abstractmethod
    def limits(self, like: np.ndarray) -> np.ndarray:
        """Two rows, with the low and the high bound of each of the coordinates `like`."""


class ClosedSimplex(Closed):
    """The coordinates are weights that are not negative. Scaling them all changes no value."""

    def to_free(self, value: jax.Array) -> jax.Array:
        return value

    def from_free(self, free: jax.Array) -> jax.Array:
        return free / free.sum(axis=-1, keepdims=True)

    def contains(self, value: jax.Array) -> jax.Array:
        total = value.sum(axis=-1, dtype=working_dtype(value.dtype))
        sums_to_one = jnp.abs(total - 1) <= tolerance(value, value.shape[-1])
        return jnp.all(value >= 0, axis=-1) & sums_to_one

    def limits(self, like: np.ndarray) -> np.ndarray:
        low = np.zeros(like.size)
        high = np.full(like.size, np.inf)
        return np.array([low, high])

    def __repr__(self) -> str:
        return "simplex"

    def _spare_count(self, free_shape: Shape) -> int:
        return math.prod(free_shape[:-1])  # the sum of each vector's weights


class ClosedOrdered(Closed):
    """The coordinates are the first entry, and the gaps after it."""

    def to_free(self, value: jax.Array) -> jax.Array:
        return jnp.concatenate([value[..., :1], jnp.diff(value)], axis=-1)

    def from_free(self, free: jax.Array) -> jax.Array:
        return jnp.cumsum(free, axis=-1)

    def contains(self, value: jax.Array) -> jax.Array:
        never_falls = jnp.all(jnp.diff(value) >= 0, axis=-1)
        return never_falls & jnp.all(jnp.isfinite(value), axis=-1)

    def limits(self, like: np.ndarray) -> np.ndarray:
        low = np.zeros(like.shape)
        low[..., 0] = -np.inf  # the first entry is no gap, and may be negative
        high = np.full(like.size, np.inf)
        return np.array([low.ravel(), high])

    def __repr__(self) -> str:
        return "ordered"


CLOSED_FORMS: dict[type, Closed] = {Simplex: ClosedSimplex(), Ordered: ClosedOrdered()}
