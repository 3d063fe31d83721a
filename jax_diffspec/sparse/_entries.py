"""Operations on the entries of one matrix: `data` is `(nse,)` and `indices` is `(nse, 2)`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from . import _sums as sums
from ._product.tuning import hide_constant
from ._types import AnyArray, DType, MatrixShape


def is_stored(indices: AnyArray, shape: MatrixShape) -> jax.Array:
    """For each slot, whether it holds an entry. Any index out of range is padding."""
    rows = indices[..., 0]
    cols = indices[..., 1]
    return jnp.asarray((rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1]))


@functools.partial(jax.jit, static_argnames="shape")
def stored_slots(indices: jax.Array, shape: MatrixShape) -> jax.Array:
    """As `is_stored`, but XLA does not spend time on closed-over indices while it compiles."""
    return is_stored(hide_constant(indices), shape)


def pad_where(padding: jax.Array | bool, indices: AnyArray, shape: MatrixShape) -> jax.Array:
    """The indices, with `shape` itself, which marks padding, wherever `padding` is true."""
    rows = jnp.where(padding, shape[0], indices[..., 0])
    cols = jnp.where(padding, shape[1], indices[..., 1])
    return jnp.stack([rows, cols], axis=-1)


@functools.partial(jax.jit, static_argnames="shape")
def plainly_padded(indices: jax.Array, shape: MatrixShape) -> jax.Array:
    """The indices, with `shape` itself in place of each that is out of range."""
    return pad_where(~is_stored(indices, shape), indices, shape)


@functools.partial(jax.jit, static_argnames="shape")
def zero_at_padding(data: jax.Array, indices: jax.Array, shape: MatrixShape) -> jax.Array:
    return jnp.where(stored_slots(indices, shape), data, jnp.zeros_like(data))


@functools.partial(jax.jit, static_argnames="shape")
def todense(data: jax.Array, indices: jax.Array, shape: MatrixShape) -> jax.Array:
    rows, cols = plainly_padded(indices, shape).T
    return sums.at(data, (rows, cols), shape)


@functools.partial(jax.jit, static_argnames="nse")
def fromdense(dense: jax.Array, nse: int) -> tuple[jax.Array, jax.Array]:
    """The data and indices of the first `nse` entries that are not zero, and then padding."""
    shape = dense.shape[0], dense.shape[1]
    if not dense.size:
        data = jnp.zeros(nse, dense.dtype)
        return data, pad_where(True, jnp.zeros((nse, 2), jnp.int32), shape)
    rows, cols = jnp.nonzero(dense, size=nse, fill_value=shape)
    data = dense.at[rows, cols].get(mode="fill", fill_value=0)
    return data, jnp.stack([rows, cols], axis=-1).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames=("shape", "keep"))
def totals(data: jax.Array, indices: jax.Array, shape: MatrixShape, keep: int | None) -> jax.Array:
    """The sum of each row if `keep` is 0, of each column if 1, and of everything if `None`."""
    data = jnp.where(is_stored(indices, shape), data, jnp.zeros_like(data))
    total = data.sum()
    if keep is None:
        return total
    return sums.at(data.astype(total.dtype), (indices[:, keep],), (shape[keep],))


@functools.partial(jax.jit, static_argnames=("shape", "offset"))
def diagonal(data: jax.Array, indices: jax.Array, shape: MatrixShape, offset: int) -> jax.Array:
    rows, cols = indices.T
    length = diagonal_length(shape, offset)
    on_diagonal = is_stored(indices, shape) & (cols - rows == offset)
    places = jnp.where(on_diagonal, jnp.minimum(rows, cols), length)  # `length` is dropped
    return sums.at(data, (places,), (length,))


def diagonal_length(shape: MatrixShape, offset: int) -> int:
    rows = shape[0] + min(offset, 0)
    cols = shape[1] - max(offset, 0)
    return max(min(rows, cols), 0)


def result_dtype(op: Callable[..., jax.Array], matrix_dtype: DType, dense: jax.Array) -> DType:
    """The dtype of `op(matrix, dense)`, where `op` is `jnp.multiply` or `jnp.divide`."""
    dtype = jnp.result_type(matrix_dtype, dense)
    if op is not jnp.divide or jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    number = jax.ShapeDtypeStruct((), dtype)
    quotient_dtype: DType = jax.eval_shape(op, number, number).dtype
    return quotient_dtype


@functools.partial(jax.jit, static_argnames=("shape", "op"))
def with_dense(
    data: jax.Array,
    indices: jax.Array,
    dense: jax.Array,
    shape: MatrixShape,
    op: Callable[..., jax.Array],
) -> jax.Array:
    """`op(data, dense)` at the entries. An axis of `dense` may have size 1."""
    stored = is_stored(indices, shape)
    values = jnp.ones_like(dense, shape=stored.shape)
    if dense.size:
        picked = sums.pick(dense, (indices[:, 0], indices[:, 1]))
        values = jnp.where(stored, picked, values)
    # Both inputs are masked, so that no `0 * inf` arises at padding in any derivative.
    data = jnp.where(stored, data, jnp.zeros_like(data))
    result = op(data, values.astype(data.dtype))
    return jnp.where(stored, result, jnp.zeros_like(result))
