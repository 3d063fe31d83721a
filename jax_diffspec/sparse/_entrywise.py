"""`A * B`, `abs(A)` and `A ** p`. They are not linear, so duplicates add up first."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _capacity as capacity
from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _memory as memory
from . import _merging as merging
from . import _promotion as promotion
from ._entries import Matrix, Shape
from ._layout import keeping_concrete, over_sharded_batch


@memory.own_transfers()
def product(A: Matrix, B: Matrix) -> tuple[Any, Any, Shape]:
    """It has the coordinates that both have, in row order. On traced patterns, padding follows."""
    checks.refuse_jacobians("A * B", A, B)
    if A.shape != B.shape:
        raise ValueError(
            f"cannot multiply shapes {A.shape} and {B.shape} entry by entry. Make them equal, or "
            "give a row or a column as a dense array; for a matrix product, use @."
        )
    A, B = promotion.together(A, B)
    if eager.serves(A, B):
        return eager.entrywise_product(A, B)
    if A.nse < B.nse:  # only the second is sorted
        A, B = B, A
    plan = functools.partial(merging.common_plan, shape=A.shape)
    with keeping_concrete(A.indices, B.indices):
        in_a, in_b = over_sharded_batch(plan, [A.indices, B.indices], [2, 2])
    known = checks.concrete(in_b)
    nse = B.nse if known is None else int(known.max(initial=-1)) + 1

    def merged(data: jax.Array, _: jax.Array, places: jax.Array) -> Any:
        return merging.merged_data(data, places, nse)

    data = A._each(merged, in_a, rank=1) * B._each(merged, in_b, rank=1)
    merge = functools.partial(merging.merged_indices, shape=A.shape, nse=nse)
    with keeping_concrete(in_b):
        indices = over_sharded_batch(merge, [B.indices, in_b], [2, 1])
    return data, indices, A.shape


def absolute(A: Matrix) -> tuple[Any, Any, Shape]:
    return _of_each_entry(A, abs, "abs(A)")


def power(A: Matrix, exponent: Any) -> tuple[Any, Any, Shape]:
    known = checks.concrete(exponent)
    is_real_number = not jnp.ndim(exponent) and not np.iscomplexobj(exponent)
    message = (
        "A ** p takes one real number above 0, since any other power of zero is not zero. For the "
        "stored entries alone, use A.with_data(A.data ** p)."
    )
    if not is_real_number or (known is not None and not known > 0):
        raise ValueError(f"got p={exponent}, but {message}")
    # A Python number is weakly typed, for NumPy as for JAX.
    if isinstance(exponent, jax.Array) and known is not None:
        exponent = known.item() if exponent.weak_type else known
    data, indices, shape = _of_each_entry(A, lambda data: data**exponent, "A ** p", exponent)
    return capacity.only_if(exponent > 0, data, message) if known is None else data, indices, shape


@memory.own_transfers()
def _of_each_entry(
    A: Matrix, function: Callable[[jax.Array], jax.Array], what: str, *operands: Any
) -> tuple[Any, Any, Shape]:
    checks.refuse_jacobians(what, A)
    if eager.serves(A, *operands):
        return eager.of_each_entry(A, function)
    A = A.sum_duplicates()
    stored = entries.stored_slots(A.indices, A.shape)
    # Padding reads as 1, where no derivative of these functions is infinite.
    data = function(jnp.where(stored, A.data, jnp.ones_like(A.data)))
    return jnp.where(stored, data, jnp.zeros_like(data)), A.indices, A.shape
