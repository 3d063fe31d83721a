"""The matrices `A` and `M` on the host, and how well given vectors solve `A v = value M v`."""

from __future__ import annotations

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._types import ScipyMatrix

EPS = float(np.finfo(np.float64).eps)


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
    """A Hermitian `A` and a positive definite `M`, scaled so that typical rows are near 1 in size.

    Attributes:
        value_unit: an eigenvalue of the matrices as given, over that of the scaled ones.
        vector_unit: the same for an eigenvector, of norm 1 under `M`.
    """

    A: ScipyMatrix
    M: ScipyMatrix
    value_unit: float
    vector_unit: float

    @classmethod
    def scaled(cls, A: ScipyMatrix, M: ScipyMatrix | None) -> Pencil:
        """From the Hermitian parts of two matrices. The scales are powers of 2, so are exact."""
        if M is None:
            M = scipy.sparse.eye_array(A.shape[0], dtype=A.dtype, format="csr")
        masses = M.diagonal().real
        row_sizes = abs(A).sum(axis=1) / masses
        row_sizes = row_sizes[row_sizes > 0]
        # A low quantile, since rows with a penalty such as 1e30 say nothing of the others.
        typical = np.quantile(row_sizes, 0.25, method="lower") if row_sizes.size else 1.0
        value_unit = _power_of_two(typical)
        vector_unit = _power_of_two(np.median(masses) ** -0.5)
        A = A * (vector_unit**2 / value_unit / 2)
        M = M * (vector_unit**2 / 2)
        return cls(A + A.conj().T, M + M.conj().T, value_unit, vector_unit)

    @property
    def size(self) -> int:
        return int(self.A.shape[0])

    @functools.cached_property
    def masses(self) -> np.ndarray:
        """The diagonal of `M`."""
        return np.asarray(self.M.diagonal().real)

    @functools.cached_property
    def is_standard(self) -> bool:
        """Whether `M` is the identity."""
        return bool(self.M.nnz == self.size and (self.masses == 1).all())

    def negated(self) -> Pencil:
        """The pencil whose lowest values are the highest of this one."""
        return Pencil(-self.A, self.M, -self.value_unit, self.vector_unit)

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
            residuals -= self.M @ (known @ (known.conj().T @ residuals))
        lengths = abs(vectors)
        terms = abs(self.A) @ lengths + (abs(self.M) @ lengths) * abs(values)
        weights = self.masses[:, None] ** -0.5
        # A typical row adds its 1, since the vector of an empty row has no terms at all.
        sizes = 1 + np.linalg.norm(weights * terms, axis=0)
        return Pairs(values, vectors, sizes, np.linalg.norm(weights * residuals, axis=0))

    def random_vector(self, rng: np.random.Generator) -> np.ndarray:
        vector = rng.standard_normal(self.size) / np.sqrt(self.masses)
        return np.asarray(vector, self.A.dtype)


def is_hermitian(matrix: ScipyMatrix, eps: float) -> bool:
    """Whether each entry mirrors its partner, but for the rounding of an assembly in `eps`."""
    difference = abs(matrix - matrix.conj().T).tocoo()
    roots = np.sqrt(abs(matrix).sum(axis=1))
    allowed = eps ** (2 / 3) * roots[difference.row] * roots[difference.col]
    return bool((difference.data <= allowed).all())


def _power_of_two(number: float) -> float:
    """The largest power of 2 that is at most `number`."""
    _, exponent = np.frexp(number)
    return float(np.ldexp(0.5, exponent))
