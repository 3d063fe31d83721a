"""Running a function of one fit on many, in chunks of one size, so that it is compiled once.

On a CPU the sizes depend on the model alone. So each fit meets the same machine code, and rounds
in the same way, in a batch of any length.
"""

from __future__ import annotations

import dataclasses
import math
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._programs import Program
from .._rows import joined, rows_of
from .._types import PyTree
from .inputs import Inputs

# On a CPU, a chunk is worked off in groups that stay in the cache, and its padding is skipped.
_ENTRIES_IN_A_GROUP = 2**15
_MAX_GROUP = 32
_MAX_GROUP_WITH_A_LOOP = 2
_GROUPS_IN_A_CHUNK = 16
_CHUNKS_IN_A_PIECE = 4  # so that several cores can share a piece
_SECONDS_WORTH_A_THREAD = 0.003
# An accelerator needs far more at once to be kept busy.
_ENTRIES_ON_AN_ACCELERATOR = 2**24

OfOneFit = Callable[[PyTree, Sequence[PyTree], jax.Array], PyTree]
# It gets the function of a group's vectors, and its own argument for that group.
Task = Callable[[Callable[[jax.Array], Any], Any], Any]


def whole_result(function: Callable[[jax.Array], Any], vectors: jax.Array) -> Any:
    return function(vectors)


def first_result(function: Callable[[jax.Array], Any], vectors: jax.Array) -> Any:
    """The compiler drops the work for the others."""
    return function(vectors)[0]


class Chunked:
    """`function(params, args, vector)` for any of the fits. One trace serves each task.

    Attributes:
        size: the number of fits in a chunk.
        group: the number of those that are worked on at once.
        piece: how many fits to ask for in one call, if the results are large.
    """

    def __init__(
        self,
        inputs: Inputs,
        function: OfOneFit,
        vector: np.ndarray,
        entries: int,
        may_loop: bool = False,
    ) -> None:
        """`vector` gives only a form. `entries` is the size of one fit's largest array."""
        if jax.default_backend() == "cpu":
            self.group = _power_of_two(min(_ENTRIES_IN_A_GROUP // entries, _MAX_GROUP))
            self.size = self.group * (_GROUPS_IN_A_CHUNK if entries < 2**17 else 1)
            self.piece = self.size * (_CHUNKS_IN_A_PIECE if entries < 2**20 else 1)
            if may_loop:  # each fit of a group would take as many turns as the slowest
                self.group = min(self.group, _MAX_GROUP_WITH_A_LOOP)
        else:
            affordable = min(_ENTRIES_ON_AN_ACCELERATOR // entries, 2 * inputs.count - 1)
            self.piece = self.size = self.group = _power_of_two(affordable)

        def of_one(own: Any, common: Any, vector: jax.Array) -> PyTree:
            return function(*inputs.traced(own, common), vector)

        self._inputs = inputs
        self._paces: dict[Task, float] = {}  # the seconds that one fit took of one core, last time
        arguments = rows_of(inputs.chunk(np.zeros(1, int)), 0), inputs.common, vector
        self._program = Program(of_one, *arguments)
        self._program.lower(*arguments)

    def __call__(self, task: Task, numbers: np.ndarray, argument: PyTree) -> PyTree:
        """The results for the fits with these numbers, of which there is at least one."""
        if task not in self._paces and len(numbers) > self.size:  # one chunk shows the pace
            parts = slice(self.size), slice(self.size, None)
            return joined([self(task, numbers[part], rows_of(argument, part)) for part in parts])

        driver = _InGroups(task, self.group)
        threads = self._threads_for(task, len(numbers))
        size = min(self.size, self.group * math.ceil(len(numbers) / (threads * self.group)))
        calls = []
        for first in range(0, len(numbers), size):
            count = min(size, len(numbers) - first)
            rows = first + np.minimum(np.arange(self.size), count - 1)  # repeats fill a chunk up
            data = self._inputs.chunk(numbers[rows]), self._inputs.common
            calls.append((*data, rows_of(argument, rows), np.int32(count)))

        self._program.compile(*calls[0], driver=driver)
        began = time.perf_counter()
        results = jax.tree.map(np.asarray, self._program.in_threads(calls, driver, threads))
        self._paces[task] = (time.perf_counter() - began) * threads / max(len(numbers), size)
        return joined([rows_of(x, slice(call[-1])) for x, call in zip(results, calls, strict=True)])

    def _threads_for(self, task: Task, count: int) -> int:
        """A CPU gives such small arrays to one core. The number of threads changes no result."""
        if jax.default_backend() != "cpu":
            return 1
        worthwhile = self._paces.get(task, 0) * count / _SECONDS_WORTH_A_THREAD
        return max(min(int(worthwhile), os.cpu_count() or 1), 1)


@dataclasses.dataclass(frozen=True)
class _InGroups:
    """Drives a task over as many groups of a chunk as hold its first `count` fits."""

    task: Task
    size: int

    def __call__(self, function: Any, own: Any, common: Any, argument: Any, count: Any) -> Any:
        length = len(jax.tree.leaves(argument)[0])

        def run(first: Any) -> Any:
            def cut(array: jax.Array) -> jax.Array:
                return jax.lax.dynamic_slice_in_dim(array, first, self.size)

            data, given = jax.tree.map(cut, (own, argument))
            return self.task(lambda x: jax.vmap(function, (0, None, 0))(data, common, x), given)

        run = jax.jit(run)  # so that it is traced once for its shapes and for the loop

        def add(group: jax.Array, results: Any) -> Any:
            def put(whole: jax.Array, part: jax.Array) -> jax.Array:
                return jax.lax.dynamic_update_slice_in_dim(whole, part, group * self.size, 0)

            return jax.tree.map(put, results, run(group * self.size))

        form = jax.eval_shape(run, count)
        empty = jax.tree.map(lambda x: jnp.zeros((length, *x.shape[1:]), x.dtype), form)
        return jax.lax.fori_loop(np.int32(0), (count - 1) // self.size + 1, add, empty)


def _power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)
