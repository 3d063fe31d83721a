"""SciPy's losses, and what each does to the cost, the weights and the errors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from ._rows import dots
from ._types import Array

# Each takes NumPy or `jax.numpy`, and z = (residual / f_scale) ** 2. It gives the loss, and its
# derivative by z.
_BY_NAME: dict[str, Callable[[ModuleType, Array], tuple[Array, Array]]] = {
    "linear": lambda xp, z: (z, xp.ones_like(z)),
    "soft_l1": lambda xp, z: (2 * z / (xp.sqrt(1 + z) + 1), 1 / xp.sqrt(1 + z)),
    "huber": lambda xp, z: (xp.where(z < 1, z, 2 * xp.sqrt(z) - 1), 1 / xp.sqrt(xp.maximum(z, 1))),
    "cauchy": lambda xp, z: (xp.log1p(z), 1 / (1 + z)),
    "arctan": lambda xp, z: (xp.arctan(z), 1 / (1 + z**2)),
}
# For Gaussian noise, the standard deviation over the median of the absolute values.
_SIGMA_PER_MEDIAN = 1.4826


@dataclasses.dataclass(frozen=True)
class Loss:
    """The `loss` and `f_scale` of `scipy.optimize.least_squares`."""

    function: str | Callable[[np.ndarray], Any] = "linear"
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not callable(self.function) and self.function not in _BY_NAME:
            raise ValueError(f"there is no loss {self.function!r}. Give one of {list(_BY_NAME)}.")
        if np.ndim(self.scale) or not 0 < self.scale < np.inf:
            raise ValueError(
                f"f_scale is {self.scale}. Give one positive number: the size of a residual from "
                "which on it counts as an outlier."
            )
        object.__setattr__(self, "scale", float(self.scale))

    @property
    def is_robust(self) -> bool:
        return self.function != "linear"

    def cost(self, residuals: Array) -> Array:
        """Chi-square, or what takes its place. Here and below, the last axis has the residuals."""
        if not self.is_robust:
            is_numpy = isinstance(residuals, np.ndarray)
            return dots(residuals, residuals) if is_numpy else (residuals**2).sum(-1)
        return self._evaluate(residuals)[0].sum(-1) * self.scale**2

    def weights(self, residuals: Array) -> Array:
        """Those with which a sum of squares has the same gradient as the cost."""
        return self._evaluate(residuals)[1]

    def variance(
        self, cost: Array, freedom: Array, absolute_sigma: bool, residuals: Array, is_datum: Array
    ) -> Array:
        """The factor from the inverse of `J.T @ J` to the covariance of the parameters.

        Only a robust loss reads the residuals, and which of them are data.
        """
        if self.is_robust:
            scatter = self._variance_of_an_m_estimate(residuals, is_datum, freedom)
        elif absolute_sigma:
            return np.ones_like(cost)
        else:
            scatter = cost / freedom
        if absolute_sigma:
            # No loss can be more precise than plain squares are on noise of the stated size.
            return np.where(freedom > 0, np.maximum(scatter, 1), 1)
        return np.where(freedom > 0, scatter, np.inf)

    def _variance_of_an_m_estimate(
        self, residuals: Array, is_datum: Array, freedom: Array
    ) -> Array:
        """Huber's formula, with his correction for a small sample."""

        def pull(residuals: Array) -> Array:
            return self.weights(residuals) * residuals

        # The formula needs the mean slope of the pull. If `f_scale` is far below the noise, only
        # a few residuals have any, so each slope is averaged over a part of the noise's width.
        count = is_datum.sum(-1)
        sizes = np.ma.masked_array(abs(residuals), ~is_datum)
        noise = _SIGMA_PER_MEDIAN * np.ma.filled(np.ma.median(sizes, axis=-1), 0)  # type: ignore[no-untyped-call]
        width = np.maximum(noise * count**-0.2, 1e-6 * self.scale)[..., None]
        slopes = (pull(residuals + width) - pull(residuals - width)) / (2 * width)

        mean = np.sum(slopes * is_datum, axis=-1) / count
        spread = np.sum(slopes**2 * is_datum, axis=-1) / count - mean**2
        correction = 1 + (1 - freedom / count) * spread / mean**2
        variance = np.sum(pull(residuals) ** 2, axis=-1) / freedom * (correction / mean) ** 2
        return np.where(mean > 0, variance, np.inf)

    def _evaluate(self, residuals: Array) -> Any:
        squares = (residuals / self.scale) ** 2
        if callable(self.function):
            # As for SciPy, it gets a vector.
            return np.asarray(self.function(squares.ravel())).reshape(3, *squares.shape)
        return _BY_NAME[self.function](np if isinstance(squares, np.ndarray) else jnp, squares)
