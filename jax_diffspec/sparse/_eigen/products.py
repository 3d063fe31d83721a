"""The steps of a Krylov method, for a pencil with a diagonal `M`, beside its known vectors.

The unknowns are multiplied by the roots of the masses, which makes `M` the identity. The work on
vectors goes to SciPy's BLAS, for the reason that `blas.py` gives.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse

from .effort import Budget
from .pencil import Pencil


class Products:
    """Products with the matrix, each paid from a budget, and arithmetic on single vectors."""

    def __init__(self, pencil: Pencil, budget: Budget) -> None:
        self.budget = budget
        self.roots = np.sqrt(pencil.masses)
        self.matrix = pencil.A
        if not pencil.is_standard:
            scales = scipy.sparse.diags_array(1 / self.roots)
            self.matrix = (scales @ pencil.A @ scales).tocsr()
        # By Gershgorin's theorem no value exceeds this in size. It is at least a typical row.
        self.bound = pencil.largest_row
        self._known = np.zeros((pencil.size, 0), pencil.A.dtype)
        blas: Any = scipy.linalg.get_blas_funcs(("axpy", "dotc", "gemv"), dtype=pencil.A.dtype)
        self._axpy, self._dot, self._gemv = blas

    def deflate(self, vectors: np.ndarray) -> None:
        """Makes these eigenvectors of the pencil the known ones."""
        self._known = np.asfortranarray(self.roots[:, None] * vectors)

    def times(self, x: np.ndarray) -> np.ndarray:
        self.budget.spend()
        return np.asarray(self.matrix @ x)

    def project(self, x: np.ndarray) -> np.ndarray:
        """`x` without its parts along the known vectors. It may overwrite `x`."""
        if not self._known.size:
            return x
        parts = self._gemv(1, self._known, x, trans=2)
        return np.asarray(self._gemv(-1, self._known, parts, 1, x, overwrite_y=True))

    def add(self, factor: float, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """`factor * x + y`. It may overwrite `y`."""
        return np.asarray(self._axpy(x, y, a=factor))

    def dot(self, x: np.ndarray, y: np.ndarray) -> float:
        """The real part of the inner product."""
        return float(self._dot(x, y).real)

    def norm(self, x: np.ndarray) -> float:
        return float(np.sqrt(self.dot(x, x)))
