"""Reductions of a matrix over its axes, which are numbered as in `todense()`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _eager as eager
from . import _entries as entries
from . import _promotion as promotion
from ._layout import auto_sharded, keeping_concrete
from ._types import Matrix


def total(A: Matrix, axis: int | Sequence[int] | None) -> Any:
    batch_rank = len(A.batch_shape)
    axes = _summed_axes(axis, rank=A.data.ndim + 1)
    dtype = jax.eval_shape(jnp.sum, jax.ShapeDtypeStruct((), A.dtype)).dtype
    A = promotion.promoted(A, dtype)

    # Of the matrix's own two axes, 0 is that of the rows and 1 that of the columns.
    kept = [own for own in (0, 1) if batch_rank + own not in axes]
    if len(kept) == 2:
        return _sum_matrices(A, axes)
    keep = kept[0] if kept else None
    if eager.serves(A):
        return eager.totals(A, keep, dtype)
    totals = A._each(functools.partial(entries.totals, shape=A.shape, keep=keep))

    # The axes of a Jacobian's input have moved up by the matrix axes that are gone.
    gone = 2 - len(kept)
    batch_axes = [summed for summed in axes if summed < batch_rank]
    block_axes = [summed - gone for summed in axes if summed >= batch_rank + 2]
    return totals.sum(batch_axes + block_axes)


def _sum_matrices(A: Matrix, axes: list[int]) -> Matrix:
    """A sum over batch and block axes alone, which are numbered as in `todense()`.

    As with `+`, the matrices of a batch add up by setting their entries side by side.
    """
    batch_shape = A.batch_shape
    batch_rank = len(batch_shape)
    summed = [axis for axis in axes if axis < batch_rank]
    kept_sizes = [size for axis, size in enumerate(batch_shape) if axis not in summed]
    nse = A.nse * math.prod(batch_shape[axis] for axis in summed)

    def fold_into_slots(buffer: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(buffer, summed, range(len(kept_sizes), batch_rank))
        return moved.reshape(*kept_sizes, nse, *buffer.shape[batch_rank + 1 :])

    # `data` has one axis where the dense array has two, so its block axes come one earlier.
    block_axes = [axis - 1 for axis in axes if axis > batch_rank]
    data = A.data.sum(block_axes)
    with keeping_concrete(A.indices):
        indices = auto_sharded(fold_into_slots, A.indices)
    return A._result(auto_sharded(fold_into_slots, data), indices=indices)


def _summed_axes(axis: int | Sequence[int] | None, rank: int) -> list[int]:
    """The `axis` of `sum` as increasing numbers that are counted from 0."""
    requested = range(rank) if axis is None else np.atleast_1d(axis).tolist()
    in_range = [number for number in requested if -rank <= number < rank]
    distinct = {operator.index(number) % rank for number in in_range}
    if len(distinct) != len(requested):
        raise ValueError(f"sum got axis={axis}. Give distinct axes from {-rank} to {rank - 1}.")
    return sorted(distinct)
