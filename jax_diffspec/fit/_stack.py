"""A stack of fits of one problem, and all that is known of each at a point.

The test of an answer and the search for one are written for a stack. One fit is a stack of one.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ._differences import Flaw, fill_in_slopes
from ._losses import Loss
from ._problem import Problem, Source
from ._quadratic import Axes, Quadratic, Step, best_step, triangle_of
from ._rows import dots, joined, lengths

T = TypeVar("T")

# How far one move may scale an entry of a model that has a loop.
SAFE_FACTOR = 8


class Point(NamedTuple):
    """A vector for each fit, with its cost and the Gauss-Newton approximation around it.

    Attributes:
        vector: the coordinates of the parameters.
        residuals: the residuals there, with no weights.
        cost: chi-square, or the robust loss's sum.
        is_datum: for each residual, whether it is or could become other than zero.
        share: the mean square of the weighted residuals. Under a robust loss, an outlier adds no
            more to it than it pulls on the fit.
        root_weights: the root of the loss's weight for each residual, or one for them all.
        is_usable: whether the cost and the slopes are finite. If not, the quadratic is zero.
        flaw: a slope that is not finite, or that holds on one side only.
        quadratic: the cost after a step, to first order in the residuals.
    """

    vector: np.ndarray
    residuals: np.ndarray
    cost: np.ndarray
    is_datum: np.ndarray
    share: np.ndarray
    root_weights: np.ndarray
    is_usable: np.ndarray
    flaw: Flaw
    quadratic: Quadratic


class Stack:
    """Fits that differ in their data, starts and bounds. `stack[rows]` has some of them.

    Attributes:
        problem: that of any one of the fits. They all have its form, loss and precision.
        numbers: by which the source knows them.
    """

    def __init__(
        self, problem: Problem, source: Source, numbers: np.ndarray, start: np.ndarray
    ) -> None:
        self.problem = problem
        self.source = source
        self.numbers = numbers
        self.start = start
        self.low = np.broadcast_to(problem.low, start.shape)
        self.high = np.broadcast_to(problem.high, start.shape)
        self.eps = problem.model.eps
        self._latest: dict[Any, Point] = {}  # a run of SciPy begins where the last one ended

    @classmethod
    def of_one(cls, problem: Problem) -> Stack:
        return cls(problem, problem.model, np.zeros(1, int), problem.start[None])

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Any) -> Stack:
        rows = np.arange(len(self))[rows]
        chosen = self.bounded(self.low.take(rows, 0), self.high.take(rows, 0))
        chosen.numbers = self.numbers[rows]
        chosen.start = self.start.take(rows, 0)
        return chosen

    def bounded(self, low: np.ndarray, high: np.ndarray) -> Stack:
        """The same fits within other bounds."""
        narrower = copy.copy(self)
        narrower.low = low
        narrower.high = high
        return narrower

    def measured_from(self, vectors: np.ndarray) -> tuple[Stack, np.ndarray]:
        """The same fit and point, with the origin of each tangent space moved there."""
        (vector,) = vectors  # each origin has a model of its own, so such fits go one at a time
        problem = self.problem.starting_at(vector)
        return Stack(problem, problem.model, self.numbers, self.start), problem.start[None]

    def within_bounds(self, vectors: np.ndarray) -> np.ndarray:
        return self.problem.model.rounded(np.minimum(np.maximum(vectors, self.low), self.high))

    def step(self, quadratic: Quadratic, vectors: np.ndarray, axes: Axes | None = None) -> Step:
        axes = axes or quadratic.axes(self.eps)
        return best_step(quadratic, axes, vectors, (self.low, self.high), self.eps)

    def lands_on_a_bound(self, vectors: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether the move from each vector to its end takes some entry onto a bound."""
        is_on_one = (ends == self.low) | (ends == self.high)
        return np.asarray(np.any(is_on_one & (ends != vectors), axis=1))

    def reach(self, origin: np.ndarray) -> np.ndarray:
        """How large each entry may safely become in one move, if the model has a loop."""
        sizes = np.maximum(abs(origin), abs(self.start))
        return np.where(sizes > 0, SAFE_FACTOR * sizes, np.inf)

    def in_pieces(self, function: Callable[[slice], T]) -> T:
        """Joins the results for one piece of the stack after another. That bounds the memory."""
        size = self.source.rows_at_once
        return joined([function(slice(n, n + size)) for n in range(0, len(self) or 1, size)])

    def probe(
        self,
        vectors: np.ndarray,
        measure: Callable[[slice, np.ndarray], T],
        origin: np.ndarray | None = None,
    ) -> T:
        """`measure(piece, residuals)` for the residuals at these vectors.

        After a move from an `origin` that no trust region limits, they are NaN if it is not safe.
        An ODE solver may never return from a rate that is a million times too large.
        """
        is_safe = np.ones(len(self), bool)
        if origin is not None and self.problem.model.may_loop:
            is_safe = np.all(abs(vectors) <= self.reach(origin), axis=1)
            vectors = np.where(is_safe[:, None], vectors, origin)

        def measured(piece: slice) -> T:
            if not is_safe[piece].any():
                shape = len(is_safe[piece]), self.problem.model.size
                return measure(piece, np.full(shape, np.nan))
            residuals = self.source.results(self.numbers[piece], vectors[piece])
            if not is_safe[piece].all():
                residuals = np.where(is_safe[piece, None], residuals, np.nan)
            return measure(piece, residuals)

        return self.in_pieces(measured)

    def residuals(self, vectors: np.ndarray, origin: np.ndarray | None = None) -> np.ndarray:
        return self.probe(vectors, lambda _, residuals: residuals, origin)

    def cost(self, vectors: np.ndarray, origin: np.ndarray | None = None) -> np.ndarray:
        cost: np.ndarray = self.probe(vectors, lambda _, r: self.problem.loss.cost(r), origin)
        return cost

    def point(self, vectors: np.ndarray, loss: Loss | None = None, is_trial: bool = False) -> Point:
        """Evaluates the residuals and their Jacobian, under this loss or the problem's own.

        A trial is never an answer, so differences on one side are enough for it.
        """
        options = loss or self.problem.loss, is_trial
        if len(self) != 1:
            return self.in_pieces(lambda piece: self[piece]._evaluate(vectors[piece], *options))
        key = int(self.numbers[0]), vectors.tobytes(), options
        if key not in self._latest:
            self._latest.clear()
            self._latest[key] = self._evaluate(vectors.copy(), *options)
        return self._latest[key]

    def _evaluate(self, vectors: np.ndarray, loss: Loss, is_trial: bool) -> Point:
        problem = self.problem
        residuals, slopes = self.source.results_and_slopes(self.numbers, vectors)
        flaw = fill_in_slopes(
            lambda rows, moved: self[rows].residuals(moved),
            vectors,
            residuals,
            slopes,
            (problem.low, problem.high),
            self.eps,
            checks_both_sides=not is_trial,
        )

        is_datum = residuals != 0
        if not is_datum.all():
            is_datum |= (slopes != 0).any(axis=1)
        cost = loss.cost(residuals)
        roots, weighted, squares = np.ones((len(self), 1)), residuals, cost
        if loss.is_robust:
            roots = np.sqrt(loss.weights(residuals))
            slopes *= roots[:, None]
            weighted = roots * residuals
            squares = dots(roots * weighted, roots * weighted)
        share = squares / np.maximum(is_datum.sum(axis=1), 1)

        norms = lengths(slopes)
        is_usable = np.isfinite(cost) & np.isfinite(norms + vectors).all(axis=1)
        if not is_usable.all():
            for row in np.flatnonzero(~is_usable & np.isfinite(cost) & (flaw.entry < 0)):
                entry = np.argmin(np.isfinite(norms[row]))  # it is too large to square
                worst = np.argmax(abs(slopes[row, entry]))
                flaw.entry[row], flaw.result[row] = entry, worst
                flaw.slope[row] = slopes[row, entry, worst]
            slopes[~is_usable] = norms[~is_usable] = 0
            weighted = np.where(is_usable[:, None], weighted, 0)
        matrix, offsets = triangle_of(slopes, weighted, norms)
        gauge = np.zeros((len(self), 0, len(problem.start)))
        if len(problem.idle_buffers):
            idle = self.source.idle_directions(problem, self.numbers, vectors)
            gauge = problem.gauge(idle, norms)
        quadratic = Quadratic(matrix, offsets, gauge, norms)
        return Point(vectors, residuals, cost, is_datum, share, roots, is_usable, flaw, quadratic)

    def describe_flaw(self, point: Point, row: int) -> str:
        entry, result, slope = (field[row] for field in point.flaw)
        if np.isnan(slope):
            cause = (
                "and differences on its two sides do not agree. The model may have no slope there, "
                "as on a kink or at a repeated eigenvalue"
            )
        elif np.isinf(slope):
            cause = "as that of a root at zero is"
        else:
            cause = "which is too large to square"
        return (
            f"the derivative of {self.problem.model.name_of(int(result))} by "
            f"{self.problem.names[entry]!r} is {slope}, {cause}. Leave that point out of the "
            "data, or keep away from it with another start or with bounds."
        )
