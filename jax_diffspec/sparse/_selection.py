"""`A[rows]` and `A[:, cols]`, on the buffers of one matrix."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _entries as entries
from . import _patterns as patterns
from ._entries import Shape
from ._layout import auto_sharded
from ._product.tuning import hide_constant


def select(data: Any, indices: Any, shape: Shape, key: Any) -> tuple[Any, Any, Shape]:
    keys = key if isinstance(key, tuple) else (key,)
    if indices.ndim > 2:
        raise IndexError("a batch of sparse matrices takes no index. Index each, with jax.vmap.")
    if len(keys) > 2 or (len(keys) == 2 and not any(isinstance(x, slice) for x in keys)):
        raise IndexError(
            "a SparseMatrix takes two indices at most, of which one is a slice. For a submatrix, "
            "write A[rows][:, cols]."
        )
    for axis, one in enumerate(keys):
        if isinstance(one, slice) and one == slice(None):
            continue
        chosen = _positions(one, shape[axis], ("rows", "columns")[axis])
        new_shape = (shape[0], len(chosen)) if axis else (len(chosen), shape[1])
        known = checks.concrete(indices)
        if known is None:
            data, indices = _pad_the_rest(data, indices, shape, new_shape, axis, chosen)
        else:
            slots, known = patterns.selection(known, shape, axis, chosen)
            data = auto_sharded(_take, data, slots)
            indices = checks.index_buffer(known, slots.shape, new_shape)
        shape = new_shape
    return data, indices, shape


def _positions(key: Any, size: int, what: str) -> np.ndarray:
    if isinstance(key, slice):
        return np.arange(*key.indices(size))
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(key)):
        raise TypeError(
            f"the {what} to select are traced, but the result's pattern depends on them. Make them "
            "with NumPy, and close over them."
        )
    array = np.asarray(key)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu") or array.dtype == bool:
        raise IndexError(
            f"cannot select {what} by {array.dtype}{list(array.shape)}. Give a slice such as "
            f"i : i + 1, a vector of integers, or a mask of {size} bools."
        )
    outside = (array < -size) | (array >= size)
    if outside.any():
        raise IndexError(
            f"the index {array[outside][0]} is out of range for {size} {what}. Count from 0."
        )
    return array.astype(np.int64) % max(size, 1)


@jax.jit
def _take(data: jax.Array, slots: jax.Array) -> jax.Array:
    return data[hide_constant(slots)] if slots.size else data[:0]


def _pad_the_rest(
    data: Any, indices: Any, shape: Shape, new_shape: Shape, axis: int, chosen: np.ndarray
) -> tuple[Any, Any]:
    """With a traced pattern the count of entries is unknown, so each keeps its slot."""
    ordered, places = np.unique(chosen, return_index=True)
    if len(ordered) < len(chosen):
        raise TypeError(
            "an index is repeated, and the matrix has traced indices, so the size of the result is "
            "unknown. Select outside jit, or close over the pattern and use with_data."
        )

    def run(data: jax.Array, indices: jax.Array, ordered: Any, places: Any) -> tuple[Any, Any]:
        found = jnp.searchsorted(ordered, indices[:, axis])
        kept = entries.is_stored(indices, shape) & (ordered[found] == indices[:, axis])
        moved = indices.at[:, axis].set(places[found].astype(indices.dtype))
        data = jnp.where(jnp.expand_dims(kept, range(1, data.ndim)), data, jnp.zeros_like(data))
        return data, entries.pad_where(~kept, moved, new_shape)

    # One more, which no entry has, gives each search a place to end.
    tables = map(jnp.asarray, (np.append(ordered, shape[axis]), np.append(places, 0)))
    return auto_sharded(run, data, indices, *tables)  # type: ignore[no-any-return]
