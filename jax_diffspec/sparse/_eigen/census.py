"""Proving that no wanted eigenvalue was missed, and telling which of them are repeated."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import inertia
from .pencil import EPS, Pairs, Pencil

_APART = 4  # values count as distinct if they are this many times their errors apart
_PLACES_IN_A_GAP = (0.47, 0.29, 0.71)  # not the middle, which on a grid is often a zero pivot
_BEYOND = 1.3e-4  # how far past the last known value to count, relative to its distance
MARGINS = 8.0 ** np.arange(9)  # tried in turn beside a value, as multiples of the least one


@dataclasses.dataclass(frozen=True)
class Target:
    """The wanted eigenvalues: those nearest to `sigma`, or the lowest if it is `None`."""

    sigma: float | None

    def distances(self, values: np.ndarray) -> np.ndarray:
        """Numbers that are smallest for the wanted values."""
        return values if self.sigma is None else abs(values - self.sigma)

    def ordered(self, pairs: Pairs) -> Pairs:
        return pairs.take(np.argsort(self.distances(pairs.values), kind="stable"))

    def count_within(self, pencil: Pencil, radius: float) -> int | None:
        """How many eigenvalues have a distance below `radius`, if the pivots can tell."""
        if self.sigma is None:
            return inertia.count_below(pencil, radius)
        if radius <= 0:
            return 0
        return count_between(pencil, self.sigma - radius, self.sigma + radius)


class Census(NamedTuple):
    """There are exactly `total` eigenvalues whose distance is below `radius`."""

    radius: float
    total: int

    def missing(self, target: Target, pairs: Pairs) -> int:
        return self.total - int((target.distances(pairs.values) < self.radius).sum())


def take_census(pencil: Pencil, target: Target, pairs: Pairs, k: int) -> Census | None:
    """A count that shows the first `k` of the ordered pairs to be right, if it misses none.

    It is `None` if these pairs leave no place at which a count can be trusted.
    """
    errors = pairs.errors + 4 * EPS * abs(target.sigma or 0)  # a distance is rounded too
    for radius in _radii(target.distances(pairs.values), errors, k):
        total = target.count_within(pencil, radius)
        if total is not None and Census(radius, total).missing(target, pairs) >= 0:
            return Census(radius, total)
    return None


def repeated(
    pencil: Pencil, target: Target, pairs: Pairs, k: int, radius: float, eps: float
) -> np.ndarray:
    """For each of the first `k` ordered pairs, whether another eigenvalue equals its own.

    Values are equal if the rounding of the entries, to `eps`, could explain their difference.
    The pairs hold every eigenvalue whose distance is below `radius`.
    """
    widths = widths_of(pairs, eps)
    distances = target.distances(pairs.values)
    flags = np.zeros(k, bool)
    for index, value in enumerate(pairs.values[:k]):
        equal = abs(pairs.values - value) <= np.maximum(widths, widths[index])
        if equal.sum() > 1:
            flags[index] = True
        elif distances[index] + widths[index] > radius:
            flags[index] = not _is_alone(pencil, value, widths[index])
    return flags


def widths_of(pairs: Pairs, eps: float) -> np.ndarray:
    """For each value, the distance within which another counts as equal to it."""
    return np.asarray(_APART * pairs.errors + eps * pairs.sizes)


def _radii(distances: np.ndarray, errors: np.ndarray, k: int) -> Iterator[float]:
    """Radii at which a count would settle the first `k` values, the best first."""
    gaps = np.diff(distances)
    # The index of each value that a clear gap parts from the one before it.
    starts = 1 + np.flatnonzero(gaps > _APART * np.maximum(errors[:-1], errors[1:]))
    later = starts[starts >= k] - 1  # the gaps that follow the k-th value
    if later.size:
        first_and_widest = {later[0], later[gaps[later].argmax()]}
        for gap in sorted(first_and_widest):
            for place in _PLACES_IN_A_GAP:
                yield float(distances[gap] + place * gaps[gap])
    if len(distances) == k:  # the next value is not known, but is unlikely to be this near
        yield float(distances[-1] + max(_BEYOND * abs(distances[-1]), 16 * _APART * errors[-1]))

    # The k-th value may have thousands of copies, as in a star graph, and they need not all be
    # found. It is enough that nothing is missing up to just before them.
    first = starts[starts < k].max(initial=0)
    room = gaps[first - 1] if first else np.inf
    for margin in 2 * errors[first] * MARGINS:
        if margin < room:
            yield float(distances[first] - margin)


def _is_alone(pencil: Pencil, value: float, width: float) -> bool:
    """Whether a count shows that no second eigenvalue is within `width` of this one."""
    for margin in width * MARGINS:
        total = count_between(pencil, value - margin, value + margin)
        if total is not None:
            return total == 1
    return False


def count_between(pencil: Pencil, low: float, high: float) -> int | None:
    """How many eigenvalues lie between two numbers, if the pivots can tell."""
    below_low = inertia.count_below(pencil, low)
    if below_low is None:
        return None
    below_high = inertia.count_below(pencil, high)
    if below_high is None:
        return None
    return below_high - below_low
