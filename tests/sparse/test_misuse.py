"""A matrix that is taken for an array, and arithmetic on derivatives that hold no values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, kron, solve

A = SparseMatrix.fromdense(np.array([[1, 2], [0, 3]], "float32"))
X = np.ones(2, "float32")


@pytest.mark.parametrize("mapped", [lambda f: jax.vmap(f)(A), lambda f: jax.lax.map(f, A)])
@pytest.mark.parametrize(
    "use",
    [
        lambda row: row @ X,
        lambda row: X @ row,
        lambda row: row * 2,
        lambda row: row + row,
        lambda row: row @ row,
        lambda row: row[0],
        lambda row: row.T,
        lambda row: row.sum(),
        lambda row: row.todense(),
        lambda row: kron(row, row),
        lambda row: solve(row, X),
        abs,
    ],
)
def test_a_map_over_rows_is_refused(mapped, use):
    with pytest.raises(TypeError, match="batch axes, and not rows"):
        mapped(use)


def test_a_map_over_row_numbers_is_the_cure():
    assert jax.vmap(lambda i: A[i] @ X)(jnp.arange(A.shape[0])).tolist() == [3, 3]


@pytest.mark.parametrize(
    "use",
    [np.asarray, np.linalg.norm, lambda A: np.dot(A, X), lambda A: np.array([A, A])],
)
def test_a_matrix_is_no_array(use):
    with pytest.raises(TypeError, match=r"write A @ x.*todense"):
        use(A)


def test_the_derivative_of_a_frozen_matrix_adds_nothing():
    gradient = jds.grad(lambda both: (both[0] @ X + both[1] @ X).sum())
    g, none = gradient((A, jds.freeze(A)))
    for total in (g + none, none + g, g - none, -(none - g), sum([none, g, none])):
        assert total.data.tolist() == [1, 1, 1]
    for same in (A + none, none + A, A - 0.1 * none):
        assert same.data.tolist() == [1, 2, 3]
    assert (none + none).data is (none - none / 2).data is jds.NoTangent
