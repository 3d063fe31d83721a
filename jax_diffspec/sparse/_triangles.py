"""The lower and the upper triangle of a matrix."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _sharing as sharing
from ._layout import keeping_concrete, over_sharded_batch, sharding_of
from ._matrix import SparseMatrix, require_matrix
from ._types import AnyArray, MatrixShape

Comparison: TypeAlias = Callable[[AnyArray, int], AnyArray]


def tril(A: SparseMatrix, k: int = 0) -> SparseMatrix:
    """The entries on and below a diagonal, as `jnp.tril` gives them. The others become padding.

    Args:
        A: a matrix, or a batch of them.
        k: which diagonal; above the main one if positive.

    Returns:
        A matrix with each of those entries in the slot that it has in `A`.

    Examples:
        >>> from jax_diffspec.sparse import tril
        >>> tril(SparseMatrix.fromdense(jnp.ones((2, 2)))).todense().tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    require_matrix(A, "tril")
    return _without(A, operator.gt, k)


def triu(A: SparseMatrix, k: int = 0) -> SparseMatrix:
    """The entries on and above a diagonal, as `jnp.triu` gives them. The others become padding.

    Args:
        A: a matrix, or a batch of them.
        k: which diagonal; above the main one if positive.

    Returns:
        A matrix with each of those entries in the slot that it has in `A`.

    Examples:
        >>> from jax_diffspec.sparse import triu
        >>> triu(SparseMatrix.fromdense(jnp.ones((2, 2))), k=1).todense().tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    require_matrix(A, "triu")
    return _without(A, operator.lt, k)


@memory.own_transfers()
def _without(A: SparseMatrix, is_beyond: Comparison, k: int) -> SparseMatrix:
    """The matrix with padding for each entry for which `is_beyond(column - row, k)` holds."""
    k = min(max(operator.index(k), -A.shape[0]), A.shape[1])  # so that it fits the indices' dtype
    if eager.serves(A):
        rows, cols = np.asarray(A.indices).T
        data, indices = eager.with_padding_at(A, is_beyond(cols - rows, k))
        return A._with(data=data, indices=indices)

    pad = functools.partial(_padded, shape=A.shape, is_beyond=is_beyond, k=k)
    with keeping_concrete(A.indices):
        pattern = sharing.original(checks.pattern(A.indices))
        indices = over_sharded_batch(pad, [pattern], [2], sharding_of(pattern))
    indices = sharing.repeated_like(indices, A.indices)

    zeroed = functools.partial(entries.zero_at_padding, shape=A.shape)
    triangle = A._with(indices=indices)
    return triangle._with(data=triangle._each(zeroed, spec=sharding_of(A.data)))


@functools.partial(jax.jit, static_argnames=("shape", "is_beyond", "k"))
def _padded(indices: jax.Array, shape: MatrixShape, is_beyond: Comparison, k: int) -> jax.Array:
    return entries.pad_where(is_beyond(indices[:, 1] - indices[:, 0], k), indices, shape)
