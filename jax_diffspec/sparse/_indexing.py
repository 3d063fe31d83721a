"""`A[key]`: what a key asks for, and the dense results, which are entries, a row or a column."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from . import _capacity as capacity
from . import _eager as eager
from . import _entries as entries
from . import _merging as merging
from . import _selection as selection
from . import _sums as sums
from ._layout import auto_sharded, keeping_concrete
from ._patterns import is_in, place_in
from ._product.tuning import hide_constant
from ._types import AnyArray, AxisKey, Matrix, MatrixShape


def index(A: Matrix, key: AxisKey | tuple[AxisKey, ...]) -> Matrix | jax.Array:
    """`A[key]`. Axes count as they do in `todense()`, so those of a batch come first."""
    *batch_keys, rows, cols = _key_for_each_axis(key, len(A.batch_shape) + 2)
    A, batch_checks = _from_batch(A, batch_keys)
    result = _from_each_matrix(A, rows, cols)
    for in_range in batch_checks:
        if isinstance(result, type(A)):
            result = result._with(data=_only_if_in_range(in_range, result.data))
        else:
            result = _only_if_in_range(in_range, result)
    return result


def _from_each_matrix(A: Matrix, rows: AxisKey, cols: AxisKey) -> Matrix:
    """`A[..., rows, cols]`: a sparse submatrix, or else a dense line or dense entries."""
    if _is_all(rows) and _is_all(cols):
        return A
    if not isinstance(rows, slice) and not isinstance(cols, slice):
        rows = selection.as_index(rows)
        cols = selection.as_index(cols)
        if _is_open_mesh(rows, cols):
            return _submatrix(A, rows.ravel(), cols.ravel())
        return _entries_at(A, rows, cols)
    if _is_scalar(rows):
        return _line(A, axis=0, key=rows, part=cols)
    if _is_scalar(cols):
        return _line(A, axis=1, key=cols, part=rows)
    return _submatrix(A, rows, cols)


def _is_all(key: AxisKey) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _is_scalar(key: AxisKey) -> bool:
    return not isinstance(key, slice) and selection.as_index(key).ndim == 0


def _is_open_mesh(rows: AnyArray, cols: AnyArray) -> bool:
    """Whether the rows stand in a column and the columns in a row, as `np.ix_` gives them."""
    rows_in_a_column = rows.shape[1:] == (1,)
    cols_in_a_row = cols.ndim > 0 and cols.shape[:-1] in ((), (1,))
    return bool(rows_in_a_column and cols_in_a_row)


def _key_for_each_axis(key: AxisKey | tuple[AxisKey, ...], rank: int) -> list[AxisKey]:
    """Puts `:` for the axes that `...` stands for, or that are left out at the end."""
    keys = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, part in enumerate(keys) if part is ...]
    count = len(keys) - len(ellipses)
    if count > rank or len(ellipses) > 1 or any(part is None for part in keys):
        raise IndexError(
            f"this SparseMatrix takes {rank} indices at most, with no None and no second '...'. "
            "Give one for each batch axis, then the rows, then the columns."
        )
    gap = ellipses[0] if ellipses else count
    whole_axes = [slice(None)] * (rank - count)
    return keys[:gap] + whole_axes + keys[gap + 1 :]


def _from_batch(A: Matrix, keys: list[AxisKey]) -> tuple[Matrix, list[jax.Array | None]]:
    """The chosen matrices, and for each index whether it is in range, or `None` if not traced."""
    range_checks = []
    for axis in reversed(range(len(keys))):  # last first, so that the others keep their numbers
        key = keys[axis]
        if _is_all(key):
            continue
        if not _is_scalar(key):
            raise IndexError(
                "a batch of sparse matrices takes an integer or ':' on each batch axis. For a part "
                "of the batch, use jax.tree.map(lambda x: x[key], A)."
            )
        place, in_range = selection.positions(key, A.batch_shape[axis], "matrices")
        take = functools.partial(jnp.take, axis=axis, mode="clip")
        with keeping_concrete(A.indices, place):
            indices = auto_sharded(take, A.indices, place)
        A = A._with(data=auto_sharded(take, A.data, place), indices=indices)
        range_checks.append(in_range)
    return A, range_checks


def _submatrix(A: Matrix, rows: AxisKey, cols: AxisKey) -> Matrix:
    if A.batch_shape:
        raise IndexError(
            "a batch of sparse matrices gives no submatrices at once. Select from each, with "
            "jax.vmap."
        )
    for axis, key in enumerate((rows, cols)):
        if not _is_all(key):
            data, indices, shape = selection.select(A, axis, key)
            A = A._with(data=data, indices=indices, shape=shape)
    return A


def _line(A: Matrix, axis: int, key: AxisKey, part: slice) -> jax.Array:
    """A part of one row, or for axis 1 of one column, as a dense array."""
    line, in_range = selection.positions(key, A.shape[axis], selection.AXES[axis])
    span = range(*part.indices(A.shape[1 - axis]))
    if eager.serves(A, line):

        def destinations(rows: np.ndarray, cols: np.ndarray) -> eager.Destinations:
            lines, along = (rows, cols) if axis == 0 else (cols, rows)
            on_line = np.flatnonzero(lines == line)
            in_part = on_line[is_in(span, along[on_line])]
            return in_part, (place_in(span, along[in_part]),)

        return eager.sums(A, destinations, (len(span),), A.dtype)
    of_one_matrix = functools.partial(_one_line, shape=A.shape, axis=axis, span=span)
    values = A._each(of_one_matrix, jnp.asarray(line), rank=0)
    return _only_if_in_range(in_range, values)


@functools.partial(jax.jit, static_argnames=("shape", "axis", "span"))
def _one_line(
    data: jax.Array, indices: jax.Array, line: jax.Array, shape: MatrixShape, axis: int, span: range
) -> jax.Array:
    indices = hide_constant(indices)
    along = indices[:, 1 - axis]
    on_line = entries.is_stored(indices, shape) & (indices[:, axis] == line)
    in_part = on_line & is_in(span, along)
    places = jnp.where(in_part, place_in(span, along), len(span))  # `len(span)` is dropped
    return sums.at(data, (places,), (len(span),))


def _entries_at(A: Matrix, rows: AnyArray, cols: AnyArray) -> jax.Array:
    """The values at pairs of a row and a column, as a dense array."""
    rows, rows_in_range = selection.positions(rows, A.shape[0], "rows")
    cols, cols_in_range = selection.positions(cols, A.shape[1], "columns")
    try:
        shape = np.broadcast_shapes(rows.shape, cols.shape)
    except ValueError:
        raise IndexError(
            f"rows of shape {rows.shape} and columns of shape {cols.shape} do not pair up. Give a "
            "column for each row; for a submatrix, write A[rows][:, cols]."
        ) from None

    if eager.serves(A, rows, cols):
        return eager.values_at(A, *np.broadcast_arrays(rows, cols))

    def flat(array: AnyArray) -> jax.Array:
        return jnp.broadcast_to(array, shape).ravel()

    def of_one_matrix(
        data: jax.Array, indices: jax.Array, rows: jax.Array, cols: jax.Array
    ) -> jax.Array:
        return jnp.reshape(merging.values_at(data, indices, rows, cols, A.shape), shape)

    values: jax.Array = A._each(of_one_matrix, flat(rows), flat(cols), rank=1)
    for in_range in (rows_in_range, cols_in_range):
        if in_range is not None:
            mask_shape = (1,) * len(A.batch_shape) + shape + (1,) * A._block_rank
            values = _only_if_in_range(flat(in_range).reshape(mask_shape), values)
    return values


def _only_if_in_range(in_range: jax.Array | None, values: jax.Array) -> jax.Array:
    """Guards what a traced index gave. `None` stands for a concrete one, which has been checked."""
    if in_range is None or not values.size:
        return values
    return capacity.only_if(in_range, values, "a traced index is out of range. Count from 0.")
