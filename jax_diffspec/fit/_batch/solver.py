"""The `Solver` of a batch: it runs the compiled loop, and regroups the fits when that pauses."""

from __future__ import annotations

import jax
import numpy as np

from .._losses import Loss
from .._problem import Problem
from .._rows import rows_of, with_rows
from .._stack import Stack
from .chunks import Chunked
from .marquardt import Marquardt, Request, State


class BatchSolver:
    """`problem` is that of any one fit. The others have its bounds, loss and precision."""

    max_full_steps = 1
    gains_by_restarting = False
    worth_a_run = worth_a_step = 2.5e-5  # a two-hundredth of a standard error
    is_thorough = False
    ftol = 0.0
    stopped: str | None = None

    def __init__(self, program: Chunked, problem: Problem) -> None:
        self._program = program
        self._problem = problem
        self._dtype = problem.model.dtype
        # A robust loss changes its weights with each step, and so nears its minimum slowly.
        self.runs: tuple[int, ...] = (1, 6 if problem.loss.is_robust else 2)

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
