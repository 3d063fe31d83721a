"""The result of a batch of fits."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import jax
import numpy as np

import jax_diffspec as jds

from .._model import as_one_vector, numbers_in, split_like
from .._result import Fit, require_same_ties
from .._search import ConvergenceError
from .._types import PyTree
from .._uncertainty import Uncertainty, covariance_from_root, errors_from_root
from .chunks import Chunked
from .job import Job
from .marquardt import Outcome

T = TypeVar("T")


class Fits(Generic[T]):
    """What `least_squares_batch` found. Each array has a leading axis for the fits.

    `fits[i]` is the `Fit` of one of them, and raises `ConvergenceError` for one that failed. Its
    `residuals` are computed then, and are `None` if the function or the data have changed.

    Attributes:
        converged: for each fit, whether it has an answer. The values of the others are NaN.
        names: the entries that were fitted. None is tied.
        covariance: that of those entries, in natural units.
        chi_square: as for one fit.
        degrees_of_freedom: as for one fit; 0 for one that failed.

    Examples:
        >>> from jax_diffspec.fit import least_squares_batch
        >>> jax.config.update("jax_enable_x64", True)
        >>> data = jnp.array([[1.0, 3.0], [jnp.nan, 0.0]])
        >>> fits = least_squares_batch(lambda p, y: p - y, 0.0, data, in_axes=(None, 0))
        >>> print(fits.converged, fits.params.round(2), round(fits[0].chi_square, 2))
        [ True False] [ 2. nan] 2.0
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        count = job.inputs.count
        problem = job.problem
        self.names: list[str] = problem.unravel.linearize(problem.start).names
        self.converged = np.zeros(count, bool)
        self.covariance = np.full((count, len(self.names), len(self.names)), np.nan)
        self.chi_square = np.full(count, np.nan)
        self.degrees_of_freedom = np.zeros(count, int)

        # `_values` and `_errors` have each number of each tangent buffer, tied ones too.
        self._buffers = jds.split(job.example, wrt=job.wrt)[0]
        all_names = jds.ravel(job.example, wrt=job.wrt, constraints=False, bounds=True)[1].names
        position_of = {name: position for position, name in enumerate(all_names)}
        self._named = [position_of[name] for name in self.names]
        self._values = np.full((count, len(all_names)), np.nan)
        self._errors = np.full((count, len(all_names)), np.nan)

        # The fits from the compiled loop are kept as arrays, and the few others as they are.
        self._vectors = np.full((count, len(problem.start)), np.nan, problem.model.dtype)
        self._roots = np.full((count, len(problem.start), len(problem.start)), np.nan)
        self._roundings = np.zeros(count)
        self._singles: dict[int, Fit[T]] = {}
        self._causes: dict[int, str] = {}

    def _add_from_the_loop(self, numbers: np.ndarray, outcome: Outcome) -> None:
        point = outcome.point
        problem = self._job.problem
        freedom = np.maximum(point.data_count.astype(int) - problem.count, 0)
        variance = problem.loss.variance(
            point.cost, freedom, self._job.absolute_sigma, outcome.residuals, outcome.is_datum
        )
        roots = outcome.plain_root * np.sqrt(variance.astype(float))[:, None, None]

        self.converged[numbers] = True
        self.chi_square[numbers] = point.cost
        self.degrees_of_freedom[numbers] = freedom
        self.covariance[numbers] = covariance_from_root(
            outcome.value_slopes[:, self._named] @ roots
        )
        self._values[numbers] = outcome.values
        self._errors[numbers] = errors_from_root(outcome.value_slopes, roots)
        self._vectors[numbers] = point.vector
        self._roots[numbers] = roots
        self._roundings[numbers] = outcome.rounding

        # With no scatter to go by, nothing is determined. One fit at a time knows how to say so.
        for number in numbers[np.isinf(variance)].tolist():
            self._add_single(number, self._job.fit_alone(number))

    def _add_single(self, number: int, fit: Fit[T]) -> None:
        self.converged[number] = True
        self.chi_square[number] = fit.chi_square
        self.degrees_of_freedom[number] = fit.degrees_of_freedom
        self.covariance[number] = fit.covariance
        self._errors[number] = numbers_in(fit.errors.values())
        self._singles[number] = fit

    def _add_failure(self, number: int, cause: str) -> None:
        self._causes[number] = cause

    @functools.cached_property
    def params(self) -> T:
        """The best trees, as one. What all the fits share is broadcast, and takes no memory."""
        leaves, treedef = jax.tree.flatten(self._job.inputs.all_starts())
        buffers = split_like(self._values, self._buffers.values())
        for position, buffer in self._job.buffer_numbers().items():
            like = list(self._buffers.values())[buffer] if buffer is not None else leaves[position]
            if buffer is None:  # a point of a tangent space, which only single fits have
                leaves[position] = np.full(like.shape, np.nan, like.dtype)
            else:
                leaves[position] = buffers[buffer].astype(like.dtype)
            for number, fit in self._singles.items():
                leaves[position][number] = jax.tree.leaves(fit.params)[position]
        params: T = jax.tree.unflatten(treedef, leaves)
        return params

    @functools.cached_property
    def errors(self) -> dict[str, np.ndarray]:
        """The standard error of each buffer, tied ones too, by path."""
        errors = split_like(self._errors, self._buffers.values())
        return dict(zip(self._buffers, errors, strict=True))

    def error_of(self, fn: Callable[[T], Any]) -> PyTree:
        """The standard error of a function of one fit's parameters, to first order, for each fit.

        Args:
            fn: a function, written with JAX, that gives an array or a tree of them.

        Returns:
            The errors, in the form of its result, with a leading axis.
        """
        job = self._job
        form = jax.eval_shape(lambda: fn(job.problem.unravel(job.problem.start)))
        likes, treedef = jax.tree.flatten(form)
        size = jax.eval_shape(lambda tree: as_one_vector(tree, float), form).size
        errors = np.full((len(self), size), np.nan)

        def slopes_of(params: PyTree, args: Sequence[PyTree], vector: jax.Array) -> jax.Array:
            unravel = job.solver.unravel_of(params)
            jacobian = jax.jacfwd if size > len(vector) else jax.jacrev
            slopes: jax.Array = jacobian(lambda x: as_one_vector(fn(unravel(x)), x.dtype))(vector)
            return slopes

        from_the_loop = np.setdiff1d(np.flatnonzero(self.converged), list(self._singles))
        if len(from_the_loop):
            self._require_same_ties(int(from_the_loop[0]))
            program = Chunked(job.inputs, slopes_of, job.solver.chunk_size, self._vectors[0])
            for numbers in job.blocks(from_the_loop):
                slopes = program(numbers, self._vectors[numbers])
                errors[numbers] = errors_from_root(slopes, self._roots[numbers])
        # One fit at a time takes a difference where autodiff gives NaN.
        for number in np.flatnonzero(self.converged & np.isnan(errors).any(axis=1)).tolist():
            errors[number] = numbers_in(jax.tree.leaves(self[number].error_of(fn)))
        return jax.tree.unflatten(treedef, split_like(errors, likes))

    def __len__(self) -> int:
        return len(self.converged)

    def __getitem__(self, number: int) -> Fit[T]:
        number = range(len(self))[operator.index(number)]
        if number in self._singles:
            return self._singles[number]
        if not self.converged[number]:
            cause = self._causes.get(number, "its residuals are NaN or infinite at the start.")
            raise ConvergenceError(f"fit {number} failed: {cause}")
        return self._fit_from_the_loop(number)

    def _fit_from_the_loop(self, number: int) -> Fit[T]:
        """From what was kept, since the user's function or data may have changed by now."""
        self._require_same_ties(number)
        vector = self._vectors[number].astype(float)
        chi_square = float(self.chi_square[number])
        problem = self._job.problem_of(number)
        residuals = problem.model(vector)
        change = abs(np.sqrt(problem.loss.cost(residuals)) - np.sqrt(chi_square))
        noise = np.sqrt(problem.model.eps * chi_square) + 10 * self._roundings[number]
        return Fit(
            problem.unravel,
            vector,
            problem.selection,
            residuals=problem.model.in_its_form(residuals) if change <= noise else None,
            chi_square=chi_square,
            degrees_of_freedom=int(self.degrees_of_freedom[number]),
            uncertainty=Uncertainty.of_root(self._roots[number]),
        )

    def _require_same_ties(self, number: int) -> None:
        if self._job.problem.unravel.tied:
            unravel = self._job.problem_of(number).unravel
            values = split_like(self._values[number], self._buffers.values())
            require_same_ties(
                unravel, self._vectors[number], dict(zip(self._buffers, values, strict=True))
            )

    def __repr__(self) -> str:
        failed = np.flatnonzero(~self.converged)
        lines = [f"{len(self):,} fits of {len(self.names)} parameters; {len(failed):,} failed"]
        if len(failed):
            lines[0] += f", the first being fits[{failed[0]}]"
        if self.converged.any():
            lines.append(f"median chi-square {np.median(self.chi_square[self.converged]):.6g}")
        return "\n".join(lines)
