"""SciPy's losses, and what each does to the cost, the weights and the errors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

# Each takes z = (residual / f_scale) ** 2, and gives the loss and its derivative by z.
_BY_NAME: dict[str, Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]] = {
    "linear": lambda z: (z, np.ones_like(z)),
    "soft_l1": lambda z: (2 * z / (np.sqrt(1 + z) + 1), 1 / np.sqrt(1 + z)),
    "huber": lambda z: (np.where(z < 1, z, 2 * np.sqrt(z) - 1), 1 / np.sqrt(np.maximum(z, 1))),
    "cauchy": lambda z: (np.log1p(z), 1 / (1 + z)),
    "arctan": lambda z: (np.arctan(z), 1 / (1 + z**2)),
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

    def cost(self, residuals: np.ndarray) -> float:
        """Chi-square, or what takes its place."""
        if not self.is_robust:
            return float(residuals @ residuals)
        return float(self._evaluate(residuals)[0].sum()) * self.scale**2

    def weights(self, residuals: np.ndarray) -> np.ndarray:
        """Those with which a sum of squares has the same gradient as the cost."""
        return np.asarray(self._evaluate(residuals)[1])

    def variance(self, residuals: np.ndarray, freedom: int, absolute_sigma: bool) -> float:
        """The factor from the inverse of `J.T @ J` to the covariance of the parameters."""
        if absolute_sigma and not self.is_robust:
            return 1.0
        if freedom <= 0:
            return 1.0 if absolute_sigma else np.inf
        if not self.is_robust:
            return self.cost(residuals) / freedom
        variance = self._variance_of_an_m_estimate(residuals, freedom)
        # No loss can be more precise than plain squares are on noise of the stated size.
        return max(variance, 1.0) if absolute_sigma else variance

    def _variance_of_an_m_estimate(self, residuals: np.ndarray, freedom: int) -> float:
        """Huber's formula, with his correction for a small sample."""

        def pull(residuals: np.ndarray) -> np.ndarray:
            return self.weights(residuals) * residuals  # type: ignore[no-any-return]

        # The formula needs the mean slope of the pull. If `f_scale` is far below the noise, only
        # a few residuals have any, so each slope is averaged over a part of the noise's width.
        count = len(residuals)
        noise = _SIGMA_PER_MEDIAN * np.median(abs(residuals))
        width = max(noise * count**-0.2, 1e-6 * self.scale)
        slopes = (pull(residuals + width) - pull(residuals - width)) / (2 * width)
        if slopes.mean() <= 0:
            return np.inf
        correction = 1 + (1 - freedom / count) * slopes.var() / slopes.mean() ** 2
        return float(np.sum(pull(residuals) ** 2) / freedom * (correction / slopes.mean()) ** 2)

    def _evaluate(self, residuals: np.ndarray) -> Any:
        function = self.function if callable(self.function) else _BY_NAME[self.function]
        return function((residuals / self.scale) ** 2)
