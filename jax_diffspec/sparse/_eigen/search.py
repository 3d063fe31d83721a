"""The search for the wanted eigenpairs of one pencil, on the host.

ARPACK proposes pairs, and those with small residuals are kept. A count of the eigenvalues then
says whether any is missing. If so, ARPACK runs again on the complement of what is known.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from .._types import ScipyMatrix
from . import arpack, census, inertia, shifts
from .census import Target
from .outcome import Outcome, SearchError
from .pencil import Pairs, Pencil, is_hermitian

_SMALL = 64  # up to this size, or 4 * k, the dense matrix is no larger than ARPACK's workspace
_DENSE_TOLERANCE = 1e-11  # of a residual, relative to the terms that cancel in it
_FAR = 1e3  # a `sigma` of this many typical rows may lie far outside the spectrum
_RESTARTS = 10  # of ARPACK, before a better shift is sought
_MAX_STALLS = 12  # runs in a row that bring no missing pair
_MAX_GROWTH = 64  # how many times more pairs than are wanted may be sought, for the count's sake


class Result(NamedTuple):
    """The wanted pairs, in ascending order, and for each whether its value is repeated."""

    values: np.ndarray
    vectors: np.ndarray
    repeated: np.ndarray


def search(
    A: ScipyMatrix, M: ScipyMatrix | None, k: int, which: str | None, sigma: float, eps: float
) -> Result:
    """The `k` pairs that `which` names, or else the nearest to `sigma`.

    The entries were rounded to `eps`. Raises `SearchError` for bad matrices, or on failure.
    """
    pencil = _checked_pencil(A, M, sigma, eps)
    sigma /= pencil.value_unit
    which = which or _end_beyond(pencil, sigma)
    if which == "LA":
        pencil = pencil.negated()
    target = Target(None if which else sigma)

    pairs = None
    radius = np.inf
    if pencil.size <= max(_SMALL, 4 * k):
        pairs = _all_pairs(pencil, target, k)
    if pairs is None:
        pairs, radius = _Search(pencil, target, k).complete()

    repeated = census.repeated(pencil, target, pairs, k, radius, eps)
    values = pairs.values[:k] * pencil.value_unit
    order = np.argsort(values, kind="stable")
    return Result(values[order], pairs.vectors[:, order] * pencil.vector_unit, repeated[order])


def _checked_pencil(A: ScipyMatrix, M: ScipyMatrix | None, sigma: float, eps: float) -> Pencil:
    numbers = [sigma, A.data] if M is None else [sigma, A.data, M.data]
    if not all(np.isfinite(array).all() for array in numbers):
        raise SearchError(Outcome.NOT_FINITE)
    if not is_hermitian(A, eps):
        raise SearchError(Outcome.A_NOT_HERMITIAN)
    if M is not None and not is_hermitian(M, eps):
        raise SearchError(Outcome.M_NOT_HERMITIAN)
    if M is not None and not inertia.is_positive_definite((M + M.conj().T) / 2):
        raise SearchError(Outcome.M_NOT_DEFINITE)
    pencil = Pencil.scaled(A, M)
    if not np.isfinite(pencil.A.data).all():
        raise SearchError(Outcome.OVERFLOW)
    return pencil


def _end_beyond(pencil: Pencil, sigma: float) -> str | None:
    """The end of the spectrum beyond which a far `sigma` lies, if there is one.

    From there, rounding would make all eigenvalues seem equally near.
    """
    if abs(sigma) < _FAR:
        return None
    if inertia.definite_factors(pencil.M - pencil.A / sigma) is None:
        return None
    return "LA" if sigma > 0 else "SA"


def _all_pairs(pencil: Pencil, target: Target, k: int) -> Pairs | None:
    """Every pair from dense matrices, ordered. `None` if they are inaccurate, as by a penalty."""
    _, vectors = scipy.linalg.eigh(pencil.A.toarray(), pencil.M.toarray())
    pairs = target.ordered(pencil.measured(vectors))
    accurate = pairs.residuals <= _DENSE_TOLERANCE * pairs.sizes
    # An inaccurate pair does no harm if its value is surely farther than the wanted ones.
    distances = target.distances(pairs.values)
    unwanted = distances - pairs.errors > distances[k - 1]
    return pairs if (accurate | unwanted).all() else None


class _Search:
    """Runs of ARPACK, each on the complement of the pairs that those before it found."""

    def __init__(self, pencil: Pencil, target: Target, k: int) -> None:
        self.pencil = pencil
        self.target = target
        self.k = k
        self.rng = np.random.default_rng(0)
        self.pairs = pencil.measured(np.zeros((pencil.size, 0), pencil.A.dtype))
        if target.sigma is None:
            self.home = shifts.below_spectrum(pencil)
        else:
            self.home = shifts.near(pencil, target.sigma)
        self.inverse = self.home

    def complete(self) -> tuple[Pairs, float]:
        """At least the `k` wanted pairs, ordered, and a radius within which none is missing."""
        wanted = self.k + 1  # the one beyond `k` shows a gap in which to count
        most = min(_MAX_GROWTH * wanted, self.pencil.size - 2)
        while wanted <= most:
            self._find(wanted - len(self.pairs.values), within=np.inf)
            count = census.take_census(self.pencil, self.target, self.pairs, self.k)
            if count is None:  # the values are too crowded, so a wider gap is sought beyond them
                found = len(self.pairs.values)
                wanted = max(min(2 * found, most), found + 1)
                continue
            # With many missing, it may do to find a few and then count within a smaller radius.
            missing = count.missing(self.target, self.pairs)
            self._find(min(missing, self.k + 1), within=count.radius)
            if count.missing(self.target, self.pairs) == 0:
                return self.pairs, count.radius
            wanted = len(self.pairs.values)
        raise SearchError(Outcome.NOT_COUNTED)

    def _find(self, missing: int, within: float) -> None:
        """Adds to the pairs until this many more have a distance below `within`."""
        stalls = 0
        while missing > 0:
            operator = self._operator()
            asked = min(missing, operator.dimension - 2)
            if asked < 1 or stalls == _MAX_STALLS:
                raise SearchError(Outcome.NOT_CONVERGED)
            run = arpack.more_pairs(operator, asked, _RESTARTS * (1 + stalls), self.rng)
            self.pairs = self.target.ordered(self.pairs.joined(run.pairs))
            gained = int((self.target.distances(run.pairs.values) < within).sum())
            missing -= gained
            stalls = 0 if gained else stalls + 1
            if stalls or not run.converged:
                self.inverse = self._after(run, stalls)

    def _after(self, run: arpack.Run, stalls: int) -> shifts.Inverse:
        """The inverse to go on with, after a run that fell short."""
        if run.converged and run.pairs.values.size:
            return self.home  # what is missing is not near the shift that was moved
        # Inaccurate pairs come from a shift that is too near or too far. Each is tried in turn.
        if run.converged and stalls % 2:
            return shifts.backed_off(self.pencil, self.inverse.shift, tries=stalls // 2)
        return shifts.near(self.pencil, arpack.nearer_shift(self._operator(), self.rng))

    def _operator(self) -> arpack.Deflated:
        return arpack.Deflated(self.pencil, self.inverse, self.pairs.vectors)
