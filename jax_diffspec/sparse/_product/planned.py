"""The plan of a sparse product, as a pytree that the user keeps."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

import jax_diffspec as jds

from .. import _checks as checks
from .. import _patterns as patterns
from .._layout import keeping_concrete
from .._matrix import SparseMatrix, require_matrix, unchecked
from .._types import MatrixShape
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
    a_indices, b_indices = terms.patterns_of(A, B)
    scalar_products = patterns.product(a_indices, A.shape, b_indices, B.shape)
    with keeping_concrete():
        # The plan holds copies, which donating a matrix cannot delete.
        copies = [jnp.array(array) for array in (a_indices, b_indices, *scalar_products)]
        return ProductPlan(*copies, shapes=(A.shape, B.shape))


@jds.register(tangent=(), static="shapes")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ProductPlan:
    """What `plan_product` returns: `plan(A, B)` is `A @ B` on the patterns that it was made for."""

    # The two patterns are followed by the fields of `patterns.Terms`, in its order.
    a_indices: jax.Array
    b_indices: jax.Array
    left: jax.Array
    right: jax.Array
    target: jax.Array
    indices: jax.Array
    shapes: tuple[tuple[int, int], tuple[int, int]] = dataclasses.field(kw_only=True)

    def __call__(self, A: SparseMatrix, B: SparseMatrix) -> SparseMatrix:
        _check_matrices(A, B)
        checks.refuse_jacobians("a sparse product", A, B)
        to_compare = [
            *_unverified(A, self.shapes[0], self.a_indices, "first"),
            *_unverified(B, self.shapes[1], self.b_indices, "second"),
        ]
        return unchecked(*terms.by_terms(self, A, B, to_compare))

    def __repr__(self) -> str:
        return f"ProductPlan({self.shapes[0]} @ {self.shapes[1]})"


def _check_matrices(*matrices: object) -> None:
    for matrix in matrices:
        require_matrix(matrix, "a sparse product")


def _unverified(
    matrix: SparseMatrix, shape: MatrixShape, planned: jax.Array, which: str
) -> list[terms.Comparison]:
    """Refuses a matrix whose pattern is not the planned one.

    If either is traced, the two are returned instead, for the product to compare when it runs.
    """
    if (matrix.shape, matrix.nse) != (shape, len(planned)):
        raise ValueError(
            f"the plan was made for a {which} matrix of shape {shape} with nse={len(planned)}, but "
            f"got {matrix}. {terms.CURE}"
        )
    known_indices = checks.concrete(matrix.indices)
    known_planned = checks.concrete(planned)
    if known_indices is None or known_planned is None:
        return [(matrix.indices, planned)]
    if (known_indices != known_planned).any():
        raise ValueError(
            f"the plan was made for other indices, or another order of them, than the {which} "
            f"matrix has. {terms.CURE}"
        )
    return []
