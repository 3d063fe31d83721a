"""Solving the easy fits of a batch in the compiled loop, and telling which those are.

The loop's point for a fit is taken only if it is so plainly a minimum that the test in `_answer.py`
would have nothing to look into. Any doubt leaves that fit to `least_squares`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

import jax
import numpy as np

import jax_diffspec as jds

from .. import _criteria as criteria
from .._model import Mode, as_one_vector, forward_mode, transposed_reverse_mode
from .._problem import Problem
from .._types import PyTree, Residuals, Unravel
from . import marquardt
from .chunks import Chunked, chunk_size, rows_of
from .inputs import Inputs
from .marquardt import Evaluation, Marquardt, Outcome, Request

# A chunk runs until its slowest fit has ended. So it is stopped after each of these numbers of
# evaluations, and the fits that are left go on in fewer chunks.
_ROUNDS = (8, 8, 16, 32, 64)


class BatchSolver:
    """`problem` is that of any one fit. The others have its bounds, loss and precision."""

    def __init__(self, function: Residuals, inputs: Inputs, problem: Problem) -> None:
        self._function = function
        self._inputs = inputs
        self._problem = problem
        self.chunk_size = chunk_size(problem.model.widest * len(problem.start), inputs.count)

    def unravel_of(self, params: PyTree) -> Unravel:
        """For the traced start of one fit, whose fixed buffers may be its own."""
        if not self._inputs.has_many_starts:
            return self._problem.unravel
        return jds.ravel(params, bounds="all", **self._problem.selection)[1]

    def starts(self) -> np.ndarray:
        """The vector at which each fit starts."""
        problem = self._problem
        if not self._inputs.has_many_starts:
            start = problem.start.astype(problem.model.dtype)
            return np.broadcast_to(start, (self._inputs.count, len(start)))

        def start_of(params: PyTree, args: Sequence[PyTree], _: None) -> jax.Array:
            return jds.ravel(params, bounds="all", **problem.selection)[0]

        program = Chunked(self._inputs, start_of, self.chunk_size, None)
        starts: np.ndarray = program(np.arange(self._inputs.count), None)
        return starts

    def solve(self, numbers: np.ndarray, starts: np.ndarray) -> tuple[Outcome, np.ndarray]:
        """The loop's outcome for these fits, and for each whether it is an answer."""
        damping = np.full(len(numbers), marquardt.FIRST_DAMPING, starts.dtype)
        outcome = self._run(numbers, starts, damping, _ROUNDS[0])
        for evaluations in _ROUNDS[1:]:
            left = np.flatnonzero(~outcome.has_ended)
            if not len(left):
                break
            later = self._run(
                numbers[left], outcome.point.vector[left], outcome.damping[left], evaluations
            )
            for whole, part in zip(jax.tree.leaves(outcome), jax.tree.leaves(later), strict=True):
                whole[left] = part
        return outcome, self._is_plainly_a_minimum(numbers, starts, outcome)

    def _is_plainly_a_minimum(
        self, numbers: np.ndarray, starts: np.ndarray, outcome: Outcome
    ) -> np.ndarray:
        point = outcome.point
        norms = np.sqrt(np.einsum("...ii->...i", point.products))
        unit_errors = np.sqrt(np.einsum("...ij,...ij->...i", outcome.root, outcome.root))
        errors = unit_errors * np.sqrt(point.share)[:, None]
        sizes = abs(point.vector)
        is_at_bound = (point.vector == self._problem.low) | (point.vector == self._problem.high)

        # `J.T @ J` has the square of the Jacobian's condition number, and must keep a few digits.
        inflation = unit_errors * norms
        is_determined = np.all(
            (norms > 0) & (inflation**2 < 1e-4 / self._problem.model.eps), axis=1
        )
        is_answer: np.ndarray = outcome.is_stationary & is_determined & np.isfinite(point.cost)
        is_answer &= _is_clear_of_underflow(point.share, norms)
        is_answer &= ~criteria.are_several(criteria.is_loose(errors, sizes) & ~is_at_bound)

        # Flat data fit a decay of no height exactly, and its rate then moves only the last digits.
        is_lost_in_rounding = sizes * norms < 100 * outcome.rounding[:, None]
        is_answer &= ~np.any(is_lost_in_rounding & (point.vector != 0), axis=1)

        # An entry that has hardly moved may be on a ridge, and a vague one may be saturated or be
        # running off. In an exact fit all is rounding, and no point could be lower.
        is_doubtful = errors > np.minimum(sizes, abs(point.vector - starts))
        is_doubtful &= (point.cost > 100 * outcome.rounding**2)[:, None]
        for entry in range(starts.shape[1]):
            rows = np.flatnonzero(is_answer & is_doubtful[:, entry])
            if len(rows):
                chosen = rows_of(outcome, rows)
                is_answer[rows] = self._cost_rises_as_it_should(numbers[rows], chosen, entry)
        return is_answer

    def _cost_rises_as_it_should(
        self, numbers: np.ndarray, outcome: Outcome, entry: int
    ) -> np.ndarray:
        """Whether a short move of an entry costs about what the slopes say."""
        point = outcome.point
        move = criteria.third_of_an_error(outcome.root, entry, point.share)
        has_room = point.vector[:, entry] + move[:, entry] <= self._problem.high[entry]
        end = point.vector + np.where(has_room[:, None], move, -move)
        end = np.clip(end, self._problem.low, self._problem.high).astype(point.vector.dtype)

        move = end - point.vector
        expected = np.einsum("bi,bij,bj->b", move, point.products, move)
        by_the_slope = 2 * np.einsum("bi,bi->b", move, point.gradient)
        rise = self._run(numbers, end, outcome.damping, 1).point.cost - point.cost - by_the_slope
        is_as_expected: np.ndarray = (expected / 10 < rise) & (rise < 10 * expected)
        return is_as_expected

    def _run(
        self, numbers: np.ndarray, vectors: np.ndarray, damping: np.ndarray, evaluations: int
    ) -> Outcome:
        request = Request(vectors, damping, np.full(len(numbers), evaluations, np.int32))
        outcome: Outcome = self._program(numbers, request)
        return outcome

    @functools.cached_property
    def _program(self) -> Chunked:
        problem = self._problem
        dtype = problem.model.dtype
        request = Request(np.zeros(len(problem.start), dtype), np.zeros((), dtype), np.int32(0))
        loop = Marquardt(problem.loss, tuple(problem.low), tuple(problem.high), problem.model.eps)

        def compiled(mode: Mode | None) -> Chunked:
            evaluate = functools.partial(self._evaluate, mode)
            return Chunked(self._inputs, evaluate, self.chunk_size, request, driver=loop)

        # A `custom_vjp` has no forward mode, and a loop in its backward rule has no transpose.
        for mode in (forward_mode, transposed_reverse_mode):
            with contextlib.suppress(Exception):
                return compiled(mode)
        return compiled(None)

    def _evaluate(
        self, mode: Mode | None, params: PyTree, args: Sequence[PyTree], request: Request
    ) -> Evaluation:
        """The model of one fit. With no `mode`, each residual takes a reverse pass of its own."""
        unravel = self.unravel_of(params)
        wrt = self._problem.selection["wrt"]

        def residuals_and_values(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
            moved = unravel(vector)
            residuals = as_one_vector(self._function(moved, *args), vector.dtype)
            return residuals, jds.ravel(moved, wrt=wrt, constraints=False)[0].astype(vector.dtype)

        vector = request.vector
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


def _is_clear_of_underflow(share: np.ndarray, norms: np.ndarray) -> np.ndarray:
    """In float32, the square of a residual or a slope of 1e-19 is lost. One fit sums in float64."""
    limits = np.finfo(share.dtype)
    least = limits.tiny / limits.eps
    is_exact = (share == 0) & (limits.bits == 64)
    is_clear: np.ndarray = ((share > least) | is_exact) & np.all(norms**2 > least, axis=1)
    return is_clear
