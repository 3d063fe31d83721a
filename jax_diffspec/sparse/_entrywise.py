"""`A * B`, `abs(A)`, `A ** p` and `A.map`. They are not linear, so duplicates add up first."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from . import _capacity as capacity
from . import _checks as checks
from . import _duplicates as duplicates
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _merging as merging
from . import _promotion as promotion
from . import _sharing as sharing
from ._layout import (
    keeping_concrete,
    over_sharded_batch,
    sharding_of,
    vary_together,
    zeros_varying,
)
from ._mixing import applied_to_each
from ._product.tuning import hide_constant
from ._types import AnyArray, Matrix, MatrixParts, MatrixShape


@memory.own_transfers()
def product(A: Matrix, B: Matrix) -> MatrixParts:
    """`A * B`, on the coordinates that both have, in the slots of the one with fewer.

    If both have as many, those are the slots of `A`. If the patterns are concrete, the slots that
    would be padding are left out.
    """
    checks.refuse_jacobians("A * B", A, B)
    if A.shape != B.shape:
        raise ValueError(
            f"cannot multiply shapes {A.shape} and {B.shape} entry by entry. Make them equal, or "
            "give a row or a column as a dense array; for a matrix product, use @."
        )
    A, B = promotion.together(A, B)
    if B.nse < A.nse:
        A, B = B, A
    if eager.serves(A, B):
        return eager.entrywise_product(A, B)
    nse = A.nse
    patterns = [sharing.original(A.indices), sharing.original(B.indices)]
    with keeping_concrete(*patterns):
        plan = functools.partial(_common_slots, shape=A.shape)
        a_places, b_places = over_sharded_batch(plan, patterns, [2, 2])
        if checks.concrete(a_places) is not None:
            closed_up = over_sharded_batch(_closed_up, [a_places, b_places], [1, 1])
            nse = int(closed_up[0].max(initial=-1)) + 1
            if nse < A.nse:  # or else some matrix of a batch needs each slot, and all keep theirs
                a_places, b_places = closed_up

    def merge_data(data: jax.Array, _indices: jax.Array, places: jax.Array) -> jax.Array:
        merged: jax.Array = merging.merged_data(data, places, nse)
        return merged

    a_data = A._each(merge_data, a_places, rank=1)
    b_data = B._each(merge_data, b_places, rank=1)
    data = jnp.multiply(*jnp.broadcast_arrays(a_data, b_data))
    merge_indices = functools.partial(merging.merged_indices, shape=A.shape, nse=nse)
    with keeping_concrete(a_places):
        indices = over_sharded_batch(merge_indices, [patterns[0], a_places], [2, 1])
    return data, sharing.repeated_like(indices, A.indices, B.indices), A.shape


@functools.partial(jax.jit, static_argnames="shape")
def _common_slots(
    a_indices: jax.Array, b_indices: jax.Array, shape: MatrixShape
) -> tuple[jax.Array, jax.Array]:
    """For each slot of each pattern, the first of A's with its coordinate; `-1` if one lacks it."""
    a_indices, b_indices = vary_together(hide_constant(a_indices), hide_constant(b_indices))
    nse = len(a_indices)
    in_a = entries.is_stored(a_indices, shape)
    in_b = entries.is_stored(b_indices, shape)
    a_groups, b_groups = _groups(a_indices, b_indices, shape)
    b_groups = jnp.minimum(b_groups, nse)  # one more group has all that A lacks

    slots = jnp.where(in_a, jnp.arange(nse, dtype=a_groups.dtype), nse)
    first_slots = (zeros_varying(slots, (nse + 1,)) + nse).at[a_groups].min(slots)
    b_has = zeros_varying(slots, (nse + 1,), bool).at[b_groups].max(in_b)
    places = jnp.where(b_has & (first_slots < nse), first_slots, -1)
    return jnp.where(in_a, places[a_groups], -1), jnp.where(in_b, places[b_groups], -1)


def _groups(
    a_indices: jax.Array, b_indices: jax.Array, shape: MatrixShape
) -> tuple[jax.Array, jax.Array]:
    """A number for each slot, alike for equal coordinates, and below A's `nse` if A has them."""
    nse = len(a_indices)
    if not nse:
        return zeros_varying(a_indices, (0,), int), zeros_varying(b_indices, (len(b_indices),), int)

    def of_both(is_needless: jax.Array | bool) -> tuple[jax.Array, jax.Array]:
        groups = duplicates.leaders(jnp.concatenate([a_indices, b_indices]), shape, is_needless)
        return groups[:nse], groups[nse:]

    if len(b_indices) != nse:
        return of_both(False)

    # Where one matrix was made from the other, as scores or a mask are from a graph, no slot has
    # two coordinates. One pattern then stands for both, and needs no search if it is in order.
    in_a = entries.is_stored(a_indices, shape)
    is_same = (a_indices[:, 0] == b_indices[:, 0]) & (a_indices[:, 1] == b_indices[:, 1])
    differ = jnp.any(in_a & entries.is_stored(b_indices, shape) & ~is_same)

    def of_one(is_needless: jax.Array) -> tuple[jax.Array, jax.Array]:
        union = jnp.where(in_a[:, None], a_indices, b_indices)
        groups = duplicates.leaders(union, shape, is_needless)
        return groups, groups

    # Under `vmap` both branches run, so each is told whether it need search.
    groups: tuple[jax.Array, jax.Array] = jax.lax.cond(
        differ, lambda: of_both(~differ), lambda: of_one(differ)
    )
    return groups


@jax.jit
def _closed_up(a_places: jax.Array, b_places: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The places from `_common_slots`, numbered anew without the slots that nothing goes to."""
    is_used = a_places == jnp.arange(len(a_places), dtype=a_places.dtype)
    # There is one more number, at the end, to which each `-1` leads.
    numbers = jnp.pad(jnp.cumsum(is_used, dtype=a_places.dtype), (0, 1)) - 1
    return numbers[a_places], numbers[b_places]


def absolute(A: Matrix) -> MatrixParts:
    return _of_each_entry(A, abs, "abs(A)")


def power(A: Matrix, exponent: AnyArray) -> MatrixParts:
    known = checks.concrete(exponent)
    is_real_number = not jnp.ndim(exponent) and not np.iscomplexobj(exponent)
    message = (
        "A ** p takes one real number above 0, since any other power of zero is not zero. For the "
        "stored entries alone, use A.with_data(A.data ** p)."
    )
    if not is_real_number or (known is not None and not known > 0):
        raise ValueError(f"got p={exponent}, but {message}")
    # A concrete exponent moves to the host. If it is weakly typed, it becomes a Python number,
    # which NumPy too lets take the dtype of the data.
    if isinstance(exponent, jax.Array) and known is not None:
        exponent = known.item() if exponent.weak_type else known
    data, indices, shape = _of_each_entry(A, lambda data: data**exponent, "A ** p", exponent)
    if known is None:
        data = capacity.only_if(exponent > 0, data, message)
    return data, indices, shape


@memory.own_transfers()
def _of_each_entry(
    A: Matrix, function: Callable[[jax.Array], jax.Array], operation: str, *operands: AnyArray
) -> MatrixParts:
    """Applies a function that keeps zero at zero. `operands` are the arrays that it closes over."""
    checks.refuse_jacobians(operation, A)
    if eager.serves(A, *operands):
        return eager.of_each_entry(A, function)
    return _of_stored_values(A.sum_duplicates(), function)


@memory.own_transfers()
def mapped(A: Matrix, function: Callable[[jax.Array], AnyArray]) -> MatrixParts:
    checks.refuse_jacobians("A.map", A)
    checked = functools.partial(applied_to_each, function)
    data, indices, shape = _of_stored_values(duplicates.added_up(A), checked)
    if data.dtype != jnp.bool_:
        return data, indices, shape
    # A stored `False` would still be an edge for `sampled_product` and `softmax`.
    padded = functools.partial(entries.pad_where, shape=shape)
    pattern = over_sharded_batch(padded, [~data, indices], [1, 2], sharding_of(indices))
    return data, duplicates.known_distinct(pattern, shape), shape


def _of_stored_values(A: Matrix, function: Callable[[jax.Array], AnyArray]) -> MatrixParts:
    """Applies a function to a matrix that has no duplicates. Its padding ends as zero."""
    values = A._each(functools.partial(_without_padding, shape=A.shape), spec=sharding_of(A.data))
    data = function(values)
    if getattr(data, "shape", None) != values.shape:
        what = f"shape {data.shape}" if hasattr(data, "shape") else f"a {type(data).__name__}"
        raise ValueError(
            f"the function of A.map returned {what} for values of shape {values.shape}. Return one "
            "value for each; for a batch on this pattern, use with_data."
        )
    result = A._with(data=jnp.asarray(data))
    zeroed = functools.partial(entries.zero_at_padding, shape=A.shape)
    return result._each(zeroed, spec=sharding_of(result.data)), A.indices, A.shape


@functools.partial(jax.jit, static_argnames="shape")
def _without_padding(data: jax.Array, indices: jax.Array, shape: MatrixShape) -> jax.Array:
    """The data, with a value in the place of padding at which the user's function is finite.

    That is the first stored one. If there is none, a half suits most logarithms and roots.
    """
    if not data.size:
        return data
    stored = entries.stored_slots(indices, shape)
    first = jax.lax.stop_gradient(data[jnp.argmax(stored)])
    for_no_entry = jnp.asarray(0.5 if jnp.issubdtype(data.dtype, jnp.inexact) else 1, data.dtype)
    return jnp.where(stored, data, jnp.where(stored.any(), first, for_no_entry))
