"""The inverse of `A - shift * M` at any shift, by SuperLU."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from .._solve import factors
from .._types import ScipyMatrix
from . import inertia
from .pencil import EPS, Pencil


@dataclasses.dataclass
class Inverse:
    """The inverse of `A - shift * M`. Its `solve` takes a right-hand side in each column."""

    shift: float
    solve: Callable[[np.ndarray], np.ndarray]


@dataclasses.dataclass
class _Factors:
    """The factors of `matrix`, which is a shifted one times `scales` on both sides."""

    matrix: Any
    scales: np.ndarray  # a column
    lu: Any  # SciPy's `SuperLU`
    refine: bool = False  # whether small pivots cost digits, which a second solve wins back

    def solve(self, b: np.ndarray) -> np.ndarray:
        return np.asarray(self.scales * self.solve_scaled(self.scales * b))

    def solve_scaled(self, b: np.ndarray) -> np.ndarray:
        x: np.ndarray = self.lu.solve(b)
        if self.refine:
            x += self.lu.solve(b - self.matrix @ x)
        return x


def invert(pencil: Pencil, shift: float, worst_condition: float) -> Inverse | None:
    """The inverse, or `None` if the matrix is singular or its condition number is too large."""
    matrix = pencil.shifted(shift)
    if not np.isfinite(matrix.data).all() or _is_structurally_singular(pencil, matrix):
        return None
    # Scaling keeps a penalty from passing for ill condition. Powers of 2 round nothing.
    _, exponents = np.frexp(pencil.row_sums + abs(shift) * pencil.masses)
    scales = np.ldexp(1.0, -(exponents // 2))
    scaled = matrix.tocsc()
    scaled.data *= scales[scaled.indices] * np.repeat(scales, np.diff(scaled.indptr))

    # Pivots on the diagonal halve the fill. SuperLU's own are kept even if they are inaccurate.
    attempts = [inertia.ON_THE_DIAGONAL, {}] if scaled.diagonal().all() else [{}]
    for options in attempts:
        lu = factors.lu_or_none(scaled, options)
        if lu is None:
            continue
        found = _Factors(scaled, scales[:, None], lu)
        is_accurate, condition = _calibrate(found)
        if is_accurate or not options:
            return Inverse(shift, found.solve) if condition < worst_condition else None
    return None


def _is_structurally_singular(pencil: Pencil, matrix: ScipyMatrix) -> bool:
    """SuperLU writes out of bounds on such a matrix."""
    is_zero = matrix.diagonal() == 0
    if not is_zero.any():
        return False
    if (is_zero & pencil.has_mass).any():
        return True  # it may not be, but the least change of the shift settles that
    return bool(scipy.sparse.csgraph.structural_rank(matrix) < pencil.size)


def _calibrate(found: _Factors) -> tuple[bool, float]:
    """Sets `refine` from a trial solve. Gives whether that was accurate, and the condition."""
    b = np.random.default_rng(0).standard_normal(len(found.scales)).astype(found.matrix.dtype)
    sizes = abs(found.matrix)
    for refine in (False, True):
        found.refine = refine
        x = found.solve_scaled(b)
        is_accurate = abs(found.matrix @ x - b).max() <= 50 * EPS * (sizes @ abs(x)).max()
        if is_accurate:
            break
    # One step of the power method estimates the norm of the inverse. The matrix's is near 1.
    return bool(is_accurate), float(abs(found.lu.solve(x / abs(x).max())).max())
