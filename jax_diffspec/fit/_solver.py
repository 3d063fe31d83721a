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

from ._problem import Point, Problem, SlopeError

_OURS = {
    "bounds": "Give constraints={path: between(low, high)}.",
    "jac": "It comes from JAX; for a derivative of your own, use custom_jvp.",
    "args": "Give the arguments after params.",
    "kwargs": "Bind them with functools.partial.",
}


class Solver:
    """SciPy with the caller's options. Their `max_nfev` holds for all the runs together.

    Attributes:
        stopped: why the caller's options allow no further run, with the cure; or `None`.
    """

    def __init__(self, options: dict[str, Any]) -> None:
        for name, cure in _OURS.items():
            if name in options:
                raise TypeError(f"least_squares takes no {name}=. {cure}")
        self._options = dict(options)
        self._evaluations_left = self._options.pop("max_nfev", None)
        if self._evaluations_left is not None and self._evaluations_left < 1:
            raise ValueError(f"max_nfev is {self._evaluations_left}. Give at least 1, or None.")
        self.ftol = options.get("ftol") or 0.0
        self.stopped: str | None = None

    def run(self, problem: Problem, start: np.ndarray, by_slopes: bool) -> np.ndarray:
        """The vector at which SciPy stops.

        An entry's unit is its own size; or, `by_slopes`, how far it would have to move to remove
        the residuals by itself.
        """
        first = problem.point(start)
        if first.cost == 0:
            return start
        size = np.sqrt(first.cost)
        units = _units(problem, first, by_slopes)
        latest = first
        evaluations = 0

        def vector_at(change: np.ndarray) -> np.ndarray:
            return problem.within_bounds(start + change * units)

        def reduced_residuals(change: np.ndarray) -> np.ndarray:
            nonlocal evaluations
            evaluations += 1
            residuals = np.zeros(len(start) + 1)
            residuals[0] = np.sqrt(problem.cost(vector_at(change))) / size
            return residuals

        def reduced_jacobian(change: np.ndarray) -> np.ndarray:
            nonlocal latest
            latest = problem.point(vector_at(change))
            return _reduced_jacobian(latest) * (units / size)  # type: ignore[no-any-return]

        options = self._options_for(problem, units, by_slopes)
        if options.get("callback"):
            options["callback"] = _in_users_terms(options["callback"], problem, vector_at)
        solve: Any = scipy.optimize.least_squares
        bounds = (problem.low - start) / units, (problem.high - start) / units
        try:
            result = solve(reduced_residuals, 0 * start, reduced_jacobian, bounds, **options)
        except (SlopeError, np.linalg.LinAlgError):
            self._charge(evaluations)
            return latest.vector
        if result.status == -2:
            self.stopped = "the callback stopped it. Let it run longer."
        self._charge(result.nfev)
        return vector_at(result.x)

    def _options_for(self, problem: Problem, units: np.ndarray, by_slopes: bool) -> dict[str, Any]:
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


def _units(problem: Problem, point: Point, by_slopes: bool) -> np.ndarray:
    norms = point.quadratic.norms
    sizes = problem.sizes(point.vector)
    reach = np.sqrt(point.cost) / np.where(norms > 0, norms, np.nan)
    reach = np.where(np.isfinite(reach), reach, np.where(sizes > 0, sizes, 1.0))
    units = reach if by_slopes else np.where(sizes > 0, sizes, reach)
    return np.minimum(units, problem.high - problem.low)  # type: ignore[no-any-return]


def _reduced_jacobian(point: Point) -> np.ndarray:
    """The Jacobian, turned so that the residuals have all their length in the first of them."""
    matrix = point.quadratic.stacked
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
        vector = vector_at(intermediate_result.x)
        if "intermediate_result" not in inspect.signature(callback).parameters:
            return callback(vector)
        residuals = problem.model(vector)
        intermediate_result.update(x=vector, fun=residuals, cost=problem.loss.cost(residuals) / 2)
        return callback(intermediate_result=intermediate_result)

    return translated
