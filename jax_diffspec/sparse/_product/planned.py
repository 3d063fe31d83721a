"""The product of two sparse matrices: planned on the host, and then a gather and a sum in JAX."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from .. import _capacity as capacity
from .. import _checks as checks
from .. import _patterns as patterns
from .. import _sums as sums
from .._layout import auto_sharded, keeping_concrete, over_batch
from .._matrix import SparseMatrix, unchecked
from .tuning import hide_constant

_CURE = "Make a new one with plan_product."


def plan_product(A: SparseMatrix, B: SparseMatrix) -> ProductPlan:
    """Works out the pattern of `A @ B` once, for matrices whose indices will be traced.

    Args:
        A: a matrix with concrete indices, so call this outside `jit`. Its values are not read.
        B: the same.

    Returns:
        A pytree `plan`, such that `plan(A, B)` is `A @ B` for any matrices on these patterns. It
        refuses others. Where their indices are traced, its values are NaN instead.

    Examples:
        >>> from jax_diffspec.sparse import plan_product
        >>> J = SparseMatrix.fromdense(jnp.array([[1.0, 2], [0, 3]]))
        >>> plan = plan_product(J.T, J)
        >>> print(jax.jit(lambda plan, J: plan(J.T, J))(plan, J).data)
        [ 1.  2.  2. 13.]
    """
    _check_matrices(A, B)
    if A.shape[1] != B.shape[0]:
        raise ValueError(
            f"the shapes in {A.shape} @ {B.shape} do not match. Give the second {A.shape[1]} rows."
        )
    a, b = _one_pattern(A, "first"), _one_pattern(B, "second")
    terms = patterns.product(a, A.shape, b, B.shape)
    with jax.ensure_compile_time_eval():
        arrays = map(jnp.array, (a, b, *terms))  # copies, which donating a matrix cannot delete
        return ProductPlan(*arrays, shapes=(A.shape, B.shape))


@jds.register(tangent=(), static="shapes")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProductPlan:
    a_indices: jax.Array
    b_indices: jax.Array
    left: jax.Array
    right: jax.Array
    target: jax.Array
    indices: jax.Array
    shapes: tuple[tuple[int, int], tuple[int, int]] = dataclasses.field(kw_only=True)

    def __call__(self, A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
        _check_matrices(A, B)
        to_compare = [
            *_unverified(A, self.shapes[0], self.a_indices, "first"),
            *_unverified(B, self.shapes[1], self.b_indices, "second"),
        ]
        multiply = functools.partial(_multiply, nse=len(self.indices))
        slots = self.left, self.right, self.target
        data = auto_sharded(multiply, A.data, B.data, slots, to_compare)
        with keeping_concrete(self.indices):
            indices = jnp.broadcast_to(self.indices, (*data.shape, 2))
        return unchecked(data, indices, (A.shape[0], B.shape[1]))

    def __repr__(self) -> str:
        return f"ProductPlan({self.shapes[0]} @ {self.shapes[1]})"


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
        message = f"the plan was made for other patterns. {_CURE}"
        return capacity.only_if(jnp.stack(same).all(), data, message) if same else data

    return over_batch(one, (a.astype(work), b.astype(work)), (1, 1))


def _check_matrices(*matrices: Any) -> None:
    for matrix in matrices:
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(
                f"a sparse product takes two SparseMatrix, not a {type(matrix).__name__}. Convert "
                "it with SparseMatrix.from_scipy, from_bcoo or fromdense."
            )
        if checks.block_rank(matrix.data, matrix.indices):
            raise ValueError(
                f"a sparse product got {matrix}, a Jacobian with trailing axes for its input. "
                "Multiply the matrix itself, inside the function that you differentiate."
            )


def _one_pattern(matrix: SparseMatrix, which: str) -> np.ndarray:
    indices = checks.concrete(matrix.indices)
    if indices is None:
        raise TypeError(
            f"the {which} matrix of a sparse product has traced indices, on which the size of the "
            "result depends. Make plan = jax_diffspec.sparse.plan_product(A, B) outside jit, and "
            "call plan(A, B); or apply them in turn, as in A @ (B @ x)."
        )
    each = indices.reshape(np.prod(matrix.batch_shape, dtype=int), matrix.nse, 2)
    if not len(each) or (each != each[0]).any():
        raise ValueError(
            f"the {which} matrix of a sparse product is a batch with no one pattern. Multiply its "
            "matrices one at a time, or put them all on the union of their patterns."
        )
    return each[0]  # type: ignore[no-any-return]


def _unverified(matrix: SparseMatrix, shape: Any, planned: jax.Array, which: str) -> list[Any]:
    """Refuses another pattern. Traced indices come back with the planned ones, to compare later."""
    if (matrix.shape, matrix.nse) != (shape, len(planned)):
        raise ValueError(
            f"the plan was made for a {which} matrix of shape {shape} with nse={len(planned)}, but "
            f"got {matrix}. {_CURE}"
        )
    given, known = checks.concrete(matrix.indices), checks.concrete(planned)
    if given is None or known is None:
        return [(matrix.indices, planned)]
    if (given != known).any():
        raise ValueError(
            f"the plan was made for other indices, or another order of them, than the {which} "
            f"matrix has. {_CURE}"
        )
    return []
