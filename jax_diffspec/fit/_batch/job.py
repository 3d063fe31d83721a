"""What a call of `least_squares_batch` asks for, once that has been checked."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

import jax_diffspec as jds

from .._least_squares import checked_problem, least_squares
from .._losses import Loss
from .._problem import Problem
from .._result import Fit
from .._types import Constraints, PyTree, Residuals, Selector
from .chunks import Chunked, whole_result
from .inputs import Inputs
from .model import BatchModel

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
        self.wrt = wrt
        self.absolute_sigma = absolute_sigma
        self._function = function
        self._constraints = constraints
        self._loss = loss
        self._allow_float32 = allow_float32

        number = inputs.first_finite_start()
        self.example, args = inputs.one(number)
        if number is None and inputs.has_many_starts:
            self._constraints = None  # a made-up start need not keep to them
        self.problem = self._problem(self.example, args, number)

    @functools.cached_property
    def model(self) -> BatchModel:
        problem = self.problem
        return BatchModel(
            self._function, self.inputs, problem.model, problem.selection, problem.start
        )

    @property
    def suits_the_loop(self) -> bool:
        """A tangent space needs a new origin, and so a new model, for each fit."""
        return not self.problem.has_tangent_space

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

    def fit_alone(self, number: int) -> Fit[Any]:
        params, args = self.inputs.one(number)
        return least_squares(
            self._function,
            params,
            *args,
            wrt=self.wrt,
            constraints=self._constraints,
            absolute_sigma=self.absolute_sigma,
            allow_float32=self._allow_float32,
            loss=self._loss.function,
            f_scale=self._loss.scale,
        )

    def problem_of(self, number: int) -> Problem:
        return self._problem(*self.inputs.one(number), number)

    def _problem(self, params: PyTree, args: Sequence[PyTree], number: int | None) -> Problem:
        if self.inputs.has_many_starts:
            self._refuse_a_start_outside(params, number)
        return checked_problem(
            self._function,
            params,
            args,
            self.wrt,
            self._constraints,
            self._loss,
            self._allow_float32,
        )

    def _refuse_a_start_outside(self, params: PyTree, number: int | None) -> None:
        try:
            jds.ravel(params, wrt=self.wrt, constraints=self._constraints or {}, bounds="all")
        except ValueError as error:
            raise ValueError(f"in fit {number}, {error}") from None
