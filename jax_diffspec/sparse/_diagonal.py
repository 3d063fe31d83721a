"""Matrices that are made from their diagonals."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from . import _checks as checks
from . import _eager as eager
from . import _memory as memory
from ._entries import diagonal_length
from ._layout import auto_sharded
from ._matrix import SparseMatrix
from ._product.tuning import hide_constant
from ._types import AnyArray, MatrixShape


def diags(
    values: ArrayLike | Sequence[ArrayLike],
    offset: int | Sequence[int] = 0,
    shape: Sequence[int] | None = None,
    *,
    offsets: int | Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
) -> SparseMatrix:
    """The matrix with these values on one diagonal, or on several, as SciPy's `diags_array`.

    Args:
        values: a vector, or with several offsets a vector for each. Zeros are stored too. A single
            number fills its diagonal, and values past the end of a diagonal are left out.
        offset: which diagonal, or a list of them; above the main one if positive.
        shape: by default the square that the first diagonal just fills.
        offsets: SciPy's keyword, in the place of `offset`.
        dtype: by default that of the values.

    Returns:
        A matrix with its entries in row order, whose pattern is concrete even under `jit`.

    Examples:
        >>> from jax_diffspec.sparse import diags
        >>> diags(jnp.array([5.0]), offset=1).todense().tolist()
        [[0.0, 5.0], [0.0, 0.0]]
        >>> diags([-1.0, 1.0], [0, 1], shape=(2, 3)).todense().tolist()
        [[-1.0, 1.0, 0.0], [0.0, -1.0, 1.0]]
    """
    if offsets is not None and (np.ndim(offset) or offset):
        raise TypeError("diags got both offset and offsets. Give one of them.")
    numbers, diagonals = _paired(values, offset if offsets is None else offsets)
    if shape is None:
        size = len(diagonals[0]) + abs(numbers[0])
        shape = size, size
    matrix_shape = checks.matrix_shape(shape, ())

    if len(numbers) > 1 and eager.serves(*diagonals):  # so that a new size compiles nothing
        diagonals = [np.asarray(diagonal) for diagonal in diagonals]
    from_the_left = sorted(zip(numbers, diagonals, strict=True), key=operator.itemgetter(0))
    fitted = [_fitted(diagonal, number, matrix_shape) for number, diagonal in from_the_left]
    indices = np.concatenate([_coordinates(number, matrix_shape) for number in sorted(numbers)])
    data = fitted[0]
    if len(fitted) > 1:
        order = np.argsort(indices[:, 0], kind="stable")
        indices = indices.take(order, axis=0)
        data = _in_order(fitted, order)
    data = memory.owned(data)
    return SparseMatrix(data if dtype is None else data.astype(dtype), indices, matrix_shape)


def _paired(values: AnyArray, offsets: AnyArray) -> tuple[list[int], list[AnyArray]]:
    """The offsets, and a vector for each."""
    if not np.ndim(offsets):
        offsets, values = [offsets], [values]
    numbers = [operator.index(number) for number in offsets]
    is_listed = isinstance(values, Sequence) or np.ndim(values)
    diagonals = [memory.owned(diagonal) for diagonal in values] if is_listed else []
    if not numbers or len(diagonals) != len(numbers) or any(each.ndim > 1 for each in diagonals):
        raise ValueError(
            f"diags got values of the shapes {[each.shape for each in diagonals[:5]]} for the "
            f"offsets {numbers}. Give one vector and one offset, or a list of each."
        )
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"diags got the offsets {numbers}, with a repeat. Name each only once.")
    return numbers, [each if each.ndim else each.reshape(1) for each in diagonals]


def _fitted(diagonal: AnyArray, offset: int, shape: MatrixShape) -> AnyArray:
    """The values for each place on that diagonal."""
    length = diagonal_length(shape, offset)
    if not -shape[0] <= offset <= shape[1] or (len(diagonal) < length and len(diagonal) != 1):
        raise ValueError(
            f"diags got {len(diagonal)} values for the offset {offset}, where a matrix of shape "
            f"{shape} has {length} places. Give a value for each, or another shape=."
        )
    if len(diagonal) == length:
        return diagonal
    return diagonal.repeat(length) if len(diagonal) == 1 else diagonal[:length]


def _coordinates(offset: int, shape: MatrixShape) -> np.ndarray:
    first = np.array([[max(-offset, 0), max(offset, 0)]])
    coordinates: np.ndarray = np.arange(diagonal_length(shape, offset))[:, None] + first
    return coordinates


def _in_order(diagonals: list[AnyArray], order: np.ndarray) -> AnyArray:
    """The values of all the diagonals, one after the other, and then permuted."""
    dtype = jnp.result_type(*diagonals)
    if all(isinstance(diagonal, np.ndarray) for diagonal in diagonals):
        return np.concatenate([diagonal.astype(dtype) for diagonal in diagonals])[order]

    def permuted(*diagonals: jax.Array) -> jax.Array:
        return jnp.concatenate(diagonals, dtype=dtype)[hide_constant(memory.put(order))]

    return auto_sharded(permuted, *diagonals)


def eye(
    n: int, m: int | DTypeLike | None = None, k: int = 0, dtype: DTypeLike | None = None
) -> SparseMatrix:
    """The matrix with ones on a diagonal, as `jnp.eye` gives it.

    Args:
        n: the number of rows.
        m: the number of columns, by default `n`. A square matrix may have its dtype here.
        k: which diagonal; above the main one if positive.
        dtype: that of the values; by default JAX's float.

    Returns:
        A matrix with one entry for each place on that diagonal.

    Examples:
        >>> from jax_diffspec.sparse import eye
        >>> eye(3), eye(3, 4, k=2)
        (SparseMatrix(float32[3, 3], nse=3), SparseMatrix(float32[3, 4], nse=2))
    """
    if isinstance(m, type | str | np.dtype):
        m, dtype = None, m
    columns: AnyArray = n if m is None else m
    shape = operator.index(n), operator.index(columns)
    if min(shape) < 0:
        raise ValueError(f"eye got the shape {shape}. Give sizes that are not negative.")
    indices = _coordinates(operator.index(k), shape)
    ones = np.ones(len(indices), jax.dtypes.canonicalize_dtype(dtype or float))
    return SparseMatrix(ones, indices, shape)
