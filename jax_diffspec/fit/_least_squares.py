"""`least_squares`: check the start, run the solver, and make sure that it has arrived."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import numpy as np

import jax_diffspec as jds

from ._inputs import path_name, refuse_integer_starts, refuse_tracers
from ._model import Model
from ._result import Fit
from ._solver import TOLERANCES, Run, SlopeError, Solver
from ._uncertainty import Uncertainty

T = TypeVar("T")

_MAX_RUNS = 8
_OURS = {
    "bounds": "Give constraints={path: between(low, high)}.",
    "jac": "It comes from JAX; for a derivative of your own, use custom_jvp.",
    "args": "Give the arguments after params.",
    "kwargs": "Bind them with functools.partial.",
}


class ConvergenceError(RuntimeError):
    """The solver stopped before it reached a minimum.

    Attributes:
        params: the last point, from which another fit can go on.

    Examples:
        >>> from jax_diffspec.fit import ConvergenceError, least_squares
        >>> try:
        ...     least_squares(lambda p: jnp.exp(p["x"]) - 2, {"x": 9.0}, max_nfev=2)
        ... except ConvergenceError as error:
        ...     print(error.params["x"] < 9)
        True
    """

    def __init__(self, message: str, params: Any = None) -> None:
        super().__init__(message)
        self.params = params


def least_squares(
    residuals: Callable[..., Any],
    params: T,
    *args: Any,
    wrt: Any = None,
    constraints: Any = None,
    absolute_sigma: bool = False,
    **options: Any,
) -> Fit[T]:
    """Minimises the sum of the squares of `residuals(params, *args)`.

    Args:
        residuals: a function, written with JAX, that gives any tree of real or complex arrays.
        params: the start. Its tangent buffers are fitted.
        args: the data. Arrays are traced, and all else is passed as it is.
        wrt: narrows the fit to some buffers, as for `grad`.
        constraints: as for `wrap_optimizer`. `positive` and `between` include their bounds here.
        absolute_sigma: whether the residuals are divided by their true standard deviations. If not,
            the errors are scaled by the root of chi-square over the degrees of freedom.
        options: passed on to `scipy.optimize.least_squares`, such as `loss` or `max_nfev`.

    Returns:
        A `Fit`, which prints as a table.

    Raises:
        ConvergenceError: if the solver does not reach a minimum.

    Examples:
        >>> from jax_diffspec.fit import least_squares
        >>> fit = least_squares(lambda p, y: p["mean"] - y, {"mean": 0.0}, jnp.array([1.0, 3.0]))
        >>> print(f"{fit.params['mean']:.2f} ± {fit.errors['mean']:.2f}")
        2.00 ± 1.00
    """
    for name in _OURS.keys() & options.keys():
        raise TypeError(f"least_squares takes no {name}=. {_OURS[name]}")
    refuse_tracers(params, args)
    if wrt is None:
        refuse_integer_starts(params)
    selection = {"wrt": wrt, "constraints": {} if constraints is None else constraints}
    # A tangent is measured from the start of a run, and its errors must be those at the end.
    has_tangent_space = any(
        map(_has_a_tangent_space, jax.tree.leaves(params, _has_a_tangent_space))
    )
    earlier = np.inf
    for number in range(_MAX_RUNS):
        start, unravel = jds.ravel(params, bounds=True, **selection)
        model = Model(residuals, unravel, start, args)
        run, freedom = _run(model, unravel, np.asarray(start, float), options)
        params, is_stuck = unravel(run.vector), run.chi_square >= earlier * (1 - 1e-3)
        if run.failure:
            _fail(run, unravel, run.failure, "Raise max_nfev=, or give a better start or bounds.")
        has_arrived = not TOLERANCES.isdisjoint(options) or _has_arrived(run, model)
        if not has_arrived and is_stuck and run.met_a_wall:
            cure = "Give bounds that keep the residuals finite."
            _fail(run, unravel, "Each step that would help gives NaN or infinity.", cure)
        if is_stuck or (has_arrived and (number > 0 or not has_tangent_space)):
            break
        earlier = run.chi_square
    else:
        _fail(run, unravel, "The solver keeps stopping early.", "Give a better start, or bounds.")
    variance = 1.0 if absolute_sigma else run.chi_square / freedom if freedom else np.inf
    uncertainty = Uncertainty(run.jacobian, model.eps, variance)
    return Fit(params, unravel, run, uncertainty, freedom, selection)


def _run(model: Model, unravel: Any, start: np.ndarray, options: Any) -> tuple[Run, int]:
    """It also gives the degrees of freedom."""
    idle = len(unravel.linearize(start).idle)
    solver = Solver(model, unravel, idle, options)
    _check_start(solver, start)
    try:
        with np.errstate(all="ignore"):  # SciPy meets infinities in trial steps, and handles them
            run = solver.run(start)
    except SlopeError as error:
        vector, entry = error.args
        is_start = np.array_equal(vector, start)
        where = "at the start" if is_start else "on the way"
        message = (
            f"the derivative of the residuals by {unravel.names[entry]!r} is not finite {where}, "
            "as that of a root or a norm at zero is not. Keep away from such a point, with "
            "another start or with bounds, or guard it with jnp.where on the function's input."
        )
        if is_start:
            raise ValueError(message) from None
        raise ConvergenceError(message, unravel(vector)) from None
    return run, model.size - len(start) + idle


def _check_start(solver: Solver, start: np.ndarray) -> None:
    model, unravel, count = solver.model, solver.unravel, len(start) - solver.idle
    if not count:
        raise ValueError(
            "params has nothing to fit: no float in it moves. Write a start as 1.0, not 1; "
            "jax_diffspec.explain shows what is held fixed."
        )
    if model.size < count:
        raise ValueError(
            f"there are fewer residuals ({model.size}) than parameters ({count}, from "
            f"{unravel.names[0]!r} to {unravel.names[-1]!r}). Return each residual, and not a sum "
            "of their squares; add data; or freeze some parameters."
        )
    for entry in np.flatnonzero(~np.isfinite(start)):
        raise ValueError(
            f"params at {unravel.names[entry]!r} is {start[entry]}. Give a finite start."
        )
    values = solver.residuals(start)
    if not np.isfinite(values).all():
        pairs = jax.tree.leaves_with_path(model.in_its_form(values))
        path, array = next((path, x) for path, x in pairs if not np.isfinite(x).all())
        index = np.argwhere(~np.isfinite(array))[0].tolist()
        name = f"{path_name(path)}{index or ''}"
        raise ValueError(
            f"the residual{f' at {name!r}' if name else ''} is not finite at the start: it is "
            f"{array[tuple(index)]}. Remove NaN from the data, and zeros from what divides them, "
            "or start where the model is defined."
        )


def _has_a_tangent_space(node: Any) -> bool:
    return isinstance(jds.spec_of(type(node)), jds.TangentSpace)


def _has_arrived(run: Run, model: Model) -> bool:
    """Whether no entry by itself could still lower chi-square by more than its own share."""
    norms = np.linalg.norm(run.jacobian, axis=0)
    rounding = 100 * model.eps * np.linalg.norm(run.vector * norms)
    return bool(_gains(run).max() <= 0.1 * np.sqrt(run.chi_square / model.size) + rounding)


def _gains(run: Run) -> np.ndarray:
    """For each entry, the part of the residuals that it could remove."""
    norms = np.linalg.norm(run.jacobian, axis=0)
    return np.where(run.at_bound, 0, abs(run.gradient) / np.where(norms > 0, norms, 1))


def _fail(run: Run, unravel: Any, cause: str, cure: str) -> NoReturn:
    raise ConvergenceError(
        f"the fit did not converge, least of all in {unravel.names[_gains(run).argmax()]!r}. "
        f"{cause} {cure} The last point is this error's params.",
        unravel(run.vector),
    )
