"""Diagonal matrices."""

from __future__ import annotations

import operator

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from . import _memory as memory
from ._matrix import SparseMatrix


def diags(values: ArrayLike, offset: int = 0) -> SparseMatrix:
    """The square matrix with these values on one diagonal, as `jnp.diag` gives it.

    Args:
        values: a vector. Zeros in it are stored too.
        offset: which diagonal; above the main one if positive.

    Returns:
        A matrix with `len(values) + abs(offset)` rows, whose pattern is concrete even under `jit`.

    Examples:
        >>> from jax_diffspec.sparse import diags
        >>> diags(jnp.array([5.0]), offset=1).todense().tolist()
        [[0.0, 5.0], [0.0, 0.0]]
    """
    data = memory.owned(values)
    if data.ndim != 1 or np.ndim(offset):
        raise ValueError(
            f"diags got values of shape {data.shape} and offset={offset}. Give one vector and one "
            "offset, and add the matrices for several diagonals."
        )
    offset = operator.index(offset)
    first_row = max(-offset, 0)
    first_col = max(offset, 0)
    indices = np.arange(len(data))[:, None] + np.array([[first_row, first_col]])
    size = len(data) + abs(offset)
    return SparseMatrix(data, indices, (size, size))


def eye(n: int, dtype: DTypeLike | None = None) -> SparseMatrix:
    """The identity matrix.

    Args:
        n: the number of rows.
        dtype: that of the values; by default JAX's float.

    Returns:
        A matrix with `n` entries.

    Examples:
        >>> from jax_diffspec.sparse import eye
        >>> eye(3)
        SparseMatrix(float32[3, 3], nse=3)
    """
    if operator.index(n) < 0:
        raise ValueError(f"eye got n={n}. Give a number of rows that is not negative.")
    return diags(np.ones(n, jax.dtypes.canonicalize_dtype(dtype or float)))
