"""`least_squares`: check the start, search for a minimum, and work out its errors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

import jax_diffspec as jds

from . import _checks
from ._data import Data, with_own_arrays
from ._losses import Loss
from ._problem import Problem
from ._result import Fit, fit_at
from ._search import ConvergenceError as ConvergenceError  # pickles look for it here
from ._search import Search
from ._solver import SciPySolver
from ._stack import Stack
from ._types import Constraints, PyTree, Residuals, Selector

T = TypeVar("T")


def least_squares(
    residuals: Residuals,
    params: T,
    *args: Any,
    wrt: Selector | None = None,
    constraints: Constraints | None = None,
    absolute_sigma: bool = False,
    allow_float32: bool = False,
    **options: Any,
) -> Fit[T]:
    """Minimises the sum of the squares of `residuals(params, *args)`.

    Args:
        residuals: a function, written with JAX, that gives any tree of real or complex arrays.
        params: the start. Its tangent buffers are fitted.
        args: the data. Arrays are traced, a list of numbers becomes a NumPy array, and all else is
            passed as it is.
        wrt: narrows the fit to some buffers, as for `grad`.
        constraints: as for `wrap_optimizer`. `positive`, `between`, `simplex` and `ordered` include
            their edges here.
        absolute_sigma: whether the residuals are divided by their true standard deviations. If not,
            the errors are scaled by the scatter of the residuals.
        allow_float32: for a model or a device that has no float64, which a fit otherwise needs.
        options: those of `scipy.optimize.least_squares`, such as `loss` or `max_nfev`.

    Returns:
        A `Fit`, which prints as a table.

    Raises:
        ConvergenceError: if no point that the solver reaches passes the test of a minimum.

    Examples:
        >>> from jax_diffspec.fit import least_squares
        >>> jax.config.update("jax_enable_x64", True)
        >>> fit = least_squares(lambda p, y: p["mean"] - y, {"mean": 0.0}, [1.0, 3.0])
        >>> print(f"{fit.params['mean']:.2f} ± {fit.errors['mean']:.2f}")
        2.00 ± 1.00
    """
    loss = Loss(options.pop("loss", "linear"), options.pop("f_scale", 1.0))
    solver = SciPySolver(options)
    params = with_own_arrays(params, wrt)
    with np.errstate(all="ignore"):  # trial points may overflow, and are then passed over
        problem = checked_problem(residuals, params, args, wrt, constraints, loss, allow_float32)
        _checks.require_finite_start(problem.model, problem.names, problem.start)
        stack = Stack.of_one(problem)
        first = stack.point(stack.start)
        if not first.is_usable[0]:
            raise ValueError(f"at the start, {stack.describe_flaw(first, 0)}")
        _checks.require_data(first.is_datum)
        search = Search(stack, solver)
        for answer in search.answers():
            return fit_at(answer, absolute_sigma)
        raise search.error(0)


def checked_problem(
    residuals: Residuals,
    params: PyTree,
    args: Sequence[PyTree],
    wrt: Selector | None,
    constraints: Constraints | None,
    loss: Loss,
    allow_float32: bool,
) -> Problem:
    """The problem, after each check that needs no value of the residuals."""
    _checks.refuse_tracers(params, args)
    _checks.refuse_integer_starts(params, wrt)
    if not allow_float32:
        _checks.require_x64()
    selection = {"wrt": wrt, "constraints": {} if constraints is None else constraints}
    problem = Problem(residuals, params, Data(args), loss, selection)
    _checks.require_precision(problem.model, jds.split(params, wrt=wrt)[0], allow_float32)
    _checks.require_enough_residuals(problem.model, problem.names, problem.count)
    _checks.refuse_integer_overflow(problem.model, problem.start)
    return problem
