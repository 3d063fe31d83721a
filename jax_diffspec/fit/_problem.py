"""What is minimised, and all that is known of it at one point."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_diffspec as jds

from ._criteria import share_of
from ._data import Data
from ._losses import Loss
from ._model import Model
from ._quadratic import Quadratic, triangle_of

# How far a probe may scale an entry of a model that has a loop.
SAFE_FACTOR = 8


class SlopeError(Exception):
    """A derivative is not finite, and no difference can replace it."""


@dataclasses.dataclass(frozen=True)
class Point:
    """A vector, with its cost and the Gauss-Newton approximation around it.

    Attributes:
        vector: the coordinates of the parameters.
        residuals: the residuals there, with no weights.
        cost: chi-square, or the robust loss's sum.
        is_datum: for each residual, whether it is or could become other than zero.
        share: one residual's share of the cost. Under a robust loss, an outlier adds no more to it
            than it pulls on the fit.
        root_weights: the root of the loss's weight for each residual.
        quadratic: the cost after a step, to first order in the residuals.
    """

    vector: np.ndarray
    residuals: np.ndarray
    cost: float
    is_datum: np.ndarray
    share: float
    root_weights: np.ndarray
    quadratic: Quadratic


class Problem:
    """The cost of `function(params, *args)`, as a function of a vector within bounds.

    Attributes:
        start: the vector of `params`.
        count: the number of directions in which the parameters can move.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        params: Any,
        data: Data,
        loss: Loss,
        selection: dict[str, Any],
    ) -> None:
        self._with_params = functools.partial(
            Problem, function, data=data, loss=loss, selection=selection
        )
        self.loss = loss
        self.selection = selection
        start, self.unravel = jds.ravel(params, bounds="all", **selection)
        self.start = np.asarray(start, float)
        self.low, self.high = self.unravel.bounds
        self.names = self.unravel.names
        self.model = Model(function, self.unravel, start, data)
        self.count = len(start) - len(self.unravel.linearize(self.start).idle)
        self._latest: tuple[Any, Point] | None = None  # a run begins where the last one ended
        self.has_tangent_space = any(map(_has_tangent, jax.tree.leaves(params, _has_tangent)))

    def measured_from(self, vector: np.ndarray) -> tuple[Problem, np.ndarray]:
        """The same problem and point, with the origin of each tangent space moved there."""
        if not self.has_tangent_space:
            return self, vector
        problem = self._with_params(self.unravel(vector))
        return problem, problem.start

    def bounded(self, low: np.ndarray, high: np.ndarray) -> Problem:
        """The same problem within narrower bounds."""
        narrower = copy.copy(self)
        narrower.low = low
        narrower.high = high
        return narrower

    def within_bounds(self, vector: np.ndarray) -> np.ndarray:
        return self.model.rounded(np.clip(vector, self.low, self.high))

    def sizes(self, vector: np.ndarray) -> np.ndarray:
        """How large each entry is.

        A tangent starts at 0 and so shows no size. In a tree that has one, each entry that starts
        at 0 counts as 1.
        """
        return np.where(self.has_tangent_space & (self.start == 0), 1.0, abs(vector))

    def cost(self, vector: np.ndarray) -> float:
        return float(self.loss.cost(self.model(vector)))

    def probe(self, vector: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """The residuals after a move that no trust region limits, or NaN if it is not safe.

        An ODE solver may never return from a rate that is a million times too large.
        """
        sizes = np.maximum(abs(origin), abs(self.start))
        if self.model.may_loop and np.any((sizes > 0) & (abs(vector) > SAFE_FACTOR * sizes)):
            return np.full(self.model.size, np.nan)
        return self.model(vector)

    def point(self, vector: np.ndarray, loss: Loss | None = None) -> Point:
        """Evaluates the residuals and their Jacobian, under this loss or the problem's own."""
        key = vector.tobytes(), loss or self.loss
        if self._latest is None or self._latest[0] != key:
            self._latest = key, self._evaluate(vector, loss or self.loss)
        return self._latest[1]

    def _evaluate(self, vector: np.ndarray, loss: Loss) -> Point:
        residuals = self.model(vector)
        slopes = self.model.slopes(vector)

        is_datum = residuals != 0
        is_datum[~is_datum] = slopes[:, ~is_datum].any(axis=0)
        weights = loss.weights(residuals)
        share = share_of(weights, residuals, is_datum.sum())

        roots = np.sqrt(weights)
        if loss.is_robust:
            slopes *= roots
        norms = np.sqrt(np.einsum("ij,ij->i", slopes, slopes))
        if not np.isfinite(norms).all():
            raise self._slope_error(slopes, norms)
        matrix, offsets = triangle_of(slopes, roots * residuals, norms)
        quadratic = Quadratic(matrix, offsets, self._gauge(vector, norms), self.model.eps)
        return Point(vector, residuals, loss.cost(residuals), is_datum, share, roots, quadratic)

    def _gauge(self, vector: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """A row for each direction that moves no parameter, as along a unit vector.

        It holds that direction still, and is as stiff as the other entries of its buffer are.
        """
        if self.count == len(vector):
            return np.zeros((0, len(vector)))
        idle = self.unravel.linearize(vector).idle
        buffers = np.array([name.rpartition("[")[0] for name in self.names])
        for row in idle:
            row *= norms[buffers == buffers[abs(row).argmax()]].max() or 1.0
        return idle

    def _slope_error(self, slopes: np.ndarray, norms: np.ndarray) -> SlopeError:
        entry = np.argmin(np.isfinite(norms))
        row = int(np.argmax(abs(slopes[entry])))
        return SlopeError(
            f"the derivative of {self.model.name_of(row)} by {self.names[entry]!r} is "
            f"{slopes[entry, row]}, as that of a root at zero is. Leave that point out of the "
            "data, or keep away from it with another start or with bounds."
        )


def _has_tangent(node: Any) -> bool:
    return isinstance(jds.spec_of(type(node)), jds.TangentSpace)
