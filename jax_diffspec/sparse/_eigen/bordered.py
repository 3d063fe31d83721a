"""The linear system behind the derivative of one eigenvector, solved on the host.

`A - value * M` is singular, but for a simple value it is regular on the complement of the vector
`v`. A border says so, with one more row and column:

    [ A - value * M    M v ] [ x          ]   [ b      ]
    [ (M v)^H          0   ] [ multiplier ] = [ b_last ]
"""

from __future__ import annotations

import numpy as np

from . import shifts
from .outcome import SearchError
from .pencil import EPS, Pencil

_MAX_REFINEMENTS = 20
_TOLERANCE = 1e-12  # of the residual, relative to the terms that cancel in it
# How far beside the value the matrix is inverted, relative to the value or to a typical row. At the
# value itself, a matrix with a zero diagonal can be singular far beyond rounding. A gap to the next
# value that is narrower than the offset stalls the refinement, so the least is tried first.
_OFFSETS = (4 * EPS, 1e-12, 1e-9)


def solve(pencil: Pencil, value: float, vector: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The solution for each column of `sides`, or NaN. Each has its last entry after `n` others.

    The arguments and the result are those of the matrices as given, before the pencil's scaling.
    """
    unit = pencil.vector_unit
    b = sides[:-1] * (unit / pencil.value_unit)
    value = value / pencil.value_unit
    solutions = np.full_like(sides, np.nan)
    is_open = np.isfinite(sides).all(axis=0)
    for offset in _OFFSETS:
        if not is_open.any():
            break
        shift = value + offset * max(1, abs(value))
        try:
            inverse = shifts.near(pencil, shift, worst_condition=np.inf)
        except SearchError:
            continue
        x, multiplier = _refined(
            pencil, inverse, value, vector / unit, b[:, is_open], sides[-1, is_open]
        )
        solutions[:, is_open] = np.vstack([x * unit, multiplier * pencil.value_unit])
        is_open &= np.isnan(solutions[-1])
    return solutions


def _refined(
    pencil: Pencil,
    inverse: shifts.Inverse,
    value: float,
    vector: np.ndarray,
    b: np.ndarray,
    b_last: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Block elimination with the nearly singular matrix, and refinement to undo its rounding."""
    matrix = pencil.shifted(value)
    entry_sizes = abs(pencil.A) + abs(value) * abs(pencil.M)
    border = pencil.M @ vector
    border_image = inverse.solve(border[:, None])[:, 0]

    x = np.zeros_like(b)
    multiplier = np.zeros_like(b_last)
    residual = b
    errors = np.full(len(b_last), np.inf)
    for _ in range(_MAX_REFINEMENTS):
        # The part along the border is taken out first, since the inverse would blow it up.
        along = vector.conj() @ residual
        image = inverse.solve(residual - np.outer(border, along))
        excess = (border.conj() @ (x + image) - b_last) / (border.conj() @ border_image)
        x = x + image - np.outer(border_image, excess)
        multiplier = multiplier + along + excess

        residual = b - matrix @ x - np.outer(border, multiplier)
        sizes = (entry_sizes @ abs(x) + abs(x) + abs(b)).max(axis=0)
        # The other rows cannot see a stray multiple of the vector in `x`, but the last one does.
        last_residual = b_last - border.conj() @ x
        last_size = abs(border).sum() * abs(x).max(axis=0) + abs(b_last)
        previous = errors
        errors = np.maximum(
            abs(residual).max(axis=0) / np.where(sizes == 0, 1, sizes),
            abs(last_residual) / np.where(last_size == 0, 1, last_size),
        )
        if not ((errors > 8 * EPS) & (errors < previous / 2)).any():
            break
    solved = errors <= _TOLERANCE
    return np.where(solved, x, np.nan), np.where(solved, multiplier, np.nan)
