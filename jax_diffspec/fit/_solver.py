"""One run of SciPy's solver. It differs from a plain call in these ways:

- Each entry is scaled by its size. SciPy's test of the step, and its margin to a bound, are not.
- A start that is all near zero is shifted, since SciPy's first step is as long as the start.
- For many residuals, SciPy gets a square problem with the same cost, gradient and `J.T @ J`. It
  would otherwise spend its time on the SVD of a tall Jacobian.
- A direction that moves no parameter, as along a unit vector, gets a row that holds it still.
- The tolerances are as tight as rounding allows. SciPy would then try steps that only rounding
  decides, so it is stopped where its next one could gain no more than that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

from ._model import Model

_BLOCK_ROWS = 2048
_FTOL = 1e-15  # the cost is summed in double precision, whatever the residuals have

TOLERANCES = frozenset({"ftol", "xtol", "gtol"})


class Run(NamedTuple):
    vector: np.ndarray
    jacobian: np.ndarray  # any matrix with the `J.T @ J` of the residuals, under the robust loss
    gradient: np.ndarray
    chi_square: float
    at_bound: np.ndarray
    failure: str | None
    met_a_wall: bool  # whether one of the last trials had residuals that were not finite


class SlopeError(Exception):
    """The Jacobian is not finite. The arguments are the vector and the entry."""


class _Stationary(Exception):
    """It ends SciPy's loop. The argument is the vector."""


class Solver:
    def __init__(self, model: Model, unravel: Any, idle: int, options: dict[str, Any]) -> None:
        self.model, self.unravel, self.idle, self.options = model, unravel, idle, options
        self.low, self.high = unravel.bounds
        # A robust loss and a callback read each residual.
        reads_each = options.get("loss", "linear") != "linear" or "callback" in options
        self.is_square = model.size > _BLOCK_ROWS and not reads_each
        self.may_stop = not reads_each and TOLERANCES.isdisjoint(options)
        self._table = np.empty((len(self.low) + 1, model.size))  # the residuals, then J.T
        self._latest: dict[str, tuple[bytes, Any]] = {}
        self._trials_since_a_wall = np.inf

    def run(self, start: np.ndarray) -> Run:
        size = np.linalg.norm(self.residuals(start))
        norms = np.linalg.norm(self._linearized(start), axis=0)
        reach = np.where((norms > 0) & (size > 0), size / np.where(norms > 0, norms, 1), 1)
        reach = np.minimum(reach, self.high - self.low)
        is_shifted = np.linalg.norm(start * norms) < 1e-3 * size
        sizes = np.maximum(abs(start), reach * is_shifted)
        scale = 2.0 ** np.round(np.log2(np.where(sizes > 0, sizes, reach)))  # so it is exact
        shift = np.where(start < 0, -1.0, 1.0) * is_shifted

        def natural(scaled: np.ndarray) -> np.ndarray:
            return np.minimum(np.maximum((scaled - shift) * scale, self.low), self.high)  # type: ignore[no-any-return]

        def slopes(scaled: np.ndarray) -> np.ndarray:
            vector = natural(scaled)
            if self.may_stop and self._is_stationary(vector):
                raise _Stationary(vector)
            return self._linearized(vector) * scale  # type: ignore[no-any-return]

        solve: Any = scipy.optimize.least_squares
        try:
            result = solve(
                lambda scaled: self._for_scipy(natural(scaled)),
                start / scale + shift,
                slopes,
                bounds=(self.low / scale + shift, self.high / scale + shift),
                **self._options(scale, natural),
            )
        except _Stationary as stop:
            (vector,), failure = stop.args, None
            jacobian, residuals = self._linearized(vector), self._for_scipy(vector)
            gradient, chi_square = residuals @ jacobian, residuals @ residuals
        else:
            vector, failure = natural(result.x), None if result.success else result.message
            jacobian, gradient, chi_square = (
                result.jac / scale,
                result.grad / scale,
                2 * result.cost,
            )
        met_a_wall = bool(self._trials_since_a_wall < 5)
        vector, at_bound = self._onto_bounds(vector, jacobian, size)
        return Run(vector, jacobian, gradient, chi_square, at_bound, failure, met_a_wall)

    def _is_stationary(self, vector: np.ndarray) -> bool:
        """Whether a full step would lower the cost by less than its rounding."""
        jacobian, residuals = self._linearized(vector), self._for_scipy(vector)
        norms = np.sqrt(np.einsum("ij,ij->j", jacobian, jacobian))
        unnoticed = np.sqrt(_FTOL * (residuals @ residuals))
        if np.any(abs(residuals @ jacobian) > unnoticed * norms):
            return False
        scaled = jacobian / np.where(norms > 0, norms, 1)
        return bool(
            np.linalg.norm(scaled @ np.linalg.lstsq(scaled, residuals, rcond=None)[0]) <= unnoticed
        )

    def _options(self, scale: np.ndarray, natural: Callable[..., np.ndarray]) -> Any:
        options: dict[str, Any] = {
            "ftol": _FTOL,
            "xtol": 4 * self.model.eps,
            # Elsewhere it is in the units of the residuals, and so only zero means anything.
            "gtol": _FTOL if self.options.get("method") == "lm" else None,
            "x_scale": "jac",
            "max_nfev": max(10_000, 100 * len(scale)),
        }
        options |= self.options
        if not isinstance(options["x_scale"], str | None):
            options["x_scale"] = np.asarray(options["x_scale"]) / scale
        if callback := options.get("callback"):

            def in_natural_units(intermediate_result: Any) -> Any:
                intermediate_result.x = natural(intermediate_result.x)
                if "intermediate_result" in inspect.signature(callback).parameters:
                    return callback(intermediate_result=intermediate_result)
                return callback(intermediate_result.x)

            options["callback"] = in_natural_units
        return options

    def _for_scipy(self, vector: np.ndarray) -> np.ndarray:
        residuals = self.residuals(vector)
        if self.is_square:
            return np.concatenate([[np.linalg.norm(residuals)], np.zeros(len(vector) + self.idle)])
        return np.concatenate([residuals, np.zeros(self.idle)])

    def residuals(self, vector: np.ndarray) -> np.ndarray:
        return self._cached("residuals", self._trial, vector)

    def _trial(self, vector: np.ndarray) -> np.ndarray:
        residuals = self.model(vector)
        is_finite = np.isfinite(residuals).all()
        self._trials_since_a_wall = self._trials_since_a_wall + 1 if is_finite else 0
        return residuals

    def _linearized(self, vector: np.ndarray) -> np.ndarray:
        return self._cached("jacobian", self._jacobian, vector)

    def _cached(self, name: str, function: Any, vector: np.ndarray) -> np.ndarray:
        if self._latest.get(name, (None,))[0] != vector.tobytes():
            self._latest[name] = vector.tobytes(), function(vector)
        return self._latest[name][1]  # type: ignore[no-any-return]

    def _jacobian(self, vector: np.ndarray) -> np.ndarray:
        self._table[0] = self.residuals(vector)
        self.model.write_jacobian(vector, self._table[1:])
        norms = np.sqrt(np.einsum("ij,ij->i", self._table, self._table))
        if not np.isfinite(norms).all():
            raise SlopeError(vector, np.argmin(np.isfinite(norms[1:])))
        jacobian = _triangle(self._table, norms)[:, 1:] if self.is_square else self._table[1:].T
        if not self.idle:
            return jacobian
        idle = self.unravel.linearize(vector).idle
        weights = np.max((abs(idle) > 1e-6) * norms[1:], axis=1, keepdims=True)
        return np.vstack([jacobian, idle * weights])

    def _onto_bounds(
        self, vector: np.ndarray, jacobian: np.ndarray, first_size: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """SciPy stays a little inside. An entry is at a bound if the fit cannot tell the gap."""
        if np.isinf([self.low, self.high]).all():
            return vector, np.zeros(len(vector), bool)
        nearer = np.where(vector - self.low < self.high - vector, self.low, self.high)
        norms, size = np.linalg.norm(jacobian, axis=0), np.linalg.norm(self.residuals(vector))
        gap = np.where(np.isfinite(nearer) & (norms > 0), abs(nearer - vector), np.inf)
        noticed = np.sqrt(self.model.eps) * size + 1e-9 * first_size * (size < 1e-6 * first_size)
        at_bound = (gap * np.where(norms > 0, norms, 1) <= noticed) | (vector == nearer)
        on_bounds = np.where(at_bound, nearer, vector)
        if at_bound.any() and np.linalg.norm(self.residuals(on_bounds)) <= size + noticed:
            return on_bounds, at_bound
        return vector, vector == nearer


def _triangle(table: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """The R of the QR factorisation of `table.T`, with its first entry positive."""
    count, rows = table.shape
    if norms.all():
        # This is ten times as fast, but squares the condition number.
        products = table @ table.T
        if np.linalg.eigvalsh(products / np.outer(norms, norms))[0] > 1e-7:
            return np.linalg.cholesky(products).T
    triangle: Any = np.zeros((count, count))
    step = max(_BLOCK_ROWS, 4 * count)
    for first in range(0, rows, step):
        triangle = np.linalg.qr(np.vstack([triangle, table[:, first : first + step].T]), "r")
    triangle[0] *= np.sign(triangle[0, 0]) or 1
    return triangle  # type: ignore[no-any-return]
