"""The test that a point must pass to be a fit's answer. It does not ask how the point was found."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import _criteria as criteria
from ._plateau import SIGNIFICANT, find_plateau
from ._problem import Problem

# A change of the residuals by this part of their scatter is of no interest to anyone.
_SLIGHT = 1e-3
_MAX_RIDGE_ENTRIES = 12


class Fault(NamedTuple):
    """Why a point is no answer, with the cure; and a vector that may be better to go on from."""

    message: str
    way_out: np.ndarray | None = None


class Candidate:
    """A point, with what a full Gauss-Newton step from it would do.

    Attributes:
        rounding: the length of the error that rounding makes in the residuals.
        slight: that of a change in the residuals which does not matter, but is no rounding error.
        is_saturated: for each entry, whether its slope is too weak or too local to mean anything.
        point: the point, with no slope for those entries.
        step: the full step from it.
    """

    def __init__(self, problem: Problem, vector: np.ndarray) -> None:
        self.problem = problem
        self.point = problem.point(vector)
        self.rounding = self._measure_rounding()
        self.slight = max(_SLIGHT * np.sqrt(self.point.share), 100 * self.rounding)
        self.is_saturated = np.array([self._is_saturated(entry) for entry in range(len(vector))])
        quadratic = self.point.quadratic.without(self.is_saturated)
        self.point = dataclasses.replace(self.point, quadratic=quadratic)
        self.step = quadratic.step(vector, problem.low, problem.high)

    def could_gain(self, shares: float) -> bool:
        """Whether the step would gain more than so many shares, and more than rounding."""
        return not criteria.gains_little(self.step.gain, self.point.share, self.rounding, shares)

    def fault(self, start: np.ndarray, ftol: float) -> Fault | None:
        """The test itself. `start` serves as one more place to compare the slopes with."""
        point = self.point
        if point.cost == 0:
            return None
        if not np.isfinite(point.cost):
            return Fault("the residuals are not finite. Give bounds that keep them so.")

        # A caller's `ftol`, which is a part of the whole cost, loosens the test up to one share.
        loosened = min(ftol * point.cost / point.share, 1) if point.share else 0
        if self.could_gain(max(criteria.ALLOWED_GAIN, loosened)) or self._runs_off():
            return self._describe_the_step()

        fault = self._fault_of_a_ridge(start)
        if fault:
            return fault
        if self._hides_a_gain() or self._cancels_its_digits():
            return Fault(
                f"the parameters act too nearly alike for {self.problem.model.coarsest} to part "
                "them. Measure x from the middle of its range, or use a wider dtype."
            )

        plateau = find_plateau(self.problem, point, start, self.slight)
        if plateau is None:
            return None
        names = ", ".join(repr(self.problem.names[entry]) for entry in plateau.entries[:5])
        return Fault(
            f"it is on a plateau, where the residuals have stopped depending on {names}. Give a "
            "start or bounds of the size that the data show, or freeze what they cannot tell.",
            plateau.way_out,
        )

    def _runs_off(self) -> bool:
        """Whether the small gain lies far away, down a valley that has no end in sight.

        Near a minimum the step is short, and changes the residuals about as the slopes say.
        """
        change = np.linalg.norm(self._change_on_moving_to(self.step.end))
        return not change <= 2 * np.sqrt(max(self.step.gain, 0)) + self.slight

    def _fault_of_a_ridge(self, start: np.ndarray) -> Fault | None:
        """The slopes are zero at a maximum or a saddle too, so each entry is moved a little.

        No descent leads to such a point, so a large fit tries the entries that have moved least.
        """
        point = self.point
        root = point.quadratic.axes.root
        unit_errors = np.linalg.norm(root, axis=1)
        noise = 2 * np.sqrt(point.cost) * self.rounding + self.rounding**2
        noticeable = point.share / 100 + 2 * self.step.gain + noise
        for entry in np.argsort(abs(point.vector - start) / unit_errors)[:_MAX_RIDGE_ENTRIES]:
            if not unit_errors[entry]:
                continue
            move = criteria.third_of_an_error(root, entry, np.asarray(point.share))
            for end in (point.vector + move, point.vector - move):
                end = self.problem.within_bounds(end)
                cost = self.problem.loss.cost(self.problem.probe(end, point.vector))
                if cost < point.cost - noticeable:
                    name = self.problem.names[entry]
                    return Fault(f"it is at a maximum along {name!r}. Give another start.", end)
        return None

    def _hides_a_gain(self) -> bool:
        """Whether a direction that is too weak to step along would gain more than noise can."""
        axes = self.point.quadratic.axes
        offsets = self.point.quadratic.offsets
        if not self.point.quadratic.norms.all():  # that is for the test of a plateau to judge
            return False
        is_blind = ~axes.is_seen
        gain = np.sum((offsets @ axes.left[: len(offsets), is_blind]) ** 2)
        # For a direction with no effect at all, the factorisation may pick out any one residual.
        squares = np.sort((self.point.root_weights * self.point.residuals) ** 2)[::-1]
        by_chance = squares[: is_blind.sum()].sum() + SIGNIFICANT * self.point.share
        return bool(gain > by_chance + self.rounding**2)

    def _cancels_its_digits(self) -> bool:
        """Whether huge terms cancel, so that their rounding would pass for an exact fit."""
        vector = self.point.vector
        quadratic = self.point.quadratic
        if self.rounding <= _SLIGHT * np.linalg.norm(quadratic.matrix @ vector):
            return False
        # The terms of a ratio, or of a unit vector, cancel too, but are no larger than the model.
        signal = self._change_on_moving_to(self.problem.within_bounds(np.zeros(len(vector))))
        return bool(self.rounding > _SLIGHT * np.linalg.norm(signal) > 0)

    def _describe_the_step(self) -> Fault:
        vector = self.point.vector
        move = self.step.end - vector
        name = self.problem.names[np.argmax(abs(move) * self.point.quadratic.norms)]
        if not np.isfinite(self.problem.cost(vector + 1e-6 * move)):
            return Fault(
                f"each step in {name!r} that would help gives NaN or infinity. Give bounds that "
                "keep the residuals finite."
            )
        return Fault(
            f"the cost still falls along {name!r}, but no step gains. A parameter may be running "
            "off, or two may have merged into one. Give a better start or bounds, or a model with "
            "fewer parameters."
        )

    def _measure_rounding(self) -> float:
        """From the sizes of the parameters' terms, and from a step too small to be curved.

        The step finds terms that no parameter has, such as a large fixed offset.
        """
        eps = self.problem.model.eps
        vector = self.point.vector
        quadratic = self.point.quadratic
        sizes = self.problem.sizes(vector)
        terms = criteria.size_of_terms(sizes, quadratic.norms)

        # Thousands of roundings, to show a coarser one, but at most a few standard errors.
        nudge = np.fmin(eps**0.75 * sizes, 3 * np.sqrt(self.point.share) / quadratic.norms)
        nudged = self.problem.within_bounds(vector + nudge)
        expected = np.linalg.norm(quadratic.matrix @ (nudged - vector))
        surprise = float(abs(np.linalg.norm(self._change_on_moving_to(nudged)) - expected))
        # A surprise that is small beside the step is curvature, and a huge one is a jump.
        is_rounding = expected / 4 <= surprise <= np.sqrt(eps) * terms
        return float(2 * max(eps * terms, surprise if is_rounding else 0))

    def _is_saturated(self, entry: int) -> bool:
        """Whether an entry fails to change the residuals slightly, as its slope says it would.

        The slope of `exp(-t / tau)` by a tiny `tau` is not zero, but no step can make use of it.
        """
        vector = self.point.vector
        norm = self.point.quadratic.norms[entry]
        if norm == 0:
            return False
        if self.slight <= _SLIGHT * abs(vector[entry]) * norm:  # a tiny part of its value is enough
            return False
        is_entry = np.arange(len(vector)) == entry
        for size in self._slight_sizes(entry):
            for end in (vector[entry] + size / norm, vector[entry] - size / norm):
                moved = self.problem.within_bounds(np.where(is_entry, end, vector))
                expected = norm * abs(moved[entry] - vector[entry])
                if expected / 2 < np.linalg.norm(self._change_on_moving_to(moved)) < 2 * expected:
                    return False
        return True

    def _slight_sizes(self, entry: int) -> Iterator[float]:
        """Lengths of change at which to try an entry. It is enough that it responds at one."""
        yield self.slight
        # `rounding` is only a bound. For a narrow line at 1e14 Hz it is far from slight.
        yield _SLIGHT * np.sqrt(self.point.share)
        # In a global fit, the entry's own data may be in far smaller units than the others.
        yield _SLIGHT * self._largest_residuals[entry]

    @functools.cached_property
    def _largest_residuals(self) -> np.ndarray:
        """For each entry, the largest of the residuals that depend on it."""
        sizes = abs(self.point.root_weights * self.point.residuals)
        slopes = self.problem.model.slopes(self.point.vector)
        return np.array([np.max(sizes, where=row != 0, initial=0) for row in slopes])

    def _change_on_moving_to(self, vector: np.ndarray) -> np.ndarray:
        """The change of the weighted residuals."""
        residuals = self.problem.probe(vector, self.point.vector)
        change: np.ndarray = (residuals - self.point.residuals) * self.point.root_weights
        return change
