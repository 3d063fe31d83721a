"""Guessing, from a few steps of Lanczos, whether values stand apart from the rest.

`effort.py` reads the pattern, by which a flat mesh needs many products. But wells, stiff sites or
disorder thin out the end of its spectrum, and then few are needed. These guesses too only grant a
budget, so a wrong one costs time and changes no result.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import numpy as np
import scipy.linalg

from . import effort, lanczos
from .effort import Budget
from .pencil import Pencil
from .products import Products

_STEPS = 20  # a twentieth of the quickest search with factors
_LARGEST_ROW = 1e100  # beyond it, the squares in an inner product could overflow
_FEW = 10  # values, beside the wanted ones, for which the lowest root may stand
_SMALL_SHARE = 0.01  # of all the values; the crowded end of a small matrix has few too
_SETTLED = 1e-3  # the residual of a root that has converged, by the width of the spectrum
_STEPS_OF_A_SEARCH = 600  # factors need several shifts for such values, and cost more than this
_STEPS_PER_PAIR = 50
_WIDE_GAP = 0.02  # by the width of the spectrum; conjugate gradients then take about 130 steps
_STEPS_OF_A_SOLVE = 200  # these cost about as much as one factorisation of a flat mesh


class _Sketch(NamedTuple):
    """The roots of Lanczos's polynomial, ascending. Each stands for the eigenvalues near it."""

    roots: np.ndarray
    lowest_share: float  # of all the values, for which the lowest root stands
    lowest_residual: float


def budget_of_a_search(pencil: Pencil, k: int) -> Budget | None:
    """The products to try for the `k` lowest pairs, or `None` if that end looks crowded."""
    if not _could_stand_apart(pencil, sign=1):
        return None
    diagonal = pencil.A.diagonal().real / pencil.masses
    if not effort.is_in_range(pencil, min(0, float(np.partition(diagonal, k - 1)[k - 1]))):
        return None
    budget = Budget(_STEPS_OF_A_SEARCH + _STEPS_PER_PAIR * k)
    # A shallow well in a flat mesh does not show in so few steps, but it does in the bounds.
    bounds = _lower_bounds(pencil, sign=1)
    if _are_mostly(bounds, float(np.median(bounds))):
        return budget
    sketch = _sketch(Products(pencil, Budget(_STEPS)))
    is_thin = sketch.lowest_share <= min((_FEW + k) / pencil.size, _SMALL_SHARE)
    is_settled = sketch.lowest_residual <= _SETTLED * np.ptp(sketch.roots)
    return budget if is_thin or is_settled else None


def budgets_of_solves(
    pencil: Pencil, values: np.ndarray, vectors: np.ndarray
) -> list[Budget | None]:
    """For each pair, the products to try on the complement, or `None` if its gap is small."""
    if len(values) + _STEPS > pencil.size:
        return [None] * len(values)  # the complement has no room for a sketch
    is_low = values.mean() < (pencil.A.diagonal().real / pencil.masses).mean()
    if not _could_stand_apart(pencil, sign=1 if is_low else -1):
        return [None] * len(values)
    products = Products(pencil, Budget(_STEPS))
    products.deflate(vectors)
    roots = _sketch(products).roots
    gaps = np.maximum(roots[0] - values, values - roots[-1])
    return [Budget(_STEPS_OF_A_SOLVE) if gap > _WIDE_GAP * np.ptp(roots) else None for gap in gaps]


def _could_stand_apart(pencil: Pencil, sign: int) -> bool:
    """Whether the lowest values of `sign * A` are worth a sketch.

    Those of a uniform mesh or a Laplacian are not. There, most rows share Gershgorin's bound.
    """
    if not pencil.is_lumped or pencil.largest_row > _LARGEST_ROW:
        return False
    bounds = _lower_bounds(pencil, sign)
    return not _are_mostly(bounds, bounds.min())


def _lower_bounds(pencil: Pencil, sign: int) -> np.ndarray:
    """Gershgorin's bound on the values of `sign * A`, from each row."""
    diagonal = sign * pencil.A.diagonal().real
    return np.asarray((diagonal + abs(diagonal) - pencil.row_sums) / pencil.masses)


def _are_mostly(bounds: np.ndarray, level: float) -> bool:
    return bool(2 * np.count_nonzero(abs(bounds - level) <= 1e-5) >= len(bounds))


def _sketch(products: Products) -> _Sketch:
    matrix = products.matrix
    start = np.random.default_rng(0).standard_normal(matrix.shape[0]).astype(matrix.dtype)
    steps = itertools.islice(lanczos.steps(products, start), _STEPS)
    diagonals, couplings = np.array([step[1:] for step in steps]).T
    roots, vectors = scipy.linalg.eigh_tridiagonal(diagonals, couplings[:-1])
    return _Sketch(roots, vectors[0, 0] ** 2, couplings[-1] * abs(vectors[-1, 0]))
