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

    @classmethod
    def scaled(cls, data: jax.Array, indices: jax.Array, b: jax.Array, tol: float | None) -> System:
        if tol is None:
            tol = 1e-5 if np.finfo(b.dtype).bits == 32 else 1e-10
        data = jnp.where(entries.is_stored(indices, (len(b), len(b))), data, 0)
        data_scale, b_scale = _magnitude(data), _magnitude(b)
        return cls(data / data_scale, indices, b / b_scale, tol, data_scale, b_scale)

    @property
    def eps(self) -> float:
        return float(np.finfo(self.b.dtype).eps)

    @property
    def target(self) -> jax.Array:
        """The residual to aim at. Far below `eps`, further steps would change nothing."""
        return jnp.maximum(self.tol, self.eps**1.5) * norm(self.b)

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
        return norm(residual) <= 2 * self.target + allowed, singular


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a.conj() * b)


def norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(dot(x, x).real)


def _magnitude(x: jax.Array) -> jax.Array:
    """A power of two near the largest entry, so that dividing by it rounds nothing."""
    largest = abs(x).max(initial=0)
    power = jax.lax.reduce_precision(largest / 4, np.finfo(x.dtype).nexp, mantissa_bits=0)
    return jnp.where(power > 0, power, 1).astype(x.dtype)
