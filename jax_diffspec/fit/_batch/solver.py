"""The model of a batch as compiled programs: the `Source` of its stacks, and their `Solver`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

import jax_diffspec as jds

from .._losses import Loss
from .._model import Mode, as_one_vector, forward_mode, transposed_reverse_mode
from .._problem import Problem
from .._rows import rows_of
from .._stack import Stack
from .._types import PyTree, Residuals
from .chunks import Chunked, first_result
from .inputs import Inputs
from .marquardt import FIRST_DAMPING, Evaluation, Marquardt, Request


class _Round(NamedTuple):
    """Some fields of a `Request`. `reach_inside` is for a fit that keeps inside its bounds."""

    evaluations: int
    stride: float
    reach_inside: float


# A group runs until its slowest fit has ended. So a run has rounds, after each of which the fits
# that are left go on in fewer groups. A fit that lasts long is in a curved valley, as for two rates
# that are alike, where the damping must be set finely.
_ROUNDS = (_Round(10, 10, 0.5), _Round(22, 10, 0.5), _Round(48, 2, 1), _Round(150, 2, 1))


class BatchSolver:
    """`problem` is that of any one fit. The others have its bounds, loss and precision."""

    ways = 2
    max_full_steps = 1
    worth_a_run = worth_a_step = 2.5e-5  # a two-hundredth of a standard error
    first_trials = 8
    ftol = 0.0
    stopped: str | None = None

    def __init__(self, function: Residuals, inputs: Inputs, problem: Problem) -> None:
        self._function = function
        self._inputs = inputs
        self._problem = problem
        self._dtype = problem.model.dtype
        # A robust loss changes its weights with each step, and so nears its minimum slowly.
        self.max_runs = 6 if problem.loss.is_robust else 2
        self._program = self._traced()
        self.rows_at_once = self._program.size

    def results(self, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self._program(first_result, numbers, vectors.astype(self._dtype)), float)

    def results_and_slopes(
        self, numbers: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        residuals, slopes = self._program(_with_slopes, numbers, vectors.astype(self._dtype))
        return np.asarray(residuals, float), np.array(slopes, float)

    def values(self, numbers: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the fits with these numbers: all tangent buffers, flat, and their Jacobian."""
        values, slopes = self._program(_values, numbers, vectors.astype(self._dtype))
        return values, np.asarray(slopes, float)

    def run(self, stack: Stack, vectors: np.ndarray, way: int) -> np.ndarray:
        """After the first way, the loop is wary of steps that are long beside an entry's value."""
        ends = self._descend(stack, vectors, is_wary=way > 0, keeps_inside=False)

        # One long step onto a bound, as to a height or a width of zero, can take away the slopes of
        # the other entries, and so lose a strong signal. Such fits also try to stay inside.
        is_on_a_bound = ((ends == stack.low) | (ends == stack.high)) & (ends != vectors)
        rows = np.flatnonzero(is_on_a_bound.any(axis=1))
        if len(rows):
            again = stack[rows]
            others = self._descend(again, vectors[rows], is_wary=True, keeps_inside=True)
            less_a_share = 1 - 1 / self._problem.model.size
            is_lower = again.cost(others) < less_a_share * again.cost(ends[rows])
            ends[rows[is_lower]] = others[is_lower]
        return ends

    def _descend(
        self, stack: Stack, vectors: np.ndarray, is_wary: bool, keeps_inside: bool
    ) -> np.ndarray:
        loss = self._problem.loss
        ones = np.ones(len(stack))
        unit = ones * (loss.scale if loss.is_robust else 1)
        if self._dtype != np.float64 and not loss.is_robust:  # the squares must stay in its range
            unit = stack.probe(vectors, lambda _, residuals: abs(residuals).max(axis=1))
            unit = np.where(unit > 0, unit, 1)
        request = Request(
            vector=vectors,
            low=stack.low,
            high=stack.high,
            unit=unit,
            damping=FIRST_DAMPING * ones,
            is_wary=is_wary * ones,
            stride=ones,  # each round sets this and the next two
            reach=ones,
            evaluations=ones,
        )
        request = jax.tree.map(lambda array: array.astype(self._dtype), request)

        def run_rounds(rows: np.ndarray, takes_differences: bool) -> None:
            # The loss's scale travels as `unit`, so that a new scale compiles nothing.
            loop = Marquardt(Loss(loss.function), stack.eps, takes_differences)
            for evaluations, stride, reach_inside in _ROUNDS:
                if not len(rows):
                    return
                request.evaluations[:] = evaluations
                request.stride[:] = stride
                request.reach[:] = reach_inside if keeps_inside else 1
                outcome = self._program(loop, stack.numbers[rows], rows_of(request, rows))
                request.vector[rows], request.damping[rows], has_ended, lacks_slopes[rows] = outcome
                rows = rows[~has_ended]

        lacks_slopes = np.zeros(len(stack), bool)
        run_rounds(np.arange(len(stack)), takes_differences=False)
        request.damping[:] = FIRST_DAMPING
        run_rounds(np.flatnonzero(lacks_slopes), takes_differences=True)
        return np.asarray(request.vector, float)

    def _traced(self) -> Chunked:
        problem = self._problem

        def in_mode(mode: Mode | None) -> Chunked:
            evaluate = functools.partial(self._evaluate, mode)
            entries = problem.model.widest * len(problem.start)
            return Chunked(self._inputs, evaluate, problem.start.astype(self._dtype), entries)

        # A `custom_vjp` has no forward mode, and a loop in its backward rule has no transpose.
        for mode in (forward_mode, transposed_reverse_mode):
            with contextlib.suppress(Exception):
                return in_mode(mode)
        return in_mode(None)

    def _evaluate(
        self, mode: Mode | None, params: PyTree, args: Sequence[PyTree], vector: jax.Array
    ) -> Evaluation:
        """The model of one fit. With no `mode`, each residual takes a reverse pass of its own."""
        unravel = self._problem.unravel
        if self._inputs.has_many_starts:  # each fit may have fixed buffers of its own
            unravel = jds.ravel(params, bounds="all", **self._problem.selection)[1]
        wrt = self._problem.selection["wrt"]

        def residuals_and_values(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            moved = unravel(vector)
            residuals = as_one_vector(self._function(moved, *args), vector.dtype)
            return residuals, jds.ravel(moved, wrt=wrt, constraints=False)[0].astype(vector.dtype)

        directions = np.eye(len(vector), dtype=vector.dtype)
        if mode is forward_mode:  # this traces the model once, where the others trace it twice
            push = functools.partial(jax.jvp, residuals_and_values, (vector,))
            (residuals, values), slopes = jax.vmap(push, out_axes=(None, 0))((directions,))
            return Evaluation(residuals, slopes[0], values, slopes[1].T)
        if mode is None:
            slopes = [x.T for x in jax.jacrev(residuals_and_values)(vector)]
        else:
            slopes = jax.vmap(mode(residuals_and_values, vector))(directions)
        residuals, values = residuals_and_values(vector)
        return Evaluation(residuals, slopes[0], values, slopes[1].T)


def _with_slopes(evaluate: Callable[[jax.Array], Evaluation], vectors: jax.Array) -> Any:
    found = evaluate(vectors)
    return found.residuals, found.slopes


def _values(evaluate: Callable[[jax.Array], Evaluation], vectors: jax.Array) -> Any:
    found = evaluate(vectors)
    return found.values, found.value_slopes
