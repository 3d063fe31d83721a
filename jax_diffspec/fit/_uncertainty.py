"""What the Jacobian at the best point says of the errors, in the coordinates of the vector."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ._quadratic import Axes


class Uncertainty:
    """Each matrix has a row for each entry of the vector.

    Attributes:
        root: `root @ root.T` is the covariance, in the directions that the data determine.
        blind: the directions that they do not determine.
        units: a diagonal matrix of the changes that would each alter the residuals by 1.
    """

    def __init__(self, axes: Axes, variance: float) -> None:
        is_seen = axes.is_seen & np.isfinite(variance)
        directions = axes.directions.T * axes.units[:, None]
        self.root = directions[:, is_seen] / axes.strengths[is_seen] * np.sqrt(variance)
        self.blind = directions[:, ~is_seen]
        self.units = np.diag(axes.units)
        # A blind direction is known only to the noise over the gap to the others.
        self._leak = np.clip(axes.noise / np.min(axes.strengths[is_seen], initial=1), 1e-6, 1e-2)

    @classmethod
    def of_root(cls, root: np.ndarray) -> Uncertainty:
        """That of a fit in which the data determine every direction."""
        uncertainty = cls.__new__(cls)
        uncertainty.root = root
        uncertainty.blind = np.zeros((len(root), 0))
        return uncertainty

    def errors(self, size_along: Callable[[np.ndarray], Any]) -> np.ndarray:
        """`size_along(matrix)` gives the norm of each quantity's slopes times that matrix."""
        errors = np.asarray(size_along(self.root), float)
        if not self.blind.size:
            return errors
        is_blind = size_along(self.blind) > self._leak * size_along(self.units)
        return np.where(is_blind, np.inf, errors)

    def errors_of(self, slopes: np.ndarray) -> np.ndarray:
        return self.errors(lambda matrix: errors_from_root(slopes, matrix))

    def covariance_of(self, slopes: np.ndarray) -> np.ndarray:
        """One that is not determined has an infinite variance, and no covariance with another."""
        is_blind = np.isinf(self.errors_of(slopes))
        root = np.where(is_blind[:, None], 0, slopes @ self.root)
        covariance: np.ndarray = covariance_from_root(root) + np.diag(np.where(is_blind, np.inf, 0))
        return covariance


def errors_from_root(slopes: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The standard errors of quantities with these slopes, for one fit or for a batch."""
    spread = slopes @ root
    errors: np.ndarray = np.sqrt(np.einsum("...ij,...ij->...i", spread, spread))
    return errors


def covariance_from_root(root: np.ndarray) -> np.ndarray:
    covariance: np.ndarray = root @ root.swapaxes(-1, -2)
    return covariance
