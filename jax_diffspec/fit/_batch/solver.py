"""The model of a batch as compiled programs: the `Source` of its stacks, and their `Solver`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jax_diffspec as jds

from .._losses import Loss
from .._model import VectorFunction, as_one_vector, transposed_reverse_mode
from .._problem import Problem
from .._rows import rows_of, with_rows
from .._stack import Stack
from .._types import PyTree, Residuals
from .chunks import Chunked, first_result
from .inputs import Inputs
from .marquardt import Evaluation, Marquardt, Request, State

# It gives a function's results at a vector, and their slopes, with a row for each entry.
_Differentiate = Callable[[VectorFunction, jax.Array], Any]


class BatchSolver:
    """`problem` is that of any one fit. The others have its bounds, loss and precision."""

    max_full_steps = 1
    gains_by_restarting = False
    worth_a_run = worth_a_step = 2.5e-5  # a two-hundredth of a standard error
    first_trials = 8
    ftol = 0.0
    stopped: str | None = None

    def __init__(self, function: Residuals, inputs: Inputs, problem: Problem) -> None:
        self._function = function
        self._inputs = inputs
        self._problem = problem
        self._dtype = problem.model.dtype
        self._program = self._traced()
        self.rows_at_once = self._program.piece
        # A robust loss changes its weights with each step, and so nears its minimum slowly.
        self.runs: tuple[int, ...] = (1, 6 if problem.loss.is_robust else 2)

    def results(self, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self._program(first_result, numbers, vectors.astype(self._dtype)), float)

    def results_and_slopes(
        self, numbers: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        residuals, slopes = self._program(_with_slopes, numbers, vectors.astype(self._dtype))
        return np.asarray(residuals, float), np.array(slopes, float)

    def idle_directions(self, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """From the compiled slopes, since `linearize` would take one point after another."""
        problem = self._problem
        slopes = np.nan_to_num(self.values(numbers, vectors)[1], posinf=0, neginf=0)
        idle = np.zeros((len(numbers), len(problem.idle_buffers), len(problem.start)))
        for buffer in set(problem.idle_buffers):
            rows = np.flatnonzero(problem.idle_buffers == buffer)
            entries = np.flatnonzero(problem.entry_buffers == buffer)
            own = slopes[:, problem.value_buffers == buffer][:, :, entries]
            directions = np.linalg.svd(own)[2]  # in the order of how much they stretch
            idle[:, rows[:, None], entries] = directions[:, -len(rows) :]
        return idle

    def values(self, numbers: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the fits with these numbers: all tangent buffers, flat, and their Jacobian."""
        values, slopes = self._program(_values, numbers, vectors.astype(self._dtype))
        return values, np.asarray(slopes, float)

    def run(self, stack: Stack, vectors: np.ndarray, way: int) -> np.ndarray:
        loss = self._problem.loss
        ones = np.ones(len(stack))
        unit = ones * (loss.scale if loss.is_robust else 1)
        if self._dtype != np.float64 and not loss.is_robust:  # the squares must stay in its range
            unit = stack.probe(vectors, lambda _, residuals: abs(residuals).max(axis=1))
            unit = np.where(unit > 0, unit, 1)
        request = Request(vectors, stack.low, stack.high, unit, ones)
        request = jax.tree.map(lambda array: array.astype(self._dtype), request)
        best = self._loop(stack.numbers, request, takes_differences=False).best

        rows = np.flatnonzero(np.isfinite(best.cost) & np.isnan(best.gradient).any(axis=1))
        if len(rows):
            rest = rows_of(request._replace(vector=best.vector), rows)
            best.vector[rows] = self._loop(stack.numbers[rows], rest, True).best.vector
        return np.asarray(best.vector, float)

    def _loop(self, numbers: np.ndarray, request: Request, takes_differences: bool) -> State:
        """Runs the compiled loop from pause to pause, until all these fits have ended."""
        # The loss's scale travels as `unit`, so that a new scale compiles nothing.
        loss = Loss(self._problem.loss.function)
        loop = Marquardt(loss, self._problem.model.eps, takes_differences)
        group = self._program.group
        state = State.at(request.vector)
        while len(rows := np.flatnonzero(~state.has_ended)):
            request.pauses_at[:] = group // 2 if len(rows) > group else 0
            later = self._program(loop, numbers[rows], rows_of((request, state), rows))
            state = with_rows(state, rows, later)
        return state

    def _traced(self) -> Chunked:
        """The program with the fastest way to differentiate that the model allows."""
        model = self._problem.model

        def traced_with(differentiate: _Differentiate) -> Chunked:
            evaluate = functools.partial(self._evaluate, differentiate)
            start = self._problem.start.astype(self._dtype)
            return Chunked(self._inputs, evaluate, start, model.widest * len(start), model.may_loop)

        # A `custom_vjp` has no forward mode, and a loop in its backward rule has no transpose.
        preferred: list[_Differentiate] = [_forward_in_turn] if model.has_waves else []
        for differentiate in (*preferred, _forward, _transposed_reverse):
            with contextlib.suppress(Exception):
                return traced_with(differentiate)
        return traced_with(_reverse)

    def _evaluate(
        self,
        differentiate: _Differentiate,
        params: PyTree,
        args: Sequence[PyTree],
        vector: jax.Array,
    ) -> Evaluation:
        """The model of one fit."""
        unravel = self._problem.unravel
        if self._inputs.has_many_starts:  # each fit may have fixed buffers of its own
            unravel = jds.ravel(params, bounds="all", **self._problem.selection)[1]
        wrt = self._problem.selection["wrt"]

        def residuals_and_values(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            moved = unravel(vector)
            residuals = as_one_vector(self._function(moved, *args), vector.dtype)
            return residuals, jds.ravel(moved, wrt=wrt, constraints=False)[0].astype(vector.dtype)

        (residuals, values), slopes = differentiate(residuals_and_values, vector)
        return Evaluation(residuals, slopes[0], values, slopes[1].T)


def _forward(function: VectorFunction, vector: jax.Array) -> Any:
    push = functools.partial(jax.jvp, function, (vector,))
    return jax.vmap(push, out_axes=(None, 0))((_directions(vector),))


def _forward_in_turn(function: VectorFunction, vector: jax.Array) -> Any:
    """XLA takes a sine for cheap, and under `vmap` would compute it anew for each direction."""
    results, push = jax.linearize(function, vector)
    return results, jax.lax.map(push, _directions(vector))


def _transposed_reverse(function: VectorFunction, vector: jax.Array) -> Any:
    push = transposed_reverse_mode(function, vector)
    return function(vector), jax.vmap(push)(_directions(vector))


def _reverse(function: VectorFunction, vector: jax.Array) -> Any:
    """Each residual takes a pass of its own."""
    return function(vector), [slopes.T for slopes in jax.jacrev(function)(vector)]


def _directions(vector: jax.Array) -> np.ndarray:
    return np.eye(len(vector), dtype=vector.dtype)


def _with_slopes(evaluate: Callable[[jax.Array], Evaluation], vectors: jax.Array) -> Any:
    found = evaluate(vectors)
    return found.residuals, found.slopes


def _values(evaluate: Callable[[jax.Array], Evaluation], vectors: jax.Array) -> Any:
    found = evaluate(vectors)
    return found.values, found.value_slopes
