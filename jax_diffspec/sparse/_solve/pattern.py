"""What a direct solve needs to know of a matrix's pattern. A loop works it out only once."""

from __future__ import annotations

import functools

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from .._patterns import stored_slots
from .._recent import Recent

_MAX_BYTES = 8 << 20
_ALWAYS_KEPT = 4  # A matrix with stored zeros takes two.


class Pattern:
    """The places of a square matrix's entries, each once, in the order of a CSC matrix.

    Attributes:
        rows: the row of each entry.
        cols: its column.
        starts: where each column begins, and the last one ends.
        diagonal: the numbers of the entries on the diagonal.
        below: how far below the diagonal the farthest entry lies.
        above: how far above it.
    """

    def __init__(self, rows: np.ndarray, cols: np.ndarray, slots: np.ndarray, size: int) -> None:
        """`slots` gives the position in the user's data of each pair of a row and a column."""
        order = _stable_order(rows, size)
        order = order[_stable_order(cols[order], size)]
        rows, cols = rows[order], cols[order]
        is_first = np.ones(len(rows), bool)
        is_first[1:] = (rows[1:] != rows[:-1]) | (cols[1:] != cols[:-1])
        self._slots = slots[order].astype(np.intp)  # or else each `take` would convert them
        self._firsts = None if is_first.all() else np.flatnonzero(is_first)

        self.size = size
        self.rows, self.cols = rows[is_first], cols[is_first]
        self.starts = np.searchsorted(self.cols, np.arange(size + 1, dtype=np.int32)).astype("i")
        offsets = self.rows - self.cols
        self.diagonal = np.flatnonzero(offsets == 0)
        self.below, self.above = int(offsets.max(initial=0)), -int(offsets.min(initial=0))

    @property
    def nbytes(self) -> int:
        return 32 * len(self._slots) + 24 * self.size

    def summed(self, data: np.ndarray) -> np.ndarray:
        """The value of each entry, in double precision."""
        values = data.take(self._slots).astype(np.promote_types(data.dtype, "d"), copy=False)
        return values if self._firsts is None else np.add.reduceat(values, self._firsts)

    def matrix(self, values: np.ndarray) -> scipy.sparse.csc_array:
        return scipy.sparse.csc_array((values, self.rows, self.starts), (self.size, self.size))

    @property
    def is_triangular(self) -> bool:
        return not (self.below and self.above)

    @property
    def has_full_diagonal(self) -> bool:
        return len(self.diagonal) == self.size

    @functools.cached_property
    def is_nearly_symmetric(self) -> bool:
        """Whether most entries off the diagonal have a mirror image."""
        mask = self._mask()
        mirrored: int = mask.multiply(mask.T).nnz
        return 2 * (mirrored - len(self.diagonal)) > len(self.rows) - len(self.diagonal)

    @functools.cached_property
    def has_a_hub(self) -> bool:
        """Whether a row or a column is so full that COLAMD would call it dense."""
        fullest = max(np.diff(self.starts).max(), np.bincount(self.rows).max())
        return bool(fullest > 10 * self.size**0.5)

    @functools.cached_property
    def is_singular(self) -> bool:
        """Whether a matrix on this pattern is singular whatever its values."""
        return not self.has_full_diagonal and structural_rank(self._mask()) < self.size

    @functools.cached_property
    def trial(self) -> np.ndarray:
        """A column of random numbers, which are the same in every process."""
        return np.random.default_rng(0).standard_normal((self.size, 1))

    def _mask(self) -> scipy.sparse.csc_array:
        return self.matrix(np.ones(len(self.rows), bool))


_cache = Recent[Pattern](lambda count, nbytes: count > _ALWAYS_KEPT and nbytes > _MAX_BYTES)


def nonzeros_of(data: np.ndarray, indices: np.ndarray, size: int) -> tuple[Pattern, np.ndarray]:
    """The pattern and the values of a matrix, without padding, duplicates or zeros."""

    def of_stored() -> Pattern:
        slots = stored_slots(indices, (size, size))
        return Pattern(indices[slots, 0], indices[slots, 1], slots, size)

    stored = _cache.find([indices], size, of_stored)
    values = stored.summed(data)
    if values.all():
        return stored, values
    kept = np.flatnonzero(values)
    pattern = _cache.find(
        [indices, kept], size, lambda: Pattern(stored.rows[kept], stored.cols[kept], kept, size)
    )
    return pattern, values[kept]


def _stable_order(keys: np.ndarray, size: int) -> np.ndarray:
    """An `argsort` of numbers below `size`, by the counting sort in SciPy's change of format."""
    count = len(keys)
    one_in_each_column = np.ones(count, bool), keys, np.arange(count + 1, dtype=np.int32)
    return np.asarray(scipy.sparse.csc_array(one_in_each_column, (size, count)).tocsr().indices)


def structural_rank(pattern: scipy.sparse.csc_array) -> int:
    """The highest rank that any values on this pattern could have.

    It is the greatest flow from a source, through columns and rows, to a sink.
    SciPy's `structural_rank` can take minutes on a Laplacian whose rows are shuffled.
    """
    size = pattern.shape[0]
    source = 2 * size
    sink = source + 1

    # In an order that keeps neighbours together, few paths of the flow need to be mended.
    both = scipy.sparse.block_array([[None, pattern], [pattern.T, None]], format="csr")
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(both, symmetric_mode=True)
    row_order = order[order < size]
    column_order = order[order >= size] - size
    banded = pattern[row_order][:, column_order]
    banded.sort_indices()

    # The network, in CSR form. Its nodes are the columns, the rows, the source and the sink. Each
    # column leads to its rows, each row to the sink, and the source to every column.
    targets = np.concatenate([banded.indices + size, np.full(size, sink), np.arange(size)])
    ends_of_rows = banded.nnz + np.arange(1, size + 1)
    ends_of_source_and_sink = [len(targets)] * 2
    starts = np.concatenate([banded.indptr, ends_of_rows, ends_of_source_and_sink])
    edges = np.ones(len(targets), np.int32), targets.astype(np.int32), starts.astype(np.int32)
    network = scipy.sparse.csr_array(edges, shape=(sink + 1, sink + 1))
    return int(scipy.sparse.csgraph.maximum_flow(network, source, sink).flow_value)
