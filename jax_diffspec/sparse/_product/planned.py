"""The plan of a sparse product, as a pytree that the user keeps."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

import jax_diffspec as jds

from .._matrix import SparseMatrix, unchecked
from . import terms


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
    return ProductPlan(*terms.plan_of(A, B), shapes=(A.shape, B.shape))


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
        plan = terms.Plan(*(getattr(self, name) for name in terms.Plan._fields))
        return unchecked(*terms.product(plan, self.shapes, A, B))

    def __repr__(self) -> str:
        return f"ProductPlan({self.shapes[0]} @ {self.shapes[1]})"


def _check_matrices(*matrices: Any) -> None:
    for matrix in matrices:
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(
                f"a sparse product takes two SparseMatrix, not a {type(matrix).__name__}. Convert "
                "it with SparseMatrix.from_scipy, from_bcoo or fromdense."
            )
