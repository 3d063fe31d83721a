"""The test that a point must pass to be a fit's answer. It does not ask how the point was found."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from ._plateau import find_plateau
from ._problem import Problem

# A step may gain at most this part of one residual's share of the cost. A smooth minimum is found
# far more closely. The margin is for a kink, as of `abs` or `interp`, where no slope is zero.
ALLOWED_GAIN = 0.05
# A change of the residuals by this part of their scatter is of no interest to anyone.
_SLIGHT = 1e-3


class Fault(NamedTuple):
    """Why a point is no answer, with the cure; and a vector that may be better to go on from."""

    message: str
    way_out: np.ndarray | None = None


class Candidate:
    """A point, with what a full Gauss-Newton step from it would do.

    Attributes:
        rounding: the length of the error that rounding makes in the residuals.
        is_saturated: for each entry, whether its slope is too weak or too local to mean anything.
        point: the point, with no slope for those entries.
        step: the full step from it.
    """

    def __init__(self, problem: Problem, vector: np.ndarray) -> None:
        self.problem = problem
        self.point = problem.point(vector)
        self.rounding = self._measure_rounding()
        self._slight = max(_SLIGHT * np.sqrt(self.point.share), 100 * self.rounding)
        self.is_saturated = np.array([self._is_saturated(entry) for entry in range(len(vector))])
        quadratic = self.point.quadratic.without(self.is_saturated)
        self.point = dataclasses.replace(self.point, quadratic=quadratic)
        self.step = quadratic.step(vector, problem.low, problem.high)

    def could_gain(self, part: float) -> bool:
        """Whether the step would gain more than this part of a share, and more than rounding."""
        return not self.step.gain <= part * self.point.share + self.rounding**2

    def fault(self, start: np.ndarray, ftol: float) -> Fault | None:
        """The test itself. `start` serves as one more place to compare the slopes with."""
        point = self.point
        if point.cost == 0:
            return None
        if not np.isfinite(point.cost):
            return Fault("the residuals are not finite. Give bounds that keep them so.")

        loosened = min(ftol * point.cost / point.share, 1) if point.share else 0
        if self.could_gain(max(ALLOWED_GAIN, loosened)) or self._runs_off():
            return self._describe_the_step()

        plateau = find_plateau(self.problem, point, start, self._slight)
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
        return not change <= 2 * np.sqrt(max(self.step.gain, 0)) + self._slight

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
            f"the cost still falls along {name!r}, which may be running off or standing at a "
            "jump. Give a better start or bounds, or a model with fewer parameters."
        )

    def _measure_rounding(self) -> float:
        """From the sizes of the parameters' terms, and from a step too small to be curved.

        The step finds terms that no parameter has, such as a large fixed offset.
        """
        eps = self.problem.model.eps
        vector, quadratic = self.point.vector, self.point.quadratic
        sizes = self.problem.sizes(vector)
        terms = np.linalg.norm(sizes * quadratic.norms)

        nudged = self.problem.within_bounds(vector + eps**0.75 * sizes)
        expected = np.linalg.norm(quadratic.matrix @ (nudged - vector))
        surprise = float(abs(np.linalg.norm(self._change_on_moving_to(nudged)) - expected))
        if not surprise <= np.sqrt(eps) * terms:  # that is a jump in the model
            surprise = 0
        return float(2 * max(eps * terms, surprise))

    def _is_saturated(self, entry: int) -> bool:
        """Whether an entry fails to change the residuals slightly, as its slope says it would.

        The slope of `exp(-t / tau)` by a tiny `tau` is not zero, but no step can make use of it.
        """
        vector, norm = self.point.vector, self.point.quadratic.norms[entry]
        if norm == 0 or self.point.cost == 0:
            return False
        distance = self._slight / norm
        if distance <= _SLIGHT * abs(vector[entry]):
            return False
        is_entry = np.arange(len(vector)) == entry
        for end in (vector[entry] + distance, vector[entry] - distance):
            moved = self.problem.within_bounds(np.where(is_entry, end, vector))
            expected = norm * abs(moved[entry] - vector[entry])
            if expected / 2 < np.linalg.norm(self._change_on_moving_to(moved)) < 2 * expected:
                return False
        return True

    def _change_on_moving_to(self, vector: np.ndarray) -> np.ndarray:
        change: np.ndarray = self.problem.model(vector) - self.point.residuals
        return change * self.point.weights  # type: ignore[no-any-return]
