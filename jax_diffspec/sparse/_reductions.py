"""Reductions of a matrix over its axes, which are numbered as in `todense()`.

A reduction over batch axes alone gives a sparse matrix, and any other a dense array.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from . import _checks as checks
from . import _duplicates as duplicates
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _promotion as promotion
from . import _sums as sums
from ._layout import auto_sharded, keeping_concrete, vary_together, zeros_varying
from ._product.tuning import hide_constant
from ._types import DType, Matrix, MatrixShape

Axis: TypeAlias = int | Sequence[int] | None
Extreme: TypeAlias = Literal["max", "min"]


def total(A: Matrix, axis: Axis, keepdims: bool) -> Any:
    axes = _reduced_axes(A, axis, "sum")
    dtype = _result_dtype(jnp.sum, A.dtype)
    return _with_axes(_summed(promotion.promoted(A, dtype), axes), A, axes, keepdims)


def mean(A: Matrix, axis: Axis, keepdims: bool) -> Any:
    axes = _reduced_axes(A, axis, "mean")
    dtype = _result_dtype(jnp.mean, A.dtype)
    # In half precision the sum may overflow where the mean does not.
    totals = _summed(promotion.promoted(A, sums.accumulator(dtype)), axes)
    with memory.own_transfers():
        means = (totals / float(_count(A, axes))).astype(dtype)
    return _with_axes(means, A, axes, keepdims)


@memory.own_transfers()
def extreme(A: Matrix, which: Extreme, axis: Axis, keepdims: bool) -> Any:
    """The greatest or the least value. The zeros that are not stored count too."""
    checks.refuse_jacobians(which, A)
    axes = _reduced_axes(A, axis, which)
    count = _count(A, axes)
    if not count:
        raise ValueError(f"{which} got {A}, which has no values along axis={axis}. Give some.")
    kept = _kept_lines(A, axes)
    A = duplicates.added_up(A)
    if len(kept) < 2 and A.dtype.kind != "c" and eager.serves(A):
        return _with_axes(eager.extremes(A, which, kept), A, axes, keepdims)

    # The matrices of a batch are joined first, so that values which tie share a derivative evenly.
    B = _side_by_side(A, axes)
    options = {"shape": A.shape, "which": which, "count": count}
    if len(kept) == 2:
        # The first slot of each coordinate holds the result, and the others hold zero.
        result = B._result(B._each(functools.partial(_extremes_by_coordinate, **options)))
    else:
        result = B._each(functools.partial(_extremes_by_line, kept=kept, **options))
    return _with_axes(result, A, axes, keepdims)


def _reduced_axes(A: Matrix, axis: Axis, name: str) -> list[int]:
    """`axis` as increasing numbers that are counted from 0."""
    checks.pattern(A.indices)
    rank = A.ndim
    requested = range(rank) if axis is None else np.atleast_1d(axis).tolist()
    in_range = [number for number in requested if -rank <= number < rank]
    distinct = {operator.index(number) % rank for number in in_range}
    if len(distinct) != len(requested):
        raise ValueError(f"{name} got axis={axis}. Give distinct axes from {-rank} to {rank - 1}.")
    return sorted(distinct)


def _result_dtype(reduce: Any, dtype: DType) -> DType:
    result: DType = jax.eval_shape(reduce, jax.ShapeDtypeStruct((), dtype)).dtype
    return result


def _count(A: Matrix, axes: list[int]) -> int:
    """How many values of the dense array go into each result."""
    block_shape = A.data.shape[len(A.batch_shape) + 1 :]
    sizes = (*A.batch_shape, *A.shape, *block_shape)
    return int(math.prod(sizes[axis] for axis in axes))


def _kept_lines(A: Matrix, axes: list[int]) -> tuple[int, ...]:
    """Which of the matrix's own axes stay: 0 is that of the rows, and 1 that of the columns."""
    return tuple(own for own in (0, 1) if len(A.batch_shape) + own not in axes)


def _with_axes(result: Any, A: Matrix, axes: list[int], keepdims: bool) -> Any:
    """The result for `A`, and with `keepdims` an axis of size one for each that was reduced."""
    if not keepdims:
        return result
    if isinstance(result, jax.Array):
        return jnp.expand_dims(result, axes)
    batch_axes = [axis for axis in axes if axis < len(A.batch_shape)]
    with keeping_concrete(result.indices):
        indices = jnp.expand_dims(result.indices, batch_axes)
    data = jnp.expand_dims(result.data, batch_axes + _block_axes_of_data(A, axes))
    return result._with(data=data, indices=indices)


def _block_axes_of_data(A: Matrix, axes: list[int]) -> list[int]:
    """`data` has one axis where the dense array has two, so its block axes come one earlier."""
    return [axis - 1 for axis in axes if axis >= len(A.batch_shape) + 2]


def _summed(A: Matrix, axes: list[int]) -> Any:
    """The sum, in the dtype of `A`."""
    batch_rank = len(A.batch_shape)
    kept = _kept_lines(A, axes)
    if len(kept) == 2:
        data = A.data.sum(_block_axes_of_data(A, axes))
        return _side_by_side(A._with(data=data), axes)._unfrozen()
    keep = kept[0] if kept else None
    if eager.serves(A):
        return eager.totals(A, keep, A.dtype)
    totals = A._each(functools.partial(entries.totals, shape=A.shape, keep=keep))

    # The axes of a Jacobian's input have moved up by the matrix axes that are gone.
    gone = 2 - len(kept)
    batch_axes = [summed for summed in axes if summed < batch_rank]
    block_axes = [summed - gone for summed in axes if summed >= batch_rank + 2]
    return totals.sum(batch_axes + block_axes)


def _side_by_side(A: Matrix, axes: list[int]) -> Matrix:
    """The matrices along the batch axes among `axes`, with their entries in one, as `+` has it."""
    batch_shape = A.batch_shape
    batch_rank = len(batch_shape)
    joined = [axis for axis in axes if axis < batch_rank]
    if not joined:
        return A
    kept_sizes = [size for axis, size in enumerate(batch_shape) if axis not in joined]
    nse = A.nse * math.prod(batch_shape[axis] for axis in joined)

    def fold_into_slots(buffer: jax.Array) -> jax.Array:
        moved = jnp.moveaxis(buffer, joined, range(len(kept_sizes), batch_rank))
        return moved.reshape(*kept_sizes, nse, *buffer.shape[batch_rank + 1 :])

    with keeping_concrete(A.indices):
        indices = auto_sharded(fold_into_slots, A.indices)
    return A._with(data=auto_sharded(fold_into_slots, A.data), indices=indices)


@functools.partial(jax.jit, static_argnames=("shape", "which", "count", "kept"))
def _extremes_by_line(
    data: jax.Array,
    indices: jax.Array,
    shape: MatrixShape,
    which: Extreme,
    count: int,
    kept: tuple[int, ...],
) -> jax.Array:
    """The extreme of each row or each column, or with no axis `kept`, of everything."""
    indices = hide_constant(indices)
    line_count = shape[kept[0]] if kept else 1
    lines = indices[:, kept[0]] if kept else 0
    groups = jnp.where(entries.is_stored(indices, shape), lines, line_count)
    extremes = _extremes(data, groups, line_count, which, count)
    return extremes if kept else extremes[0]


@functools.partial(jax.jit, static_argnames=("shape", "which", "count"))
def _extremes_by_coordinate(
    data: jax.Array, indices: jax.Array, shape: MatrixShape, which: Extreme, count: int
) -> jax.Array:
    if not data.size:
        return data
    indices = hide_constant(indices)
    stored = entries.is_stored(indices, shape)
    groups = jnp.where(stored, duplicates.leaders(indices, shape), len(data))
    return _extremes(data, groups, len(data), which, count)


def _extremes(
    data: jax.Array, groups: jax.Array, group_count: int, which: Extreme, count: int
) -> jax.Array:
    """The extreme of each group. Zeros fill a group up to `count` values.

    `groups` has the group of each value, or `group_count` for padding.
    """
    values = jax.lax.stop_gradient(data)
    values, groups = vary_together(values, groups)
    sizes = sums.at(jnp.ones_like(groups), (groups,), (group_count,))
    # A full group starts from any of its own values, and another from zero.
    is_full = sizes == min(count, len(values) + 1)
    start = zeros_varying(values, (group_count,))
    if values.size:
        slots = zeros_varying(groups, (group_count,))
        slots = slots.at[groups].set(jnp.arange(len(groups), dtype=slots.dtype), mode="drop")
        start = jnp.where(is_full, values[slots], start)
    extremes: jax.Array = getattr(start.at[groups], which)(values, mode="drop")
    if not jnp.issubdtype(data.dtype, jnp.inexact) or not extremes.size:
        return extremes

    # As for a dense array, the derivative is the mean of those of the values that tie.
    wide = sums.accumulator(data.dtype)
    ties = (values == extremes.at[groups].get(mode="clip")) & (groups < group_count)
    stored_ties = sums.at(ties.astype(wide), (groups,), (group_count,))
    unstored_ties = jnp.where((extremes == 0) & ~is_full, float(count) - sizes.astype(wide), 0)
    tied = sums.at(jnp.where(ties, data.astype(wide), 0), (groups,), (group_count,))
    tie_counts = stored_ties + unstored_ties
    means = tied / jnp.where(tie_counts == 0, 1, tie_counts)
    result: jax.Array = _with_slope_of(extremes, means.astype(data.dtype))
    return result


@jds.custom_jvp
def _with_slope_of(value: jax.Array, source: jax.Array) -> jax.Array:
    return value


@_with_slope_of.defjvp
def _slope_of_the_source(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _with_slope_of(*primals), tangents[1]
