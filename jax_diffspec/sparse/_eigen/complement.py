"""The space that is orthogonal, under `M`, to some known eigenvectors."""

from __future__ import annotations

import numpy as np

from . import blas
from .pencil import Pairs, Pencil


class Complement:
    """Projections onto that space. The known vectors are the columns, orthonormal under `M`."""

    def __init__(self, pencil: Pencil, known: np.ndarray) -> None:
        self.pencil = pencil
        self.known = known
        self.known_adjoint = known.conj().T
        self.weighted = pencil.M @ known
        self.weighted_adjoint = self.weighted.conj().T

    @property
    def dimension(self) -> int:
        """At most this many vectors of finite values are not yet known."""
        return int(self.pencil.freedoms - self.known.shape[1])

    def project(self, x: np.ndarray) -> np.ndarray:
        """The columns of `x`, made orthogonal under `M` to the known vectors."""
        if not self.known.size:
            return x
        return np.asarray(x - blas.times(self.known, blas.times(self.weighted_adjoint, x)))

    def project_forces(self, b: np.ndarray) -> np.ndarray:
        """The adjoint of `project`, for right-hand sides and residuals."""
        if not self.known.size:
            return b
        return np.asarray(b - blas.times(self.weighted, blas.times(self.known_adjoint, b)))

    def ritz_pairs(self, vectors: np.ndarray) -> Pairs:
        """The best pairs in the span of the vectors, orthonormal, and orthogonal to the known."""
        pencil = self.pencil
        # Vectors from beside a penalty can be so small or large that their squares are not finite.
        basis = vectors / abs(vectors).max(axis=0)
        basis = basis[:, np.isfinite(basis).all(axis=0)]
        # For a complex matrix, the vectors of a repeated value can be far from orthogonal. Those
        # that add nothing are dropped, and a second pass mends the rounding of the first.
        for _ in range(2):
            basis = self.project(basis)
            basis = basis[:, basis.any(axis=0)]
            gram = blas.inner(basis, pencil.M @ basis)
            norms = np.sqrt(gram.diagonal().real)
            cosines = gram / np.outer(norms, norms)
            if abs(cosines - np.eye(len(norms))).max(initial=0) < 1e-14:
                basis = basis / norms
                break
            weights, directions = np.linalg.eigh(cosines)
            kept = weights > 1e-8
            basis = blas.times(basis / norms, directions[:, kept] / np.sqrt(weights[kept]))
        _, rotation = np.linalg.eigh(blas.inner(basis, pencil.A @ basis))
        return pencil.measured(blas.times(basis, rotation), self.known)
