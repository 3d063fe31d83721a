"""What a call of `least_squares_batch` asks for, once that has been checked."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jax_diffspec as jds

from .._least_squares import checked_problem
from .._losses import Loss
from .._problem import Problem
from .._types import Constraints, PyTree, Residuals, Selector
from .chunks import Chunked, whole_result
from .inputs import Inputs
from .model import BatchModel, unravel_for

# The fits are searched in blocks of about this many numbers, which bounds the memory.
_ENTRIES_IN_A_BLOCK = 2**21


class Job:
    """The inputs and the options of a batch.

    Attributes:
        example: the start of one fit, which shows the form of them all.
        problem: that fit's problem.
    """

    def __init__(
        self,
        function: Residuals,
        inputs: Inputs,
        wrt: Selector | None,
        constraints: Constraints | None,
        loss: Loss,
        absolute_sigma: bool,
        allow_float32: bool,
    ) -> None:
        self.inputs = inputs
        self.absolute_sigma = absolute_sigma
        self._function = function
        self._checked = functools.partial(
            checked_problem, function, loss=loss, allow_float32=allow_float32
        )
        within = {} if constraints is None else constraints
        self._selection: dict[str, Any] = {"wrt": wrt, "constraints": within}

        number = self._example_number = inputs.first_finite_start()
        self.example, args = inputs.one(number)
        try:
            self.problem = self._problem(self.example, args, number)
        except ValueError:
            if number is not None or not inputs.has_many_starts:
                raise
            # No fit will be made, and a set such as a simplex refuses the made-up start.
            self.problem = self._checked(self.example, args, wrt=wrt, constraints=None)

    @functools.cached_property
    def model(self) -> BatchModel:
        problem = self.problem
        return BatchModel(
            self._function, self.inputs, problem.model, problem.selection, problem.start
        )

    def blocks(self) -> Iterator[np.ndarray]:
        """The numbers of the fits."""
        entries = self.problem.model.size + 4 * len(self.problem.start) ** 2
        size = max(_ENTRIES_IN_A_BLOCK // entries, 1)
        for first in range(0, self.inputs.count, size):
            yield np.arange(first, min(first + size, self.inputs.count))

    def checked_starts(self) -> np.ndarray:
        """The vector of each start. That of a start with NaN in it has NaN."""
        problem, count = self.problem, self.inputs.count
        if not self.inputs.has_many_starts:
            return np.broadcast_to(problem.start, (count, len(problem.start)))

        def start_of(params: PyTree, args: Sequence[PyTree], _: jax.Array) -> jax.Array:
            return jds.ravel(params, bounds="all", **problem.selection)[0]

        unused = np.zeros((count, 1), problem.model.dtype)
        program = Chunked(self.inputs.without_args(), start_of, unused[0], len(problem.start))
        starts = np.asarray(program(whole_result, np.arange(count), unused), float)
        is_inside = (self.problem.low <= starts) & (starts <= self.problem.high)
        is_suspect = ~is_inside.all(axis=1) & self.inputs.is_finite_start()
        for number in np.flatnonzero(is_suspect).tolist():
            self.problem_of(number)  # it raises, and gives the cause
        return starts

    def refuse_integer_overflow(self, numbers: np.ndarray) -> None:
        """These fits have answers. The example may have had NaN for data, or small integers."""
        doubtful = self.problem.model.doubtful_integers() if len(numbers) else []
        for number in self.inputs.with_largest_integers(doubtful, numbers):
            if number != self._example_number:
                self.problem_of(number)

    def problem_of(self, number: int) -> Problem:
        """That of one fit by itself, after all the checks of its start and its arguments."""
        return self._problem(*self.inputs.one(number), number)

    def _problem(self, params: PyTree, args: Sequence[PyTree], number: int | None) -> Problem:
        if self.inputs.has_many_starts:
            try:
                unravel_for(params, self._selection)
            except ValueError as error:
                raise ValueError(f"in fit {number}, {error}") from None
        return self._checked(params, args, **self._selection)
