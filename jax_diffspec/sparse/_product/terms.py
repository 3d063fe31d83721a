"""The product of two sparse matrices: planned on the host, and then a gather and a sum in JAX."""

from __future__ import annotations

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _capacity as capacity
from .. import _checks as checks
from .. import _eager as eager
from .. import _memory as memory
from .. import _patterns as patterns
from .. import _promotion as promotion
from .. import _sums as sums
from .._entries import Matrix, Shape
from .._layout import auto_sharded, batch_of, keeping_concrete, over_batch
from .._recent import Recent
from .tuning import hide_constant

CURE = "Make a new one with plan_product."

# These stay on the host, where they belong to no device or mesh, and no donation can delete them.
_MAX_PLANS, _MAX_BYTES = 128, 512 << 20
_cache = Recent[patterns.Terms](lambda count, nbytes: count > _MAX_PLANS or nbytes > _MAX_BYTES)


def unplanned_product(A: Matrix, B: Matrix) -> tuple[Any, Any, Shape]:
    """The buffers and the shape of `A @ B`, by the terms of a recent product if it can."""
    a, b = patterns_of(A, B)
    if A.dtype != B.dtype:  # a promotion may turn duplicates into padding
        A, B = promotion.together(A, B)
        a, b = patterns_of(A, B)
    # A plan costs as much as several products, so it waits until the patterns recur.
    if eager.serves(A, B) and _cache.sightings((a, b), (A.shape, B.shape)) <= 3:
        return eager.product(A, B)

    def find_terms() -> patterns.Terms:
        return patterns.Terms(*map(memory.copied, patterns.product(a, A.shape, b, B.shape)))

    return by_terms(_cache.find((a, b), (A.shape, B.shape), find_terms), A, B, [])


def by_terms(terms: Any, A: Matrix, B: Matrix, to_compare: list[Any]) -> tuple[Any, Any, Shape]:
    """`terms` has the arrays of `patterns.Terms`. Each pair in `to_compare` must be equal."""
    batch = math.prod(batch_of(A.batch_shape, B.batch_shape))
    memory.check_room(batch * len(terms.left), 16 + 2 * A.dtype.itemsize, patterns.PRODUCTS)
    multiply = functools.partial(_multiply, nse=len(terms.indices))
    slots = terms.left, terms.right, terms.target
    A, B = promotion.together(A, B)
    with memory.own_transfers():
        data = auto_sharded(multiply, A.data, B.data, slots, to_compare)
    with keeping_concrete(terms.indices):
        indices = jnp.broadcast_to(terms.indices, (*data.shape, 2))
    return data, indices, (A.shape[0], B.shape[1])


@functools.partial(jax.jit, static_argnames="nse")
def _multiply(a: jax.Array, b: jax.Array, slots: Any, to_compare: Any, nse: int) -> Any:
    dtype = jnp.result_type(a, b)
    work = sums.accumulator(dtype)
    if not nse:
        return over_batch(lambda a, b: jnp.zeros(0, dtype), (a, b), (1, 1))
    (left, right, target), to_compare = jax.tree.map(hide_constant, (slots, to_compare))
    same = [
        jnp.all(given.ravel() == jnp.broadcast_to(planned, given.shape).ravel())
        for given, planned in to_compare
    ]

    def one(a: jax.Array, b: jax.Array) -> jax.Array:
        def terms(part: slice) -> jax.Array:
            return sums.pick(a, (left[part],)) * sums.pick(b, (right[part],))

        # Each entry's first term needs no scatter, which is the slow part.
        data = sums.at(terms(slice(nse, None)), (target,), (nse,), terms(slice(nse))).astype(dtype)
        message = f"the plan was made for other patterns. {CURE}"
        return capacity.only_if(jnp.stack(same).all(), data, message) if same else data

    return over_batch(one, (a.astype(work), b.astype(work)), (1, 1))


def patterns_of(A: Matrix, B: Matrix) -> tuple[np.ndarray, np.ndarray]:
    checks.refuse_jacobians("a sparse product", A, B)
    if A.shape[1] != B.shape[0]:
        raise ValueError(
            f"the shapes in {A.shape} @ {B.shape} do not match. Give the second {A.shape[1]} rows."
        )
    return _one_pattern(A, "first"), _one_pattern(B, "second")


def _one_pattern(matrix: Matrix, which: str) -> np.ndarray:
    indices = checks.concrete(matrix.indices)
    if indices is None:
        raise TypeError(
            f"the {which} matrix of a sparse product has traced indices, on which the size of the "
            "result depends. Make plan = jax_diffspec.sparse.plan_product(A, B) outside jit, and "
            "call plan(A, B); or apply them in turn, as in A @ (B @ x)."
        )
    each = indices.reshape(np.prod(matrix.batch_shape, dtype=int), matrix.nse, 2)
    if not len(each) or (each[1:] != each[0]).any():
        raise ValueError(
            f"the {which} matrix of a sparse product is a batch with no one pattern. Multiply its "
            "matrices one at a time, or put them all on the union of their patterns."
        )
    return each[0]  # type: ignore[no-any-return]
