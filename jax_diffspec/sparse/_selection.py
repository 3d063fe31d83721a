"""`A[rows]` and `A[:, cols]`, on the buffers of one matrix; and reading one axis's index."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _patterns as patterns
from ._entries import Matrix, Shape
from ._layout import auto_sharded, is_traced, keeping_concrete
from ._product.tuning import hide_constant

AXES = "rows", "columns"


def select(A: Matrix, axis: int, key: Any) -> tuple[Any, Any, Shape]:
    data, indices, shape = A.data, A.indices, A.shape
    chosen = _chosen(key, shape[axis], AXES[axis])
    new_shape = (shape[0], len(chosen)) if axis else (len(chosen), shape[1])
    known = checks.concrete(indices)
    if known is None:
        return *_pad_the_rest(data, indices, shape, new_shape, axis, chosen), new_shape
    slots, known = patterns.selection(known, shape, axis, chosen)
    known = known.astype(checks.index_dtype(new_shape), copy=False)
    if eager.serves(A):
        taken = np.asarray(data).take(slots, out=memory.empty(slots.shape, A.dtype), mode="clip")
        return memory.put(taken), memory.put(known), new_shape
    with keeping_concrete():
        indices = jnp.asarray(known)
    with memory.own_transfers():
        return auto_sharded(_take, data, slots.astype(np.int32)), indices, new_shape


def as_index(key: Any) -> Any:
    """An array, which is NumPy's unless the key is traced."""
    return jnp.asarray(key) if is_traced(key) else np.asarray(key)


def positions(key: Any, size: int, what: str) -> tuple[Any, jax.Array | None]:
    """An index, counted from 0. If it is traced, also whether each is in range."""
    array = as_index(key)
    if array.dtype == bool and is_traced(array):
        raise _traced(what)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array), None
    if (array.size and array.dtype.kind not in "iu") or array.dtype == bool:
        raise _unfit(array, size, what)
    if is_traced(array):
        array = checks.signed(array, int)
        return jnp.where(array < 0, array + size, array), (array >= -size) & (array < size)
    outside = (array < -size) | (array >= size)
    if outside.any():
        raise IndexError(
            f"the index {array[outside][0]} is out of range for {size} {what}. Count from 0."
        )
    array = array.astype(checks.index_dtype((size, size)))
    return np.where(array < 0, array + size, array), None


def _chosen(key: Any, size: int, what: str) -> np.ndarray | range:
    if isinstance(key, slice):
        return range(*key.indices(size))
    chosen, fits = positions(key, size, what)
    if fits is not None:
        raise _traced(what)
    if chosen.ndim != 1:
        raise _unfit(as_index(key), size, what)
    return np.asarray(chosen)


def _traced(what: str) -> TypeError:
    return TypeError(
        f"the {what} to select are traced, but the result's pattern depends on them. Make them "
        "with NumPy, and close over them; for dense rows or columns, use jax.vmap over one index."
    )


def _unfit(array: Any, size: int, what: str) -> IndexError:
    return IndexError(
        f"cannot select {what} by {array.dtype}{list(array.shape)}. Give an integer, a slice, a "
        f"vector of integers, or a mask of {size} bools."
    )


@jax.jit
def _take(data: jax.Array, slots: jax.Array) -> jax.Array:
    return data[hide_constant(slots)] if slots.size else data[:0]


def _pad_the_rest(
    data: Any, indices: Any, shape: Shape, new_shape: Shape, axis: int, chosen: np.ndarray | range
) -> tuple[Any, Any]:
    """With a traced pattern the count of entries is unknown, so each keeps its slot."""

    def run(data: jax.Array, indices: jax.Array) -> tuple[Any, Any]:
        is_chosen, places = _look_up(chosen, indices[:, axis])
        kept = entries.is_stored(indices, shape) & is_chosen
        moved = indices.at[:, axis].set(places.astype(indices.dtype))
        data = jnp.where(jnp.expand_dims(kept, range(1, data.ndim)), data, jnp.zeros_like(data))
        return data, entries.pad_where(~kept, moved, new_shape)

    return auto_sharded(run, data, indices)  # type: ignore[no-any-return]


def _look_up(chosen: np.ndarray | range, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether each line is chosen, and its place among the chosen."""
    if isinstance(chosen, range):
        return patterns.is_in(chosen, lines), patterns.place_in(chosen, lines)
    ordered, places = np.unique(chosen, return_index=True)
    if len(ordered) < len(chosen):
        raise TypeError(
            "an index is repeated, and the matrix has traced indices, so the size of the result is "
            "unknown. Select outside jit, or close over the pattern and use with_data."
        )
    # One more, which no entry has, gives each search a place to end.
    table = jnp.asarray(
        np.pad(ordered.astype(lines.dtype), (0, 1), constant_values=np.iinfo(lines.dtype).max)
    )
    found = jnp.searchsorted(table, lines)
    return table[found] == lines, jnp.asarray(np.pad(places, (0, 1)))[found]
