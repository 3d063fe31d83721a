"""`A @ x` and `x @ A` on the buffers of a matrix, with NumPy's rules for shapes."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import _checks as checks
from .. import _eager as eager
from .. import _promotion as promotion
from .._layout import auto_sharded, is_staging, is_traced, over_batch, over_blocks, sharding_of
from .._types import Matrix, MatrixShape
from . import kernel
from .bands import KnownPattern


def matmul(A: Matrix, x: ArrayLike, from_left: bool) -> jax.Array:
    """`x @ A` if `from_left`, and else `A @ x`."""
    x = jnp.asarray(x)
    checks.block_rank(A.data, A.indices)  # which refuses buffers that do not belong together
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
    x_spec = list(sharding_of(x))
    x_spec[axis] = None
    new_batch_rank = A.indices.ndim - max(x.ndim, 2)
    spec = [None] * new_batch_rank + x_spec
    multiply = functools.partial(_matmul, shape=shape, from_left=from_left, known=_known(A))
    result: jax.Array = auto_sharded(multiply, A.data, A.indices, x, spec=spec)
    return result


def _known(A: Matrix) -> KnownPattern | None:
    """The pattern, if it is a constant of a program that is being traced.

    An eager operation takes its indices as an argument, so that a new pattern compiles nothing.
    """
    is_known = isinstance(A.indices, jax.Array) and not is_traced(A.indices)
    if not is_known or not A.indices.is_fully_addressable or A.batch_shape or not is_staging():
        return None
    return KnownPattern(A.indices)


@functools.partial(jax.jit, static_argnames=("shape", "from_left", "known"), inline=True)
def _matmul(
    data: jax.Array,
    indices: jax.Array,
    x: jax.Array,
    shape: MatrixShape,
    from_left: bool,
    known: KnownPattern | None,
) -> jax.Array:
    dtype = jnp.result_type(data, x)
    work_dtype = jnp.int32 if dtype == jnp.bool_ else dtype
    size = shape[1] if from_left else shape[0]
    block_rank = data.ndim - indices.ndim + 1

    def of_one_matrix(data: jax.Array, indices: jax.Array, x: jax.Array) -> jax.Array:
        # The kernel takes columns on the right, so `x @ A` is computed as `(A.T @ x.T).T`.
        columns = x
        if x.ndim == 1:
            columns = x[:, None]
        elif from_left:
            columns = x.T
        data = data.astype(work_dtype)
        out = kernel.product(data, indices, columns.astype(work_dtype), size, from_left, known)
        if x.ndim == 1:
            out = out[:, 0]
        elif from_left:
            out = out.T
        return out.astype(dtype)

    ranks = (1 + block_rank, 2, min(x.ndim, 2))
    result: jax.Array = over_batch(
        over_blocks(of_one_matrix, block_rank), (data, indices, x), ranks
    )
    return result
