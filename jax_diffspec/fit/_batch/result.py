"""The result of a batch of fits."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, Generic, NoReturn, TypeVar

import jax
import numpy as np

import jax_diffspec as jds

from .._candidate import Candidate
from .._differences import jacobians_or_nan
from .._model import Model, numbers_in, split_like
from .._result import Fit, require_same_ties
from .._rows import rows_of
from .._search import ConvergenceError
from .._types import PyTree, Unravel
from .._uncertainty import Spread, Uncertainty, freedom_and_spread
from .job import Job
from .model import BatchModel, unravel_for

T = TypeVar("T")


class Status(enum.IntEnum):
    """How a fit of a batch ended. `fits.status` is an array of these numbers.

    Attributes:
        CONVERGED: it is at a minimum, and all its errors are finite.
        UNDETERMINED: it is at a minimum, but some of its entries have infinite errors.
        NO_DATA: its residuals are not finite at the start, or are all masked.
        NO_MINIMUM: no point that it reached passes the test of a minimum.

    Examples:
        >>> from jax_diffspec.fit import Status
        >>> print(jnp.array([0, 2, 3]) == Status.NO_DATA)
        [False  True False]
    """

    CONVERGED = 0
    UNDETERMINED = 1
    NO_DATA = 2
    NO_MINIMUM = 3


_WORDS = ("converged", "converged with entries undetermined", "no usable data", "no minimum")


class Fits(Generic[T]):
    """What `least_squares_batch` found. Each array has the axes of the fits in front.

    `fits[i]`, or `fits[i, j]` for two axes, is the `Fit` of one of them, and raises
    `ConvergenceError` for one that failed. Its `residuals` are computed then. They are `None` if
    the function or the data have changed, and after pickling, which stores neither.

    Attributes:
        status: for each fit, the `Status` with which it ended.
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
        problem = job.problem
        self._job: Job | None = job
        self._starts = job.inputs.without_args()
        self._example = job.example
        self._unravel = problem.unravel
        self._selection = problem.selection
        self._start = problem.start.astype(problem.model.dtype)

        shape, count, size = job.inputs.shape, job.inputs.count, len(problem.start)
        self.names: list[str] = problem.unravel.linearize(problem.start).names
        self.status = np.full(shape, Status.NO_MINIMUM, np.int8)
        self.covariance = np.full((*shape, len(self.names), len(self.names)), np.nan)
        self.chi_square = np.full(shape, np.nan)
        self.degrees_of_freedom = np.zeros(shape, int)

        # `_values` and `_errors` have each number of each tangent buffer, tied ones too.
        self._buffers = jds.split(job.example, wrt=problem.selection["wrt"])[0]
        all_names = problem.value_names
        position_of = {name: position for position, name in enumerate(all_names)}
        self._named = [position_of[name] for name in self.names]
        self._values = np.full((count, len(all_names)), np.nan)
        self._errors = np.full((count, len(all_names)), np.nan)

        # The fits from the compiled loop are kept as arrays, and any others as they are.
        self._vectors = np.full((count, size), np.nan)
        shapes = (size, size), (size, size), (size,), (1,)
        self._spread = Spread(*(np.zeros((count, *shape)) for shape in shapes))
        self._roundings = np.zeros(count)
        self._singles: dict[int, Fit[T]] = {}
        self._causes = np.full(count, "", object)

    def _add_answers(self, answer: Candidate, job: Job) -> None:
        numbers, point = answer.stack.numbers, answer.point
        freedom, spread = freedom_and_spread(answer, job.absolute_sigma)
        uncertainty = Uncertainty(*spread)
        self._values[numbers], slopes = job.model.values(numbers, point.vector)
        self._vectors[numbers] = point.vector
        self._roundings[numbers] = answer.rounding
        for whole, part in zip(self._spread, spread, strict=True):
            whole[numbers] = part
        covariance = uncertainty.covariance_of(slopes.take(self._named, axis=1))
        self._add(numbers, point.cost, freedom, covariance, uncertainty.errors_of(slopes))

    def _add_single(self, number: int, fit: Fit[T]) -> None:
        self._singles[number] = fit
        errors = numbers_in(fit.errors.values())
        self._add(number, fit.chi_square, fit.degrees_of_freedom, fit.covariance, errors)

    def _add(self, numbers: Any, cost: Any, freedom: Any, covariance: Any, errors: Any) -> None:
        index = np.unravel_index(numbers, self.shape)
        is_undetermined = np.isinf(errors).any(axis=-1)
        self.status[index] = np.where(is_undetermined, Status.UNDETERMINED, Status.CONVERGED)
        self.chi_square[index] = cost
        self.degrees_of_freedom[index] = freedom
        self.covariance[index] = covariance
        self._errors[numbers] = errors

    def _add_failures(self, numbers: Any, is_void: Any, causes: Any) -> None:
        self.status.flat[numbers] = np.where(is_void, Status.NO_DATA, Status.NO_MINIMUM)
        self._causes[numbers] = causes

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the axes of the fits."""
        return self._starts.shape

    @functools.cached_property
    def converged(self) -> np.ndarray:
        """For each fit, whether it has an answer. The values of the others are NaN."""
        return self.status <= Status.UNDETERMINED

    @functools.cached_property
    def params(self) -> T:
        """The best trees, as one. What all the fits share is broadcast, and takes no memory."""
        leaves, treedef = jax.tree.flatten(self._starts.all_starts())
        buffers = split_like(self._starts.in_shape(self._values), self._buffers.values())
        for position, buffer in self._buffer_numbers().items():
            like = list(self._buffers.values())[buffer] if buffer is not None else leaves[position]
            if buffer is None:  # a point of a tangent space, which only single fits have
                leaves[position] = np.full(like.shape, np.nan, like.dtype)
            else:
                leaves[position] = buffers[buffer].astype(like.dtype)
            for number, fit in self._singles.items():
                index = np.unravel_index(number, self.shape)
                leaves[position][index] = jax.tree.leaves(fit.params)[position]
        params: T = jax.tree.unflatten(treedef, leaves)
        return params

    def _buffer_numbers(self) -> dict[int, int | None]:
        """For each leaf that a fit moves, by position, its number among the tangent buffers.

        The leaf of a point in a tangent space is no buffer itself, and has `None`.
        """
        buffers, rebuild = jds.split(self._example, wrt=self._selection["wrt"])
        found: dict[int, int | None] = {}

        def look(arrays: list[jax.Array]) -> None:
            number_of = {id(array): number for number, array in enumerate(arrays)}
            moved = rebuild(dict(zip(buffers, arrays, strict=True)))
            for position, leaf in enumerate(jax.tree.leaves(moved)):
                if isinstance(leaf, jax.core.Tracer):
                    found[position] = number_of.get(id(leaf))

        jax.eval_shape(look, list(buffers.values()))
        return found

    @functools.cached_property
    def errors(self) -> dict[str, np.ndarray]:
        """The standard error of each buffer, tied ones too, by path."""
        errors = split_like(self._starts.in_shape(self._errors), self._buffers.values())
        return dict(zip(self._buffers, errors, strict=True))

    def error_of(self, fn: Callable[[T], Any]) -> PyTree:
        """The standard error of a function of one fit's parameters, to first order, for each fit.

        Args:
            fn: a function, written with JAX, that gives an array or a tree of them.

        Returns:
            The errors, in the form of its result, with the axes of the fits in front.
        """
        model = Model(fn, self._unravel, self._start)
        errors = np.full((self.status.size, model.size), np.nan)
        for number, fit in self._singles.items():
            errors[number] = numbers_in(jax.tree.leaves(fit.error_of(fn)))

        from_the_loop = np.flatnonzero(~np.isnan(self._vectors[:, 0]))
        if len(from_the_loop):
            self._checked_unravel(int(from_the_loop[0]))
            source = BatchModel(fn, self._starts, model, self._selection, self._start)
            for first in range(0, len(from_the_loop), source.rows_at_once):
                numbers = from_the_loop[first : first + source.rows_at_once]
                vectors, spread = rows_of((self._vectors, self._spread), numbers)
                with np.errstate(all="ignore"):
                    slopes = jacobians_or_nan(source, model, numbers, vectors)
                    errors[numbers] = Uncertainty(*spread).errors_of(slopes)
        return model.in_its_form(self._starts.in_shape(errors))

    def __getitem__(self, index: int | tuple[int, ...]) -> Fit[T]:
        given = index if isinstance(index, tuple) else (index,)
        if len(given) != len(self.shape) or not all(hasattr(n, "__index__") for n in given):
            raise TypeError(
                f"the fits have shape {self.shape}, and take one integer for each axis, not "
                f"{index!r}. For several fits, index their arrays, such as fits.chi_square."
            )
        index = tuple(
            range(size)[operator.index(n)] for size, n in zip(self.shape, given, strict=True)
        )
        number = int(np.ravel_multi_index(index, self.shape))
        if not self.converged[index]:
            raise ConvergenceError(
                f"fit {', '.join(map(str, index))} failed: {self._causes[number]}"
            )
        if number in self._singles:
            return self._singles[number]
        # It is made from what was kept, since the user's function or data may have changed by now.
        return Fit(
            self._checked_unravel(number),
            self._vectors[number],
            self._selection,
            residuals=self._residuals(number, self.chi_square[index]),
            chi_square=float(self.chi_square[index]),
            degrees_of_freedom=int(self.degrees_of_freedom[index]),
            uncertainty=Uncertainty(*rows_of(self._spread, number)),
        )

    def _residuals(self, number: int, chi_square: float) -> PyTree:
        if self._job is None:
            return None
        problem = self._job.problem_of(number)
        residuals = problem.model(self._vectors[number])
        change = abs(np.sqrt(problem.loss.cost(residuals)) - np.sqrt(chi_square))
        noise = np.sqrt(problem.model.eps * chi_square) + 10 * self._roundings[number]
        return problem.model.in_its_form(residuals) if change <= noise else None

    def _checked_unravel(self, number: int) -> Unravel:
        unravel = self._unravel
        if self._starts.has_many_starts:
            unravel = unravel_for(self._starts.one(number)[0], self._selection)
        if unravel.tied:
            values = split_like(self._values[number], self._buffers.values())
            before = dict(zip(self._buffers, values, strict=True))
            require_same_ties(unravel, self._vectors[number], before)
        return unravel

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Fit[T]]:
        if len(self.shape) > 1:
            raise TypeError(
                f"the fits have shape {self.shape}, so a loop over them has no one meaning. Write "
                "for index in np.ndindex(fits.shape), and read fits[index]."
            )
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> NoReturn:
        raise TypeError("a batch of fits is neither true nor false. Write fits.converged.all().")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Fits | Fit | int):
            return NotImplemented
        raise TypeError("== does not compare fits. Compare their arrays, such as fits.status.")

    __hash__ = object.__hash__

    def __getstate__(self) -> dict[str, Any]:
        # The job holds the function, the data and the compiled programs.
        return vars(self) | {"_job": None}

    def __repr__(self) -> str:
        failed = np.argwhere(~self.converged)
        count = " by ".join(f"{size:,}" for size in self.shape)
        lines = [f"{count} fits of {len(self.names)} parameters; {len(failed):,} failed"]
        if len(failed):
            lines[0] += f", the first being fits{failed[0].tolist()}"
        lines += [f"  {_WORDS[kind]}: {np.sum(self.status == kind):,}" for kind in Status]
        if self.converged.any():
            lines.append(f"median chi-square {np.median(self.chi_square[self.converged]):.6g}")
        return "\n".join(lines)
