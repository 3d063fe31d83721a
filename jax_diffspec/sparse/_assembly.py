"""Larger matrices from smaller ones: `block` and `kron`."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _promotion as promotion
from ._entries import Shape
from ._layout import batch_of, is_traced, joined, keeping_concrete, over_sharded_batch
from ._matrix import SparseMatrix, unchecked

Grid = dict[tuple[int, int], SparseMatrix]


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
    tops, lefts = _offsets(grid, 0, len(blocks)), _offsets(grid, 1, len(blocks[0]))
    shape = tops[-1], lefts[-1]
    if not grid:
        return SparseMatrix([], [], shape)
    first, *_ = grid.values()
    _check_axes_fit(grid)
    grid = dict(zip(grid, promotion.together(*grid.values()), strict=True))
    dtype = checks.index_dtype(shape)
    if eager.serves(*grid.values()):
        corners = [(tops[i], lefts[j]) for i, j in grid]
        return unchecked(*eager.block(list(grid.values()), corners, shape, dtype))
    with keeping_concrete(*(A.indices for A in grid.values())):
        moved = [
            _moved(A.indices.astype(dtype), tops[i], lefts[j], A.shape, shape)
            for (i, j), A in grid.items()
        ]
        indices = joined(moved, rank=2)
    data = joined([A.data for A in grid.values()], rank=1 + first._block_rank)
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
    A, B = _as_matrix(A, "kron's first matrix"), _as_matrix(B, "kron's second matrix")
    checks.refuse_jacobians("kron", A, B)
    shape = A.shape[0] * B.shape[0], A.shape[1] * B.shape[1]
    dtype = checks.index_dtype(shape)
    count = math.prod(batch_of(A.batch_shape, B.batch_shape)) * A.nse * B.nse
    memory.check_room(count, 40 + 2 * A.dtype.itemsize, "kron gives {:,} entries")
    A, B = promotion.together(A, B)
    if eager.serves(A, B):
        return unchecked(*eager.kron(A, B, shape, dtype))
    pattern = functools.partial(_kron_indices, shapes=(A.shape, B.shape, shape))
    with keeping_concrete(A.indices, B.indices):
        both = A.indices.astype(dtype), B.indices.astype(dtype)
        indices = over_sharded_batch(pattern, both, [2, 2])

    def outer(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.outer(a, b).ravel()

    data = over_sharded_batch(outer, [_without_junk(A), _without_junk(B)], [1, 1])
    return unchecked(data, indices, shape)


def _as_matrix(given: Any, what: str) -> SparseMatrix:
    if isinstance(given, SparseMatrix):
        return given
    if not checks.is_dense(given) or (dense := jnp.asarray(given)).ndim < 2:
        raise TypeError(
            f"{what} is a {type(given).__name__} of shape {getattr(given, 'shape', ())}. Give a "
            "SparseMatrix, as from_scipy and from_bcoo make, or a dense array with two axes."
        )
    if not is_traced(given):
        return SparseMatrix.fromdense(given)
    # A zero may have a derivative, so every entry is stored.
    *batch, rows, cols = dense.shape
    every = np.broadcast_to(np.argwhere(np.ones((rows, cols))), (*batch, rows * cols, 2))
    return SparseMatrix(dense.reshape(every.shape[:-1]), every, (rows, cols))


def _grid(blocks: Any) -> Grid:
    is_list = isinstance(blocks, list | tuple)
    if not (is_list and blocks and all(isinstance(row, list | tuple) for row in blocks)):
        raise TypeError(
            "block takes a list of rows, each a list of blocks. Write [[A, B]] to set two side by "
            "side, and [[A], [B]] to stack them."
        )
    grid = {}
    for i, row in enumerate(blocks):
        if len(row) != len(blocks[0]):
            raise ValueError(
                f"blocks[0] has {len(blocks[0])} blocks, but blocks[{i}] has {len(row)}. Give each "
                "row as many, with None for zeros."
            )
        for j, given in enumerate(row):
            if given is not None:
                grid[i, j] = _as_matrix(given, _name((i, j)))
    return grid


def _offsets(grid: Grid, axis: int, count: int) -> list[int]:
    """Where each row of blocks starts, or for axis 1 each column, and where the last one ends."""
    sizes, firsts = [0] * count, dict[int, tuple[int, int]]()
    for place, A in grid.items():
        first = firsts.setdefault(place[axis], place)
        if A.shape[axis] != grid[first].shape[axis]:
            what = ("row", "column")[axis]
            raise ValueError(
                f"{_name(first)} has shape {grid[first].shape} and {_name(place)} has {A.shape}, "
                f"but they share a {what} of blocks. Give both the same number of {what}s."
            )
        sizes[place[axis]] = A.shape[axis]
    return [0, *itertools.accumulate(sizes)]


def _check_axes_fit(grid: Grid) -> None:
    """Batch axes must broadcast, and the trailing axes of Jacobians be equal."""
    kinds = {(A.batch_shape, A.data.shape[A.indices.ndim - 1 :]): at for at, A in grid.items()}
    for (one, here), (other, there) in itertools.combinations(kinds.items(), 2):
        sizes = zip(one[0][::-1], other[0][::-1], strict=False)
        if one[1] != other[1] or any(m != n and 1 not in (m, n) for m, n in sizes):
            raise ValueError(
                f"{_name(here)} is a {grid[here]} and {_name(there)} is a {grid[there]}, whose "
                "further axes do not fit. Give both the same batch axes, or give one of them none."
            )


def _name(place: tuple[int, int]) -> str:
    return f"blocks[{place[0]}][{place[1]}]"


@functools.partial(jax.jit, static_argnames=("shape", "new_shape"))
def _moved(indices: jax.Array, top: int, left: int, shape: Shape, new_shape: Shape) -> jax.Array:
    moved = jnp.stack([indices[..., 0] + top, indices[..., 1] + left], axis=-1)
    return entries.pad_where(~entries.is_stored(indices, shape), moved, new_shape)


@functools.partial(jax.jit, static_argnames="shapes")
def _kron_indices(a: jax.Array, b: jax.Array, shapes: tuple[Shape, Shape, Shape]) -> jax.Array:
    a_shape, b_shape, shape = shapes
    stored = entries.is_stored(a, a_shape)[:, None] & entries.is_stored(b, b_shape)[None]
    rows, cols = (a[:, None, axis] * b_shape[axis] + b[None, :, axis] for axis in (0, 1))
    return entries.pad_where(~stored, jnp.stack([rows, cols], axis=-1), shape).reshape(-1, 2)


def _without_junk(A: SparseMatrix) -> jax.Array:
    """The data, with zero for whatever its padding holds."""
    return jnp.where(entries.stored_slots(A.indices, A.shape), A.data, jnp.zeros_like(A.data))
