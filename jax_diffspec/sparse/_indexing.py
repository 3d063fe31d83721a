"""`A[key]`: what a key asks for, and the dense results, which are entries, a row or a column."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _capacity as capacity
from . import _eager as eager
from . import _entries as entries
from . import _merging as merging
from . import _selection as selection
from . import _sums as sums
from ._entries import Matrix, Shape
from ._layout import auto_sharded, keeping_concrete
from ._patterns import is_in, place_in
from ._product.tuning import hide_constant


def index(A: Matrix, key: Any) -> Any:
    """Axes count as they do in `todense()`, so those of a batch come first."""
    *of_batch, rows, cols = _for_each_axis(key, len(A.batch_shape) + 2)
    A, traced_fit = _from_batch(A, of_batch)
    result = _from_each(A, rows, cols)
    for fits in traced_fit:
        if isinstance(result, type(A)):
            result = result._with(data=_if_inside(fits, result.data))
        else:
            result = _if_inside(fits, result)
    return result


def _from_each(A: Matrix, rows: Any, cols: Any) -> Any:
    if _is_all(rows) and _is_all(cols):
        return A
    if not isinstance(rows, slice) and not isinstance(cols, slice):
        rows, cols = selection.as_index(rows), selection.as_index(cols)
        if rows.shape[1:] == (1,) and cols.ndim and cols.shape[:-1] in ((), (1,)):  # as `np.ix_`
            return _selected(A, rows.ravel(), cols.ravel())
        return _entries_at(A, rows, cols)
    for axis, (one, other) in enumerate([(rows, cols), (cols, rows)]):
        if not isinstance(one, slice) and not selection.as_index(one).ndim:
            return _line(A, axis, one, other)
    return _selected(A, rows, cols)


def _is_all(key: Any) -> bool:
    return isinstance(key, slice) and key == slice(None)


def _for_each_axis(key: Any, rank: int) -> list[Any]:
    keys = list(key) if isinstance(key, tuple) else [key]
    gaps = [n for n, one in enumerate(keys) if one is ...]
    count = len(keys) - len(gaps)
    if count > rank or len(gaps) > 1 or any(one is None for one in keys):
        raise IndexError(
            f"this SparseMatrix takes {rank} indices at most, with no None and no second '...'. "
            "Give one for each batch axis, then the rows, then the columns."
        )
    gap = gaps[0] if gaps else count
    return [*keys[:gap], *[slice(None)] * (rank - count), *keys[gap + 1 :]]


def _from_batch(A: Matrix, keys: list[Any]) -> tuple[Matrix, list[jax.Array | None]]:
    """The chosen matrices, and for each traced index whether it is in range."""
    traced_fit = []
    for axis, key in reversed(list(enumerate(keys))):
        if _is_all(key):
            continue
        if isinstance(key, slice) or selection.as_index(key).ndim:
            raise IndexError(
                "a batch of sparse matrices takes an integer or ':' on each batch axis. For a part "
                "of the batch, use jax.tree.map(lambda x: x[key], A)."
            )
        place, fits = selection.positions(key, A.batch_shape[axis], "matrices")
        take = functools.partial(jnp.take, axis=axis, mode="clip")
        with keeping_concrete(A.indices, place):
            indices = auto_sharded(take, A.indices, place)
        A = A._with(data=auto_sharded(take, A.data, place), indices=indices)
        traced_fit.append(fits)
    return A, traced_fit


def _selected(A: Matrix, rows: Any, cols: Any) -> Matrix:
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


def _line(A: Matrix, axis: int, key: Any, part: slice) -> jax.Array:
    """A part of one row, or for axis 1 of one column."""
    place, fits = selection.positions(key, A.shape[axis], selection.AXES[axis])

    span = range(*part.indices(A.shape[1 - axis]))
    if eager.serves(A, place):

        def places(*lines: np.ndarray) -> Any:
            on_it = np.flatnonzero(lines[axis] == place)
            on_it = on_it[is_in(span, lines[1 - axis][on_it])]
            return on_it, (place_in(span, lines[1 - axis][on_it]),)

        return eager.sums(A, places, (len(span),), A.dtype)
    one = functools.partial(_one_line, shape=A.shape, axis=axis, span=span)
    return _if_inside(fits, A._each(one, jnp.asarray(place), rank=0))


@functools.partial(jax.jit, static_argnames=("shape", "axis", "span"))
def _one_line(data: Any, indices: Any, at: Any, shape: Shape, axis: int, span: range) -> jax.Array:
    indices = hide_constant(indices)
    along = indices[:, 1 - axis]
    on_it = entries.is_stored(indices, shape) & (indices[:, axis] == at) & is_in(span, along)
    return sums.at(data, (jnp.where(on_it, place_in(span, along), len(span)),), (len(span),))


def _entries_at(A: Matrix, rows: Any, cols: Any) -> jax.Array:
    (rows, rows_fit), (cols, cols_fit) = map(
        selection.positions, (rows, cols), A.shape, selection.AXES
    )
    try:
        shape = np.broadcast_shapes(rows.shape, cols.shape)
    except ValueError:
        raise IndexError(
            f"rows of shape {rows.shape} and columns of shape {cols.shape} do not pair up. Give a "
            "column for each row; for a submatrix, write A[rows][:, cols]."
        ) from None

    if eager.serves(A, rows, cols):
        return eager.values_at(A, *np.broadcast_arrays(rows, cols))

    def flat(array: Any) -> jax.Array:
        return jnp.broadcast_to(array, shape).ravel()

    def one(data: jax.Array, indices: jax.Array, rows: jax.Array, cols: jax.Array) -> jax.Array:
        return jnp.reshape(merging.values_at(data, indices, rows, cols, A.shape), shape)

    values: jax.Array = A._each(one, flat(rows), flat(cols), rank=1)
    for fits in (rows_fit, cols_fit):
        if fits is not None:
            spread = (1,) * len(A.batch_shape) + shape + (1,) * A._block_rank
            values = _if_inside(flat(fits).reshape(spread), values)
    return values


def _if_inside(fits: jax.Array | None, values: jax.Array) -> jax.Array:
    if fits is None or not values.size:
        return values
    return capacity.only_if(fits, values, "a traced index is out of range. Count from 0.")
