"""Multiplying a vector without a scatter, where the pattern is concrete and its rows are alike.

The entries are dealt out into a few *bands*, each with at most one entry for each row. The product
is then a sum over the bands, which XLA makes into one loop. A band that lies along a diagonal reads
a slice of `x`, and any other gathers from it.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
import weakref

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _patterns as patterns
from .._layout import zeros_varying
from .._sums import accumulator
from .._types import AnyArray, MatrixShape
from .tuning import hide_constant

_MOST_DIAGONALS = 32
_MOST_GATHERS = 10  # more would still gain, but take too long to compile
# Up to this many values are gathered into their bands ahead of the sum. If they are constants, XLA
# does that while it compiles, at about 3 million a second.
_MOST_LAID_OUT = 1 << 20
_ROOM = 1.5  # the size of all bands together, with their holes, over the number of entries


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bands:
    """Each array has a row for each band, and a column for each row of the matrix."""

    is_stored: AnyArray
    slots: AnyArray
    columns: AnyArray | None  # or `None`, if the bands are the diagonals at `offsets`
    offsets: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class KnownPattern:
    """Concrete indices as a parameter of a primitive. JAX's caches must not keep them alive."""

    def __init__(self, indices: jax.Array) -> None:
        # Python returns the same reference for the same object, so its identity is the array's.
        self._reference = weakref.ref(indices)

    def __hash__(self) -> int:
        return id(self._reference)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, KnownPattern) and self._reference is other._reference

    def __repr__(self) -> str:
        return "concrete"

    def bands(self, shape: MatrixShape, transpose: bool) -> Bands | None:
        """As `dealt`, or `None` if the indices are gone."""
        indices = self._reference()
        return None if indices is None else dealt(np.asarray(indices), shape, transpose)


def dealt(indices: np.ndarray, shape: MatrixShape, transpose: bool) -> Bands | None:
    """The bands of a pattern, or `None` if a scatter is quicker. `shape` is after the transpose."""
    slots = patterns.stored_slots(indices, shape[::-1] if transpose else shape)
    row_count = shape[0]
    if not len(slots) or row_count > _ROOM * len(slots) or max(len(indices), *shape) >= 2**31:
        return None
    rows = indices[:, int(transpose)]
    columns = indices[:, int(not transpose)]
    most = int(_ROOM * len(slots) / row_count)
    longest_row = np.bincount(rows[slots]).max()
    if longest_row > min(most, _MOST_DIAGONALS):
        return None

    diagonals = _along_diagonals(slots, rows, columns, row_count, min(most, _MOST_DIAGONALS))
    if diagonals is not None or longest_row > _MOST_GATHERS:
        return diagonals
    tables = []
    while len(slots):
        table, slots = _first_of_each(slots, rows[slots], row_count)
        tables.append(table)
    bands = _from_tables(tables, offsets=[])
    read = np.where(bands.is_stored, columns[bands.slots], 0)
    return dataclasses.replace(bands, columns=read.astype(np.int32))


def _along_diagonals(
    slots: np.ndarray, rows: np.ndarray, columns: np.ndarray, row_count: int, most: int
) -> Bands | None:
    """A band for each diagonal, and more for one with duplicates; or `None` if that is too many."""
    tables: list[np.ndarray] = []
    offsets: list[int] = []
    while len(slots):
        own_rows = rows[slots]
        # Each entry's diagonal, numbered from the bottom left so that none is negative.
        from_the_corner = columns[slots].astype(np.int64) - own_rows + row_count
        is_used = np.bincount(from_the_corner) > 0
        used = np.flatnonzero(is_used)
        offsets += (used - row_count).tolist()
        if len(offsets) > most:
            return None
        # Its place in a flat table that has a row for each diagonal in use.
        places = (np.cumsum(is_used) - 1)[from_the_corner] * row_count + own_rows
        table, slots = _first_of_each(slots, places, len(used) * row_count)
        tables.extend(table.reshape(-1, row_count))
    return _from_tables(tables, offsets)


def _first_of_each(
    slots: np.ndarray, places: np.ndarray, place_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """A table with a slot for each place, or -1; and the slots that found their place taken."""
    table = np.full(place_count, -1, np.int32)
    table[places[::-1]] = slots[::-1]  # the last write wins, so this keeps the first slot
    return table, slots[table[places] != slots]


def _from_tables(tables: list[np.ndarray], offsets: list[int]) -> Bands:
    slots = np.stack(tables)
    return Bands(slots >= 0, slots.clip(0), None, tuple(offsets))


def product(bands: Bands, data: jax.Array, x: jax.Array) -> jax.Array:
    """`A @ x` for a vector."""
    band_count, row_count = bands.slots.shape
    dtype = accumulator(x.dtype)
    before = max(-min(bands.offsets, default=0), 0)
    if bands.offsets:
        x = jnp.pad(x, (before, max(max(bands.offsets) + row_count - len(x), 0)))
    # XLA moves this gather out of a caller's loop. More values are gathered inside the sum, and are
    # hidden so that XLA does not spend its compile time on them.
    laid_out = _gathered(data, bands.slots) if len(data) <= _MOST_LAID_OUT else None
    hidden_data = hide_constant(data)

    def terms(band: int) -> jax.Array:
        values = _gathered(hidden_data, bands.slots[band]) if laid_out is None else laid_out[band]
        if bands.columns is None:
            factors = x[before + bands.offsets[band] :][:row_count]
        else:
            factors = _gathered(x, bands.columns[band])
        # What is not stored stays zero, even where it meets NaN.
        return jnp.where(bands.is_stored[band], values.astype(dtype) * factors.astype(dtype), 0)

    def add_up() -> jax.Array:
        return functools.reduce(operator.add, map(terms, range(band_count)))

    # XLA fuses nothing across a branch. Else it would compute the whole sum anew for each band of
    # the next product, and `x` anew for each band of this one.
    always = hide_constant(jnp.array(True))
    total: jax.Array = lax.cond(always, add_up, lambda: zeros_varying(x, (row_count,), dtype))
    return total.astype(x.dtype)


def _gathered(vector: jax.Array, places: AnyArray) -> jax.Array:
    """`vector[places]`, without the checks of an index that is negative or too large."""
    single = lax.GatherDimensionNumbers((), collapsed_slice_dims=(0,), start_index_map=(0,))
    return lax.gather(vector, places[..., None], single, (1,), mode="promise_in_bounds")
