"""Adding up the duplicates of a matrix while each entry stays in its slot.

The leader of a slot is the first slot that has the same coordinate. Padding leads itself.
"""

from __future__ import annotations

import functools
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _merging as merging
from . import _patterns as patterns
from . import _sharing as sharing
from ._layout import keeping_concrete, over_sharded_batch, sharding_of, vary_together
from ._product.tuning import hide_constant
from ._types import AnyArray, Matrix, MatrixShape

# The patterns that are known to repeat no coordinate, by their `id` and the matrix's shape. So a
# chain of operations searches once. JAX's arrays are immutable, so a note stays true.
_distinct = weakref.WeakValueDictionary[tuple[int, MatrixShape], jax.Array]()


def known_distinct(indices: jax.Array, shape: MatrixShape) -> jax.Array:
    """Notes that a pattern repeats no coordinate, and returns it."""
    if isinstance(indices, jax.Array):  # NumPy's, as in a restored checkpoint, could change
        original = sharing.original(indices)
        _distinct[id(original), shape] = original
    return indices


@memory.own_transfers()
def added_up(A: Matrix, only_if_they_overflow: bool = False) -> Matrix:
    """The same matrix, with the total of each coordinate in its first slot.

    The other slots become padding that holds zero, so the data is right on `A.indices` too. With
    `only_if_they_overflow`, duplicates whose integer sums cannot overflow may be left apart.
    """
    if A.nse == 0 or (id(sharing.original(A.indices)), A.shape) in _distinct:
        return A
    result = _searched(A, only_if_they_overflow)
    if not only_if_they_overflow:
        known_distinct(result.indices, A.shape)
    return result


def _searched(A: Matrix, only_if_they_overflow: bool) -> Matrix:
    values = checks.concrete(A.data) if only_if_they_overflow else None
    if values is not None and _cannot_wrap(values):
        return A
    indices = checks.concrete(sharing.original(A.indices))
    if indices is None or indices.ndim > 2:
        return _merged(A, _leaders_of_each(A, only_if_they_overflow))
    first_slots = patterns.leaders(indices, A.shape)
    if first_slots is None:
        return A
    if eager.serves(A):
        data, pattern = eager.merged_in_place(A, first_slots)
        return A._with(data=data, indices=pattern)
    with keeping_concrete():
        on_device = memory.put(first_slots)
    return _merged(A, on_device)


def _cannot_wrap(data: AnyArray) -> AnyArray:
    """Whether no sum of these integers, NumPy's or JAX's, can overflow. That saves a search."""
    # Half of the range leaves room for the rounding of this sum.
    return abs(data.astype(np.float32)).sum() < float(np.iinfo(data.dtype).max // 2)


def _leaders_of_each(A: Matrix, only_if_they_overflow: bool) -> AnyArray:
    """The leader of each slot, for a pattern that is traced or is a batch."""

    def unless_harmless(data: jax.Array, indices: jax.Array) -> AnyArray:
        return leaders(indices, A.shape, is_harmless=_cannot_wrap(data))

    # The data may spare the search, but only if the pattern is traced anyway: a concrete pattern
    # must stay concrete, and all blocks of a Jacobian must keep one pattern.
    if only_if_they_overflow and checks.concrete(A.indices) is None and not A._block_rank:
        return A._each(unless_harmless)
    indices = sharing.original(A.indices)
    with keeping_concrete(indices):
        return over_sharded_batch(functools.partial(leaders, shape=A.shape), [indices], [2])


class _Search(NamedTuple):
    """The state between two rounds of `leaders`."""

    rounds: jax.Array
    leaders: jax.Array
    is_open: jax.Array  # for each slot, whether its leader is still unknown


@functools.partial(jax.jit, static_argnames="shape")
def leaders(
    indices: jax.Array, shape: MatrixShape, is_harmless: jax.Array | bool = False
) -> jax.Array:
    """The leader of each slot. If duplicates do no harm, each slot leads itself.

    A sort would take several times as long as this. Each round deals the open slots into buckets
    by their coordinates, so duplicates share a bucket. The first slot of a bucket leads those that
    have its coordinate, and the others go on to the next round. Every round so settles at least
    one coordinate, and as a rule nearly all.
    """
    nse = indices.shape[0]
    slots, indices, harmless = vary_together(jnp.arange(nse), indices, is_harmless)
    bucket_count = 2 * nse + 1

    def deal(search: _Search) -> _Search:
        scrambled = _scrambled(indices, search.rounds) % jnp.uint32(bucket_count)
        buckets = jnp.where(search.is_open, scrambled.astype(slots.dtype), bucket_count)
        bucket_heads = jnp.full(bucket_count, nse - 1, slots.dtype)
        bucket_heads = bucket_heads.at[buckets].min(slots, mode="drop")
        rivals = bucket_heads.at[buckets].get(mode="clip")
        is_same = (indices[rivals, 0] == indices[:, 0]) & (indices[rivals, 1] == indices[:, 1])
        is_settled = search.is_open & is_same
        found = jnp.where(is_settled, rivals, search.leaders)
        return _Search(search.rounds + 1, found, search.is_open & ~is_settled)

    # A matrix from `fromdense` or SciPy, or its transpose, needs no round at all.
    stored = entries.is_stored(indices, shape)
    by_rows = _is_strictly_ordered(indices[:, 0], indices[:, 1], stored)
    by_columns = _is_strictly_ordered(indices[:, 1], indices[:, 0], stored)
    is_open = stored & ~(harmless | by_rows | by_columns)
    start = _Search(jnp.uint32(1), slots, is_open)
    end: _Search = jax.lax.while_loop(lambda search: search.is_open.any(), deal, start)
    return end.leaders


def _is_strictly_ordered(major: jax.Array, minor: jax.Array, stored: jax.Array) -> jax.Array:
    """Whether each entry comes after the one before it, and all padding is at the end."""
    in_same_line = major[1:] == major[:-1]
    is_later = (major[1:] > major[:-1]) | (in_same_line & (minor[1:] > minor[:-1]))
    return jnp.all((is_later & stored[:-1]) | ~stored[1:])


def _scrambled(indices: jax.Array, seed: jax.Array) -> jax.Array:
    """A hash of each coordinate. Its quality affects only the speed."""
    word = seed
    for axis in (0, 1):
        word = word + indices[:, axis].astype(jnp.uint32)
        for _ in range(2):
            word = word * np.uint32(0x9E3779B1)  # an odd number near 2**32 over the golden ratio
            word = word ^ (word >> 15)
    return word


def _merged(A: Matrix, first_slots: jax.Array) -> Matrix:
    """The matrix with each value added to its leader, and padding in the slots that are led."""

    def totals(data: jax.Array, _indices: jax.Array, first_slots: jax.Array) -> AnyArray:
        return _totals(data, first_slots)

    def pattern(indices: jax.Array, first_slots: jax.Array) -> jax.Array:
        is_repeat = first_slots != jnp.arange(A.nse, dtype=first_slots.dtype)
        return entries.pad_where(is_repeat, indices, A.shape)

    data = A._each(totals, first_slots, rank=1, spec=sharding_of(A.data))
    indices = sharing.original(A.indices)
    with keeping_concrete(indices, first_slots):
        # The shared original may have fewer batch axes, which are the last ones.
        batch_spec = sharding_of(A.indices)[-max(indices.ndim, first_slots.ndim + 1) :]
        indices = over_sharded_batch(pattern, [indices, first_slots], [2, 1], batch_spec)
    return A._with(data=data, indices=sharing.repeated_for(indices, A.indices.shape[:-1]))


@jax.jit
def _totals(data: jax.Array, first_slots: jax.Array) -> jax.Array:
    """Each value added to its leader. Most graphs repeat no edge, and so skip the scatter."""
    data, first_slots = vary_together(data, hide_constant(first_slots))
    has_repeats = jnp.any(first_slots != jnp.arange(len(data), dtype=first_slots.dtype))
    merged = functools.partial(merging.merged_data, places=first_slots, nse=len(data))
    totals: jax.Array = jax.lax.cond(has_repeats, merged, lambda data: data, data)
    return totals
