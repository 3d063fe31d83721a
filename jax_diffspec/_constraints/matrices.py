"""Constraints in the last two axes: `orthogonal` and `positive_definite`."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import DType, Shape
from .base import Constraint, IndexTuple, keeps_whole
from .numerics import (
    NumPyOrJaxArray,
    bounded_exp,
    each_where,
    rounded_to,
    smallest_gap,
    tolerance,
    with_slope_of,
    working_dtype,
)
from .polar import nearest_orthogonal


class _OfMatrices(Constraint):
    """A set of matrices. Any axes before the last two are a batch."""

    def _at(self, index: IndexTuple, shape: Shape) -> Constraint | None:
        return self if keeps_whole(index, shape, rank=2) else None


class Orthogonal(_OfMatrices):
    """The coordinates are any matrix, and the value is the Q of its QR factorisation.

    A wide matrix has orthonormal rows, and is handled as its transpose.
    """

    _free_rank = 2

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
        # The value leaves R open, so a sampler needs a density for it. This one makes the
        # coordinates standard normal, under which Q is uniform.
        return -jnp.sum(free**2) / 2

    def __repr__(self) -> str:
        return "orthogonal"

    def _spare_count(self, free_shape: Shape) -> int:
        size = min(free_shape[-2:])
        return math.prod(free_shape[:-2]) * size * (size + 1) // 2  # the triangle of each R

    def _misfit(self, shape: Shape, dtype: DType) -> str | None:
        if len(shape) >= 2:
            return None
        return f"it is for matrices, and the shape is {shape}. For a vector, use unit_norm."

    def starting_at(self, value: jax.Array) -> Constraint:
        """The part of the set that can be reached from this value.

        A square orthogonal matrix has the determinant 1 or -1, and no path joins the two halves.
        """
        if value.shape[-2] != value.shape[-1] or not value.size:
            return self
        wide = jax.lax.stop_gradient(value).astype(working_dtype(value.dtype))
        sign, _ = jnp.linalg.slogdet(wide)
        determinant = jnp.where(sign < 0, -1, 1)
        if isinstance(determinant, jax.core.Tracer):
            return SquareOrthogonal(determinant)
        return SquareOrthogonal(np.asarray(determinant))

    def _resumed(self, kept: jax.Array, value: jax.Array, agrees: jax.Array) -> jax.Array:
        if kept.shape[-2] < kept.shape[-1]:
            return self._resumed(kept.mT, value.mT, agrees.mT).mT
        # In a large matrix, rounding always makes some entry disagree. The kept coordinates are
        # Q @ R, so R stays, and only the entries of Q that disagree are taken from the value.
        wide = value.astype(kept.dtype)
        q = self.from_free(kept)
        r = jnp.matmul(q.mT, kept, precision="highest")
        change_of_q = with_slope_of(jnp.where(agrees, 0, wide - q), wide - q)
        edited = kept + jnp.matmul(change_of_q, r, precision="highest")
        is_usable = jnp.all(jnp.isfinite(r), axis=(-2, -1)) & (_diagonal(r)[..., 0] > 0)
        return each_where(is_usable, edited, wide)


class SquareOrthogonal(Orthogonal):
    """The nearest orthogonal matrix with a given determinant.

    A QR factor would jump to the other determinant as the coordinates pass a singular matrix.
    """

    def __init__(self, determinant: NumPyOrJaxArray) -> None:
        self.determinant = determinant

    def from_free(self, free: jax.Array) -> jax.Array:
        return nearest_orthogonal(free, jnp.asarray(self.determinant, free.dtype))


class PositiveDefinite(_OfMatrices):
    """The coordinates are the Cholesky factor's triangle, with the logarithm of its diagonal."""

    _free_rank = 1

    def to_free(self, value: jax.Array) -> jax.Array:
        rows, columns = np.tril_indices(value.shape[-1])
        entries = jnp.linalg.cholesky(value)[..., rows, columns]
        on_diagonal = np.flatnonzero(rows == columns)
        free: jax.Array = entries.at[..., on_diagonal].set(jnp.log(entries[..., on_diagonal]))
        return free

    def from_free(self, free: jax.Array) -> jax.Array:
        size, rows, columns = _triangle(free)
        on_diagonal = np.flatnonzero(rows == columns)
        least = math.sqrt(smallest_gap(free.dtype))  # the product below squares the diagonal
        diagonal = bounded_exp(free[..., on_diagonal], least=least)
        entries = free.at[..., on_diagonal].set(diagonal)
        factor = jnp.zeros((*free.shape[:-1], size, size), free.dtype)
        product = _gram(factor.at[..., rows, columns].set(entries))
        # The mean is exactly symmetric, in whatever order the product's terms were summed.
        return (product + product.mT) / 2

    def contains(self, value: jax.Array) -> jax.Array:
        matrix = value.astype(working_dtype(value.dtype))
        roots = jnp.sqrt(_diagonal(matrix))
        allowed = tolerance(value, value.shape[-1]) * roots[..., :, None] * roots[..., None, :]
        is_symmetric = jnp.all(jnp.abs(matrix - matrix.mT) <= allowed, axis=(-2, -1))
        # The diagonal is shrunk first, so that rounding cannot let a singular matrix pass.
        shrunk = _diagonal_grown(matrix, -_margin(matrix))
        pivots = _diagonal(jnp.linalg.cholesky(shrunk))
        return is_symmetric & jnp.all((pivots > 0) & jnp.isfinite(pivots), axis=-1)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        size, rows, columns = _triangle(free)
        logs = free[..., np.flatnonzero(rows == columns)]
        # The determinant of L -> L @ L.T is the product of 2 * L[i, i] ** (size - i), and the `exp`
        # on the diagonal adds one to each power.
        powers = jnp.broadcast_to(jnp.arange(size + 1, 1, -1, dtype=free.dtype), logs.shape)
        return jnp.sum(powers * logs + math.log(2))

    def __repr__(self) -> str:
        return "positive_definite"

    def _misfit(self, shape: Shape, dtype: DType) -> str | None:
        if len(shape) >= 2 and shape[-1] == shape[-2]:
            return None
        return f"it is for square matrices, and the shape is {shape}. For variances, use positive."

    def _nudged(self, value: jax.Array) -> jax.Array:
        matrix = value.astype(working_dtype(value.dtype))
        rounding = (1 + math.sqrt(value.shape[-1])) * float(jnp.finfo(value.dtype).eps)
        # The diagonal grows by enough to pass `contains`, even once it is rounded again.
        share = 2 * _margin(matrix) + rounding
        grown = rounded_to(_diagonal_grown(matrix, share), value.dtype)
        return each_where(self.contains(value), value, grown)


def _margin(matrix: jax.Array) -> float:
    """The share of the diagonal within which Cholesky could take a singular matrix for definite."""
    return 2 * math.sqrt(matrix.shape[-1]) * float(jnp.finfo(matrix.dtype).eps)


def _diagonal_grown(matrix: jax.Array, share: float) -> jax.Array:
    """The matrix with each diagonal entry larger by this share of itself."""
    return matrix + share * matrix * _identity_like(matrix)


def _triangle(free: jax.Array) -> tuple[int, np.ndarray, np.ndarray]:
    """The size of the matrix, and the row and column of each free coordinate."""
    size = math.isqrt(2 * free.shape[-1])  # the triangle has size * (size + 1) / 2 entries
    rows, columns = np.tril_indices(size)
    return size, rows, columns


def _gram(rows: jax.Array) -> jax.Array:
    """The inner product of each row with each other."""
    return jnp.matmul(rows, rows.mT, precision="highest")


def _gram_in_blocks(rows: jax.Array) -> jax.Array:
    """`_gram`, summed over blocks of columns.

    Some kernels add a product's terms one by one, so its error would grow with the rows' length.
    """
    block_size = max(4096, rows.shape[-2])
    block_count = rows.shape[-1] // block_size
    end_of_blocks = block_count * block_size
    blocks = rows[..., :end_of_blocks].reshape(*rows.shape[:-1], block_count, block_size)
    of_the_rest = _gram(rows[..., end_of_blocks:])
    if not block_count:
        return of_the_rest
    of_each_block = _gram(blocks.swapaxes(-2, -3))
    return of_the_rest + of_each_block.sum(-3)


def _diagonal(matrix: jax.Array) -> jax.Array:
    diagonal: jax.Array = jnp.diagonal(matrix, axis1=-2, axis2=-1)
    return diagonal


def _identity_like(matrix: jax.Array) -> jax.Array:
    return jnp.broadcast_to(jnp.eye(matrix.shape[-1], dtype=matrix.dtype), matrix.shape)
