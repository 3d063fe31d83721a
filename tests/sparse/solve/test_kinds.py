"""The direct method on each kind of matrix that takes a path of its own, against dense solves."""

from unittest import mock

import jax
import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg
from support import poisson, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve
from jax_diffspec.sparse._solve import at_hand, direct, host, pattern


@pytest.fixture(autouse=True)
def _double_precision():
    with x64():
        yield


def scattered(rng, size):
    return sp.random_array((size, size), density=3 / size, rng=rng, data_sampler=rng.normal)


def shuffled(rng, matrix):
    order = rng.permutation(matrix.shape[0])
    return sp.csr_array(matrix)[order][:, order]


def with_a_hub(rng, side):
    column = rng.normal(size=(side**2, 1))
    return sp.block_array([[poisson(side), column], [column.T, np.ones((1, 1))]])


def saddle(rng, side):
    rules = sp.eye_array(side, side**2) + sp.eye_array(side, side**2, k=3)
    return shuffled(rng, sp.block_array([[poisson(side), rules.T], [rules, None]]))


def with_fixed_rows(rng, side):
    is_free = 1.0 * (rng.random(side**2) < 0.9)
    return shuffled(rng, sp.diags_array(is_free) @ poisson(side) + sp.diags_array(1 - is_free))


KINDS = {
    "band": lambda rng, side: poisson(side),
    "dominant": lambda rng, side: shuffled(rng, poisson(side)),
    "wave": lambda rng, side: shuffled(rng, poisson(side) - 2.1 * sp.eye_array(side**2)),
    "fixed rows": with_fixed_rows,
    "hub": with_a_hub,
    "saddle": saddle,
    "unsymmetric": lambda rng, side: scattered(rng, side**2) + 3 * sp.eye_array(side**2),
    "lower": lambda rng, side: sp.tril(scattered(rng, side**2), -1) + sp.eye_array(side**2),
    "upper": lambda rng, side: sp.triu(scattered(rng, side**2), 1) - 3 * sp.eye_array(side**2),
}


def untidy(rng, dense):
    """The matrix with its entries shuffled, and with duplicates, stored zeros and padding."""
    size = len(dense)
    indices = np.argwhere(dense)
    data = dense[tuple(indices.T)]
    data[:3] /= 2
    indices = np.concatenate([indices, indices[:3], [[0, size - 1], [size - 1, 0], [size, size]]])
    data = np.concatenate([data, data[:3], np.array([0, 0, np.nan], dense.dtype)])
    order = rng.permutation(len(data))
    return SparseMatrix(data[order], indices[order], dense.shape)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_values_and_gradients_in_any_size_scale_and_dtype(kind):
    rng = np.random.default_rng(list(KINDS).index(kind))
    for side, dtype in [(3, "complex64"), (14, "float32"), (14, "complex128"), (14, "float64")]:
        dense = KINDS[kind](rng, side).toarray()
        size = len(dense)
        if "complex" in dtype:
            dense = dense * np.exp(0.1j * rng.normal(size=dense.shape))
        scales = 10 ** rng.uniform(-6, 6, size)
        unscaled = (scales[:, None] * dense).astype(dtype) / scales[:, None]
        A = untidy(rng, (scales[:, None] * unscaled).astype(dtype))
        b, weights = rng.normal(size=(2, size, 2)).astype(dtype)
        b *= scales[:, None]

        x, pull_back = jds.vjp(solve, A, b)
        expected = np.linalg.solve(unscaled, b / scales[:, None])
        adjoint = np.linalg.solve(unscaled.T, weights)
        tolerance = 4 * np.finfo(dtype).eps + 1e-15 * np.linalg.cond(unscaled)
        assert abs(x - expected).max() <= tolerance * abs(expected).max()
        b_bar = pull_back(weights)[1] * scales[:, None]
        assert abs(b_bar - adjoint).max() <= tolerance * abs(adjoint).max()


@pytest.mark.parametrize("kind", KINDS)
def test_an_earlier_matrix_on_the_pattern_changes_no_bit(kind):
    A = SparseMatrix.from_scipy(KINDS[kind](np.random.default_rng(0), 14))
    b, results = np.cos(np.arange(A.shape[0])), []
    for earlier in ([], [A.with_data(np.sin(A.data))]):
        direct._cache.clear()
        pattern._cache.clear()
        at_hand._systems.clear()
        results.append([np.asarray(solve(each, b, check=False)) for each in (*earlier, A)][-1])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("kind, trips", [("band", 1), ("dominant", 3), ("lower", 3)])
def test_only_superlu_needs_the_worker_again(kind, trips):
    rng = np.random.default_rng(0)
    matrix, sides = 1.5 * KINDS[kind](rng, 14), rng.normal(size=(2, 196))
    A = SparseMatrix.from_scipy(matrix)
    with mock.patch.object(host, "on_worker", side_effect=host.on_worker) as on_worker:
        first, other, again = (np.asarray(solve(A, sides[i])) for i in (0, 1, 0))
    assert on_worker.call_count == trips
    np.testing.assert_array_equal(first, again)
    np.testing.assert_allclose(other, np.linalg.solve(matrix.toarray(), sides[1]), atol=1e-10)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_triangles_solution_may_grow(dtype, transposed):
    growth = sp.eye_array(200, dtype=dtype) - 1.25 * sp.eye_array(200, k=-1, dtype=dtype)
    A, b, expected = SparseMatrix.from_scipy(growth), np.eye(200, dtype=dtype), np.arange(200)
    x = solve(A.T, b[-1])[::-1] if transposed else solve(A, b[0])
    np.testing.assert_allclose(x, 1.25**expected, rtol=1e-6)


def test_a_triangle_whose_solution_is_lost_in_rounding_fails():
    """The solution stays at 1, but any error doubles at each step."""
    A = SparseMatrix.from_scipy(sp.eye_array(100) - 2 * sp.eye_array(100, k=-1))
    with pytest.raises(np.linalg.LinAlgError, match="singular to float64"):
        solve(A, A @ np.ones(100))


def test_a_condition_number_whose_square_overflows_fails():
    A = sp.diags_array([-2.0, 1, 1e-300], offsets=[-1, 0, 1], shape=(600, 600))
    with pytest.raises(np.linalg.LinAlgError, match="singular to float64"):
        solve(SparseMatrix.from_scipy(A), A @ np.cos(np.arange(600)))


def test_row_exchanges_take_over_where_refining_fails():
    def spoilt_on_the_diagonal(matrix, **options):
        return real_splu(matrix * 3 if "options" in options else matrix, **options)

    real_splu, rng = scipy.sparse.linalg.splu, np.random.default_rng(1)
    matrix, b = KINDS["wave"](rng, 14), rng.normal(size=196)
    with mock.patch("scipy.sparse.linalg.splu", side_effect=spoilt_on_the_diagonal) as splu:
        x = jax.block_until_ready(solve(SparseMatrix.from_scipy(matrix), b))
    assert splu.call_count == 2
    np.testing.assert_allclose(x, np.linalg.solve(matrix.toarray(), b), atol=1e-11)
