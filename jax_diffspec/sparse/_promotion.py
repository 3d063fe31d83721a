"""Converting a matrix to another dtype, as its dense array would be converted.

Duplicates add up in the matrix's own dtype: two `True` are `True`, and 200 + 100 is 44 in `uint8`.
Converted one by one, they would add up to 2 and to 300. So each operation that leaves the dtype
calls `promoted` first. Within one dtype, sums and products distribute over duplicates as they are.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _duplicates as duplicates
from . import _eager as eager
from . import _memory as memory
from ._types import DType, Matrix


def promoted(A: Matrix, dtype: DType) -> Matrix:
    """The matrix whose dense array is `A.todense().astype(dtype)`, for a dtype that is wider."""
    if checks.is_placeholder(A.data):
        return A
    # `todense` is never weakly typed, so data that is must not give way to the other operand.
    if A.dtype == dtype and not getattr(A.data, "weak_type", False):
        return A
    A = ready_for(A, dtype)
    if eager.serves(A):
        converted = memory.copied(np.asarray(A.data), dtype)
        return A._with(data=memory.put(converted))
    return A._with(data=A.data.astype(dtype))


def together(*matrices: Matrix) -> list[Matrix]:
    """The matrices in the dtype that JAX would promote their dense arrays to."""
    dtypes = {A.dtype for A in matrices}
    dtype = jnp.result_type(*dtypes) if len(dtypes) > 1 else dtypes.pop()
    return [promoted(A, dtype) for A in matrices]


def ready_for(A: Matrix, dtype: DType) -> Matrix:
    """The same matrix, with values that can be converted to `dtype` one by one."""
    only_rounds = jnp.issubdtype(A.dtype, jnp.inexact) and jnp.issubdtype(dtype, jnp.inexact)
    if only_rounds or A.dtype == dtype or checks.is_placeholder(A.indices) or A.nse == 0:
        return A
    # Wide integers seldom overflow. If they do not, and the new dtype is not bool, then converting
    # a sum gives the sum of the converted values, and nothing needs merging.
    only_if_they_overflow = (
        A.dtype in (np.int32, np.uint32, np.int64, np.uint64) and dtype != np.bool_
    )
    return duplicates.added_up(A, only_if_they_overflow)
