"""A linear system for one vector, and the test of whether an `x` solves it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _entries as entries
from .._product import kernel

_ROUNDINGS = 20  # how many roundings of a product a converged method may have gathered


class System(NamedTuple):
    """`A @ x = b`, with both sides brought to the order of one, so that squares stay in range."""

    data: jax.Array
    indices: jax.Array
    b: jax.Array
    tol: float
    data_scale: jax.Array
    b_scale: jax.Array
    weights: jax.Array  # they bring the rows to one size, and leave the smallest as it is

    @classmethod
    def scaled(cls, data: jax.Array, indices: jax.Array, b: jax.Array, tol: float | None) -> System:
        if tol is None:
            tol = 1e-5 if np.finfo(b.dtype).bits == 32 else 1e-10
        data = jnp.where(entries.is_stored(indices, (len(b), len(b))), data, 0)
        data_scale, b_scale = _magnitude(data), _magnitude(b)
        data, ones = data / data_scale, jnp.ones_like(b.real)[:, None]
        sizes = kernel.product(abs(data), indices, ones, len(b), False)[:, 0]
        sizes = jnp.where(sizes > 0, sizes, sizes.max())
        weights = jnp.where(sizes > 0, sizes.min() / sizes, 1)
        return cls(data, indices, b / b_scale, tol, data_scale, b_scale, weights)

    @property
    def eps(self) -> float:
        return float(np.finfo(self.b.dtype).eps)

    @property
    def target(self) -> jax.Array:
        """The residual to aim at. Far below `eps`, further steps would change nothing."""
        plain = jnp.maximum(self.tol, self.eps**1.5) * norm(self.b)
        return jnp.minimum(plain, self._target_by_rows)

    @property
    def _target_by_rows(self) -> jax.Array:
        """A huge row, as a penalty makes, could meet a relative tolerance all by itself."""
        tol = jnp.maximum(self.tol, self.eps**1.5)
        return jnp.minimum(100 * tol, jnp.maximum(tol, jnp.sqrt(tol))) * self._by_rows(self.b)

    def _by_rows(self, vector: jax.Array) -> jax.Array:
        """The norm with the rows brought to one size."""
        weighted = self.weights * abs(vector)
        scale = _magnitude(weighted)
        return scale * norm(weighted / scale)

    def has_unsolved_rows(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        allowed = 3 * self._target_by_rows + 1000 * self._by_rows(self.rounding(x))
        return self._by_rows(residual) > allowed

    @property
    def x_scale(self) -> jax.Array:
        return self.b_scale / self.data_scale

    def times(self, x: jax.Array, transpose: bool = False) -> jax.Array:
        return kernel.product(self.data, self.indices, x[:, None], len(x), transpose)[:, 0]

    def rounding(self, x: jax.Array) -> jax.Array:
        """`eps * |A| @ |x|`: the residual that rounding `x` can leave in each row."""
        return self.eps * self._replace(data=abs(self.data)).times(abs(x))

    def judge(
        self, x: jax.Array, residual: jax.Array, converged: Any, definite: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Whether `x` is as good as its precision allows, and whether it shows a singular matrix.

        `converged` says that the method met its target by its own account, and `definite` that the
        matrix is meant to be definite.
        """
        rounding, size = self.rounding(x), norm(self.b)
        # A singular matrix makes `x`, and so the rounding, as large as it likes.
        singular = norm(rounding) > 0.1 * size
        if definite:  # the Rayleigh quotient of `x` is lost in rounding
            singular |= abs(dot(x, self.b)) < dot(abs(x), rounding)
        small = jnp.minimum(_ROUNDINGS * norm(rounding), self.eps ** (1 / 3) * size)
        explained = jnp.where(converged, _ROUNDINGS, 2) * norm(rounding)
        allowed = jnp.where(singular, small, jnp.maximum(small, explained))
        is_small = norm(residual) <= 2 * jnp.maximum(self.tol * size, self.target) + allowed
        return is_small & ~self.has_unsolved_rows(x, residual), singular


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a.conj() * b)


def norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(dot(x, x).real)


def _magnitude(x: jax.Array) -> jax.Array:
    """A power of two near the largest entry, so that dividing by it rounds nothing."""
    largest = abs(x).max(initial=0)
    power = jax.lax.reduce_precision(largest / 4, np.finfo(x.dtype).nexp, mantissa_bits=0)
    return jnp.where(power > 0, power, 1).astype(x.dtype)
