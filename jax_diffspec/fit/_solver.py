"""One run of SciPy's solver, which is trusted with the path but not with the verdict.

SciPy gets a reduced problem, with the residuals turned onto one axis. It has the same cost,
gradient and `J.T @ J`, whatever the loss, and spares it the SVD of a tall Jacobian. Its unknowns
are the changes of the entries, each in a unit of its own, so that its tolerances mean the same in
any units.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.optimize

from ._problem import Problem
from ._rows import rows_of
from ._stack import Point, Stack

_OURS = {
    "bounds": "Give constraints={path: between(low, high)}.",
    "jac": "It comes from JAX; for a derivative of your own, use custom_jvp.",
    "args": "Give the arguments after params.",
    "kwargs": "Bind them with functools.partial.",
}


class _NoSlopes(Exception):
    """SciPy has reached a point from which it cannot go on."""


class SciPySolver:
    """The `Solver` of one fit, with the caller's options. `max_nfev` counts all its runs."""

    runs: tuple[int, ...] = (6, 6, 6)
    max_full_steps = 30
    gains_by_restarting = True  # each run sets the units of the entries anew
    worth_a_run = 1e-6
    worth_a_step = 1e-14
    is_thorough = True

    def __init__(self, options: dict[str, Any]) -> None:
        for name, cure in _OURS.items():
            if name in options:
                raise TypeError(f"least_squares takes no {name}=. {cure}")
        self._options = dict(options)
        self._evaluations_left = self._options.pop("max_nfev", None)
        if self._evaluations_left is not None and self._evaluations_left < 1:
            raise ValueError(f"max_nfev is {self._evaluations_left}. Give at least 1, or None.")
        self._verbose = self._options.pop("verbose", 0)
        if self._verbose not in (0, 1, 2):
            raise ValueError(f"verbose is {self._verbose!r}. Give 0, 1 or 2.")
        self.ftol = options.get("ftol") or 0.0
        self.stopped: str | None = None

    def run(self, stack: Stack, vectors: np.ndarray, way: int) -> np.ndarray:
        """The vector at which SciPy stops.

        An entry's unit is its own size; or, on the last way, how far it would have to move to
        remove the residuals by itself.
        """
        (start,) = vectors
        by_slopes = way == 2
        point = stack.point(vectors)
        first = rows_of(point, 0)
        if first.cost == 0 or not first.is_usable:
            return vectors
        # SciPy would step off a bound, and then move the entries that have no effect on it.
        is_on_a_bound = np.any((vectors == stack.low) | (vectors == stack.high))
        if (
            is_on_a_bound
            and stack.step(point.quadratic, vectors).gain < self.worth_a_run * first.share
        ):
            return vectors
        size = np.sqrt(first.cost)
        units = _units(stack, first, by_slopes)
        latest = first
        evaluations = 0

        def vector_at(change: np.ndarray) -> np.ndarray:
            return stack.within_bounds(vectors + change * units)

        def reduced_residuals(change: np.ndarray) -> np.ndarray:
            nonlocal evaluations
            evaluations += 1
            residuals = np.zeros(len(start) + 1)
            residuals[0] = np.sqrt(stack.cost(vector_at(change))[0]) / size
            return residuals

        def reduced_jacobian(change: np.ndarray) -> np.ndarray:
            nonlocal latest
            point = rows_of(stack.point(vector_at(change)), 0)
            if not point.is_usable:
                raise _NoSlopes
            latest = point
            if self._verbose == 2:
                print(f"Function evaluations {evaluations}, cost {point.cost / 2:.4e}.")
            return _reduced_jacobian(latest) * (units / size)  # type: ignore[no-any-return]

        options = self._options_for(units, by_slopes)
        if options.get("callback"):
            options["callback"] = _in_users_terms(options["callback"], stack.problem, vector_at)
        solve: Any = scipy.optimize.least_squares
        low, high = stack.low[0], stack.high[0]
        if options.get("method") == "lm":  # it takes no bounds, so `vector_at` must keep to ours
            low, high = stack.problem.low, stack.problem.high
        bounds = (low - start) / units, (high - start) / units
        try:
            result = solve(reduced_residuals, 0 * start, reduced_jacobian, bounds, **options)
        except (_NoSlopes, np.linalg.LinAlgError):
            self._charge(evaluations)
            return latest.vector[None]
        if result.status == -2:
            self.stopped = "the callback stopped it. Let it run longer."
        self._charge(result.nfev)
        if self._verbose:  # SciPy itself would print the costs of the reduced problem
            print(
                f"{result.message}\nFunction evaluations {result.nfev}, initial cost "
                f"{first.cost / 2:.4e}, final cost {result.cost * first.cost:.4e}."
            )
        return vector_at(result.x)

    def _options_for(self, units: np.ndarray, by_slopes: bool) -> dict[str, Any]:
        options: dict[str, Any] = {
            "ftol": 1e-10,
            "xtol": 1e-15,
            "gtol": 1e-15,
            "x_scale": "jac" if by_slopes else 1.0,
            "max_nfev": self._evaluations_left or max(500, 100 * len(units)),
        }
        if not isinstance(self._options.get("x_scale"), str | None):
            return options | self._options | {"x_scale": self._options["x_scale"] / units}
        return options | self._options

    def _charge(self, evaluations: int) -> None:
        if self._evaluations_left is not None:
            self._evaluations_left -= evaluations
            if self._evaluations_left <= 0:
                self.stopped = "it used up max_nfev. Raise that, or give a better start or bounds."


def _units(stack: Stack, point: Point, by_slopes: bool) -> np.ndarray:
    norms = point.quadratic.norms
    sizes = stack.problem.sizes(point.vector)
    reach = np.sqrt(point.cost) / np.where(norms > 0, norms, np.nan)
    reach = np.where(np.isfinite(reach), reach, np.where(sizes > 0, sizes, 1.0))
    units = reach if by_slopes else np.where(sizes > 0, sizes, reach)
    return np.minimum(units, stack.high[0] - stack.low[0])  # type: ignore[no-any-return]


def _reduced_jacobian(point: Point) -> np.ndarray:
    """The Jacobian, turned so that the residuals have all their length in the first of them."""
    matrix = np.vstack([point.quadratic.matrix, point.quadratic.gauge])
    offsets = point.quadratic.offsets
    if offsets @ offsets > point.cost:
        # Only a convex loss of the user's can promise so much. This keeps the gradient.
        excess = np.sqrt(offsets @ offsets / point.cost)
        matrix = matrix * excess
        offsets = offsets / excess

    table = np.zeros((len(matrix) + 1, len(offsets) + 1))
    table[:-1, 1:] = matrix
    table[: len(offsets), 0] = offsets
    table[-1, 0] = np.sqrt(max(point.cost - offsets @ offsets, 0))
    triangle: Any = np.linalg.qr(table, "r")
    return triangle[:, 1:] * np.copysign(1, triangle[0, 0])  # type: ignore[no-any-return]


def _in_users_terms(
    callback: Callable[..., Any], problem: Problem, vector_at: Callable[[np.ndarray], np.ndarray]
) -> Callable[..., Any]:
    """A callback for SciPy that shows the user's one the real vector, residuals and cost."""

    def translated(intermediate_result: Any) -> Any:
        (vector,) = vector_at(intermediate_result.x)
        if "intermediate_result" not in inspect.signature(callback).parameters:
            return callback(vector)
        residuals = problem.model(vector)
        intermediate_result.update(x=vector, fun=residuals, cost=problem.loss.cost(residuals) / 2)
        return callback(intermediate_result=intermediate_result)

    return translated
