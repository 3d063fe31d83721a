"""Checking what users pass to `SparseMatrix`."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from . import _memory as memory
from ._types import AnyArray, Buffer, DType, Matrix, MatrixShape, Shape


def concrete(array: AnyArray) -> np.ndarray | None:
    """The array's values, or `None` if they are traced or lie in another process."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


def is_placeholder(buffer: Buffer) -> bool:
    """Whether it is one of the things that a hand-made tangent may hold in place of a buffer."""
    if buffer is None or buffer is jds.NoTangent:
        return True
    return hasattr(buffer, "dtype") and buffer.dtype == jax.float0


def pattern(indices: Buffer) -> jax.Array:
    """The indices of a matrix, for an operation that needs them. A derivative may have none."""
    if is_placeholder(indices):
        raise TypeError(
            "this SparseMatrix is a derivative, and has no indices. Pass keep_structure=True to "
            "the transform, or put its values on the matrix with A.with_data(g.data)."
        )
    if getattr(indices, "ndim", 2) < 2:
        raise TypeError(
            "this SparseMatrix holds a lone entry, as it does when vmap or scan maps one matrix. "
            "They map batch axes, and not rows. Work on all rows at once, as A @ x and A.max(1) "
            "do; or map over a few row numbers, as in jax.vmap(lambda i: f(A[i]))(numbers)."
        )
    checked: jax.Array = indices
    return checked


def is_dense(operand: object) -> bool:
    """Whether this is an array, a number or a list, and not a sparse matrix of any library."""
    if hasattr(operand, "todense"):
        return False
    return hasattr(operand, "dtype") or isinstance(operand, int | float | complex | list | tuple)


def matrix_shape(shape: Sequence[int], batch: Shape) -> MatrixShape:
    """The rows and columns of the constructor's `shape`, which may start with the batch axes."""
    try:
        *leading, rows, cols = map(operator.index, shape)
    except (TypeError, ValueError):
        is_valid = False
    else:
        is_valid = min(rows, cols) >= 0 and tuple(leading) in ((), batch)
    if not is_valid:
        raise ValueError(
            f"SparseMatrix got the shape {shape!r}. Give (rows, columns) as two integers that are "
            "not negative; batch axes are read from the buffers."
        )
    return rows, cols


def index_buffer(indices: Buffer, data_shape: Shape, shape: MatrixShape) -> jax.Array:
    """Checks the constructor's `indices`, and gives them as signed integers that JAX holds."""
    if isinstance(indices, tuple) and len(indices) == 2:
        indices = _rows_beside_columns(indices, data_shape)
    if not hasattr(indices, "dtype"):
        indices = np.asarray(indices) if len(indices) else np.zeros((0, 2), int)
    if not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(
            f"SparseMatrix.indices has dtype {indices.dtype}, but indices are integers. If an "
            "update made them floats, update with jax_diffspec.apply_updates; else use astype(int)."
        )
    if not data_shape or indices.shape != (*data_shape, 2):
        raise ValueError(
            f"SparseMatrix.data has shape {data_shape} and indices {indices.shape}, which do not "
            "match. Give data as (*batch, nse) and indices as (*batch, nse, 2), or as a tuple "
            "(rows, columns)."
        )
    values = concrete(indices)
    if values is not None:
        _check_range(values, shape)
    dtype = index_dtype(shape)
    if isinstance(indices, jax.Array) and indices.dtype in (np.int64, dtype):
        return indices
    if values is None:
        return signed(indices, dtype)
    with jax.ensure_compile_time_eval():  # concrete indices stay concrete inside `jit`
        if isinstance(indices, jax.Array):
            return jnp.asarray(indices, dtype)
        return jnp.asarray(jax.device_put(memory.copied(values, dtype)))


def _rows_beside_columns(pair: tuple[AnyArray, AnyArray], data_shape: Shape) -> AnyArray:
    """SciPy's tuple `(rows, columns)` as one array. Any other tuple is returned as it is."""
    if any(np.shape(half) != data_shape for half in pair):
        return pair
    fits_as_pairs = (2, *data_shape) == (*data_shape, 2)
    if fits_as_pairs and not any(hasattr(half, "dtype") for half in pair):
        raise ValueError(
            f"SparseMatrix got the indices {pair}, which could be two entries, or their rows and "
            "their columns. Give a list of (row, column) pairs, or a tuple of two arrays."
        )
    if any(isinstance(half, jax.core.Tracer) for half in pair):
        return jnp.stack([jnp.asarray(half) for half in pair], axis=-1)
    return np.stack(pair, axis=-1) if np.prod(data_shape) else np.zeros((*data_shape, 2), int)


def signed(indices: jax.Array, dtype: DType) -> jax.Array:
    """The indices in a signed dtype. One too large stays out of range, and does not wrap."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    largest = np.iinfo(dtype).max
    if np.iinfo(indices.dtype).max > largest:
        indices = jnp.minimum(indices, np.asarray(largest, indices.dtype))
    return indices.astype(dtype)


def index_dtype(shape: MatrixShape) -> DType:
    """A dtype that holds each index of this shape, and also the shape itself, for padding."""
    if max(shape) < 2**31 - 1:
        return np.int32
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(f"the shape {shape} needs 64-bit indices. Turn on jax_enable_x64.")
    return np.int64


def block_rank(data: Buffer, indices: Buffer) -> int:
    """How many axes follow `nse` in `data`, as they do in the Jacobian of a sparse output."""
    slots_shape = pattern(indices).shape[:-1]
    if data.shape[: len(slots_shape)] != slots_shape:
        raise ValueError(
            f"SparseMatrix.data has shape {data.shape} and indices {indices.shape}, so their batch "
            "axes differ, as they do once a map has reduced data alone. Put the values on a "
            "matching pattern: for the mean of per-example gradients g of A, use "
            "A.with_data(g.data.mean(0))."
        )
    return int(data.ndim) - len(slots_shape)


def refuse_jacobians(operation: str, *matrices: Matrix) -> None:
    """Guards an operation that is not linear in one matrix, so cannot map over a Jacobian."""
    for matrix in matrices:
        if block_rank(matrix.data, matrix.indices):
            raise ValueError(
                f"{operation} got {matrix}, a Jacobian with trailing axes for its input. Apply it "
                "to the matrix itself, inside the function that you differentiate."
            )


def _check_range(indices: np.ndarray, shape: MatrixShape) -> None:
    rows = indices[..., 0]
    cols = indices[..., 1]
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    is_padding = (rows == shape[0]) & (cols == shape[1])
    wrong = ~inside & ~is_padding
    if wrong.any():
        entry = np.argwhere(wrong)[0].tolist()
        index = tuple(indices[tuple(entry)].tolist())
        fault = "negative" if min(index) < 0 else "out of range"
        raise ValueError(
            f"SparseMatrix.indices{entry} is {index}, which is {fault} for the shape {shape}. "
            f"Count from 0, and mark padding with exactly {shape}."
        )
