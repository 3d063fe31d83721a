"""Operations on the entries of one matrix: `data` is `(nse,)` and `indices` is `(nse, 2)`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from . import _sums as sums
from ._product.tuning import hide_constant

Shape = tuple[int, int]
Matrix = Any  # a `SparseMatrix`, in the modules that its own methods call


def is_stored(indices: Any, shape: Shape) -> jax.Array:
    """False for padding."""
    rows, cols = indices[..., 0], indices[..., 1]
    return jnp.asarray((rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1]))


@functools.partial(jax.jit, static_argnames="shape")
def stored_slots(indices: jax.Array, shape: Shape) -> jax.Array:
    """`is_stored`, which the compiler does not evaluate for a constant."""
    return is_stored(hide_constant(indices), shape)


def pad_where(padding: Any, indices: Any, shape: Shape) -> jax.Array:
    """The indices, with the one index that means padding wherever `padding` is true."""
    rows, cols = (jnp.where(padding, shape[axis], indices[..., axis]) for axis in (0, 1))
    return jnp.stack([rows, cols], axis=-1)


@functools.partial(jax.jit, static_argnames="shape")
def plainly_padded(indices: jax.Array, shape: Shape) -> jax.Array:
    """The indices, with the one index that means padding for each that is out of range."""
    return pad_where(~is_stored(indices, shape), indices, shape)


@functools.partial(jax.jit, static_argnames="shape")
def todense(data: jax.Array, indices: jax.Array, shape: Shape) -> jax.Array:
    rows, cols = plainly_padded(indices, shape).T
    return sums.at(data, (rows, cols), shape)


@functools.partial(jax.jit, static_argnames="nse")
def fromdense(dense: jax.Array, nse: int) -> tuple[jax.Array, jax.Array]:
    shape = dense.shape[0], dense.shape[1]
    if not dense.size:
        return jnp.zeros(nse, dense.dtype), pad_where(True, jnp.zeros((nse, 2), "i4"), shape)
    rows, cols = jnp.nonzero(dense, size=nse, fill_value=shape)
    data = dense.at[rows, cols].get(mode="fill", fill_value=0)
    return data, jnp.stack([rows, cols], axis=-1).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames=("shape", "keep"))
def totals(data: jax.Array, indices: jax.Array, shape: Shape, keep: int | None) -> jax.Array:
    """The sum of each row if `keep` is 0, of each column if 1, and of everything if `None`."""
    data = jnp.where(is_stored(indices, shape), data, jnp.zeros_like(data))
    total = data.sum()
    if keep is None:
        return total
    return sums.at(data.astype(total.dtype), (indices[:, keep],), (shape[keep],))


@functools.partial(jax.jit, static_argnames=("shape", "offset"))
def diagonal(data: jax.Array, indices: jax.Array, shape: Shape, offset: int) -> jax.Array:
    rows, cols = indices.T
    length = max(min(shape[0] + min(offset, 0), shape[1] - max(offset, 0)), 0)
    on_it = is_stored(indices, shape) & (cols - rows == offset)
    return sums.at(data, (jnp.where(on_it, jnp.minimum(rows, cols), length),), (length,))


def result_dtype(op: Callable[..., Any], own: Any, dense: Any) -> Any:
    """That of `multiply` or `divide`, for a matrix whose dtype is `own`."""
    dtype = jnp.result_type(own, dense)
    if op is not jnp.divide or jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    number = jax.ShapeDtypeStruct((), dtype)
    return jax.eval_shape(op, number, number).dtype


@functools.partial(jax.jit, static_argnames=("shape", "op"))
def with_dense(
    data: jax.Array, indices: jax.Array, dense: jax.Array, shape: Shape, op: Callable[..., Any]
) -> jax.Array:
    """`op(data, dense)` at the entries. An axis of `dense` may have size 1."""
    stored = is_stored(indices, shape)
    values = jnp.ones_like(dense, shape=stored.shape)
    if dense.size:
        values = jnp.where(stored, sums.pick(dense, (indices[:, 0], indices[:, 1])), values)
    # Both inputs are masked, so that no `0 * inf` arises at padding in any derivative.
    result = op(jnp.where(stored, data, jnp.zeros_like(data)), values.astype(data.dtype))
    return jnp.where(stored, result, jnp.zeros_like(result))
