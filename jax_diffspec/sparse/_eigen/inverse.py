"""The inverse of `A - shift * M` at any shift, by SuperLU."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np

from .._solve import factors, pattern
from .._types import ScipyMatrix
from .pencil import Pencil


@dataclasses.dataclass
class Inverse:
    """The inverse of `A - shift * M`. Its `solve` takes a right-hand side in each column."""

    shift: float
    solve: Callable[[np.ndarray], np.ndarray]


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

    trial = np.random.default_rng(0).standard_normal((pencil.size, 1)).astype(scaled.dtype)
    lu = factors.for_many_solves(scaled, trial)
    # The norm of the scaled matrix is near 1.
    if lu is None or not factors.norm_of_the_inverse(lu, trial) < worst_condition:
        return None
    column = scales[:, None]
    return Inverse(shift, lambda b: column * lu.solve(column * b, "N"))


def _is_structurally_singular(pencil: Pencil, matrix: ScipyMatrix) -> bool:
    """SuperLU writes out of bounds on such a matrix."""
    is_zero = matrix.diagonal() == 0
    if not is_zero.any():
        return False
    if (is_zero & pencil.has_mass).any():
        return True  # it may not be, but the least change of the shift settles that
    return pattern.structural_rank(matrix.tocsc()) < pencil.size
