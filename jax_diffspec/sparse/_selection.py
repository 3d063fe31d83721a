"""`A[rows]` and `A[:, cols]`, on the buffers of one matrix; and reading one axis's index."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _patterns as patterns
from ._layout import auto_sharded, is_traced, keeping_concrete
from ._product.tuning import hide_constant
from ._types import AnyArray, AxisKey, ChosenLines, Matrix, MatrixParts, MatrixShape

AXES = "rows", "columns"


def select(A: Matrix, axis: int, key: AxisKey) -> MatrixParts:
    """`A[key]`, or for axis 1 `A[:, key]`, where the key is a slice or a concrete vector."""
    chosen = _chosen_lines(key, A.shape[axis], AXES[axis])
    new_shape = (len(chosen), A.shape[1]) if axis == 0 else (A.shape[0], len(chosen))
    known_indices = checks.concrete(A.indices)
    if known_indices is None:
        data, indices = _pad_the_rest(A, new_shape, axis, chosen)
        return data, indices, new_shape

    slots, new_indices = patterns.selection(known_indices, A.shape, axis, chosen)
    new_indices = new_indices.astype(checks.index_dtype(new_shape), copy=False)
    if eager.serves(A):
        taken = memory.empty(slots.shape, A.dtype)
        np.asarray(A.data).take(slots, out=taken, mode="clip")
        return memory.put(taken), memory.put(new_indices), new_shape
    with keeping_concrete():
        indices = jnp.asarray(new_indices)
    with memory.own_transfers():
        data = auto_sharded(_take, A.data, slots.astype(np.int32))
    return data, indices, new_shape


def as_index(key: AxisKey) -> AnyArray:
    """The key as an array, which is NumPy's unless the key is traced."""
    return jnp.asarray(key) if is_traced(key) else np.asarray(key)


def positions(key: AxisKey, size: int, axis_name: str) -> tuple[AnyArray, jax.Array | None]:
    """Reads integers or a mask as positions along an axis, counted from 0.

    Returns:
        The positions and, if they are traced, whether each is in range. Concrete ones are checked
        here, and come with `None`.
    """
    array = as_index(key)
    if array.dtype == bool:
        if is_traced(array):
            raise _traced_key_error(axis_name)
        if array.shape != (size,):
            raise _unfit_key_error(array, size, axis_name)
        return np.flatnonzero(array), None
    if array.size and array.dtype.kind not in "iu":  # an empty list becomes an array of floats
        raise _unfit_key_error(array, size, axis_name)
    if is_traced(array):
        array = checks.signed(array, int)
        from_zero = jnp.where(array < 0, array + size, array)
        in_range = (array >= -size) & (array < size)
        return from_zero, in_range

    outside = (array < -size) | (array >= size)
    if outside.any():
        raise IndexError(
            f"the index {array[outside][0]} is out of range for {size} {axis_name}. Count from 0."
        )
    array = array.astype(checks.index_dtype((size, size)))
    return np.where(array < 0, array + size, array), None


def _chosen_lines(key: AxisKey, size: int, axis_name: str) -> ChosenLines:
    if isinstance(key, slice):
        return range(*key.indices(size))
    chosen, in_range = positions(key, size, axis_name)
    if in_range is not None:  # only traced positions come with it
        raise _traced_key_error(axis_name)
    if chosen.ndim != 1:
        raise _unfit_key_error(as_index(key), size, axis_name)
    return np.asarray(chosen)


def _traced_key_error(axis_name: str) -> TypeError:
    return TypeError(
        f"the {axis_name} to select are traced, but the result's pattern depends on them. Make "
        "them with NumPy, and close over them; for dense rows or columns, use jax.vmap over one "
        "index."
    )


def _unfit_key_error(array: AnyArray, size: int, axis_name: str) -> IndexError:
    return IndexError(
        f"cannot select {axis_name} by {array.dtype}{list(array.shape)}. Give an integer, a slice, "
        f"a vector of integers, or a mask of {size} bools."
    )


@jax.jit
def _take(data: jax.Array, slots: jax.Array) -> jax.Array:
    if not slots.size:
        return data[:0]
    return data[hide_constant(slots)]


def _pad_the_rest(
    A: Matrix, new_shape: MatrixShape, axis: int, chosen: ChosenLines
) -> tuple[jax.Array, jax.Array]:
    """Selects from a traced pattern, for which the number of chosen entries is unknown.

    So each entry keeps its slot, and those that are not chosen become padding.
    """

    def select_in_place(data: jax.Array, indices: jax.Array) -> tuple[jax.Array, jax.Array]:
        is_chosen, new_lines = _look_up(chosen, indices[:, axis])
        kept = entries.is_stored(indices, A.shape) & is_chosen
        moved = indices.at[:, axis].set(new_lines.astype(indices.dtype))
        kept_in_each_block = jnp.expand_dims(kept, range(1, data.ndim))
        data = jnp.where(kept_in_each_block, data, jnp.zeros_like(data))
        return data, entries.pad_where(~kept, moved, new_shape)

    data, indices = auto_sharded(select_in_place, A.data, A.indices)
    return data, indices


def _look_up(chosen: ChosenLines, lines: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Whether each line is chosen, and its place among the chosen."""
    if isinstance(chosen, range):
        return patterns.is_in(chosen, lines), patterns.place_in(chosen, lines)
    ordered, places = np.unique(chosen, return_index=True)
    if len(ordered) < len(chosen):
        raise TypeError(
            "an index is repeated, and the matrix has traced indices, so the size of the result is "
            "unknown. Select outside jit, or close over the pattern and use with_data."
        )
    # The table ends with a line that no entry has, so that each search ends inside the table.
    sentinel = np.iinfo(lines.dtype).max
    table = jnp.asarray(np.pad(ordered.astype(lines.dtype), (0, 1), constant_values=sentinel))
    in_table = jnp.searchsorted(table, lines)
    is_chosen = table[in_table] == lines
    place_of_line = jnp.asarray(np.pad(places, (0, 1)))
    return is_chosen, place_of_line[in_table]
