"""Checking what users pass to `SparseMatrix`."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from . import _memory as memory


def concrete(array: Any) -> np.ndarray | None:
    """The array's values, or `None` if they are traced or lie in another process."""
    if isinstance(array, jax.core.Tracer) or not getattr(array, "is_fully_addressable", True):
        return None
    return np.asarray(array)


def is_placeholder(buffer: Any) -> bool:
    """Whether it is one of the things that a hand-made tangent may hold in place of a buffer."""
    return buffer is None or buffer is jds.NoTangent or getattr(buffer, "dtype", 0) == jax.float0


def pattern(indices: Any) -> jax.Array:
    """The indices of a matrix, which a derivative may lack."""
    if is_placeholder(indices):
        raise TypeError(
            "this SparseMatrix is a derivative, and has no indices. Pass keep_structure=True to "
            "the transform, or put its values on the matrix with A.with_data(g.data)."
        )
    if getattr(indices, "ndim", 2) < 2:
        raise TypeError(
            "this SparseMatrix holds a lone entry, as it does when vmap or scan maps one matrix. "
            "They map batch axes, and not rows. Write A @ x for all rows at once, or map over "
            "row numbers, as in jax.vmap(lambda i: f(A[i]))(jnp.arange(A.shape[0]))."
        )
    return indices  # type: ignore[no-any-return]


def is_dense(operand: Any) -> bool:
    return not hasattr(operand, "todense") and (
        hasattr(operand, "dtype") or isinstance(operand, int | float | complex | list | tuple)
    )


def matrix_shape(shape: Any, batch: tuple[int, ...]) -> tuple[int, int]:
    try:
        *lead, rows, cols = map(operator.index, shape)
    except (TypeError, ValueError):
        lead, rows, cols = [], -1, -1
    if min(rows, cols) < 0 or tuple(lead) not in ((), batch):
        raise ValueError(
            f"SparseMatrix got the shape {shape!r}. Give (rows, columns) as two integers that are "
            "not negative; batch axes are read from the buffers."
        )
    return rows, cols


def index_buffer(indices: Any, data_shape: tuple[int, ...], shape: tuple[int, int]) -> jax.Array:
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
            "match. Give data as (*batch, nse) and indices as (*batch, nse, 2)."
        )
    if (values := concrete(indices)) is not None:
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


def signed(indices: jax.Array, dtype: Any) -> jax.Array:
    """In a signed dtype. An index that it cannot hold stays out of range, and does not wrap."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if np.iinfo(indices.dtype).max > np.iinfo(dtype).max:
        indices = jnp.minimum(indices, np.asarray(np.iinfo(dtype).max, indices.dtype))
    return indices.astype(dtype)


def index_dtype(shape: tuple[int, int]) -> Any:
    if max(shape) < 2**31 - 1:
        return np.int32
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(f"the shape {shape} needs 64-bit indices. Turn on jax_enable_x64.")
    return np.int64


def block_rank(data: Any, indices: Any) -> int:
    """How many axes follow `nse` in `data`, as they do in the Jacobian of a sparse output."""
    entries = pattern(indices).shape[:-1]
    if data.shape[: len(entries)] != entries:
        raise ValueError(
            f"SparseMatrix.data has shape {data.shape} and indices {indices.shape}, so their batch "
            "axes differ, as they do once a map has reduced data alone. Put the values on a "
            "matching pattern: for the mean of per-example gradients g of A, use "
            "A.with_data(g.data.mean(0))."
        )
    return int(data.ndim) - len(entries)


def refuse_jacobians(what: str, *matrices: Any) -> None:
    for matrix in matrices:
        if block_rank(matrix.data, matrix.indices):
            raise ValueError(
                f"{what} got {matrix}, a Jacobian with trailing axes for its input. Apply it to "
                "the matrix itself, inside the function that you differentiate."
            )


def _check_range(indices: np.ndarray, shape: tuple[int, int]) -> None:
    rows, cols = indices[..., 0], indices[..., 1]
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    wrong = ~inside & ~((rows == shape[0]) & (cols == shape[1]))
    if wrong.any():
        entry = np.argwhere(wrong)[0].tolist()
        index = tuple(indices[tuple(entry)].tolist())
        fault = "negative" if min(index) < 0 else "out of range"
        raise ValueError(
            f"SparseMatrix.indices{entry} is {index}, which is {fault} for the shape {shape}. "
            f"Count from 0, and mark padding with exactly {shape}."
        )
