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
from ._layout import (
    is_traced,
    keeping_concrete,
    over_sharded_batch,
    sharding_of,
    vary_together,
    zeros_varying,
)
from ._mixing import applied_to_each
from ._types import AnyArray, Matrix, MatrixParts, MatrixShape


@memory.own_transfers()
def product(A: Matrix, B: Matrix) -> MatrixParts:
    """`A * B`, on the coordinates that both have. For concrete patterns they are in row order.

    If a pattern is traced, their number is unknown, and padding fills up to the smaller `nse`.
    """
    checks.refuse_jacobians("A * B", A, B)
    if A.shape != B.shape:
        raise ValueError(
            f"cannot multiply shapes {A.shape} and {B.shape} entry by entry. Make them equal, or "
            "give a row or a column as a dense array; for a matrix product, use @."
        )
    A, B = promotion.together(A, B)
    if eager.serves(A, B):
        return eager.entrywise_product(A, B)
    if A.nse < B.nse:  # `common_plan` sorts only its second pattern, so that is the smaller one
        A, B = B, A
    may_share_slots = A.nse == B.nse > 0 and is_traced((A.indices, B.indices))
    make_plan = _plan_by_slots_if_shared if may_share_slots else merging.common_plan
    plan = functools.partial(make_plan, shape=A.shape)
    with keeping_concrete(A.indices, B.indices):
        a_places, b_places = over_sharded_batch(plan, [A.indices, B.indices], [2, 2])
    known_places = checks.concrete(b_places)
    nse = B.nse if known_places is None else int(known_places.max(initial=-1)) + 1

    def merge_data(data: jax.Array, _indices: jax.Array, places: jax.Array) -> jax.Array:
        merged: jax.Array = merging.merged_data(data, places, nse)
        return merged

    a_data = A._each(merge_data, a_places, rank=1)
    b_data = B._each(merge_data, b_places, rank=1)
    data = a_data * b_data
    merge_indices = functools.partial(merging.merged_indices, shape=A.shape, nse=nse)
    with keeping_concrete(b_places):
        indices = over_sharded_batch(merge_indices, [B.indices, b_places], [2, 1])
    return data, indices, A.shape


@functools.partial(jax.jit, static_argnames="shape")
def _plan_by_slots_if_shared(
    a_indices: jax.Array, b_indices: jax.Array, shape: MatrixShape
) -> tuple[jax.Array, jax.Array]:
    """As `common_plan`, but with no sort if no slot has two coordinates.

    That is so where one matrix was made from the other, as scores or a mask are from a graph.
    """
    a_indices, b_indices = vary_together(a_indices, b_indices)
    in_a = entries.is_stored(a_indices, shape)
    in_b = entries.is_stored(b_indices, shape)

    def by_slots() -> tuple[jax.Array, jax.Array]:
        leaders = duplicates.leaders(jnp.where(in_a[:, None], a_indices, b_indices), shape)
        nowhere = zeros_varying(leaders, leaders.shape, bool)
        is_common = (nowhere.at[leaders].max(in_a) & nowhere.at[leaders].max(in_b))[leaders]
        return jnp.where(is_common & in_a, leaders, -1), jnp.where(is_common & in_b, leaders, -1)

    def by_sorting() -> tuple[jax.Array, jax.Array]:
        return merging.common_plan(a_indices, b_indices, shape)

    differs = in_a & in_b & jnp.any(a_indices != b_indices, axis=1)
    places: tuple[jax.Array, jax.Array] = jax.lax.cond(differs.any(), by_sorting, by_slots)
    return places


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
