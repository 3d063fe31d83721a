"""The search for the wanted eigenpairs of one pencil, on the host.

The matrices are checked and scaled. Then the first method that suits them and succeeds gives the
pairs: `dense.py`, `unfactored.py` or `factored.py`. Each shows in its own way that none is missing.
Last, `precision.py` refuses values that the rounding of the entries could have spoiled.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._types import ScipyMatrix
from . import census, dense, factored, inertia, precision, unfactored
from .census import Target
from .outcome import Outcome, SearchError
from .pencil import Pairs, Pencil, hermitian_part, is_hermitian
from .rounding import Rounding

_FAR = 1e3  # a `sigma` of this many typical rows may lie far outside the spectrum
_TINY_ROW = 1e-3  # of a typical one, which may then be a row with a penalty


class Result(NamedTuple):
    """The wanted pairs, in ascending order, and for each whether its value is repeated."""

    values: np.ndarray
    vectors: np.ndarray
    repeated: np.ndarray


def search(
    A: ScipyMatrix,
    M: ScipyMatrix | None,
    k: int,
    which: str | None,
    sigma: float,
    rounding: Rounding,
) -> Result:
    """The `k` pairs that `which` names, or else the nearest to `sigma`.

    Raises `SearchError` for bad matrices, or on failure.
    """
    pencil = _checked_pencil(A, M, sigma, rounding.eps)
    if pencil.is_singular and which == "LA":
        raise SearchError(Outcome.M_SINGULAR)
    try:
        return _search(pencil, k, which, sigma, rounding)
    except SearchError as error:
        is_stuck = error.outcome in (Outcome.NOT_CONVERGED, Outcome.NOT_COUNTED)
        if not is_stuck or pencil.smallest_row > _TINY_ROW:
            raise
    # If most rows have a penalty, then shifts in their units are too coarse for the others.
    return _search(pencil.in_units_of(pencil.smallest_row), k, which, sigma, rounding)


def _search(pencil: Pencil, k: int, which: str | None, sigma: float, rounding: Rounding) -> Result:
    sigma /= pencil.value_unit
    which = which or _end_beyond(pencil, sigma)
    if which == "LA":
        pencil = pencil.negated()
    target = Target(None if which else sigma)

    found = None
    if dense.suits(pencil, k):
        found = dense.search(pencil, target, k)
    elif which:
        lowest = unfactored.search(pencil, k, rounding)
        if lowest is not None:
            return _result(pencil, *lowest)
    pairs, radius = found or factored.Search(pencil, target, k).complete()

    precision.check(pencil, target, pairs, k, radius, rounding)
    return _result(pencil, pairs, census.repeated(pencil, target, pairs, k, radius, rounding.eps))


def _result(pencil: Pencil, pairs: Pairs, repeated: np.ndarray) -> Result:
    """The first pairs, as many as have a flag, in the units of the matrices as given."""
    values = pairs.values[: len(repeated)] * pencil.value_unit
    order = np.argsort(values, kind="stable")
    return Result(values[order], pairs.vectors[:, order] * pencil.vector_unit, repeated[order])


def _checked_pencil(A: ScipyMatrix, M: ScipyMatrix | None, sigma: float, eps: float) -> Pencil:
    numbers = [sigma, A.data] if M is None else [sigma, A.data, M.data]
    if not all(np.isfinite(array).all() for array in numbers):
        raise SearchError(Outcome.NOT_FINITE)
    A = _checked_hermitian(A, eps, Outcome.A_NOT_HERMITIAN)
    is_singular = False
    if M is not None:
        M = _checked_hermitian(M, eps, Outcome.M_NOT_HERMITIAN)
        is_singular = not inertia.is_positive_definite(M)
        if is_singular and not inertia.is_semidefinite(M, eps):
            raise SearchError(Outcome.M_NOT_DEFINITE)
    pencil = Pencil.scaled(A, M, is_singular)
    if not np.isfinite(pencil.A.data).all():
        raise SearchError(Outcome.OVERFLOW)
    if inertia.has_redundant_constraints(pencil):
        raise SearchError(Outcome.REDUNDANT)
    return pencil


def _checked_hermitian(matrix: ScipyMatrix, eps: float, failure: Outcome) -> ScipyMatrix:
    part = hermitian_part(matrix)
    if not is_hermitian(matrix, part, eps):
        raise SearchError(failure)
    return part


def _end_beyond(pencil: Pencil, sigma: float) -> str | None:
    """The end of the spectrum beyond which a far `sigma` lies, if there is one.

    From there, rounding would make all eigenvalues seem equally near.
    """
    if abs(sigma) < _FAR:
        return None
    if inertia.definite_factors(pencil.M - pencil.A / sigma) is None:
        return None
    return "LA" if sigma > 0 else "SA"
