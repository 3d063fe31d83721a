"""Operations on one matrix of which nothing is traced, done by NumPy and SciPy.

JAX would compile, and keep, a program for each new number of entries. Each function gives the
entries that its traced twin gives, in the same order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which imports `sparse` on first use

from . import _memory as memory
from . import _patterns as patterns
from ._entries import Matrix, Shape
from ._memory import put

_LONG_SUM = 128  # more terms than this are added in double precision


def serves(*operands: Any) -> bool:
    """Whether these matrices and arrays are at rest on one CPU, with no batch or Jacobian axes."""
    buffers = []
    for operand in operands:
        if not hasattr(operand, "indices"):
            buffers += jax.tree.leaves(operand)
        elif getattr(operand.data, "ndim", 0) == 1 and getattr(operand.indices, "ndim", 0) == 2:
            buffers += [operand.data, operand.indices]
        else:
            return False
    arrays = [x for x in buffers if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return False
    with memory.own_transfers():
        probe = jnp.invert(0)  # `jit` traces even this, and it shows where a result would be put
    if isinstance(probe, jax.core.Tracer) or any(x.sharding != probe.sharding for x in arrays):
        return False
    is_one = not isinstance(probe.sharding, jax.NamedSharding)
    return is_one and [device.platform for device in probe.devices()] == ["cpu"]


def _stored(A: Matrix, dtype: Any = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, in a dtype that SciPy has, the rows and the columns, without the padding."""
    data, indices = np.asarray(A.data).astype(dtype or A.dtype, copy=False), np.asarray(A.indices)
    if jnp.issubdtype(data.dtype, jnp.floating) and data.dtype.itemsize < 4:
        data = data.astype(np.float32)
    slots = patterns.stored(indices, A.shape)
    return data[slots], *indices[slots].T


def _put_indices(indices: Any) -> jax.Array:
    return indices if isinstance(indices, jax.Array) else put(indices)


def _wide(data: np.ndarray) -> np.ndarray:
    if not jnp.issubdtype(data.dtype, jnp.inexact):
        return data
    return data.astype(np.complex128 if data.dtype.kind == "c" else np.float64)


def _csr(data: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: Shape) -> Any:
    """With sorted rows, and one entry for each coordinate."""
    matrix = scipy.sparse.csr_array((data, (rows, cols)), shape=shape)
    if len(data) - matrix.nnz > _LONG_SUM:
        return scipy.sparse.csr_array((_wide(data), (rows, cols)), shape=shape)
    return matrix


def _indices(matrix: Any, rows: np.ndarray, dtype: Any) -> np.ndarray:
    """Those of a CSR matrix, whose rows stand for these."""
    indices = memory.empty((matrix.nnz, 2), dtype)
    indices[:, 0], indices[:, 1] = rows.repeat(np.diff(matrix.indptr)), matrix.indices
    return indices


def merged(data: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: Shape, dtype: Any) -> Any:
    """The values and the indices, with one entry for each coordinate, in row order."""
    table, places = patterns.ranks(rows)
    matrix = _csr(data, places, cols, (len(table), shape[1]))
    return matrix.data, _indices(matrix, table, dtype)


def sum_duplicates(A: Matrix) -> tuple[np.ndarray, Any]:
    """The indices are the matrix's own if they are in order already."""
    data, rows, cols = _stored(A)
    rise = np.diff(rows)
    if (
        len(data) == A.nse
        and rise.min(initial=0) >= 0
        and ((rise > 0) | (cols[1:] > cols[:-1])).all()
    ):
        return data, A.indices
    return merged(data, rows, cols, A.shape, A.indices.dtype)  # type: ignore[no-any-return]


@np.errstate(all="ignore")
def merged_in_place(A: Matrix, leaders: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """Each value is added to the slot that leads it, and the slots that are led become padding."""
    repeats = np.flatnonzero(leaders != np.arange(A.nse))
    data = _wide(np.array(A.data))
    np.add.at(data, leaders[repeats], data[repeats])
    data[repeats] = 0
    indices = memory.copied(np.asarray(A.indices))
    indices[repeats] = A.shape
    return put(data, A.dtype), put(indices)


@np.errstate(all="ignore")
def of_each_entry(A: Matrix, function: Callable[[Any], Any]) -> tuple[jax.Array, jax.Array, Shape]:
    data, indices = sum_duplicates(A)
    dtype = jax.eval_shape(function, jax.ShapeDtypeStruct((), A.dtype)).dtype
    return put(function(data), dtype), _put_indices(indices), A.shape


@np.errstate(all="ignore")
def with_dense(A: Matrix, other: Any, op: Any) -> jax.Array:
    """`other` has two axes, of which either may have size 1. `op` is `multiply` or `divide`."""
    dtype = A.dtype
    indices, values = np.asarray(A.indices), np.asarray(other)
    slots, data = patterns.stored(indices, A.shape), np.zeros(A.nse, dtype)
    at = tuple(indices[slots, axis] if size != 1 else 0 for axis, size in enumerate(values.shape))
    factors = np.asarray(values[at]).astype(dtype)
    data[slots] = (np.multiply if op is jnp.multiply else np.divide)(
        np.asarray(A.data)[slots].astype(dtype), factors
    )
    return put(data)


def joined(arrays: list[Any]) -> jax.Array:
    shape = sum(map(len, arrays)), *arrays[0].shape[1:]
    result = memory.empty(shape, jnp.result_type(*arrays))
    return put(np.concatenate([np.asarray(x) for x in arrays], out=result, casting="unsafe"))


@np.errstate(all="ignore")
def entrywise_product(A: Matrix, B: Matrix) -> tuple[jax.Array, jax.Array, Shape]:
    dtype = jnp.result_type(A.data, B.data)
    (a, a_rows, a_cols), (b, b_rows, b_cols) = _stored(A, dtype), _stored(B, dtype)
    table, a_rows, b_rows = patterns.ranks(a_rows, b_rows)
    shape = len(table), A.shape[1]
    both = _csr(a, a_rows, a_cols, shape), _csr(b, b_rows, b_cols, shape)
    # On the values themselves, SciPy would drop each product that is zero.
    ones = (
        scipy.sparse.csr_array((np.ones(x.nnz, bool), x.indices, x.indptr), shape) for x in both
    )
    common = next(ones) * next(ones)
    at = np.arange(len(table)).repeat(np.diff(common.indptr)), common.indices
    data = both[0][at] * both[1][at] if common.nnz else a[:0]
    return put(data, dtype), put(_indices(common, table, A.indices.dtype)), A.shape


def values_at(A: Matrix, rows: np.ndarray, cols: np.ndarray) -> jax.Array:
    data, own_rows, own_cols = _stored(A)
    if not rows.size:
        return put(np.zeros(rows.shape, A.dtype))
    table, own_rows, wanted = patterns.ranks(own_rows, rows.ravel())
    matrix = _csr(data, own_rows, own_cols, (len(table), A.shape[1]))
    return put(matrix[wanted, cols.ravel()].reshape(rows.shape), A.dtype)


def sums(A: Matrix, places: Callable[..., Any], shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """`places(rows, cols)` gives which entries count, and where each of those is added."""
    data, rows, cols = _stored(A, dtype)
    counted, at = places(rows, cols)
    data = _wide(data[counted])
    if not at:
        return put(data.sum(), dtype)
    distinct, numbers = patterns.ranks(np.ravel_multi_index(at, shape) if data.size else at[0])
    totals, result = np.zeros(len(distinct), data.dtype), np.zeros(shape, dtype)
    with np.errstate(all="ignore"):
        np.add.at(totals, numbers, data)
        result.reshape(-1)[distinct] = totals
    return put(result)


def diagonal(A: Matrix, offset: int) -> jax.Array:
    def places(rows: np.ndarray, cols: np.ndarray) -> Any:
        on_it = cols - rows == offset
        return on_it, (np.minimum(rows[on_it], cols[on_it]),)

    length = max(min(A.shape[0] + min(offset, 0), A.shape[1] - max(offset, 0)), 0)
    return sums(A, places, (length,), A.dtype)


def times_dense(A: Matrix, x: Any, from_left: bool) -> jax.Array:
    dtype = jnp.result_type(A.data, x)
    data, rows, cols = _stored(A, dtype)
    matrix: Any = scipy.sparse.coo_array((data, (rows, cols)), shape=A.shape)
    if x.ndim == 2 and not data.all():
        # In coordinate form SciPy skips a stored zero, which must give NaN where it meets NaN.
        matrix = matrix.tocsr()
    dense = np.asarray(x).astype(dtype, copy=False).astype(data.dtype, copy=False)
    result = (matrix.T @ dense.T).T if from_left else matrix @ dense
    shape = (*dense.shape[:-1], A.shape[1]) if from_left else (A.shape[0], *dense.shape[1:])
    return put(np.reshape(result, shape), dtype)


@np.errstate(all="ignore")
def product(A: Matrix, B: Matrix) -> tuple[jax.Array, jax.Array, Shape]:
    """SciPy's own product leaves its rows unsorted, and drops the entries that cancel."""
    dtype = jnp.result_type(A.data, B.data)
    (a, a_rows, a_cols), (b, b_rows, b_cols) = _stored(A, dtype), _stored(B, dtype)
    (table, a_rows), (inner, a_cols, b_rows) = (
        patterns.ranks(a_rows),
        patterns.ranks(a_cols, b_rows),
    )
    left = _csr(a, a_rows, a_cols, (len(table), len(inner)))
    right = _csr(b, b_rows, b_cols, (len(inner), B.shape[1]))
    if np.diff(left.indptr).max(initial=0) > _LONG_SUM:
        right.data = _wide(right.data)
    terms = patterns.groups_at(right, left.indices, patterns.PRODUCTS)
    values = left.data.repeat(np.diff(terms.indptr)) * terms.data
    by_row = values, terms.indices, terms.indptr[left.indptr]
    result = scipy.sparse.csr_array(by_row, shape=(len(table), B.shape[1]))
    result.sum_duplicates()
    indices = _indices(result, table, jnp.result_type(A.indices, B.indices))
    return put(result.data, dtype), put(indices), (A.shape[0], B.shape[1])


def fromdense(dense: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    at = np.nonzero(dense)
    return dense[at], np.stack(at, axis=1).astype(np.int32)


def padded(data: Any, indices: Any, shape: Shape, nse: int, dtype: Any) -> tuple[Any, Any]:
    if nse > len(data):
        padding = np.full((nse - len(data), 2), shape, indices.dtype)
        data, indices = np.pad(data, (0, len(padding))), np.concatenate([indices, padding])
    return put(memory.copied(data, dtype)), _put_indices(indices)


def _is_padding(A: Matrix) -> np.ndarray:
    is_padding = np.ones(A.nse, bool)
    is_padding[patterns.stored(np.asarray(A.indices), A.shape)] = False
    return is_padding


def block(blocks: list[Matrix], corners: list[Shape], shape: Shape, dtype: Any) -> Any:
    indices, start = memory.empty((sum(A.nse for A in blocks), 2), dtype), 0
    for A, corner in zip(blocks, corners, strict=True):
        moved, start = indices[start : start + A.nse], start + A.nse
        for axis in (0, 1):
            np.add(np.asarray(A.indices)[:, axis], corner[axis], out=moved[:, axis], dtype=dtype)
        moved[_is_padding(A)] = shape
    return joined([A.data for A in blocks]), put(indices), shape


@np.errstate(all="ignore")
def kron(A: Matrix, B: Matrix, shape: Shape, dtype: Any) -> Any:
    a, b = (np.asarray(x.indices).astype(dtype, copy=False) for x in (A, B))
    indices = memory.empty((A.nse, B.nse, 2), dtype)
    for axis in (0, 1):
        np.add.outer(a[:, axis] * B.shape[axis], b[:, axis], out=indices[..., axis])
    data = memory.empty((A.nse, B.nse), jnp.result_type(A.data, B.data))
    np.outer(np.asarray(A.data, data.dtype), np.asarray(B.data, data.dtype), out=data)
    for padding in (_is_padding(A), (slice(None), _is_padding(B))):
        data[padding], indices[padding] = 0, shape
    return put(data.ravel()), put(indices.reshape(-1, 2)), shape
