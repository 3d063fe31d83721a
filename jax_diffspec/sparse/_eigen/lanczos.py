"""Plain Lanczos: showing that no eigenvalue is missing below a bound, or finding one that is.

Lanczos's recurrence from a unit vector `q` makes unit vectors `p_j(A) q`, for polynomials `p_j`.
While no root of `p_j` lies below the bound, `|p_j|` only grows from there downward. So an
eigenvector `v` below the bound has `|v^H q| <= 1 / |p_j(bound)|`. For a random `q` of `n` entries,
the chance of `|v^H q| <= x` is less than `x * sqrt(n)`. The recurrence runs until that is `RISK`.

It keeps three vectors. They lose their orthogonality, which only repeats roots already found.
"""

from __future__ import annotations

import dataclasses
import enum
import math
from collections.abc import Iterator

import numpy as np
import scipy.linalg

from .products import Products

RISK = 1e-8  # the chance that one run overlooks an eigenvalue
_MAX_STEPS = 50_000


class Verdict(enum.Enum):
    CLEAR = enum.auto()  # nothing lies below the reach
    TIED = enum.auto()  # only copies of the last value do
    MISSING = enum.auto()


@dataclasses.dataclass
class _Probe:
    """The polynomials at one point, by the pivots of the tridiagonal matrix less that point."""

    point: float
    pivot: float = math.inf
    growth: float = 0.0  # the logarithm of `|p_j(point)|`
    has_root_below: bool = False

    def advance(self, diagonal: float, before: float, after: float) -> None:
        if self.has_root_below:
            return
        self.pivot = diagonal - self.point - before**2 / self.pivot
        if self.pivot > 0:
            self.growth += math.log(self.pivot / after) if after else math.inf
        else:
            self.has_root_below = True


def examine(
    products: Products, start: np.ndarray, last: float, width: float, blur: float, reach: float
) -> Verdict:
    """What the complement holds below `reach`, from a random `start`.

    Values within `width` of the `last` wanted one are its copies. A copy stops the polynomials
    from growing beside it, so then the bound is `last - blur`, and the roots tell of the rest.
    """
    needed = math.log(math.sqrt(len(start)) / RISK)
    low = _Probe(last - blur)
    high = _Probe(reach)
    diagonals = []
    couplings = [0.0]
    for _, diagonal, coupling in steps(products, start):
        for probe in (low, high):
            probe.advance(diagonal, couplings[-1], coupling)
        diagonals.append(diagonal)

        if low.has_root_below:
            return Verdict.MISSING
        if not high.has_root_below and high.growth >= needed:
            return Verdict.CLEAR
        if high.has_root_below and low.growth >= needed:
            roots = _roots_below(reach, diagonals, couplings[1:], math.exp(-needed))
            is_tied = roots.size and (abs(roots - last) <= width).all()
            return Verdict.TIED if is_tied else Verdict.MISSING
        if low.growth >= 3 * needed:  # a value lies so near the reach that it must be found
            break
        couplings.append(coupling)
    return Verdict.MISSING


def lowest_vector(products: Products, start: np.ndarray, aim: float) -> np.ndarray:
    """The lowest eigenvector of the complement, with a residual near `aim` if all goes well.

    Unlike ARPACK, this is not slowed by a cluster of values. A second pass adds up the vector.
    """
    diagonals: list[float] = []
    couplings: list[float] = []
    for _, diagonal, coupling in steps(products, start):
        diagonals.append(diagonal)
        count = len(diagonals)
        if count % (1 + count // 50) == 0 or coupling <= aim:
            _, weights = scipy.linalg.eigh_tridiagonal(
                diagonals, couplings, select="i", select_range=(0, 0)
            )
            if coupling * abs(weights[-1, 0]) <= aim:
                break
        couplings.append(coupling)
    total = np.zeros_like(start)
    for weight, (vector, _, _) in zip(weights[:, 0], steps(products, start), strict=False):
        total = products.add(weight, vector, total)
    return total


def steps(products: Products, start: np.ndarray) -> Iterator[tuple[np.ndarray, float, float]]:
    """Each vector, its entry on the tridiagonal matrix's diagonal, and its coupling to the next."""
    image = products.project(start.copy())
    coupling = products.norm(image)
    vector = np.zeros_like(image)
    for _ in range(_MAX_STEPS):
        image /= coupling
        previous, vector = vector, image
        image = products.add(-coupling, previous, products.times(vector))
        diagonal = products.dot(vector, image)
        image = products.project(products.add(-diagonal, vector, image))
        coupling = products.norm(image)
        yield vector, diagonal, coupling
        if not coupling:
            return


def _roots_below(
    bound: float, diagonals: list[float], couplings: list[float], least_share: float
) -> np.ndarray:
    """The roots below a bound, but for those of rounding, which have no share in the start."""
    roots, vectors = scipy.linalg.eigh_tridiagonal(
        diagonals, couplings, select="v", select_range=(-np.inf, bound)
    )
    return np.asarray(roots[abs(vectors[0]) > least_share])
