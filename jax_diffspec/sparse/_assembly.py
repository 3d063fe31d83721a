"""Larger matrices from smaller ones: `block` and `kron`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _promotion as promotion
from ._layout import batch_of, is_traced, joined, keeping_concrete, over_sharded_batch
from ._matrix import SparseMatrix, unchecked
from ._types import MatrixShape, Shape

Place: TypeAlias = tuple[int, int]
"""The row and the column of a block, counted in blocks."""

Grid: TypeAlias = dict[Place, SparseMatrix]
"""The blocks that are not `None`, in row order."""


def block(blocks: Sequence[Sequence[SparseMatrix | ArrayLike | None]]) -> SparseMatrix:
    """A matrix made of blocks, laid out as by SciPy's `block_array`.

    `block([[A], [B]])` stacks two matrices, and `block([[A, B]])` sets them side by side.

    Args:
        blocks: a list of rows, each a list of as many blocks. A block is a `SparseMatrix`, `None`
            for zeros, or a dense matrix. Of a dense one, zeros are stored only if it is traced.

    Returns:
        A matrix with the entries of each block in turn. Its pattern is concrete if theirs are.

    Examples:
        >>> from jax_diffspec.sparse import block, eye
        >>> B = SparseMatrix.fromdense(jnp.array([[2.0, 3.0]]))
        >>> block([[eye(2), B.T], [B, None]]).todense().tolist()
        [[1.0, 0.0, 2.0], [0.0, 1.0, 3.0], [2.0, 3.0, 0.0]]
    """
    grid = _grid(blocks)
    tops = _offsets(grid, axis=0, count=len(blocks))
    lefts = _offsets(grid, axis=1, count=len(blocks[0]))
    shape = tops[-1], lefts[-1]
    if not grid:
        return SparseMatrix([], [], shape)
    _check_axes_fit(grid)
    matrices = promotion.together(*grid.values())
    corners = [(tops[row], lefts[col]) for row, col in grid]
    index_dtype = checks.index_dtype(shape)
    if eager.serves(*matrices):
        return unchecked(*eager.block(matrices, corners, shape, index_dtype))

    with keeping_concrete(*(A.indices for A in matrices)):
        moved = []
        for A, (top, left) in zip(matrices, corners, strict=True):
            moved.append(_moved(A.indices.astype(index_dtype), top, left, A.shape, shape))
        indices = joined(moved, rank=2)
    data = joined([A.data for A in matrices], rank=1 + matrices[0]._block_rank)
    return unchecked(data, indices, shape)


def kron(A: SparseMatrix | ArrayLike, B: SparseMatrix | ArrayLike) -> SparseMatrix:
    """The Kronecker product: a copy of `B` for each entry of `A`, scaled by it.

    Args:
        A: a `SparseMatrix`, or a dense matrix as for `block`. Batch axes broadcast.
        B: the same.

    Returns:
        A matrix with `A.nse * B.nse` slots. Its pattern is concrete if theirs are.

    Examples:
        >>> from jax_diffspec.sparse import eye, kron
        >>> kron(eye(2), SparseMatrix.fromdense(jnp.array([[2.0, 3.0]]))).todense().tolist()
        [[2.0, 3.0, 0.0, 0.0], [0.0, 0.0, 2.0, 3.0]]
    """
    A = _as_matrix(A, "kron's first matrix")
    B = _as_matrix(B, "kron's second matrix")
    checks.refuse_jacobians("kron", A, B)
    shape = A.shape[0] * B.shape[0], A.shape[1] * B.shape[1]
    index_dtype = checks.index_dtype(shape)
    batch_size = math.prod(batch_of(A.batch_shape, B.batch_shape))
    bytes_per_entry = 40 + 2 * A.dtype.itemsize
    memory.check_room(batch_size * A.nse * B.nse, bytes_per_entry, "kron gives {:,} entries")
    left, right = promotion.together(A, B)
    if eager.serves(left, right):
        return unchecked(*eager.kron(left, right, shape, index_dtype))

    kron_indices = functools.partial(_kron_indices, shapes=(left.shape, right.shape, shape))
    with keeping_concrete(left.indices, right.indices):
        patterns = [left.indices.astype(index_dtype), right.indices.astype(index_dtype)]
        indices = over_sharded_batch(kron_indices, patterns, [2, 2])

    def kron_data(a_data: jax.Array, b_data: jax.Array) -> jax.Array:
        return jnp.outer(a_data, b_data).ravel()

    data = over_sharded_batch(kron_data, [_masked_data(left), _masked_data(right)], [1, 1])
    return unchecked(data, indices, shape)


def _as_matrix(operand: SparseMatrix | ArrayLike, name: str) -> SparseMatrix:
    """A sparse or dense operand as a `SparseMatrix`. An error calls it by this `name`."""
    if isinstance(operand, SparseMatrix):
        return operand
    dense = jnp.asarray(operand) if checks.is_dense(operand) else None
    if dense is None or dense.ndim < 2:
        raise TypeError(
            f"{name} is a {type(operand).__name__} of shape {getattr(operand, 'shape', ())}. Give "
            "a SparseMatrix, as from_scipy and from_bcoo make, or a dense array with two axes."
        )
    if not is_traced(operand):
        return SparseMatrix.fromdense(operand)
    # A traced zero may have a derivative, so every entry is stored.
    *batch, rows, cols = dense.shape
    every_coordinate = np.argwhere(np.ones((rows, cols)))
    indices = np.broadcast_to(every_coordinate, (*batch, rows * cols, 2))
    return SparseMatrix(dense.reshape(indices.shape[:-1]), indices, (rows, cols))


def _is_list_of_rows(blocks: object) -> bool:
    if not isinstance(blocks, list | tuple) or not blocks:
        return False
    return all(isinstance(row, list | tuple) for row in blocks)


def _grid(blocks: Sequence[Sequence[SparseMatrix | ArrayLike | None]]) -> Grid:
    """Checks the argument of `block`, and converts its dense blocks."""
    if not _is_list_of_rows(blocks):
        raise TypeError(
            "block takes a list of rows, each a list of blocks. Write [[A, B]] to set two side by "
            "side, and [[A], [B]] to stack them."
        )
    grid = {}
    for row, row_of_blocks in enumerate(blocks):
        if len(row_of_blocks) != len(blocks[0]):
            raise ValueError(
                f"blocks[0] has {len(blocks[0])} blocks, but blocks[{row}] has "
                f"{len(row_of_blocks)}. Give each row as many, with None for zeros."
            )
        for col, operand in enumerate(row_of_blocks):
            if operand is not None:
                grid[row, col] = _as_matrix(operand, _name((row, col)))
    return grid


def _offsets(grid: Grid, axis: int, count: int) -> list[int]:
    """Where each row of blocks starts, or for axis 1 each column, and where the last one ends."""
    sizes = [0] * count
    first_in_line: dict[int, Place] = {}
    for place, A in grid.items():
        line = place[axis]
        first = first_in_line.setdefault(line, place)
        if A.shape[axis] != grid[first].shape[axis]:
            noun = "row" if axis == 0 else "column"
            raise ValueError(
                f"{_name(first)} has shape {grid[first].shape} and {_name(place)} has {A.shape}, "
                f"but they share a {noun} of blocks. Give both the same number of {noun}s."
            )
        sizes[line] = A.shape[axis]
    return [0, *itertools.accumulate(sizes)]


class _FurtherAxes(NamedTuple):
    """The axes that a matrix has besides its rows and columns."""

    batch: Shape
    trailing: Shape  # in a Jacobian, those of the input

    def fit(self, other: _FurtherAxes) -> bool:
        """Whether the trailing axes are equal, and the batch axes broadcast."""
        if self.trailing != other.trailing:
            return False
        for size, other_size in zip(self.batch[::-1], other.batch[::-1], strict=False):
            if size != other_size and 1 not in (size, other_size):
                return False
        return True


def _check_axes_fit(grid: Grid) -> None:
    # One block stands for all that have the same further axes, so that few pairs are compared.
    examples: dict[_FurtherAxes, Place] = {}
    for place, A in grid.items():
        axes = _FurtherAxes(batch=A.batch_shape, trailing=A.data.shape[A.indices.ndim - 1 :])
        examples[axes] = place
    for axes, other_axes in itertools.combinations(examples, 2):
        if not axes.fit(other_axes):
            here = examples[axes]
            there = examples[other_axes]
            raise ValueError(
                f"{_name(here)} is a {grid[here]} and {_name(there)} is a {grid[there]}, whose "
                "further axes do not fit. Give both the same batch axes, or give one of them none."
            )


def _name(place: Place) -> str:
    return f"blocks[{place[0]}][{place[1]}]"


@functools.partial(jax.jit, static_argnames=("shape", "new_shape"))
def _moved(
    indices: jax.Array, top: int, left: int, shape: MatrixShape, new_shape: MatrixShape
) -> jax.Array:
    """A block's indices within the whole matrix, in which its padding is still padding."""
    moved = jnp.stack([indices[..., 0] + top, indices[..., 1] + left], axis=-1)
    return entries.pad_where(~entries.is_stored(indices, shape), moved, new_shape)


@functools.partial(jax.jit, static_argnames="shapes")
def _kron_indices(
    a_indices: jax.Array, b_indices: jax.Array, shapes: tuple[MatrixShape, MatrixShape, MatrixShape]
) -> jax.Array:
    """An index for each pair of a slot of A and one of B, which is padding if either of them is."""
    a_shape, b_shape, shape = shapes
    a_stored = entries.is_stored(a_indices, a_shape)[:, None]
    b_stored = entries.is_stored(b_indices, b_shape)[None]
    stored = a_stored & b_stored
    rows = a_indices[:, None, 0] * b_shape[0] + b_indices[None, :, 0]
    cols = a_indices[:, None, 1] * b_shape[1] + b_indices[None, :, 1]
    indices = entries.pad_where(~stored, jnp.stack([rows, cols], axis=-1), shape)
    return indices.reshape(-1, 2)


def _masked_data(A: SparseMatrix) -> jax.Array:
    """The data, with zero for whatever its padding holds."""
    return jnp.where(entries.stored_slots(A.indices, A.shape), A.data, jnp.zeros_like(A.data))
