"""The search with factors of `A - shift * M`, which serves any pencil and any target.

ARPACK proposes pairs, and those with small residuals are kept. A count of the eigenvalues then
says whether any is missing. If so, ARPACK runs again on the complement of what is known.
"""

from __future__ import annotations

import numpy as np

from . import arpack, census, shifts
from .census import Target
from .inverse import Inverse
from .outcome import Outcome, SearchError
from .pencil import Pairs, Pencil

_RESTARTS = 10  # of ARPACK, before a better shift is sought
_MAX_STALLS = 12  # runs in a row that bring no missing pair
_LEAP = 1e3  # a shift this many times farther from a value than its size is of no use
_MAX_GROWTH = 64  # how many times more pairs than are wanted may be sought, for the count's sake


class Search:
    """Runs of ARPACK, each on the complement of the pairs that those before it found."""

    def __init__(self, pencil: Pencil, target: Target, k: int) -> None:
        self.pencil = pencil
        self.target = target
        self.k = k
        self.rng = np.random.default_rng(0)
        self.pairs = pencil.no_pairs()
        if target.sigma is None:
            self.home = shifts.below_spectrum(pencil)
        else:
            self.home = shifts.beside(pencil, target.sigma)
        self.inverse = self.home

    def complete(self) -> tuple[Pairs, float]:
        """At least the `k` wanted pairs, ordered, and a radius within which none is missing."""
        wanted = self.k + 1  # the one beyond `k` shows a gap in which to count
        most = min(_MAX_GROWTH * wanted, self.pencil.freedoms - 2)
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
        """Adds to the pairs until this many more have a distance below `within`.

        With no such bound, it may stop at the `k` wanted pairs.
        """
        stalls = 0
        while missing > 0:
            operator = self._operator()
            asked = min(missing, operator.complement.dimension - 2)
            if asked < 1 or stalls == _MAX_STALLS:
                raise SearchError(Outcome.NOT_CONVERGED)
            run = arpack.more_pairs(operator, asked, _RESTARTS * (1 + stalls), self.rng)
            self.pairs = self.target.ordered(self.pairs.joined(run.pairs))
            gained = int((self.target.distances(run.pairs.values) < within).sum())
            missing -= gained
            stalls = 0 if gained else stalls + 1
            # Beyond values that stand apart, the next may lie in a crowd and take many shifts.
            if within == np.inf and gained and len(self.pairs.values) == self.k:
                return
            if stalls or not run.converged:
                self.inverse = self._after(run, stalls)

    def _after(self, run: arpack.Run, stalls: int) -> Inverse:
        """The inverse to go on with, after a run that fell short."""
        if self.target.sigma is None and self.pencil.is_lumped:
            # From beside a penalty, all smaller values look alike, and only a bound can find them.
            bound = float(np.sort(shifts.lower_bounds(self.pencil))[len(self.pairs.values)])
            if bound - self.inverse.shift > _LEAP * max(1, abs(bound)):
                return shifts.near(self.pencil, bound - max(1, abs(bound)) / _LEAP)
        if run.converged and run.pairs.values.size:
            return self.home  # what is missing is not near the shift that was moved
        # Inaccurate pairs come from a shift that is too near or too far. Each is tried in turn.
        if run.converged and stalls % 2:
            return shifts.backed_off(self.pencil, self.inverse.shift, tries=stalls // 2)
        return shifts.near(self.pencil, arpack.nearer_shift(self._operator(), self.rng))

    def _operator(self) -> arpack.Deflated:
        return arpack.Deflated(self.pencil, self.inverse, self.pairs.vectors)
