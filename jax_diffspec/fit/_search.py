"""Running a solver on a stack of fits, until each has a point that passes the test of a minimum.

A *stack* is some fits of one problem, and the test is `find_faults`. A fit that fails it starts
again in another *way*. Way 0 starts from the user's values. Way 1 first solves for the entries in
which the residuals are linear. Way 2, which only one fit by itself has, takes SciPy's steps in
other units. A fit that ends a way stuck on a kink is run on each side of it. A fit with no way left
has no answer.

A fit's path depends on its own numbers alone, whichever others are in the stack.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from ._answer import ALLOWED_GAIN, find_faults
from ._candidate import Candidate
from ._kinks import sides_of_kinks
from ._losses import Loss
from ._reach import run_within_reach
from ._rows import lengths
from ._stack import Stack

_MAX_REWEIGHTINGS = 30


class Solver(Protocol):
    """What moves the fits, and how much effort it is worth. Only `ftol` changes the test.

    Attributes:
        runs: for each way from the start, how many runs it may make.
        max_full_steps: how many Gauss-Newton steps may follow a run.
        gains_by_restarting: whether a run from where it stopped may get further.
        worth_a_run: the least gain, in shares, for which it is run again.
        worth_a_step: the same for such a step.
        is_thorough: whether the best way off a plateau is worth many more trials than any way.
        ftol: the caller's tolerance.
        stopped: why the caller's options allow no further run, with the cure; or `None`.
    """

    runs: tuple[int, ...]
    max_full_steps: int
    gains_by_restarting: bool
    worth_a_run: float
    worth_a_step: float
    is_thorough: bool
    ftol: float
    stopped: str | None

    def run(self, stack: Stack, vectors: np.ndarray, way: int) -> np.ndarray:
        """The vectors at which it stops. It may take another path on another way."""


class ConvergenceError(RuntimeError):
    """No point that the solver reached is a minimum.

    Attributes:
        params: the lowest of those points, from which another fit can go on.

    Examples:
        >>> from jax_diffspec.fit import ConvergenceError, least_squares
        >>> jax.config.update("jax_enable_x64", True)
        >>> try:
        ...     least_squares(lambda p: jnp.exp(p["x"]) - 2, {"x": 9.0}, max_nfev=2)
        ... except ConvergenceError as error:
        ...     print(error.params["x"] < 9)
        True
    """

    def __init__(self, message: str, params: Any = None) -> None:
        super().__init__(message)
        self.params = params


class Search:
    """The search for all the fits of a stack. The attributes tell of those that get no answer.

    Attributes:
        is_open: for each fit, whether it has no answer yet.
        is_void: whether it has nothing to fit: its residuals are not finite, or are all masked.
        messages: why the lowest point that it reached is no answer.
    """

    def __init__(self, stack: Stack, solver: Solver) -> None:
        self._stack = stack
        self._solver = solver
        self.is_open = np.ones(len(stack), bool)
        self.is_void = np.zeros(len(stack), bool)
        self.messages = np.full(len(stack), "", object)
        self._lowest_costs = np.full(len(stack), np.inf)
        self._lowest = stack.start.copy()
        self._problems = np.full(len(stack), stack.problem, object)

    def answers(self) -> Iterator[Candidate]:
        """For each fit, the first point that passes the test, on any way from its start."""
        for way in range(len(self._solver.runs)):
            stack = self._stack[self.is_open & ~self.is_void]
            if not len(stack) or self._solver.stopped:
                return
            vectors = stack.start
            if way == 1:
                solved = _with_linear_entries_solved(stack)
                is_lower = stack.cost(solved) < stack.cost(stack.start)
                vectors = np.where(is_lower[:, None], solved, vectors)
                has_another_way = way + 1 < len(self._solver.runs)
                if has_another_way:  # that one serves the fits which this does not help
                    stack, vectors = stack[is_lower], vectors[is_lower]
            yield from map(self._closed, self._run_on(stack, vectors, way))

    def error(self, row: int) -> ConvergenceError:
        return ConvergenceError(
            f"the fit did not converge: {self._solver.stopped or self.messages[row]} The lowest "
            "point that it reached is this error's params.",
            self._problems[row].unravel(self._lowest[row]),
        )

    def _closed(self, answer: Candidate) -> Candidate:
        self.is_open[self._rows_of(answer.stack)] = False
        return answer

    def _rows_of(self, stack: Stack) -> np.ndarray:
        return np.searchsorted(self._stack.numbers, stack.numbers)

    def _run_on(
        self, stack: Stack, vectors: np.ndarray, way: int, is_beside_a_kink: bool = False
    ) -> Iterator[Candidate]:
        """Runs the solver again from where it stopped, for as long as the cost falls.

        A fit leaves the stack when it has an answer, has stopped gaining, runs off, or has no run
        left. `tested` is the part of `reached` that does not wait for another run.
        """
        solver = self._solver
        run = functools.partial(solver.run, way=way)
        earlier_cost = np.full(len(stack), np.inf)
        for runs_left in reversed(range(solver.runs[way])):
            if not len(stack):
                return
            ends, runs_off = run_within_reach(run, stack, vectors)
            reached = Candidate(stack, _with_exact_zeros(stack, ends))
            if not solver.stopped:
                reached = _after_full_steps(reached, solver)
            if stack.problem.has_tangent_space:
                reached = Candidate(*stack.measured_from(reached.point.vector))

            point = reached.point
            goes_on = point.cost < earlier_cost - solver.worth_a_run * point.share
            goes_on &= point.is_usable & ~runs_off & bool(runs_left and not solver.stopped)
            # The test is dear, so it waits while a fit still gains and could gain more.
            waits = goes_on & reached.could_gain(solver.worth_a_run) & solver.gains_by_restarting
            is_tested = ~waits
            tested = reached[is_tested]
            faults = find_faults(tested, solver.ftol, solver.is_thorough)
            is_answer = faults.is_answer
            if not is_beside_a_kink and not is_answer.all():
                self._keep(tested[~is_answer], faults.message[~is_answer])
            if is_answer.any():
                yield tested[is_answer]

            goes_on[is_tested] &= ~is_answer
            vectors = point.vector.copy()
            vectors[is_tested] = faults.way_out
            goes_on &= (vectors != point.vector).any(axis=1) | solver.gains_by_restarting
            if not is_beside_a_kink:
                yield from self._beside_kinks(tested[~is_answer & ~goes_on[is_tested]])
            stack, vectors = reached.stack[goes_on], vectors[goes_on]
            earlier_cost = point.cost[goes_on]

    def _keep(self, failed: Candidate, messages: np.ndarray) -> None:
        point = failed.point
        rows = self._rows_of(failed.stack)
        is_first = self.messages[rows] == ""
        is_void = ~np.isfinite(point.cost + point.vector.sum(axis=1)) | ~point.is_datum.any(axis=1)
        self.is_void[rows] |= is_first & is_void

        is_lower = is_first | (point.cost < self._lowest_costs[rows])
        rows = rows[is_lower]
        self.messages[rows] = messages[is_lower]
        self._lowest_costs[rows] = point.cost[is_lower]
        self._lowest[rows] = point.vector[is_lower]
        self._problems[rows] = failed.stack.problem

    def _beside_kinks(self, stuck: Candidate) -> Iterator[Candidate]:
        """If a fit is stuck on a kink, and each side of it has an answer, the lower of the two."""
        stuck = stuck[~self.is_void[self._rows_of(stuck.stack)]]
        # The coordinates of a tangent space, and so the bounds, change with each run.
        if not len(stuck) or self._solver.stopped or stuck.stack.problem.has_tangent_space:
            return
        is_on_a_kink, (below, above) = sides_of_kinks(stuck)
        stuck = stuck[is_on_a_kink]
        cost_below, end_below = self._answer_on_a_side(stuck, below, np.ones(len(stuck), bool))
        cost_above, end_above = self._answer_on_a_side(stuck, above, np.isfinite(cost_below))
        # A side with no answer has a cost of NaN, which makes both comparisons false.
        for side, ends, is_lower in (
            (below, end_below, cost_below <= cost_above),
            (above, end_above, cost_above < cost_below),
        ):
            if is_lower.any():
                yield Candidate(side[is_lower], ends[is_lower])

    def _answer_on_a_side(
        self, stuck: Candidate, side: Stack, is_asked: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The cost and the vector of each fit's answer there. With no answer, the cost is NaN."""
        costs = np.full(len(side), np.nan)
        ends = side.within_bounds(stuck.point.vector)
        is_asked = is_asked & np.isfinite(side.cost(ends)) & (not self._solver.stopped)
        for answer in self._run_on(side[is_asked], ends[is_asked], 0, is_beside_a_kink=True):
            rows = np.searchsorted(side.numbers, answer.stack.numbers)
            vector = answer.point.vector
            # Each side ends at a bound of our own, just short of the kink. An answer on that bound
            # stands for the kink itself only if the distance there hardly moves the residuals.
            is_on_the_new_bound = (side.low != stuck.stack.low)[rows] & (vector == side.low[rows])
            is_on_the_new_bound |= (side.high != stuck.stack.high)[rows] & (
                vector == side.high[rows]
            )
            gaps = abs(vector - stuck.point.vector[rows]) * answer.point.quadratic.norms
            is_near = np.all(gaps * is_on_the_new_bound <= 10 * answer.slight[:, None], axis=1)
            # Where the data do not see some direction, our bound could hide a parameter's run-off.
            is_sound = is_near & answer.axes.is_seen.all(axis=1)
            costs[rows] = np.where(is_sound, answer.point.cost, np.nan)
            ends[rows] = vector
        return costs, ends


def _with_linear_entries_solved(stack: Stack) -> np.ndarray:
    """The starts, with the best values for the entries in which the residuals are linear.

    An amplitude that starts a million times too small would push the other entries far away.
    """
    start = stack.start
    plain = stack.point(start, Loss())
    is_linear = np.zeros(start.shape, bool)
    for entry, norms in enumerate(plain.quadratic.norms.T):
        moved = start.copy()
        moved[:, entry] += np.where(norms > 0, np.sqrt(plain.cost) / norms, 0)
        moved = stack.within_bounds(moved)
        expected = norms * abs(moved - start)[:, entry]
        full, half = (stack.residuals(x) - plain.residuals for x in (moved, (start + moved) / 2))
        # Linear residuals move twice as far for twice the step, and as far as their slope says.
        surprise = np.maximum(lengths(full - 2 * half), abs(lengths(full) - expected))
        is_linear[:, entry] = (norms > 0) & (surprise <= 1e-3 * expected)

    vectors = start
    point = stack.point(start) if stack.problem.loss.is_robust else plain
    for _ in range(_MAX_REWEIGHTINGS if stack.problem.loss.is_robust else 1):
        end = stack.step(point.quadratic.without(~is_linear), vectors).end
        end = stack.within_bounds(np.where(is_linear, end, start))
        point = stack.point(end)
        vectors = np.where(point.is_usable[:, None], end, vectors)  # a run needs finite slopes
    return vectors


def _with_exact_zeros(stack: Stack, vectors: np.ndarray) -> np.ndarray:
    """On data that are all zero, a solver only ever nears the exact fit. This goes all the way."""
    has_vanished = abs(vectors) < stack.eps * np.where(stack.start != 0, abs(stack.start), 1)
    rows = np.flatnonzero((has_vanished & (vectors != 0)).any(axis=1))
    zeroed = stack[rows].within_bounds(np.where(has_vanished[rows], 0, vectors[rows]))
    is_exact = stack[rows].probe(zeroed, lambda _, residuals: ~residuals.any(axis=1))
    vectors = vectors.copy()
    vectors[rows[is_exact]] = zeroed[is_exact]
    return vectors


def _after_full_steps(candidate: Candidate, solver: Solver) -> Candidate:
    """Takes Gauss-Newton steps for as long as each leaves less to gain.

    SciPy stays inside the bounds, and any solver stops where rounding hides the change of the cost.
    These steps land on a bound, and go by the slopes, which rounding blurs far less.
    """
    moving, rows = candidate, np.arange(len(candidate))
    for _ in range(solver.max_full_steps):
        stack, point = moving.stack, moving.point
        end = _end_of_the_step(moving)
        lands = stack.lands_on_a_bound(point.vector, end)
        steps = np.flatnonzero(lands | (moving.step.gain > solver.worth_a_step * point.share))
        highest_cost = ALLOWED_GAIN * point.share + (np.sqrt(point.cost) + moving.rounding) ** 2
        steps = steps[stack[steps].cost(end[steps], point.vector[steps]) <= highest_cost[steps]]
        if not len(steps):
            break
        after = Candidate(stack[steps], _with_exact_zeros(stack[steps], end[steps]))
        is_better = after.step.gain < moving.step.gain[steps]
        is_better |= lands[steps] & ~after.could_gain(solver.worth_a_run)
        is_better &= after.point.is_usable
        if not is_better.any():
            break
        moving, rows = after[is_better], rows[steps[is_better]]
        candidate = candidate.with_rows(rows, moving)
    return candidate


def _end_of_the_step(candidate: Candidate) -> np.ndarray:
    """An entry that only rounding keeps from a bound, as in an exact fit, ends on it."""
    stack, end = candidate.stack, candidate.step.end
    norms = candidate.point.quadratic.norms
    for bound in (stack.low, stack.high):
        is_close = abs(end - bound) * norms <= candidate.rounding[:, None]
        end = np.where((norms > 0) & is_close, bound, end)
    return stack.within_bounds(end)
