"""The linear algebra at one point: the Gauss-Newton step, and which directions the data see."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

_BLOCK_ROWS = 2048


class Step(NamedTuple):
    """Where a Gauss-Newton step ends, and by how much it should lower the cost."""

    end: np.ndarray
    gain: float


class Quadratic:
    """The cost after a step, as `|offsets + matrix @ step|² + |gauge @ step|²` and a constant.

    `matrix` is square, and has the `J.T @ J` of the Jacobian.

    Attributes:
        norms: the length of each column of the Jacobian.
        stacked: `matrix` on top of `gauge`.
    """

    def __init__(
        self, matrix: np.ndarray, offsets: np.ndarray, gauge: np.ndarray, eps: float
    ) -> None:
        self.matrix = matrix
        self.offsets = offsets
        self.gauge = gauge
        self.eps = eps
        self.norms = np.linalg.norm(matrix, axis=0)
        self.stacked = np.vstack([matrix, gauge])

    def without(self, is_dropped: np.ndarray) -> Quadratic:
        """The same, with no slope for some entries."""
        return Quadratic(np.where(is_dropped, 0, self.matrix), self.offsets, self.gauge, self.eps)

    @functools.cached_property
    def axes(self) -> Axes:
        return Axes(self.stacked, self.eps)

    def step(self, vector: np.ndarray, low: np.ndarray, high: np.ndarray) -> Step:
        """The best step within the bounds. It ends exactly on a bound that stops it."""
        axes = self.axes
        wanted = -self.offsets @ axes.left[: len(self.offsets)] * axes.is_seen
        size = np.linalg.norm(wanted)
        if not size:
            return Step(vector, 0.0)

        # A blind direction gets a weak spring, so that the step moves along it only for a bound.
        strengths = np.where(axes.is_seen, axes.strengths, 1e-8)
        scale = axes.units * size
        best = scipy.optimize.lsq_linear(
            strengths[:, None] * axes.directions,
            wanted / size,
            bounds=((low - vector) / scale, (high - vector) / scale),
            method="bvls",
            tol=1e-15,
            max_iter=10 * len(vector),
        )
        change = strengths * (axes.directions @ best.x) * size
        free_end = np.clip(vector + best.x * scale, low, high)
        end = np.select([best.active_mask < 0, best.active_mask > 0], [low, high], free_end)
        return Step(end, float(change @ (2 * wanted - change)))


class Axes:
    """The singular value decomposition of a Jacobian whose columns are scaled to length 1.

    Unscaled, a parameter of size 1e9 would pass for undetermined beside one of 1e-19.

    Attributes:
        units: for each entry, the change that would alter the residuals by 1.
        strengths: the singular values.
        directions: a row for each of them, in those units.
        left: a column for each of them, in the space of the residuals.
        noise: the strength that rounding alone can give a direction.
        is_seen: whether each direction is stronger than that. The others are called blind.
    """

    def __init__(self, jacobian: np.ndarray, eps: float) -> None:
        norms = np.linalg.norm(jacobian, axis=0)
        self.units = 1 / np.where(norms > 0, norms, 1)
        self.left, self.strengths, self.directions = np.linalg.svd(
            jacobian * self.units, full_matrices=False
        )
        self.noise = max(8 * eps, 1e-13) * np.max(self.strengths, initial=1)
        self.is_seen = self.strengths > self.noise

    @property
    def root(self) -> np.ndarray:
        """`root @ root.T` is the inverse of `J.T @ J`, in the directions that are seen."""
        seen = self.directions[self.is_seen] / self.strengths[self.is_seen, None]
        root: np.ndarray = seen.T * self.units[:, None]
        return root


def triangle_of(
    slopes: np.ndarray, residuals: np.ndarray, norms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`R` and `Q.T @ residuals`, where `Q @ R` is the Jacobian `slopes.T`."""
    count, rows = slopes.shape
    if rows > _BLOCK_ROWS and norms.all():
        # This is ten times as fast, but squares the condition number.
        products, gradient = _products(slopes, residuals)
        cosines = products / np.outer(norms, norms)
        if np.linalg.eigvalsh(cosines)[0] > 1e-7:
            lower = np.linalg.cholesky(cosines) * norms[:, None]
            offsets = scipy.linalg.solve_triangular(lower, gradient, lower=True, check_finite=False)
            return lower.T, offsets

    triangle: Any = np.zeros((count + 1, count + 1))
    step = max(_BLOCK_ROWS, 4 * count)
    for first in range(0, rows, step):
        block = np.vstack([slopes[:, first : first + step], residuals[first : first + step]])
        triangle = np.linalg.qr(np.vstack([block.T, triangle]), "r")
    return triangle[:count, :count], triangle[:count, count]


def _products(slopes: np.ndarray, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`J.T @ J` and `J.T @ residuals`. In a global fit, a block of rows reads few parameters."""
    products = np.zeros((len(slopes), len(slopes)))
    gradient = np.zeros(len(slopes))
    for first in range(0, len(residuals), _BLOCK_ROWS):
        rows = slice(first, first + _BLOCK_ROWS)
        read = np.flatnonzero((slopes[:, rows] != 0).any(axis=1))
        block = slopes[read, rows]
        products[np.ix_(read, read)] += block @ block.T
        gradient[read] += block @ residuals[rows]
    return products, gradient
