"""`A @ x` and `x @ A` on the buffers of a matrix, with NumPy's rules for shapes."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .. import _checks as checks
from .. import _eager as eager
from .. import _promotion as promotion
from .._entries import Matrix, Shape
from .._layout import auto_sharded, over_batch, over_blocks, sharding_of
from . import kernel


def matmul(A: Matrix, x: Any, from_left: bool) -> jax.Array:
    """`x @ A` if `from_left`, and else `A @ x`."""
    x = jnp.asarray(x)
    checks.block_rank(A.data, A.indices)
    shape = A.shape
    inner = shape[0] if from_left else shape[1]
    axis = -1 if from_left or x.ndim == 1 else -2
    if x.ndim == 0 or x.shape[axis] != inner:
        written = f"{x.shape} @ {shape}" if from_left else f"{shape} @ {x.shape}"
        raise ValueError(
            f"the shapes in {written} do not match. Give the dense operand size {inner} in axis "
            f"{axis}; to scale by a number, use *."
        )
    A = promotion.promoted(A, jnp.result_type(A.dtype, x))
    if x.ndim <= 2 and eager.serves(A, x):
        return eager.times_dense(A, x, from_left)
    # The result keeps the explicit sharding of the dense operand's free axes.
    spec = list(sharding_of(x))
    spec[axis] = None
    spec = [None] * (A.indices.ndim - max(x.ndim, 2)) + spec
    run = functools.partial(_matmul, shape=shape, from_left=from_left)
    return auto_sharded(run, A.data, A.indices, x, spec=spec)  # type: ignore[no-any-return]


@functools.partial(jax.jit, static_argnames=("shape", "from_left"), inline=True)
def _matmul(data: Any, indices: Any, x: Any, shape: Shape, from_left: bool) -> Any:
    dtype = jnp.result_type(data, x)
    size, extra = shape[1] if from_left else shape[0], data.ndim - indices.ndim + 1
    work = jnp.int32 if dtype == jnp.bool_ else dtype

    def one(data: jax.Array, indices: jax.Array, x: jax.Array) -> jax.Array:
        columns = x[:, None] if x.ndim == 1 else x.T if from_left else x
        out = kernel.product(data.astype(work), indices, columns.astype(work), size, from_left)
        return (out[:, 0] if x.ndim == 1 else out.T if from_left else out).astype(dtype)

    return over_batch(over_blocks(one, extra), (data, indices, x), (1 + extra, 2, min(x.ndim, 2)))
