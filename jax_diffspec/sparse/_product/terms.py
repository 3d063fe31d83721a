"""The product of two sparse matrices: planned on the host, and then a gather and a sum in JAX."""

from __future__ import annotations

import functools
import math
from typing import Protocol, TypeAlias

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
from .._layout import auto_sharded, batch_of, is_traced, keeping_concrete, over_batch
from .._recent import Recent
from .._types import AnyArray, Matrix, MatrixParts
from .tuning import hide_constant

CURE = "Make a new one with plan_product."

Comparison: TypeAlias = tuple[jax.Array, jax.Array]
"""The indices of a matrix, and those for which a plan was made, which must equal them."""

_MAX_PLANS = 128
_MAX_BYTES = 512 << 20

# A plan costs as much as several products, so it is made only once the patterns have recurred.
_PRODUCTS_BEFORE_A_PLAN = 3

# The terms stay on the host, where they belong to no device or mesh, and no donation deletes them.
_cache = Recent[patterns.Terms](lambda count, nbytes: count > _MAX_PLANS or nbytes > _MAX_BYTES)


class HasTerms(Protocol):
    """A `patterns.Terms`, or a `ProductPlan`, which has the same arrays on a device."""

    @property
    def left(self) -> AnyArray: ...
    @property
    def right(self) -> AnyArray: ...
    @property
    def target(self) -> AnyArray: ...
    @property
    def indices(self) -> AnyArray: ...


def unplanned_product(A: Matrix, B: Matrix) -> MatrixParts:
    """The buffers and the shape of `A @ B`, by the terms of a recent product if it can."""
    _check_operands(A, B)
    if is_traced(B.indices) and _is_diagonal(A):
        return _parts(B * A.data[..., :, None])
    if is_traced(A.indices) and _is_diagonal(B):
        return _parts(A * B.data[..., None, :])

    both_patterns = patterns_of(A, B)
    if A.dtype != B.dtype:  # a promotion may turn duplicates into padding
        A, B = promotion.together(A, B)
        both_patterns = patterns_of(A, B)
    shapes = A.shape, B.shape
    if eager.serves(A, B) and _cache.sightings(both_patterns, shapes) <= _PRODUCTS_BEFORE_A_PLAN:
        return eager.product(A, B)

    def make_terms() -> patterns.Terms:
        a_indices, b_indices = both_patterns
        terms = patterns.product(a_indices, A.shape, b_indices, B.shape)
        aligned = [memory.copied(array) for array in terms]  # so that JAX need not copy them
        return patterns.Terms(*aligned)

    terms = _cache.find(both_patterns, shapes, make_terms)
    return by_terms(terms, A, B, to_compare=[])


def _is_diagonal(A: Matrix) -> bool:
    """Whether it is known to have the pattern that `diags` gives for a vector."""
    indices = checks.concrete(A.indices)
    if indices is None or not A.shape[0] == A.shape[1] == A.nse:
        return False
    return bool((indices == np.arange(A.nse)[:, None]).all())


def _parts(A: Matrix) -> MatrixParts:
    return A.data, A.indices, A.shape


def by_terms(terms: HasTerms, A: Matrix, B: Matrix, to_compare: list[Comparison]) -> MatrixParts:
    """`A @ B` from its terms. The result is guarded by the comparisons, which may be traced."""
    batch_size = math.prod(batch_of(A.batch_shape, B.batch_shape))
    bytes_per_term = 16 + 2 * A.dtype.itemsize
    memory.check_room(batch_size * len(terms.left), bytes_per_term, patterns.PRODUCTS)
    multiply = functools.partial(_multiply, nse=len(terms.indices))
    slots = terms.left, terms.right, terms.target
    A, B = promotion.together(A, B)
    with memory.own_transfers():
        data = auto_sharded(multiply, A.data, B.data, slots, to_compare)
    with keeping_concrete(terms.indices):
        indices = jnp.broadcast_to(terms.indices, (*data.shape, 2))
    return data, indices, (A.shape[0], B.shape[1])


@functools.partial(jax.jit, static_argnames="nse")
def _multiply(
    a_data: jax.Array,
    b_data: jax.Array,
    slots: tuple[jax.Array, jax.Array, jax.Array],
    to_compare: list[Comparison],
    nse: int,
) -> AnyArray:
    """The `nse` values of the product. `slots` has the terms' `left`, `right` and `target`."""
    dtype = jnp.result_type(a_data, b_data)
    work_dtype = sums.accumulator(dtype)
    if not nse:
        return over_batch(lambda *_: jnp.zeros(0, dtype), (a_data, b_data), (1, 1))
    left, right, target = jax.tree.map(hide_constant, slots)
    to_compare = jax.tree.map(hide_constant, to_compare)
    matches = [_is_as_planned(indices, planned) for indices, planned in to_compare]

    def of_one_pair(a_data: jax.Array, b_data: jax.Array) -> jax.Array:
        def scalar_products(part: slice) -> jax.Array:
            return sums.pick(a_data, (left[part],)) * sums.pick(b_data, (right[part],))

        # Each entry's first term needs no scatter, which is the slow part.
        other_terms = scalar_products(slice(nse, None))
        first_terms = scalar_products(slice(nse))
        data = sums.at(other_terms, (target,), (nse,), start=first_terms).astype(dtype)
        if not matches:
            return data
        message = f"the plan was made for other patterns. {CURE}"
        return capacity.only_if(jnp.stack(matches).all(), data, message)

    return over_batch(of_one_pair, (a_data.astype(work_dtype), b_data.astype(work_dtype)), (1, 1))


def _is_as_planned(indices: jax.Array, planned: jax.Array) -> jax.Array:
    """Whether each matrix of a batch has the planned pattern."""
    return jnp.all(indices.ravel() == jnp.broadcast_to(planned, indices.shape).ravel())


def patterns_of(A: Matrix, B: Matrix) -> tuple[np.ndarray, np.ndarray]:
    """Checks that `A @ B` can be planned, and gives the `(nse, 2)` indices of each on the host."""
    _check_operands(A, B)
    return _one_pattern(A, "first"), _one_pattern(B, "second")


def _check_operands(A: Matrix, B: Matrix) -> None:
    checks.refuse_jacobians("a sparse product", A, B)
    if A.shape[1] != B.shape[0]:
        raise ValueError(
            f"the shapes in {A.shape} @ {B.shape} do not match. Give the second {A.shape[1]} rows."
        )


def _one_pattern(matrix: Matrix, which: str) -> np.ndarray:
    """The concrete indices that all matrices of a batch share."""
    indices = checks.concrete(matrix.indices)
    if indices is None:
        raise TypeError(
            f"the {which} matrix of a sparse product has traced indices, on which the size of the "
            "result depends. Make plan = jax_diffspec.sparse.plan_product(A, B) outside jit, and "
            "call plan(A, B); or apply them in turn, as in A @ (B @ x)."
        )
    batch_size = math.prod(matrix.batch_shape)
    of_each = indices.reshape(batch_size, matrix.nse, 2)
    if not batch_size or (of_each[1:] != of_each[0]).any():
        raise ValueError(
            f"the {which} matrix of a sparse product is a batch with no one pattern. Multiply its "
            "matrices one at a time, or put them all on the union of their patterns."
        )
    shared: np.ndarray = of_each[0]
    return shared
