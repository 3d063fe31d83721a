"""A point for each fit of a stack, with what the test and the search both need to know of it."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._rows import lengths, rows_of, times, with_rows
from ._stack import Stack

# A change of the residuals by this part of their scatter is of no interest to anyone.
SLIGHT = 1e-3
_FIELDS = ("point", "known_rounding", "rounding", "slight", "is_saturated", "axes", "step")


class Candidate:
    """Points, with what a full Gauss-Newton step from each would do. `candidate[rows]` has some.

    Attributes:
        rounding: the length of the error that rounding makes in the residuals.
        known_rounding: the part of it that the sizes of the parameters account for.
        slight: the length of a change in the residuals which does not matter, but is no rounding.
        is_saturated: for each entry, whether its slope is too weak or too local to mean anything.
        point: the point, with no slope for those entries.
        step: the full step from it.
    """

    def __init__(self, stack: Stack, vectors: np.ndarray) -> None:
        self.stack = stack
        self.point = stack.point(vectors)
        self.known_rounding, is_smooth = self._measure_rounding()
        self.rounding = np.maximum(self.known_rounding, self._rounding_at_zero())
        self.slight = np.maximum(SLIGHT * np.sqrt(self.point.share), 100 * self.rounding)
        self.is_saturated = self._find_saturated(is_smooth)
        quadratic = self.point.quadratic.without(self.is_saturated)
        self.point = self.point._replace(quadratic=quadratic)
        self.axes = quadratic.axes(stack.eps)
        self.step = stack.step(quadratic, vectors, self.axes)

    def __len__(self) -> int:
        return len(self.stack)

    def __getitem__(self, is_chosen: np.ndarray) -> Candidate:
        if is_chosen.all():
            return self
        rows = np.flatnonzero(is_chosen)
        return self._holding(self.stack[rows], rows_of(self._arrays(), rows))

    def with_rows(self, rows: np.ndarray, others: Candidate) -> Candidate:
        return self._holding(self.stack, with_rows(self._arrays(), rows, others._arrays()))

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def _holding(self, stack: Stack, arrays: dict[str, Any]) -> Candidate:
        candidate = copy.copy(self)
        vars(candidate).update(arrays, stack=stack)
        return candidate

    def could_gain(self, shares: Any) -> np.ndarray:
        """Whether the step would gain more than so many shares, and more than rounding."""
        is_little: np.ndarray = self.step.gain <= shares * self.point.share + self.rounding**2
        return ~is_little

    def distance_to(self, rows: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """The length by which the weighted residuals change, if these fits move to the vectors."""
        point = self.point

        def distance(piece: slice, residuals: np.ndarray) -> np.ndarray:
            change = point.residuals.take(rows[piece], 0)
            change -= residuals
            if self.stack.problem.loss.is_robust:
                change *= point.root_weights[rows[piece]]
            return lengths(change)

        return self.stack[rows].probe(vectors, distance, point.vector[rows])

    def moved(self, rows: np.ndarray, entries: Any, steps: np.ndarray) -> np.ndarray:
        """The vectors of these fits, each with one entry moved as far as the bounds allow."""
        vectors = self.point.vector[rows]
        vectors[np.arange(len(rows)), entries] += np.where(np.isfinite(steps), steps, 0)
        return self.stack[rows].within_bounds(vectors)

    def changes_along(self, rows: np.ndarray, entries: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """The unweighted change of the residuals on such moves. `steps` may have more axes."""
        rows, entries = (np.broadcast_to(x, steps.shape).ravel() for x in (rows, entries))
        moved = self.moved(rows, entries, steps.ravel())
        after = self.stack[rows].residuals(moved, self.point.vector[rows])
        changes: np.ndarray = after - self.point.residuals[rows]
        return changes.reshape((*steps.shape, after.shape[1]))

    def _measure_rounding(self) -> tuple[np.ndarray, np.ndarray]:
        """From the sizes of the parameters' terms, and from a step too small to be curved.

        The step finds terms that no parameter has, such as a large fixed offset. The second result
        is whether the residuals followed their slopes over it.
        """
        eps = self.stack.eps
        vector = self.point.vector
        quadratic = self.point.quadratic
        sizes = self.stack.problem.sizes(vector)
        terms = lengths(sizes * quadratic.norms)

        # Thousands of roundings, to show a coarser one, but at most a few standard errors.
        nudge = np.fmin(eps**0.75 * sizes, 3 * np.sqrt(self.point.share)[:, None] / quadratic.norms)
        nudged = self.stack.within_bounds(vector + nudge)
        expected = lengths(times(quadratic.matrix, nudged - vector))
        surprise = abs(self.distance_to(np.arange(len(self)), nudged) - expected)
        # A surprise that is small beside the step is curvature, and a huge one is a jump.
        is_rounding = (expected / 4 <= surprise) & (surprise <= np.sqrt(eps) * terms)
        rounding = 2 * np.maximum(eps * terms, np.where(is_rounding, surprise, 0))
        return rounding, surprise <= 100 * eps * terms

    def _rounding_at_zero(self) -> np.ndarray:
        """An entry that ends at zero, as `d` in `1 + d` can, shows nothing of its term's size.

        The residuals are all rounding if they do not follow its slope over a part of their own
        length, though they do so in both directions over a million times that.
        """
        point = self.point
        norms = point.quadratic.norms
        reach = np.sqrt(point.cost)[:, None] / norms
        tiny = 100 * self.stack.eps * np.maximum(abs(self.stack.start), 1)
        rows, entries = np.nonzero((abs(point.vector) <= tiny) & (reach > 0) & (reach <= tiny))
        rounding = np.zeros(len(self))
        if not len(rows):
            return rounding

        def miss(part: float) -> np.ndarray:
            moved = self.moved(rows, entries, part * reach[rows, entries])
            expected = lengths((moved - point.vector[rows]) * norms[rows])
            return np.asarray(abs(self.distance_to(rows, moved) / expected - 1))

        long = self.stack.eps**-0.4
        rows = rows[(miss(1 / 4) > 1 / 4) & (np.fmax(miss(long), miss(-long)) < 100 / long)]
        rounding[rows] = np.sqrt(point.cost[rows])
        return rounding

    def _find_saturated(self, is_smooth: np.ndarray) -> np.ndarray:
        """The entries that fail to change the residuals slightly, as their slopes say they would.

        The slope of `exp(-t / tau)` by a tiny `tau` is not zero, but no step can make use of it.
        """
        vector = self.point.vector
        norms = self.point.quadratic.norms
        # An entry is in no doubt if a tiny part of its value is enough. But far out, rounding makes
        # stairs of `1 - exp(-t / tau)`, which its slope does not show.
        is_sure = (self.slight[:, None] <= SLIGHT * abs(vector) * norms) & is_smooth[:, None]
        is_saturated: np.ndarray = (norms > 0) & ~is_sure
        tried = np.full(vector.shape, np.inf)
        for sizes in self._slight_sizes(is_saturated):
            is_new = sizes < tried / 2
            tried = np.where(is_new, sizes, tried)
            for sign in (1, -1):
                rows, entries = np.nonzero(is_saturated & is_new)
                if not len(rows):
                    break
                moved = self.moved(rows, entries, sign * (sizes / norms)[rows, entries])
                expected = lengths((moved - vector[rows]) * norms[rows])
                distance = self.distance_to(rows, moved)
                is_saturated[rows, entries] = ~(
                    (expected / 2 < distance) & (distance < 2 * expected)
                )
            if not is_saturated.any():
                break
        return is_saturated

    def _slight_sizes(self, is_in_doubt: np.ndarray) -> Iterator[np.ndarray]:
        """Lengths of change at which to try an entry. It is enough that it responds at one."""
        point = self.point
        yield self.slight[:, None]
        # `rounding` is only a bound. For a narrow line at 1e14 Hz it is far from slight.
        yield SLIGHT * np.sqrt(point.share)[:, None]

        # In a global fit, the entry's own data may be in far smaller units than the others.
        rows = np.flatnonzero(is_in_doubt.any(axis=1))

        def largest_that_depends_on_each(piece: slice) -> np.ndarray:
            own = rows[piece]
            _, slopes = self.stack.source.results_and_slopes(
                self.stack.numbers[own], point.vector[own]
            )
            sizes = abs(point.root_weights[own] * point.residuals[own])
            return np.stack([(sizes * (x != 0)).max(axis=1) for x in slopes.swapaxes(0, 1)], 1)

        largest = np.zeros(is_in_doubt.shape)
        largest[rows] = self.stack[rows].in_pieces(largest_that_depends_on_each)
        yield SLIGHT * largest
