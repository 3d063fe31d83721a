"""The result of a fit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from . import _report
from ._model import Model, split_like
from ._solver import Run
from ._uncertainty import Uncertainty

T = TypeVar("T")


class Fit(Generic[T]):
    """What `least_squares` found. It prints as a table.

    The error of an entry at a bound is that of the linear model with no bound. An entry that the
    data do not determine has an infinite error.

    Attributes:
        params: the best tree, in the user's classes, with its ties filled in.
        chi_square: the sum of the squared residuals; under a robust `loss=`, twice SciPy's cost.
        degrees_of_freedom: the number of real residuals, less that of the parameters.

    Examples:
        >>> from jax_diffspec.fit import least_squares
        >>> fit = least_squares(lambda p: p["mean"] - jnp.array([1.0, 3.0]), {"mean": 0.0})
        >>> print(fit.names, fit.covariance.round(2))
        ['mean'] [[1.]]
        >>> print(fit.error_of(lambda p: 3 * p["mean"]).round(2))
        3.0
    """

    def __init__(
        self,
        params: T,
        unravel: Any,
        run: Run,
        uncertainty: Uncertainty,
        degrees_of_freedom: int,
        selection: dict[str, Any],
    ) -> None:
        self.params, self.chi_square = params, float(run.chi_square)
        self.degrees_of_freedom = degrees_of_freedom
        self._unravel, self._vector, self._at_bound = unravel, run.vector, run.at_bound
        self._uncertainty, self._selection = uncertainty, selection

    @functools.cached_property
    def _entries(self) -> Any:
        return self._unravel.linearize(self._vector)

    @property
    def names(self) -> list[str]:
        """The entries that were fitted, such as "tau", "amp[2]" or "z.imag". None is tied."""
        return list(self._entries.names)

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        """That of the entries in `names`, in natural units."""
        return self._uncertainty.covariance_of(self._entries.slopes)

    @functools.cached_property
    def errors(self) -> dict[str, Any]:
        """The standard error of each buffer, tied ones too, by path and in the buffer's shape.

        A complex one has those of its two parts as its own two. A tangent space has those of its
        tangent at the best point.
        """
        forms: dict[str, np.ndarray] = {}

        def size_along(matrix: np.ndarray) -> np.ndarray:
            found = self._unravel.standard_errors(self._vector, matrix @ matrix.T)
            forms.update({path: np.asarray(array) for path, array in found.items()})
            return np.hstack([_as_reals(array) for array in forms.values()])

        errors = split_like(self._uncertainty.errors(size_along), forms.values())
        return {path: x.astype(forms[path].dtype) for path, x in zip(forms, errors, strict=True)}

    def error_of(self, fn: Callable[[T], Any]) -> Any:
        """The standard error of a function of the parameters, to first order.

        Args:
            fn: a function, written with JAX, that gives an array or a tree of them.

        Returns:
            The errors, in the form of its result.
        """
        model = Model(fn, self._unravel, jnp.asarray(self._vector))
        transposed = np.empty((len(self._vector), model.size))
        model.write_jacobian(self._vector, transposed)
        return model.in_its_form(self._uncertainty.errors_of(transposed.T))

    def __repr__(self) -> str:
        rows = _report.fitted_rows(self._entries, self.covariance, self._unravel, self._at_bound)
        ties = {row.path: row.why for row in jds.explain(self.params, **self._selection)}
        values, _ = jds.split(self.params, wrt=self._selection["wrt"])
        for path, why in ties.items():
            if why.startswith(("shared with", "derived")) and path in values:
                rows += _report.tied_rows(path, np.asarray(values[path]), self.errors[path], why)
        summary = (
            f"chi-square {self.chi_square:.6g}, with {self.degrees_of_freedom:,} degrees of freedom"
        )
        return "\n".join(
            [*_report.table(rows), summary, *_report.correlations(self.names, self.covariance)]
        )


def _as_reals(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(array.real.dtype)
