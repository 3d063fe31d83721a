"""`least_squares_batch`: check the inputs, and search for the answers of a block at a time."""

from __future__ import annotations

import functools
import sys
from typing import Any, TypeVar

import numpy as np

from .._answer import NOT_FINITE
from .._checks import refuse_tracers
from .._losses import Loss
from .._result import fit_at
from .._search import Search
from .._solver import SciPySolver
from .._stack import Stack
from .._types import Constraints, PyTree, Residuals, Selector
from .inputs import Inputs
from .job import Job
from .lists import refuse_ambiguous_lists
from .result import Fits
from .solver import BatchSolver

T = TypeVar("T")

_SECONDS_BEFORE_A_BAR = 3


def least_squares_batch(
    residuals: Residuals,
    params: T,
    *args: Any,
    in_axes: PyTree = 0,
    batch_ndim: int = 1,
    wrt: Selector | None = None,
    constraints: Constraints | None = None,
    absolute_sigma: bool = False,
    allow_float32: bool = False,
    loss: str = "linear",
    f_scale: float = 1.0,
    progress: bool = True,
    **others: Any,
) -> Fits[T]:
    """`least_squares` for many data sets at once, such as the pixels of a map.

    Args:
        residuals: the function for one fit.
        params: the start, for all the fits or for each.
        args: the data.
        in_axes: as for `jax.vmap`, for `(params, *args)`.
        batch_ndim: how many axes hold the fits, from the one that `in_axes` gives. An image has 2.
        wrt: as for `least_squares`.
        constraints: as for `least_squares`.
        absolute_sigma: as for `least_squares`.
        allow_float32: as for `least_squares`.
        loss: the name of one of SciPy's losses.
        f_scale: the size of a residual from which on that loss takes it for an outlier.
        progress: whether work of more than a few seconds shows a bar, in a terminal or a notebook.
        others: are refused, since the loop is not SciPy's.

    Returns:
        The `Fits`. One that fails, or has NaN in its data, has NaN values, and spoils no other.

    Examples:
        >>> from jax_diffspec.fit import least_squares_batch
        >>> jax.config.update("jax_enable_x64", True)
        >>> data = jnp.array([[1.0, 3.0], [4.0, 8.0]])
        >>> fits = least_squares_batch(lambda p, y: p["m"] - y, {"m": 0.0}, data, in_axes=(None, 0))
        >>> print(fits.params["m"].round(2), fits.errors["m"].round(2))
        [2. 6.] [1. 2.]
    """
    _refuse_scipys_options(others, loss)
    refuse_tracers(params, args)
    read = functools.partial(Inputs, in_axes=in_axes, ndim=batch_ndim, wrt=wrt)
    inputs = read(params, args)
    refuse_ambiguous_lists(residuals, inputs, (params, args), read)
    with np.errstate(all="ignore"):  # a fit that fails has NaN and infinities on its way
        job = Job(
            residuals, inputs, wrt, constraints, Loss(loss, f_scale), absolute_sigma, allow_float32
        )
        fits: Fits[T] = Fits(job)
        fill_in = _fit_one_by_one if job.problem.has_tangent_space else _fit_together
        if inputs.count:
            with _progress_bar(inputs.count, progress) as bar:
                fill_in(fits, job, bar)
    return fits


def _fit_together(fits: Fits[Any], job: Job, bar: Any) -> None:
    starts = job.checked_starts()
    solver = BatchSolver(job.model.program, job.problem)
    for numbers in job.blocks():
        search = Search(Stack(job.problem, job.model, numbers, starts[numbers]), solver)
        for answer in search.answers():
            fits._add_answers(answer, job)
            bar.update(len(answer))
        failed = search.is_open
        fits._add_failures(numbers[failed], search.is_void[failed], search.messages[failed])
        bar.update(int(failed.sum()))
    job.refuse_integer_overflow(np.flatnonzero(fits.converged))


def _fit_one_by_one(fits: Fits[Any], job: Job, bar: Any) -> None:
    """A tangent space needs a new origin, and so a new model, for each fit."""
    job.checked_starts()  # so that a bad one is refused before the long work
    for number, is_finite in enumerate(job.inputs.is_finite_start()):
        if is_finite:
            search = Search(Stack.of_one(job.problem_of(number)), SciPySolver({}))
            for answer in search.answers():
                fits._add_single(number, fit_at(answer, job.absolute_sigma))
            if search.is_open[0]:
                fits._add_failures(number, search.is_void[0], search.messages[0])
        else:
            fits._add_failures(number, True, NOT_FINITE)
        bar.update(1)


def _refuse_scipys_options(options: dict[str, Any], loss: Any) -> None:
    if "bounds" in options:
        raise TypeError(
            "least_squares_batch takes no bounds=. Give constraints={path: between(...)}."
        )
    if options:
        raise TypeError(
            f"least_squares_batch takes no {min(options)}=, since its loop is not SciPy's. Drop "
            "it, or call least_squares for each fit."
        )
    if callable(loss):
        raise TypeError(
            "least_squares_batch takes a loss only by its name, such as 'soft_l1'. For a function, "
            "call least_squares for each fit."
        )


def _progress_bar(total: int, is_wanted: bool) -> Any:
    from tqdm import tqdm

    # Under pythonw there is no stderr, and a GUI may put an object of its own there.
    is_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    is_watched = sys.stderr is not None and (is_terminal or "ipykernel" in sys.modules)
    is_shown = is_wanted and is_watched
    return tqdm(total=total, unit="fit", delay=_SECONDS_BEFORE_A_BAR, disable=not is_shown)
