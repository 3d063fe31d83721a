"""Operations on one matrix of which nothing is traced, done by NumPy and SciPy.

JAX would compile, and keep, a program for each new number of entries. So an operation first asks
`serves` whether it may come here. Each function gives the same entries, in the same order, as the
JAX code that the operation runs otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import EllipsisType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which imports `sparse` on first use

from . import _entries as entries
from . import _memory as memory
from . import _patterns as patterns
from ._memory import put
from ._types import AnyArray, DType, Matrix, MatrixParts, MatrixShape, ScipyMatrix, Shape

_LONG_SUM = 128  # more terms than this are added in double precision

Destinations: TypeAlias = tuple[np.ndarray | EllipsisType, tuple[np.ndarray, ...]]
"""An index of the entries that count in a sum, and their places along each axis of the result."""


def serves(*operands: object) -> bool:
    """Whether this module can work on these matrices and arrays.

    It can if they are concrete, if no matrix has batch or Jacobian axes, and if they all lie on
    the one CPU device where JAX would put a result.
    """
    buffers = []
    for operand in operands:
        if not hasattr(operand, "indices"):
            buffers += jax.tree.leaves(operand)
            continue
        matrix: Matrix = operand
        if getattr(matrix.data, "ndim", 0) != 1 or getattr(matrix.indices, "ndim", 0) != 2:
            return False
        buffers += [matrix.data, matrix.indices]
    arrays = [buffer for buffer in buffers if isinstance(buffer, jax.Array)]
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        return False

    # Concrete operands do not show whether `jit` is tracing, or which device or mesh the caller
    # has chosen. The result of any operation shows both, since `jit` traces even this one.
    with memory.own_transfers():
        probe = jnp.invert(0)
    if isinstance(probe, jax.core.Tracer):
        return False
    if any(array.sharding != probe.sharding for array in arrays):
        return False
    if isinstance(probe.sharding, jax.NamedSharding):
        return False
    return [device.platform for device in probe.devices()] == ["cpu"]


def _stored_entries(
    A: Matrix, dtype: DType | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, in a dtype that SciPy has, the rows and the columns, without the padding."""
    data = np.asarray(A.data).astype(dtype or A.dtype, copy=False)
    if jnp.issubdtype(data.dtype, jnp.floating) and data.dtype.itemsize < 4:
        data = data.astype(np.float32)
    indices = np.asarray(A.indices)
    slots = patterns.stored(indices, A.shape)
    rows, cols = indices[slots].T
    return data[slots], rows, cols


def _put_indices(indices: AnyArray) -> jax.Array:
    """New indices go to JAX. Those that an operand already holds are shared with the result."""
    return indices if isinstance(indices, jax.Array) else put(indices)


def _in_double_precision(data: np.ndarray) -> np.ndarray:
    """Floats and complex numbers are widened. Integers and bools add up exactly as they are."""
    if not jnp.issubdtype(data.dtype, jnp.inexact):
        return data
    wide = np.complex128 if data.dtype.kind == "c" else np.float64
    return data.astype(wide)


def _csr(data: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: MatrixShape) -> ScipyMatrix:
    """A CSR matrix with sorted rows, and one entry for each coordinate."""
    matrix = scipy.sparse.csr_array((data, (rows, cols)), shape=shape)
    duplicate_count = len(data) - matrix.nnz
    if duplicate_count > _LONG_SUM:
        return scipy.sparse.csr_array((_in_double_precision(data), (rows, cols)), shape=shape)
    return matrix


def _indices_of_csr(matrix: ScipyMatrix, row_table: np.ndarray, dtype: DType) -> np.ndarray:
    """The `(nse, 2)` indices of a CSR matrix whose row `i` stands for the row `row_table[i]`."""
    indices = memory.empty((matrix.nnz, 2), dtype)
    indices[:, 0] = row_table.repeat(np.diff(matrix.indptr))
    indices[:, 1] = matrix.indices
    return indices


def merged(
    data: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: MatrixShape, index_dtype: DType
) -> tuple[np.ndarray, np.ndarray]:
    """The values and the indices, with one entry for each coordinate, in row order."""
    row_table, row_places = patterns.ranks(rows)
    matrix = _csr(data, row_places, cols, (len(row_table), shape[1]))
    return matrix.data, _indices_of_csr(matrix, row_table, index_dtype)


def sum_duplicates(A: Matrix) -> tuple[np.ndarray, AnyArray]:
    """As `merged`. The indices are the matrix's own array if they need no change."""
    data, rows, cols = _stored_entries(A)
    has_padding = len(data) != A.nse
    if not has_padding and _is_strictly_ordered(rows, cols):
        return data, A.indices
    return merged(data, rows, cols, A.shape, A.indices.dtype)


def _is_strictly_ordered(rows: np.ndarray, cols: np.ndarray) -> bool:
    """Whether the entries are in row order, and no coordinate is repeated."""
    row_steps = np.diff(rows)
    if row_steps.min(initial=0) < 0:
        return False
    follows_previous = (row_steps > 0) | (cols[1:] > cols[:-1])
    return bool(follows_previous.all())


@np.errstate(all="ignore")
def merged_in_place(A: Matrix, leaders: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The data and the indices, with the total of each coordinate in its first slot.

    `leaders` gives that first slot for each slot. The slots that repeat one become padding.
    """
    repeats = np.flatnonzero(leaders != np.arange(A.nse))
    data = _in_double_precision(np.array(A.data))
    np.add.at(data, leaders[repeats], data[repeats])
    data[repeats] = 0
    indices = memory.copied(np.asarray(A.indices))
    indices[repeats] = A.shape
    return put(data, A.dtype), put(indices)


@np.errstate(all="ignore")
def of_each_entry(A: Matrix, function: Callable[[AnyArray], AnyArray]) -> MatrixParts:
    """Sums the duplicates and applies `function`. The result has the dtype that JAX would give."""
    data, indices = sum_duplicates(A)
    dtype = jax.eval_shape(function, jax.ShapeDtypeStruct((), A.dtype)).dtype
    return put(function(data), dtype), _put_indices(indices), A.shape


@np.errstate(all="ignore")
def with_dense(A: Matrix, dense: AnyArray, op: Callable[..., jax.Array]) -> jax.Array:
    """The data of `op(A, dense)`, where `op` is `jnp.multiply` or `jnp.divide`.

    `dense` has two axes, of which either may have size 1.
    """
    dtype = A.dtype
    indices = np.asarray(A.indices)
    dense = np.asarray(dense)
    slots = patterns.stored(indices, A.shape)
    rows = 0 if dense.shape[0] == 1 else indices[slots, 0]
    cols = 0 if dense.shape[1] == 1 else indices[slots, 1]
    factors = np.asarray(dense[rows, cols]).astype(dtype)

    numpy_op = np.multiply if op is jnp.multiply else np.divide
    data = np.zeros(A.nse, dtype)
    data[slots] = numpy_op(np.asarray(A.data)[slots].astype(dtype), factors)
    return put(data)


def joined(arrays: list[jax.Array]) -> jax.Array:
    """The arrays concatenated along their first axis, in the dtype that JAX would give."""
    length = sum(map(len, arrays))
    result = memory.empty((length, *arrays[0].shape[1:]), jnp.result_type(*arrays))
    on_host = [np.asarray(array) for array in arrays]
    np.concatenate(on_host, out=result, casting="unsafe")
    return put(result)


@np.errstate(all="ignore")
def entrywise_product(A: Matrix, B: Matrix) -> MatrixParts:
    """`A * B`, with an entry at each coordinate that both have, in the order of A's slots."""
    dtype = jnp.result_type(A.data, B.data)
    a_data, a_rows, a_cols = _stored_entries(A, dtype)
    b_data, b_rows, b_cols = _stored_entries(B, dtype)
    row_table, a_rows, b_rows = patterns.ranks(a_rows, b_rows)
    shape = len(row_table), A.shape[1]
    left = _csr(a_data, a_rows, a_cols, shape)
    right = _csr(b_data, b_rows, b_cols, shape)

    # On the values themselves, SciPy would drop each product that is zero.
    common = _mask_of(left) * _mask_of(right)
    rows = np.arange(len(row_table)).repeat(np.diff(common.indptr))
    cols = common.indices
    data = left[rows, cols] * right[rows, cols] if common.nnz else a_data[:0]
    indices = _indices_of_csr(common, row_table, A.indices.dtype)
    if common.nnz > 1 and not _is_in_row_order(a_rows, a_cols):
        order = _in_order_of_appearance(common, a_rows, a_cols)
        data, indices = data[order], indices.take(order, axis=0)
    return put(data, dtype), put(indices), A.shape


def _is_in_row_order(rows: np.ndarray, cols: np.ndarray) -> bool:
    in_same_row = rows[1:] == rows[:-1]
    return bool(np.all((rows[1:] > rows[:-1]) | (in_same_row & (cols[1:] >= cols[:-1]))))


def _in_order_of_appearance(matrix: ScipyMatrix, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
    """The positions of a CSR matrix's entries, as these coordinates first name each of them."""
    from_one = np.arange(1, matrix.nnz + 1)
    numbered = scipy.sparse.csr_array((from_one, matrix.indices, matrix.indptr), matrix.shape)
    named = numbered[rows, cols]
    positions: np.ndarray = named[named > 0] - 1
    if len(positions) == matrix.nnz:
        return positions
    _, first_namings = np.unique(positions, return_index=True)
    return positions[np.sort(first_namings)]


def _mask_of(matrix: ScipyMatrix) -> ScipyMatrix:
    """A CSR matrix with `True` at each entry of this one."""
    ones = np.ones(matrix.nnz, bool)
    return scipy.sparse.csr_array((ones, matrix.indices, matrix.indptr), matrix.shape)


def values_at(A: Matrix, rows: np.ndarray, cols: np.ndarray) -> jax.Array:
    """`A.todense()[rows, cols]`, for rows and columns of one shape that are in range."""
    data, own_rows, own_cols = _stored_entries(A)
    if not rows.size:
        return put(np.zeros(rows.shape, A.dtype))
    row_table, own_rows, wanted_rows = patterns.ranks(own_rows, rows.flatten())
    matrix = _csr(data, own_rows, own_cols, (len(row_table), A.shape[1]))
    values = matrix[wanted_rows, cols.flatten()]
    return put(values.reshape(rows.shape), A.dtype)


def sums(
    A: Matrix,
    destinations: Callable[[np.ndarray, np.ndarray], Destinations],
    shape: Shape,
    dtype: DType,
) -> jax.Array:
    """A dense array of this shape, into which entries of `A` are added.

    `destinations(rows, cols)` gives which entries count, and where each of those is added.
    """
    data, rows, cols = _stored_entries(A, dtype)
    counted, places = destinations(rows, cols)
    data = _in_double_precision(data[counted])
    if not places:  # the result is a scalar
        return put(data.sum(), dtype)

    # The totals are kept apart from the result, so that only they take double precision.
    flat_places = np.ravel_multi_index(places, shape) if data.size else places[0]
    place_table, total_of_entry = patterns.ranks(flat_places)
    totals = np.zeros(len(place_table), data.dtype)
    result = np.zeros(shape, dtype)
    with np.errstate(all="ignore"):
        np.add.at(totals, total_of_entry, data)
        result.reshape(-1)[place_table] = totals
    return put(result)


def todense(A: Matrix) -> jax.Array:
    def destinations(rows: np.ndarray, cols: np.ndarray) -> Destinations:
        return ..., (rows, cols)

    return sums(A, destinations, A.shape, A.dtype)


def totals(A: Matrix, keep: int | None, dtype: DType) -> jax.Array:
    """The sum of each row if `keep` is 0, of each column if 1, and of everything if `None`."""

    def destinations(rows: np.ndarray, cols: np.ndarray) -> Destinations:
        if keep is None:
            return ..., ()
        lines = rows if keep == 0 else cols
        return ..., (lines,)

    shape = () if keep is None else (A.shape[keep],)
    return sums(A, destinations, shape, dtype)


@np.errstate(all="ignore")
def extremes(A: Matrix, which: str, kept: tuple[int, ...]) -> jax.Array:
    """The "max" or "min" of each row if `kept` is `(0,)`, of each column if `(1,)`, or of all.

    The matrix has no duplicates.
    """
    data, *lines = _stored_entries(A)
    extreme = np.maximum if which == "max" else np.minimum
    if not kept:
        is_full = len(data) == math.prod(A.shape)
        return put(extreme.reduce(data, initial=data[0] if is_full else 0), A.dtype)

    # A full line starts from any of its own values, and another from a zero that is not stored.
    (axis,) = kept
    own_lines = lines[axis].astype(np.intp)
    result = np.zeros(A.shape[axis], data.dtype)
    is_full = np.bincount(own_lines, minlength=len(result)) == A.shape[1 - axis]
    if is_full.any():
        result[own_lines] = data
        result[~is_full] = 0
    extreme.at(result, own_lines, data)
    return put(result, A.dtype)


def lines(A: Matrix, axis: int) -> jax.Array:
    """The row or the column of each slot. Padding has the size of that axis."""
    return put(np.where(_is_padding(A), A.shape[axis], np.asarray(A.indices)[:, axis]))


def with_padding_at(A: Matrix, slots: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The data and the indices, with padding that holds zero where `slots` is true."""
    data = memory.copied(np.asarray(A.data))
    indices = memory.copied(np.asarray(A.indices))
    np.putmask(data, slots, np.zeros((), data.dtype))
    for axis in (0, 1):
        indices[:, axis] = np.where(slots, A.shape[axis], indices[:, axis])
    return put(data), put(indices)


def diagonal(A: Matrix, offset: int) -> jax.Array:
    def destinations(rows: np.ndarray, cols: np.ndarray) -> Destinations:
        on_diagonal = cols - rows == offset
        return on_diagonal, (np.minimum(rows[on_diagonal], cols[on_diagonal]),)

    length = entries.diagonal_length(A.shape, offset)
    return sums(A, destinations, (length,), A.dtype)


def times_dense(A: Matrix, x: jax.Array, from_left: bool) -> jax.Array:
    """`x @ A` if `from_left`, and else `A @ x`, for an `x` with one or two axes."""
    dtype = jnp.result_type(A.data, x)
    data, rows, cols = _stored_entries(A, dtype)
    matrix: ScipyMatrix = scipy.sparse.coo_array((data, (rows, cols)), shape=A.shape)
    if x.ndim == 2 and not data.all():
        # In coordinate form SciPy skips a stored zero, which must give NaN where it meets NaN.
        matrix = matrix.tocsr()
    # Like the data, `x` is rounded to the result's dtype, and then widened to one that SciPy has.
    dense = np.asarray(x).astype(dtype, copy=False).astype(data.dtype, copy=False)
    if from_left:
        result = (matrix.T @ dense.T).T
        shape = (*dense.shape[:-1], A.shape[1])
    else:
        result = matrix @ dense
        shape = (A.shape[0], *dense.shape[1:])
    return put(np.reshape(result, shape), dtype)


@np.errstate(all="ignore")
def product(A: Matrix, B: Matrix) -> MatrixParts:
    """`A @ B` for two sparse matrices, by listing every scalar product and adding them up.

    SciPy's own product would leave its rows unsorted, and drop the entries that cancel.
    """
    dtype = jnp.result_type(A.data, B.data)
    a_data, a_rows, a_cols = _stored_entries(A, dtype)
    b_data, b_rows, b_cols = _stored_entries(B, dtype)
    row_table, a_rows = patterns.ranks(a_rows)
    inner_table, a_cols, b_rows = patterns.ranks(a_cols, b_rows)
    left = _csr(a_data, a_rows, a_cols, (len(row_table), len(inner_table)))
    right = _csr(b_data, b_rows, b_cols, (len(inner_table), B.shape[1]))
    longest_row = np.diff(left.indptr).max(initial=0)
    if longest_row > _LONG_SUM:
        right.data = _in_double_precision(right.data)

    # Each entry of A scales the row of B that its column names.
    rows_of_b = patterns.groups_at(right, left.indices, patterns.PRODUCTS)
    terms = left.data.repeat(np.diff(rows_of_b.indptr)) * rows_of_b.data
    row_starts = rows_of_b.indptr[left.indptr]
    result = scipy.sparse.csr_array(
        (terms, rows_of_b.indices, row_starts), shape=(len(row_table), B.shape[1])
    )
    result.sum_duplicates()
    indices = _indices_of_csr(result, row_table, jnp.result_type(A.indices, B.indices))
    return put(result.data, dtype), put(indices), (A.shape[0], B.shape[1])


def fromdense(dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The values and the indices of the entries that are not zero."""
    nonzero = np.nonzero(dense)
    return dense[nonzero], np.stack(nonzero, axis=1).astype(np.int32)


def padded(
    data: np.ndarray, indices: AnyArray, shape: MatrixShape, nse: int, dtype: DType
) -> tuple[jax.Array, jax.Array]:
    """The data and the indices as arrays of JAX, filled up to `nse` slots with padding."""
    spare = nse - len(data)
    if spare > 0:
        padding = np.full((spare, 2), shape, indices.dtype)
        data = np.pad(data, (0, spare))
        indices = np.concatenate([indices, padding])
    return put(memory.copied(data, dtype)), _put_indices(indices)


def _is_padding(A: Matrix) -> np.ndarray:
    is_padding = np.ones(A.nse, bool)
    is_padding[patterns.stored(np.asarray(A.indices), A.shape)] = False
    return is_padding


def block(
    blocks: list[Matrix], corners: list[tuple[int, int]], shape: MatrixShape, index_dtype: DType
) -> MatrixParts:
    """One matrix with the entries of all blocks. `corners` has the top left place of each."""
    nse = sum(A.nse for A in blocks)
    indices = memory.empty((nse, 2), index_dtype)
    start = 0
    for A, corner in zip(blocks, corners, strict=True):
        own_indices = np.asarray(A.indices)
        moved = indices[start : start + A.nse]  # a view, which is filled in place
        for axis in (0, 1):
            np.add(own_indices[:, axis], corner[axis], out=moved[:, axis], dtype=index_dtype)
        moved[_is_padding(A)] = shape
        start += A.nse
    data = joined([A.data for A in blocks])
    return data, put(indices), shape


@np.errstate(all="ignore")
def kron(A: Matrix, B: Matrix, shape: MatrixShape, index_dtype: DType) -> MatrixParts:
    """The Kronecker product, which has a slot for each pair of a slot of `A` and one of `B`."""
    a_indices = np.asarray(A.indices).astype(index_dtype, copy=False)
    b_indices = np.asarray(B.indices).astype(index_dtype, copy=False)
    indices = memory.empty((A.nse, B.nse, 2), index_dtype)
    for axis in (0, 1):
        np.add.outer(a_indices[:, axis] * B.shape[axis], b_indices[:, axis], out=indices[..., axis])
    data = memory.empty((A.nse, B.nse), jnp.result_type(A.data, B.data))
    np.outer(np.asarray(A.data, data.dtype), np.asarray(B.data, data.dtype), out=data)

    # A pair is padding if either of its slots is.
    a_padding = _is_padding(A)
    data[a_padding] = 0
    indices[a_padding] = shape
    b_padding = _is_padding(B)
    data[:, b_padding] = 0
    indices[:, b_padding] = shape
    return put(data.ravel()), put(indices.reshape(-1, 2)), shape
