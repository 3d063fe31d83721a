"""Adding up the duplicates of a matrix while each entry stays in its slot.

The leader of a slot is the first slot that has the same coordinate.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _merging as merging
from . import _patterns as patterns
from ._layout import keeping_concrete, over_sharded_batch, sharding_of, vary_together
from ._types import AnyArray, Matrix, MatrixShape


@memory.own_transfers()
def added_up(A: Matrix, linear_unless_wrapped: bool = False) -> Matrix:
    """The same matrix, with the total of each coordinate in its first slot.

    The other slots become padding that holds zero, so the data is right on `A.indices` too. With
    `linear_unless_wrapped`, integers whose sums cannot overflow may be left as they are.
    """
    indices = checks.concrete(A.indices)
    if indices is None or A.batch_shape:
        return _merged(A, _leaders_of_each(A, linear_unless_wrapped))
    is_eager = eager.serves(A)
    if is_eager and linear_unless_wrapped and _cannot_wrap(np.asarray(A.data)):
        return A
    leaders = patterns.leaders(indices, A.shape)
    if leaders is None:
        return A
    if is_eager:
        data, pattern = eager.merged_in_place(A, leaders)
        return A._with(data=data, indices=pattern)
    with keeping_concrete():
        on_device = memory.put(leaders)
    return _merged(A, on_device)


def _cannot_wrap(data: AnyArray) -> AnyArray:
    """Whether no sum of these integers, NumPy's or JAX's, can overflow. That saves a sort."""
    # Half of the range leaves room for the rounding of this sum.
    return abs(data.astype(np.float32)).sum() < float(np.iinfo(data.dtype).max // 2)


def _leaders_of_each(A: Matrix, linear_unless_wrapped: bool) -> AnyArray:
    """As `patterns.leaders`, for a pattern that is traced or is a batch."""

    def unless_harmless(data: jax.Array, indices: jax.Array) -> AnyArray:
        return _leaders(indices, _cannot_wrap(data), shape=A.shape)

    def from_pattern(indices: jax.Array) -> AnyArray:
        return _leaders(indices, False, shape=A.shape)

    # The data may spare the search, but only if the pattern is traced anyway: a concrete pattern
    # must stay concrete, and all blocks of a Jacobian must keep one pattern.
    if linear_unless_wrapped and checks.concrete(A.indices) is None and not A._block_rank:
        return A._each(unless_harmless)
    with keeping_concrete(A.indices):
        return over_sharded_batch(from_pattern, [A.indices], [2])


@functools.partial(jax.jit, static_argnames="shape")
def _leaders(indices: jax.Array, is_harmless: jax.Array, shape: MatrixShape) -> jax.Array:
    """The leader of each slot. Padding leads itself, as all do if duplicates do no harm."""
    nse = indices.shape[0]
    slots, indices, is_harmless = vary_together(jnp.arange(nse), indices, is_harmless)

    def search() -> jax.Array:
        places, _ = merging.merge_plan(indices, shape)
        first_slots = jnp.full_like(slots, nse)
        targets = jnp.where(places < 0, nse, places)  # that of padding is past the end
        is_padding = places < 0
        first_slots = first_slots.at[targets].min(slots, mode="drop")
        return jnp.where(is_padding, slots, first_slots[places])

    # The search sorts, which a matrix from `fromdense` or SciPy, or its transpose, does not need.
    by_rows = merging.is_strictly_ordered(indices, shape)
    by_columns = merging.is_strictly_ordered(indices[:, ::-1], shape[::-1])
    leaders: jax.Array = jax.lax.cond(is_harmless | by_rows | by_columns, lambda: slots, search)
    return leaders


def _merged(A: Matrix, leaders: jax.Array) -> Matrix:
    """The matrix with each value added to its leader, and padding in the slots that are led."""

    def totals(data: jax.Array, _indices: jax.Array, leaders: jax.Array) -> AnyArray:
        return merging.merged_data(data, leaders, A.nse)

    def pattern(indices: jax.Array, leaders: jax.Array) -> jax.Array:
        is_repeat = leaders != jnp.arange(A.nse, dtype=leaders.dtype)
        return entries.pad_where(is_repeat, indices, A.shape)

    data = A._each(totals, leaders, rank=1, spec=sharding_of(A.data))
    with keeping_concrete(A.indices, leaders):
        spec = sharding_of(A.indices)
        indices = over_sharded_batch(pattern, [A.indices, leaders], [2, 1], spec)
    return A._with(data=data, indices=indices)
