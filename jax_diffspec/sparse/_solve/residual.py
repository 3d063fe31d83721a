"""A linear system for one vector, and the test of whether an `x` solves it."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _entries as entries
from .._product import kernel
from .._product.bands import Bands
from .._product.bands import product as banded_product

_ROUNDINGS = 20  # how many roundings of a product a converged method may have gathered


class System(NamedTuple):
    """`A @ x = b`, with both sides brought to the order of one, so that squares stay in range."""

    data: jax.Array
    indices: jax.Array
    b: jax.Array
    tol: float
    data_scale: jax.Array  # what the user's matrix was divided by
    b_scale: jax.Array  # what the user's right-hand side was divided by
    bands: Bands | None  # of the pattern, if it has them
    weights: jax.Array  # they bring the rows to one size, and leave the smallest as it is

    @classmethod
    def scaled(
        cls,
        data: jax.Array,
        indices: jax.Array,
        b: jax.Array,
        tol: float | None,
        bands: Bands | None = None,
    ) -> System:
        if tol is None:
            tol = 1e-5 if np.finfo(b.dtype).bits == 32 else 1e-10
        data = jnp.where(entries.is_stored(indices, (len(b), len(b))), data, 0)
        data_scale = _magnitude(data)
        b_scale = _magnitude(b)
        data = data / data_scale

        # The size of a row is the sum of its entries' sizes. An empty row counts as the largest.
        ones = jnp.ones_like(b.real)[:, None]
        row_sizes = kernel.product(abs(data), indices, ones, len(b), False)[:, 0]
        row_sizes = jnp.where(row_sizes > 0, row_sizes, row_sizes.max())
        weights = jnp.where(row_sizes > 0, row_sizes.min() / row_sizes, 1)
        return cls(data, indices, b / b_scale, tol, data_scale, b_scale, bands, weights)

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
        """A looser target for the residual with the rows brought to one size.

        Without it, solving one huge row, as a penalty makes, could meet the relative tolerance.
        """
        tol = jnp.maximum(self.tol, self.eps**1.5)
        looser_tol = jnp.minimum(100 * tol, jnp.maximum(tol, jnp.sqrt(tol)))
        return looser_tol * self._by_rows(self.b)

    def _by_rows(self, vector: jax.Array) -> jax.Array:
        """The norm with the rows brought to one size."""
        weighted = self.weights * abs(vector)
        scale = _magnitude(weighted)
        return scale * norm(weighted / scale)

    def has_unsolved_rows(self, x: jax.Array, residual: jax.Array) -> jax.Array:
        """Whether the residual is too large once the rows are brought to one size."""
        allowed = 3 * self._target_by_rows + 1000 * self._by_rows(self.rounding(x))
        return self._by_rows(residual) > allowed

    @property
    def x_scale(self) -> jax.Array:
        """What takes a solution of this system to one of the user's."""
        return self.b_scale / self.data_scale

    def times(self, x: jax.Array, transpose: bool = False) -> jax.Array:
        if self.bands and not transpose:
            return banded_product(self.bands, self.data, x)
        return kernel.product(self.data, self.indices, x[:, None], len(x), transpose)[:, 0]

    def rounding(self, x: jax.Array) -> jax.Array:
        """`eps * |A| @ |x|`: the residual that rounding `x` can leave in each row."""
        return self.eps * self._replace(data=abs(self.data)).times(abs(x))

    def judge(
        self, x: jax.Array, residual: jax.Array, converged: jax.Array | bool, definite: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        """Whether `x` is as good as its precision allows, and whether it shows a singular matrix.

        `converged` says that the method met its target by its own account, and `definite` that the
        matrix is meant to be definite.
        """
        rounding = self.rounding(x)
        rounding_norm = norm(rounding)
        b_norm = norm(self.b)
        # A singular matrix makes `x`, and so the rounding, as large as it likes.
        singular = rounding_norm > 0.1 * b_norm
        if definite:  # it is also singular if the Rayleigh quotient of `x` is lost in rounding
            singular |= abs(dot(x, self.b)) < dot(abs(x), rounding)

        # Rounding excuses some of the residual. For a singular matrix it would excuse any, so
        # there the excuse is capped at a small part of `b`.
        capped = jnp.minimum(_ROUNDINGS * rounding_norm, self.eps ** (1 / 3) * b_norm)
        uncapped = jnp.where(converged, _ROUNDINGS, 2) * rounding_norm
        excused = jnp.where(singular, capped, jnp.maximum(capped, uncapped))
        tolerated = 2 * jnp.maximum(self.tol * b_norm, self.target)
        is_small = norm(residual) <= tolerated + excused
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
