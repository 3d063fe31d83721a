"""What the Jacobian at the best point says of the errors, in the coordinates of the vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ._candidate import Candidate
from ._kinks import steps_off_vertices
from ._losses import Loss
from ._rows import lengths, with_rows


class Uncertainty:
    """That of one fit, or of a stack. Each matrix has a row for each entry of the vector.

    Attributes:
        root: `root @ root.T` is the covariance, in the directions that the data determine.
        blind: the directions that they do not determine.
        units: a diagonal matrix of the changes that would each alter the residuals by 1.
    """

    def __init__(self, root: np.ndarray, blind: np.ndarray, units: np.ndarray, leak: Any) -> None:
        """`units` is the diagonal alone. A part below `leak` in a blind direction is rounding."""
        self.root = root
        self.blind = blind
        self.units = units[..., None] * np.eye(units.shape[-1])
        self._leak = leak

    def errors(self, size_along: Callable[[np.ndarray], Any]) -> np.ndarray:
        """`size_along(matrix)` gives the norm of each quantity's slopes times that matrix."""
        errors = np.asarray(size_along(self.root), float)
        if not self.blind.any():
            return errors
        is_blind = size_along(self.blind) > self._leak * size_along(self.units)
        return np.where(is_blind, np.inf, errors)

    def errors_of(self, slopes: np.ndarray) -> np.ndarray:
        return self.errors(lambda matrix: lengths(slopes @ matrix))

    def covariance_of(self, slopes: np.ndarray) -> np.ndarray:
        """One that is not determined has an infinite variance, and no covariance with another."""
        is_blind = np.isinf(self.errors_of(slopes))[..., None]
        root = np.where(is_blind, 0, slopes @ self.root)
        is_infinite = is_blind & np.eye(root.shape[-2], dtype=bool)
        return np.where(is_infinite, np.inf, root @ root.swapaxes(-1, -2))


class Spread(NamedTuple):
    """The arguments of `Uncertainty`, with a row for each fit."""

    root: np.ndarray
    blind: np.ndarray
    units: np.ndarray
    leak: np.ndarray


def freedom_and_spread(answer: Candidate, absolute_sigma: bool) -> tuple[np.ndarray, Spread]:
    """For each point of a stack that has passed the test."""
    stack, point, axes = answer.stack, answer.point, answer.axes
    loss = stack.problem.loss
    freedom = np.maximum(point.is_datum.sum(axis=1) - stack.problem.count, 0)
    variance = loss.variance(point.cost, freedom, absolute_sigma, point.residuals, point.is_datum)
    # The residuals of a flat trace may round to zero, but that does not make its values exact.
    variance = np.maximum(variance, answer.rounding**2 / point.is_datum.sum(axis=1))
    if loss.is_robust:  # its variance goes with the Jacobian that has no weights
        plain = stack.point(point.vector, Loss())
        axes = plain.quadratic.without(answer.is_saturated).axes(stack.eps)

    is_seen = axes.is_seen & np.isfinite(variance)[:, None]
    scale = np.where(np.isfinite(variance), np.sqrt(variance), 0)
    root = _with_vertices_free(axes.root, answer) * scale[:, None, None]
    blind = axes.directions * ~is_seen[:, None] * axes.units[:, :, None]
    # A blind direction is known only to the noise over the gap to the others.
    gap = np.min(axes.strengths, axis=1, where=is_seen, initial=1)
    return freedom, Spread(root, blind, axes.units, np.clip(axes.noise / gap, 1e-6, 1e-2)[:, None])


def _with_vertices_free(root: np.ndarray, answer: Candidate) -> np.ndarray:
    """An entry that enters squared has no slope at zero, but the others' errors must allow for it.

    Just beside zero its slopes point along those of its square.
    """
    steps = steps_off_vertices(answer)
    rows = np.flatnonzero(steps.any(axis=1))
    if not len(rows):
        return root
    stack = answer.stack[rows]
    beside = stack.point(stack.within_bounds((answer.point.vector + steps)[rows]), Loss())
    axes = beside.quadratic.without((answer.is_saturated & (steps == 0))[rows]).axes(stack.eps)
    return with_rows(root, rows[beside.is_usable], axes.root[beside.is_usable])
