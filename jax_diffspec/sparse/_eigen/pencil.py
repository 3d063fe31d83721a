"""The matrices `A` and `M` on the host, and how well given vectors solve `A v = value M v`."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._types import ScipyMatrix
from . import blas, multipliers

EPS = float(np.finfo(np.float64).eps)
_SPREAD = 1e3  # how far the terms of a residual may exceed the rows on which its vector lives


class Pairs(NamedTuple):
    """Approximate eigenpairs. The last axis of each array runs over the pairs."""

    values: np.ndarray
    vectors: np.ndarray
    sizes: np.ndarray  # of the terms that cancel in `A v - value M v`, to which rounding is due
    residuals: np.ndarray  # the norm of what is left of those terms

    @property
    def errors(self) -> np.ndarray:
        """How far each value may be from an exact one. Nearer values cannot be told apart."""
        return np.asarray(16 * EPS * self.sizes + self.residuals)

    def take(self, chosen: np.ndarray) -> Pairs:
        return Pairs(*(array[..., chosen] for array in self))

    def joined(self, other: Pairs) -> Pairs:
        return Pairs(*(np.concatenate(both, axis=-1) for both in zip(self, other, strict=True)))


@dataclasses.dataclass
class Pencil:
    """A Hermitian `A` and a semidefinite `M`, scaled so that typical rows are near 1 in size.

    Attributes:
        value_unit: an eigenvalue of the matrices as given, over that of the scaled ones.
        vector_unit: the same for an eigenvector, of norm 1 under `M`. With multipliers, which
            have units of their own, it is a column.
        is_singular: whether `M` is singular, so that some eigenvalues are infinite.
    """

    A: ScipyMatrix
    M: ScipyMatrix
    value_unit: float
    vector_unit: float | np.ndarray
    is_singular: bool = False

    @classmethod
    def scaled(cls, A: ScipyMatrix, M: ScipyMatrix | None, is_singular: bool = False) -> Pencil:
        """From two Hermitian matrices. The scales are powers of 2, so are exact."""
        if M is None:
            M = scipy.sparse.eye_array(A.shape[0], dtype=A.dtype, format="csr")
        masses = M.diagonal().real
        is_constraint = multipliers.exact_among(A, masses > 0)
        row_sizes = (abs(A) @ (1.0 * ~is_constraint))[masses > 0] / masses[masses > 0]
        row_sizes = row_sizes[row_sizes > 0]
        # A low quantile, since rows with a penalty such as 1e30 say nothing of the others.
        typical = np.quantile(row_sizes, 0.25, method="lower") if row_sizes.size else 1.0
        value_unit = _power_of_two(typical)
        vector_unit = _power_of_two(np.median(masses[masses > 0]) ** -0.5)
        A = A * (vector_unit**2 / value_unit)
        M = M * vector_unit**2
        if not is_constraint.any():
            return cls(A, M, value_unit, vector_unit, is_singular)
        scales = multipliers.scales(A, is_constraint)
        scaling = scipy.sparse.diags_array(scales)
        A = (scaling @ A @ scaling).tocsr()
        return cls(A, M, value_unit, vector_unit * scales[:, None], is_singular)

    @property
    def size(self) -> int:
        return int(self.A.shape[0])

    @functools.cached_property
    def has_mass(self) -> np.ndarray:
        """For each row of `M`, whether it holds anything but zeros."""
        return np.asarray(self.M.diagonal().real > 0)

    @functools.cached_property
    def is_multiplier(self) -> np.ndarray:
        return multipliers.among(self.A, self.has_mass)

    @functools.cached_property
    def binds_masses(self) -> np.ndarray:
        """For each row, whether it is an exact constraint on unknowns with mass alone."""
        if not self.is_multiplier.any():
            return self.is_multiplier
        return np.asarray(self.is_multiplier & (self.abs_A @ (1.0 * ~self.has_mass) == 0))

    @functools.cached_property
    def freedoms(self) -> int:
        """The most finite eigenvalues that there can be."""
        return int(self.has_mass.sum() - self.binds_masses.sum())

    @functools.cached_property
    def masses(self) -> np.ndarray:
        """The diagonal of `M`. A row with no mass gets one that would make it a typical row."""
        masses = self.M.diagonal().real
        if self.has_mass.all():
            return np.asarray(masses)
        return np.where(self.has_mass, masses, np.where(self.row_sums > 0, self.row_sums, 1))

    @functools.cached_property
    def abs_A(self) -> ScipyMatrix:
        # SciPy's `abs` would copy the pattern.
        A = self.A
        return scipy.sparse.csr_array((abs(A.data), A.indices, A.indptr), A.shape)

    @functools.cached_property
    def row_sums(self) -> np.ndarray:
        return np.asarray(self.abs_A @ np.ones(self.size))

    @functools.cached_property
    def smallest_row(self) -> float:
        """The size of the smallest row that is not empty, or 1 if that is less."""
        row_sizes = self.row_sums / self.masses
        return float(row_sizes[row_sizes > 0].min(initial=1))

    @functools.cached_property
    def largest_row(self) -> float:
        """The size of the largest row, or 1 if that is more."""
        return float((self.row_sums / self.masses).max(initial=1))

    @functools.cached_property
    def is_lumped(self) -> bool:
        """Whether `M` is diagonal and positive definite."""
        return bool(self.M.nnz == self.size and self.has_mass.all())

    @functools.cached_property
    def is_standard(self) -> bool:
        """Whether `M` is the identity."""
        return self.is_lumped and bool((self.masses == 1).all())

    def in_units_of(self, size: float) -> Pencil:
        """The same problem, scaled so that rows of this size are the typical ones."""
        unit = _power_of_two(size)
        return dataclasses.replace(self, A=self.A / unit, value_unit=self.value_unit * unit)

    def negated(self) -> Pencil:
        """The pencil whose lowest values are the highest of this one."""
        return dataclasses.replace(self, A=-self.A, value_unit=-self.value_unit)

    def shifted(self, shift: float) -> ScipyMatrix:
        return self.A - shift * self.M

    def measured(self, vectors: np.ndarray, known: np.ndarray | None = None) -> Pairs:
        """The pairs for vectors of norm 1 under `M`. Each value is a Rayleigh quotient.

        The part of a residual along a `known` eigenvector is left out. It is that vector's own
        error, which no step can remove, and it is large if that value is far larger.
        """
        forces = self.A @ vectors
        values = (vectors.conj() * forces).sum(axis=0).real
        residuals = forces - (self.M @ vectors) * values
        if known is not None:
            residuals -= self.M @ blas.times(known, blas.inner(known, residuals))
        lengths = abs(vectors)
        terms = self.abs_A @ lengths + (abs(self.M) @ lengths) * abs(values)
        weights = self.masses[:, None] ** -0.5
        # A stray entry in a row with a penalty makes huge terms, which must not excuse it.
        limits = _SPREAD * (self.rows_under(vectors) + abs(values))
        # The smallest row is added, since the vector of an empty row has no terms at all.
        sizes = self.smallest_row + np.minimum(_column_norms(weights * terms), limits)
        return Pairs(values, vectors, sizes, _column_norms(weights * residuals))

    def rows_under(self, vectors: np.ndarray) -> np.ndarray:
        """For each vector, the mean size of the rows on which it lives."""
        return np.asarray(np.einsum("i,ij->j", self.row_sums, abs(vectors) ** 2))

    def no_pairs(self) -> Pairs:
        none = np.zeros(0)
        return Pairs(none, np.zeros((self.size, 0), self.A.dtype), none, none)

    def random_vector(self, rng: np.random.Generator) -> np.ndarray:
        vector = rng.standard_normal(self.size) / np.sqrt(self.masses)
        return np.asarray(vector, self.A.dtype)


def hermitian_part(matrix: ScipyMatrix) -> ScipyMatrix:
    """The mean of a matrix and its adjoint, which is the same object if the two are equal."""
    adjoint = matrix.T.tocsr().conj(copy=False)
    buffers = ("indptr", "indices", "data")
    if all(np.array_equal(getattr(matrix, name), getattr(adjoint, name)) for name in buffers):
        return matrix
    return matrix / 2 + adjoint / 2


def is_hermitian(matrix: ScipyMatrix, part: ScipyMatrix, eps: float) -> bool:
    """Whether a matrix equals its Hermitian part, but for the rounding of an assembly in `eps`."""
    if part is matrix:
        return True
    difference = abs(matrix - part).tocoo()
    roots = np.sqrt(abs(matrix).sum(axis=1))
    allowed = eps ** (2 / 3) * roots[difference.row] * roots[difference.col]
    return bool((2 * difference.data <= allowed).all())


def _column_norms(array: np.ndarray) -> np.ndarray:
    return np.array([blas.norm(column) for column in array.T])


def _power_of_two(number: float) -> float:
    """The largest power of 2 that is at most `number`."""
    _, exponent = np.frexp(number)
    return float(np.ldexp(0.5, exponent))
