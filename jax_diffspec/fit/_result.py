"""The result of a fit."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from . import _report
from ._candidate import Candidate
from ._differences import jacobians_or_nan
from ._model import Model, numbers_in, split_like
from ._rows import rows_of
from ._types import Unravel
from ._uncertainty import Uncertainty, freedom_and_spread

T = TypeVar("T")


class Fit(Generic[T]):
    """What `least_squares` found. It prints as a table.

    The error of an entry at a bound is that of the linear model with no bound. An entry that the
    data do not determine has an infinite error.

    Attributes:
        params: the best tree, in the user's classes, with its ties filled in.
        residuals: the residuals at `params`, in the function's own tree.
        chi_square: the sum of the squared residuals; under a robust `loss=`, twice SciPy's cost.
        degrees_of_freedom: the number of real residuals, less that of the parameters. A residual
            that is zero and has no slope, as under a mask, does not count.

    Examples:
        >>> from jax_diffspec.fit import least_squares
        >>> jax.config.update("jax_enable_x64", True)
        >>> fit = least_squares(lambda p: p["mean"] - jnp.array([1.0, 3.0]), {"mean": 0.0})
        >>> print(fit.names, fit.covariance.round(2))
        ['mean'] [[1.]]
        >>> print(fit.error_of(lambda p: 3 * p["mean"]).round(2))
        3.0
    """

    residuals: Any = None  # a fit that release 0.4.0 stored has none

    def __init__(
        self,
        unravel: Unravel,
        vector: np.ndarray,
        selection: dict[str, Any],
        *,
        residuals: Any,
        chi_square: float,
        degrees_of_freedom: int,
        uncertainty: Uncertainty,
    ) -> None:
        self.params: T = unravel(vector)
        self.residuals = residuals
        self.chi_square = chi_square
        self.degrees_of_freedom = degrees_of_freedom
        self._unravel = unravel
        self._vector = vector
        self._selection = selection
        self._uncertainty = uncertainty
        if unravel.tied:
            _ = self.errors  # now, before a `derived` function can come to read other values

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
            return numbers_in(forms.values())

        errors = split_like(self._uncertainty.errors(size_along), forms.values())
        return {path: x.astype(forms[path].dtype) for path, x in zip(forms, errors, strict=True)}

    def error_of(self, fn: Callable[[T], Any]) -> Any:
        """The standard error of a function of the parameters, to first order.

        Args:
            fn: a function, written with JAX, that gives an array or a tree of them.

        Returns:
            The errors, in the form of its result.
        """
        if self._unravel.tied:
            require_same_ties(self._unravel, self._vector, jds.split(self.params)[0])
        model = Model(fn, self._unravel, jnp.asarray(self._vector))
        numbers, vectors = np.zeros(1, int), self._vector[None]
        with np.errstate(all="ignore"):
            (slopes,) = jacobians_or_nan(model, model, numbers, vectors)
            return model.in_its_form(self._uncertainty.errors_of(slopes))

    def __eq__(self, other: object) -> bool:
        """Whether both have the same entries, values, chi-square and covariance."""
        if not isinstance(other, Fit):
            return NotImplemented
        mine, theirs = ((x.names, x.chi_square, x.degrees_of_freedom) for x in (self, other))
        if mine != theirs or not np.array_equal(self.covariance, other.covariance):
            return False
        leaves, other_leaves = jax.tree.leaves(self.params), jax.tree.leaves(other.params)
        return len(leaves) == len(other_leaves) and all(
            a is b or np.array_equal(a, b) for a, b in zip(leaves, other_leaves, strict=True)
        )

    def __hash__(self) -> int:
        return hash(self.chi_square)

    def __repr__(self) -> str:
        bounds = _report.bounds_notes(self._unravel, self._vector, self._entries)
        rows = _report.fitted_rows(self._entries, self.covariance, bounds)

        buffers, _ = jds.split(self.params, wrt=self._selection["wrt"])
        for path, tie in self._unravel.tied.items():
            rows += _report.rows_of(path, np.asarray(buffers[path]), self.errors[path], tie)
        explanation = jds.explain(self.params, **self._selection)
        fixed_rows, fixed_arrays = _report.what_is_fixed(explanation, self.params)

        summary = (
            f"chi-square {self.chi_square:.6g}, with {self.degrees_of_freedom:,} degrees of freedom"
        )
        correlations = _report.correlations(self.names, self.covariance)
        return "\n".join([*_report.table(rows + fixed_rows), *fixed_arrays, summary, *correlations])


def fit_at(answer: Candidate, absolute_sigma: bool) -> Fit[Any]:
    """The result for a stack of one point that has passed the test."""
    problem = answer.stack.problem
    point = rows_of(answer.point, 0)
    freedom, spread = rows_of(freedom_and_spread(answer, absolute_sigma), 0)
    return Fit(
        problem.unravel,
        point.vector,
        problem.selection,
        residuals=problem.model.in_its_form(point.residuals),
        chi_square=float(point.cost),
        degrees_of_freedom=int(freedom),
        uncertainty=Uncertainty(*spread),
    )


def require_same_ties(unravel: Unravel, vector: np.ndarray, before: dict[str, Any]) -> None:
    """Refuses to go on if a `derived` function no longer gives the buffers that the fit had."""
    now = jds.split(unravel(vector))[0]
    for path in unravel.tied:
        noise = 1000 * np.finfo(now[path].dtype).eps * np.max(abs(before[path]), initial=0)
        if np.any(abs(now[path] - before[path]) > noise):
            raise ValueError(
                f"the function that derives {path!r} has changed since the fit, as one that reads "
                "a loop's variable does. Bind that value to it, as in lambda p, ratio=ratio: ..."
            )
