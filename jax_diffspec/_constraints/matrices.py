"""Constraints in the last two axes: `orthogonal` and `positive_definite`."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .base import Constraint, keeps_whole
from .numerics import bounded_exp, each_where, rounded_to, smallest_gap, tolerance, working_dtype
from .polar import nearest_orthogonal


class _OfMatrices(Constraint):
    def _at(self, index: tuple[Any, ...], shape: tuple[int, ...]) -> Constraint | None:
        return self if keeps_whole(index, shape, 2) else None


class Orthogonal(_OfMatrices):
    def to_free(self, value: jax.Array) -> jax.Array:
        return value

    def from_free(self, free: jax.Array) -> jax.Array:
        if free.shape[-2] < free.shape[-1]:
            return self.from_free(free.mT).mT
        q, r = jnp.linalg.qr(free)
        # With a positive diagonal in R, the map is smooth, and leaves an orthogonal matrix alone.
        return jnp.where(_diagonal(r)[..., None, :] < 0, -q, q)

    def contains(self, value: jax.Array) -> jax.Array:
        wide = value if value.shape[-2] < value.shape[-1] else value.mT
        products = _gram_in_blocks(wide.astype(working_dtype(value.dtype)))
        error = jnp.abs(products - _identity_like(products))
        return jnp.all(error <= tolerance(value, wide.shape[-1]), axis=(-2, -1))

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return -jnp.sum(free**2) / 2

    def __repr__(self) -> str:
        return "orthogonal"

    def _misfit(self, shape: tuple[int, ...], dtype: Any) -> str | None:
        if len(shape) >= 2:
            return None
        return f"it is for matrices, and the shape is {shape}. For a vector, use unit_norm."

    def starting_at(self, value: jax.Array) -> Constraint:
        """The half of the set that holds this value. No path leads to the other."""
        if value.shape[-2] != value.shape[-1] or not value.size:
            return self
        wide = jax.lax.stop_gradient(value).astype(working_dtype(value.dtype))
        sign = jnp.where(jnp.linalg.slogdet(wide)[0] < 0, -1, 1)
        return SquareOrthogonal(sign if isinstance(sign, jax.core.Tracer) else np.asarray(sign))

    def _resumed(self, kept: jax.Array, value: jax.Array, agrees: jax.Array) -> jax.Array:
        if kept.shape[-2] < kept.shape[-1]:
            return self._resumed(kept.mT, value.mT, agrees.mT).mT
        # Entry by entry, as for unit_norm. The coordinates are Q @ R, and R stays.
        wide, q = value.astype(kept.dtype), self.from_free(kept)
        r = jnp.matmul(q.mT, kept, precision="highest")
        edited = kept + jnp.matmul(jnp.where(agrees, 0, wide - q), r, precision="highest")
        is_usable = jnp.all(jnp.isfinite(r), axis=(-2, -1)) & (_diagonal(r)[..., 0] > 0)
        return each_where(is_usable, edited, wide)


class SquareOrthogonal(Orthogonal):
    """The nearest orthogonal matrix with a given determinant.

    A QR factor would jump to the other determinant as the coordinates pass a singular matrix.
    """

    def __init__(self, determinant: Any) -> None:
        self.determinant = determinant

    def from_free(self, free: jax.Array) -> jax.Array:
        return nearest_orthogonal(free, jnp.asarray(self.determinant, free.dtype))


class PositiveDefinite(_OfMatrices):
    def to_free(self, value: jax.Array) -> jax.Array:
        rows, columns = np.tril_indices(value.shape[-1])
        entries = jnp.linalg.cholesky(value)[..., rows, columns]
        on_diagonal = np.flatnonzero(rows == columns)
        free: jax.Array = entries.at[..., on_diagonal].set(jnp.log(entries[..., on_diagonal]))
        return free

    def from_free(self, free: jax.Array) -> jax.Array:
        size, rows, columns = _triangle(free)
        on_diagonal = np.flatnonzero(rows == columns)
        diagonal = bounded_exp(free[..., on_diagonal], least=math.sqrt(smallest_gap(free.dtype)))
        entries = free.at[..., on_diagonal].set(diagonal)
        factor = jnp.zeros((*free.shape[:-1], size, size), free.dtype)
        product = _gram(factor.at[..., rows, columns].set(entries))
        return (product + product.mT) / 2  # exactly symmetric, in whatever order it was summed

    def contains(self, value: jax.Array) -> jax.Array:
        matrix = value.astype(working_dtype(value.dtype))
        roots = jnp.sqrt(_diagonal(matrix))
        allowed = tolerance(value, value.shape[-1]) * roots[..., :, None] * roots[..., None, :]
        is_symmetric = jnp.all(jnp.abs(matrix - matrix.mT) <= allowed, axis=(-2, -1))
        pivots = _diagonal(jnp.linalg.cholesky(_diagonal_grown(matrix, -_margin(matrix))))
        return is_symmetric & jnp.all((pivots > 0) & jnp.isfinite(pivots), axis=-1)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        size, rows, columns = _triangle(free)
        logs = free[..., np.flatnonzero(rows == columns)]
        powers = jnp.broadcast_to(jnp.arange(size + 1, 1, -1, dtype=free.dtype), logs.shape)
        return jnp.sum(powers * logs + math.log(2))

    def __repr__(self) -> str:
        return "positive_definite"

    def _misfit(self, shape: tuple[int, ...], dtype: Any) -> str | None:
        if len(shape) >= 2 and shape[-1] == shape[-2]:
            return None
        return f"it is for square matrices, and the shape is {shape}. For variances, use positive."

    def _nudged(self, value: jax.Array) -> jax.Array:
        matrix = value.astype(working_dtype(value.dtype))
        rounding = (1 + math.sqrt(value.shape[-1])) * float(jnp.finfo(value.dtype).eps)
        grown = rounded_to(_diagonal_grown(matrix, 2 * _margin(matrix) + rounding), value.dtype)
        return each_where(self.contains(value), value, grown)


def _margin(matrix: jax.Array) -> float:
    """The share of the diagonal within which Cholesky could take a singular matrix for definite."""
    return 2 * math.sqrt(matrix.shape[-1]) * float(jnp.finfo(matrix.dtype).eps)


def _diagonal_grown(matrix: jax.Array, share: float) -> jax.Array:
    return matrix + share * matrix * _identity_like(matrix)


def _triangle(free: jax.Array) -> tuple[int, Any, Any]:
    """The size of the matrix, and the row and column of each free coordinate."""
    size = math.isqrt(2 * free.shape[-1])
    rows, columns = np.tril_indices(size)
    return size, rows, columns


def _gram(rows: jax.Array) -> jax.Array:
    return jnp.matmul(rows, rows.mT, precision="highest")


def _gram_in_blocks(rows: jax.Array) -> jax.Array:
    """Some kernels add a product's terms one by one, so its error grows with the rows' length."""
    size = max(4096, rows.shape[-2])
    count = rows.shape[-1] // size
    blocks = rows[..., : count * size].reshape(*rows.shape[:-1], count, size)
    rest = _gram(rows[..., count * size :])
    return rest + _gram(blocks.swapaxes(-2, -3)).sum(-3) if count else rest


def _diagonal(matrix: jax.Array) -> jax.Array:
    diagonal: jax.Array = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    return diagonal


def _identity_like(matrix: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
