"""A function of one fit's parameters and data, compiled with its slopes for any fits of a batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

import jax_diffspec as jds

from .._model import Model, VectorFunction, as_one_vector, transposed_reverse_mode
from .._problem import Problem
from .._types import PyTree, Unravel
from .chunks import Chunked, first_result
from .inputs import Inputs
from .marquardt import Evaluation

# It gives a function's results at a vector, and their slopes, with a row for each entry.
_Differentiate = Callable[[VectorFunction, jax.Array], Any]


class BatchModel:
    """`function(params, *args)`, whose `model` is that for any one fit.

    Attributes:
        program: gives a task the `Evaluation` of each fit.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Inputs,
        model: Model,
        selection: dict[str, Any],
        start: np.ndarray,
    ) -> None:
        self._function = function
        self._inputs = inputs
        self._model = model
        self._selection = selection
        self.program = self._traced(start.astype(model.dtype))
        self.rows_at_once = self.program.piece

    def results(self, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(self._run(first_result, numbers, vectors), float)

    def results_and_slopes(
        self, numbers: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        results, slopes = self._run(_with_slopes, numbers, vectors)
        return np.asarray(results, float), np.array(slopes, float)

    def values(self, numbers: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """All the tangent buffers of these fits, flat, and their Jacobian."""
        values, slopes = self._run(_values, numbers, vectors)
        return values, np.asarray(slopes, float)

    def idle_directions(
        self, problem: Problem, numbers: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        """From the compiled slopes, since `linearize` would take one point after another."""
        slopes = np.nan_to_num(self.values(numbers, vectors)[1], posinf=0, neginf=0)
        idle = np.zeros((len(numbers), len(problem.idle_buffers), len(problem.start)))
        for buffer in set(problem.idle_buffers):
            rows = np.flatnonzero(problem.idle_buffers == buffer)
            entries = np.flatnonzero(problem.entry_buffers == buffer)
            own = slopes[:, problem.value_buffers == buffer][:, :, entries]
            directions = np.linalg.svd(own)[2]  # in the order of how much they stretch
            idle[:, rows[:, None], entries] = directions[:, -len(rows) :]
        return idle

    def _run(self, task: Any, numbers: np.ndarray, vectors: np.ndarray) -> Any:
        return self.program(task, numbers, vectors.astype(self._model.dtype))

    def _traced(self, start: np.ndarray) -> Chunked:
        """The program with the fastest way to differentiate that the function allows."""
        model = self._model

        def traced_with(differentiate: _Differentiate) -> Chunked:
            evaluate = functools.partial(self._evaluate, differentiate)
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
        """This is written for one fit."""
        unravel = self._model.unravel
        if self._inputs.has_many_starts:
            unravel = unravel_for(params, self._selection)

        def results_and_values(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            moved = unravel(vector)
            results = as_one_vector(self._function(moved, *args), vector.dtype)
            values = jds.ravel(moved, wrt=self._selection["wrt"], constraints=False)[0]
            return results, values.astype(vector.dtype)

        (results, values), slopes = differentiate(results_and_values, vector)
        return Evaluation(results, slopes[0], values, slopes[1].T)


def unravel_for(start: PyTree, selection: dict[str, Any]) -> Unravel:
    """A fit with a start of its own may have fixed buffers of its own."""
    return jds.ravel(start, bounds="all", **selection)[1]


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
