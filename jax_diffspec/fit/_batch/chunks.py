"""Running a function of one fit on many, in chunks of one size, so that it is compiled once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._programs import Driver, Program
from .._types import PyTree
from .inputs import Inputs

# No array of a chunk has many more entries than this, so that on a CPU it stays in the cache. An
# accelerator needs far more to be kept busy.
_CHUNK_ENTRIES = {"cpu": 2**17}
_CHUNK_ENTRIES_ELSEWHERE = 2**24

OfOneFit = Callable[[PyTree, Sequence[PyTree], PyTree], PyTree]


def chunk_size(entries_for_each_fit: int, count: int) -> int:
    """A power of 2, so that batches of about one size share a program."""
    entries = _CHUNK_ENTRIES.get(jax.default_backend(), _CHUNK_ENTRIES_ELSEWHERE)
    affordable = max(entries // entries_for_each_fit, 1)
    return int(min(2 ** (affordable.bit_length() - 1), 2 ** max(count - 1, 0).bit_length()))


def rows_of(tree: PyTree, rows: np.ndarray) -> PyTree:
    """These rows of each array in a tree."""
    return jax.tree.map(lambda array: array[rows], tree)


class Chunked:
    """`function(params, args, extra)` for any of the fits. `extra` is a tree of arrays for each."""

    def __init__(
        self,
        inputs: Inputs,
        function: OfOneFit,
        size: int,
        extra: PyTree,
        driver: Driver | None = None,
    ) -> None:
        """`extra` is that of one fit, and gives only the shapes and dtypes.

        A `driver` gets the function for a whole chunk, and its arguments `(data, extra)`.
        """

        def of_a_chunk(data: Any, extra: PyTree) -> PyTree:
            own, common = data

            def of_one(own: Any, extra: PyTree) -> PyTree:
                return function(*inputs.traced(own, common), extra)

            return jax.vmap(of_one)(own, extra)

        self._inputs = inputs
        self._size = size
        extra = jax.tree.map(lambda x: np.broadcast_to(x, (size, *np.shape(x))), extra)
        arguments = (inputs.chunk(np.zeros(size, int)), inputs.common), extra
        self._program = Program(of_a_chunk, *arguments, driver=driver)
        self._program.compile(*arguments)

    def __call__(self, numbers: np.ndarray, extra: PyTree) -> PyTree:
        """The results for the fits with these numbers, of which there is at least one."""
        results = []
        for first in range(0, len(numbers), self._size):
            # The last chunk is filled up with repeats.
            rows = np.minimum(np.arange(first, first + self._size), len(numbers) - 1)
            own = self._inputs.chunk(numbers[rows])
            results.append(self._program((own, self._inputs.common), rows_of(extra, rows)))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces)[: len(numbers)], *results)
