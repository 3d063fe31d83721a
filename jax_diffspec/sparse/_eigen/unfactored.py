"""The search for the lowest pairs by products alone, where that is quicker than factors.

ARPACK proposes pairs, and those with small residuals are kept. A run of `lanczos.py` from a fresh
random start then says whether the complement holds more. If so, the lowest pair there is added,
and the check runs again.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.sparse.linalg

from . import arpack, census, effort, lanczos, precision, scout
from .census import Target
from .complement import Complement
from .lanczos import Verdict
from .pencil import EPS, Pairs, Pencil
from .products import Products
from .rounding import Rounding

_LOWEST = Target(None)
_AIM = 2e-13  # for a residual, relative to a typical row
_FINEST_AIM = 4e-15  # that products can reach, relative to the largest row
_SLACK = 250  # how many times larger than that the true residual may be
_BLUR = 1e-10  # how far below a copy of the last value a bound can hold, by the largest row
_LOOSEST = 1e-6  # residual, relative to a pair's own terms, which may be far below the largest row
_RESTARTS = 300  # of ARPACK; it can circle for ever in a cluster
_MAX_STALLS = 3  # runs in a row that bring no pair
_MAX_SPARES = 64  # pairs beyond four times the wanted ones


def search(pencil: Pencil, k: int, rounding: Rounding) -> tuple[Pairs, np.ndarray] | None:
    """At least the `k` lowest pairs, ordered, and for each of the `k` whether it is repeated.

    It is `None` if factors are likely to be quicker, or if this method fails.
    """
    lowest_diagonal = float((pencil.A.diagonal().real / pencil.masses).min())
    budget = effort.budget(pencil, min(0, lowest_diagonal)) or scout.budget_of_a_search(pencil, k)
    if budget is None:
        return None
    try:
        return _Search(pencil, k, rounding, budget).complete()
    except effort.ExhaustedError:
        return None


class _Search:
    """One run of ARPACK, and then runs of Lanczos on the complement of the pairs found so far."""

    def __init__(self, pencil: Pencil, k: int, rounding: Rounding, budget: effort.Budget) -> None:
        self.pencil = pencil
        self.k = k
        self.rounding = rounding
        self.products = Products(pencil, budget)
        self.rng = np.random.default_rng(0)
        self.pairs = pencil.no_pairs()
        self.finest_aim = _FINEST_AIM * self.products.bound
        # In single precision, rounding splits a repeated value, and to resolve that is useless.
        self.aim = max(self.finest_aim, _AIM, rounding.eps / 2)

    def complete(self) -> tuple[Pairs, np.ndarray] | None:
        granted = self.products.budget.steps
        if self._add(self._by_arpack()):
            self.products.budget.steps = granted  # the most is done, so factors would gain little
        most = min(4 * self.k + _MAX_SPARES, self.pencil.size // 2)
        stalls = 0
        while stalls < _MAX_STALLS and len(self.pairs.values) < most:
            if not stalls and len(self.pairs.values) >= self.k:
                ring = precision.ring_around_zero(self.pencil, self._wanted(), self.rounding)
                verdict = self._examine(ring)
                if verdict is not Verdict.MISSING:
                    return self._concluded(verdict, ring)
            vector = lanczos.lowest_vector(self.products, self._random_vector(), self.aim)
            stalls = 0 if self._add(vector[:, None]) else stalls + 1
        return None

    def _by_arpack(self) -> np.ndarray:
        """Up to `k` vectors, of the lowest values that ARPACK sees."""
        products = self.products
        # ARPACK's tolerance is relative to each value, so the wanted ones must be far from zero.
        top = 1.125 * products.bound

        def lowered(x: np.ndarray) -> np.ndarray:
            return products.add(-top, x.ravel(), products.times(x.ravel()))

        as_scipy: Any = scipy.sparse.linalg.LinearOperator
        _, vectors = arpack.call(
            as_scipy(self.pencil.A.shape, lowered, dtype=self.pencil.A.dtype),
            self.k,
            self.rng,
            which="LM",
            v0=self._random_vector(),
            ncv=max(2 * self.k + 1, 20),
            tol=self.aim / (2 * top),
            maxiter=_RESTARTS,
        )
        return vectors

    def _add(self, vectors: np.ndarray) -> bool:
        """Keeps the accurate pairs in the span of these vectors, and says if there were any."""
        products = self.products
        complement = Complement(self.pencil, self.pairs.vectors)
        found = complement.ritz_pairs(vectors / products.roots[:, None])
        worst = max(_SLACK * self.finest_aim, 2 * self.aim)
        is_accurate = found.residuals <= np.minimum(worst, _LOOSEST * found.sizes)
        if not is_accurate.all():
            self.aim = self.finest_aim
        self.pairs = _LOWEST.ordered(self.pairs.joined(found.take(is_accurate)))
        products.deflate(self.pairs.vectors)
        return bool(is_accurate.any())

    def _wanted(self) -> Pairs:
        return self.pairs.take(np.arange(self.k))

    def _examine(self, ring: precision.Ring | None) -> Verdict:
        last = float(self.pairs.values[self.k - 1])
        width = self._width()
        blur = max(_BLUR * self.products.bound, 2 * width)
        # A zero mode is judged against the next value, so the check must reach that far.
        reach = last + width if ring is None else max(last + width, ring.outer)
        return lanczos.examine(self.products, self._random_vector(), last, width, blur, reach)

    def _concluded(
        self, verdict: Verdict, ring: precision.Ring | None
    ) -> tuple[Pairs, np.ndarray] | None:
        """The result, unless the values are too small for products to resolve."""
        wanted = self._wanted()
        if not effort.is_in_range(self.pencil, float(abs(wanted.values).min())):
            return None
        is_tied = verdict is Verdict.TIED
        doubts = wanted.errors + (_BLUR if is_tied else 16 * EPS) * self.products.bound
        if not precision.are_resolved(self.pencil, wanted.values, doubts, ring):
            return None
        precision.check_ring(ring, self.pairs.values, self.rounding)
        flags = census.repeated(self.pencil, _LOWEST, self.pairs, self.k, np.inf, self.rounding.eps)
        flags[-1] |= is_tied
        return self.pairs, flags

    def _width(self) -> float:
        """The distance within which a root of the check is a copy of the last wanted value."""
        last = self.pairs.take(np.array([self.k - 1]))
        return float(census.widths_of(last, self.rounding.eps)[0] + 16 * EPS * self.products.bound)

    def _random_vector(self) -> np.ndarray:
        return np.asarray(self.rng.standard_normal(self.pencil.size), self.pencil.A.dtype)
