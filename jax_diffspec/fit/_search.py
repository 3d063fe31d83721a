"""Running the solver until a point passes the test of an answer, or no way is left."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._answer import Candidate, Fault
from ._criteria import ALLOWED_GAIN, WORTH_GOING_ON
from ._kinks import sides_of_a_kink
from ._problem import Problem, SlopeError
from ._solver import Solver

_MAX_RUNS = 6  # for each way from the start
_MAX_FULL_STEPS = 30
_WORTH_A_STEP = 1e-14  # the least gain of a full step, in shares of the cost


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


def search(problem: Problem, solver: Solver) -> Candidate:
    """The first point that passes the test, on any of three ways from the start."""
    failures: list[tuple[Candidate, Fault]] = []
    for first, by_slopes in _ways(problem):
        answer = _run_on(problem, first, solver, by_slopes, failures)
        if answer is None and not solver.stopped:
            answer = _beside_a_kink(failures[-1][0], solver)
        if answer is not None:
            return answer
        if solver.stopped:
            break
    lowest, fault = min(failures, key=lambda failure: failure[0].point.cost)
    raise ConvergenceError(
        f"the fit did not converge: {solver.stopped or fault.message} The lowest point that it "
        "reached is this error's params.",
        lowest.problem.unravel(lowest.point.vector),
    )


def _beside_a_kink(stuck: Candidate, solver: Solver) -> Candidate | None:
    """If the solver is stuck on a kink, and each side of it has an answer, the lower of the two."""
    # The gap between the sides adds to the error, so it clears rounding by less than `slight` does.
    gap = max(1e-3 * np.sqrt(stuck.point.share), 4 * stuck.rounding)
    answers = []
    if stuck.problem.has_tangent_space:  # its coordinates, and so the bounds, change with each run
        return None
    for side in sides_of_a_kink(stuck.problem, stuck.point, gap):
        vector = side.within_bounds(stuck.point.vector)
        if solver.stopped or not np.isfinite(side.cost(vector)):
            return None
        try:
            answer = _run_on(side, vector, solver, False, [])
        except SlopeError:
            return None
        # With a blind direction, the made-up bound could hide that a parameter has run off.
        if answer is None or not answer.point.quadratic.axes.is_seen.all():
            return None
        # The gap between the sides was slight where the solver stuck. It must be so here too.
        is_on_the_new_bound = (side.low != stuck.problem.low) & (answer.point.vector == side.low)
        is_on_the_new_bound |= (side.high != stuck.problem.high) & (
            answer.point.vector == side.high
        )
        gaps = abs(answer.point.vector - stuck.point.vector) * answer.point.quadratic.norms
        if np.any(gaps[is_on_the_new_bound] > 10 * answer.slight):
            return None
        answers.append(answer)
    return min(answers, key=lambda answer: answer.point.cost, default=None)


def _ways(problem: Problem) -> Iterator[tuple[np.ndarray, bool]]:
    """Where the first run begins, and whether the solver scales the entries by their slopes."""
    yield problem.start, False
    amplitudes_solved = _with_linear_entries_solved(problem)
    if problem.cost(amplitudes_solved) < problem.cost(problem.start):
        yield amplitudes_solved, False
    yield problem.start, True


def _with_linear_entries_solved(problem: Problem) -> np.ndarray:
    """The start, with the best values for the entries in which the residuals are linear.

    An amplitude that starts a million times too small would push the other entries far away.
    """
    start = problem.start
    residuals = problem.model(start)
    is_linear = np.zeros(len(start), bool)
    for entry, slopes in enumerate(problem.model.slopes(start)):
        moved = start.copy()
        moved[entry] += np.linalg.norm(residuals) / np.linalg.norm(slopes)
        if np.isfinite(moved[entry]):
            moved = problem.within_bounds(moved)
            expected = slopes * (moved - start)[entry]
            surprise = problem.model(moved) - residuals - expected
            is_linear[entry] = np.linalg.norm(surprise) <= 1e-3 * np.linalg.norm(expected)

    vector = start
    with contextlib.suppress(SlopeError):
        for _ in range(_MAX_FULL_STEPS if problem.loss.is_robust else 1):
            quadratic = problem.point(vector).quadratic.without(~is_linear)
            end = quadratic.step(vector, problem.low, problem.high).end
            end = problem.within_bounds(np.where(is_linear, end, start))
            problem.point(end)  # a run cannot begin where a slope is not finite
            vector = end
    return vector


def _run_on(
    problem: Problem,
    vector: np.ndarray,
    solver: Solver,
    by_slopes: bool,
    failures: list[tuple[Candidate, Fault]],
) -> Candidate | None:
    """Each run goes on from the last, with units taken afresh. Adds what fails to `failures`."""
    start = problem.within_bounds(problem.start)
    earlier_cost = np.inf
    for runs_left in reversed(range(_MAX_RUNS)):
        reached = Candidate(problem, solver.run(problem, vector, by_slopes))
        if not solver.stopped:
            reached = _after_full_steps(reached)
        problem, vector = problem.measured_from(reached.point.vector)
        if problem is not reached.problem:
            reached = Candidate(problem, vector)

        has_advanced = reached.point.cost < earlier_cost - WORTH_GOING_ON * reached.point.share
        earlier_cost = reached.point.cost
        may_go_on = has_advanced and runs_left and not solver.stopped
        if may_go_on and reached.could_gain(WORTH_GOING_ON):
            continue

        fault = reached.fault(start, solver.ftol)
        if fault is None:
            return reached
        failures.append((reached, fault))
        if not may_go_on:
            break
        if fault.way_out is not None:
            try:
                problem.point(fault.way_out)
            except SlopeError:  # no run can begin there
                break
            vector = fault.way_out
    return None


def _after_full_steps(candidate: Candidate) -> Candidate:
    """Takes Gauss-Newton steps for as long as each leaves less to gain.

    SciPy stays inside the bounds, and stops where rounding hides the change of the cost. These
    steps land on a bound, and go by the slopes, which rounding blurs far less.
    """
    problem = candidate.problem
    for _ in range(_MAX_FULL_STEPS):
        point = candidate.point
        end = _end_of_the_step(candidate)
        lands = ((end != point.vector) & ((end == problem.low) | (end == problem.high))).any()
        if not lands and not candidate.step.gain > _WORTH_A_STEP * point.share:
            break
        highest_cost = ALLOWED_GAIN * point.share + (np.sqrt(point.cost) + candidate.rounding) ** 2
        if not problem.loss.cost(problem.probe(end, point.vector)) <= highest_cost:
            break
        try:
            after = Candidate(problem, end)
        except SlopeError:
            break
        is_closer = after.step.gain < candidate.step.gain
        if not is_closer and (not lands or after.could_gain(WORTH_GOING_ON)):
            break
        candidate = after
    return candidate


def _end_of_the_step(candidate: Candidate) -> np.ndarray:
    """An entry that only rounding keeps from a bound, as in an exact fit, ends on it."""
    problem, end = candidate.problem, candidate.step.end
    norms = candidate.point.quadratic.norms
    for bound in (problem.low, problem.high):
        end = np.where((norms > 0) & (abs(end - bound) * norms <= candidate.rounding), bound, end)
    return problem.within_bounds(end)
