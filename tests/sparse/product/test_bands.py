"""A product with a vector on a concrete pattern of like rows, against the dense one."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import close
from untidy_matrices import dense

from jax_diffspec.sparse import SparseMatrix, diags, eye, kron, solve
from jax_diffspec.sparse._product import bands

pytestmark = pytest.mark.every_jax


def grid():
    """Its main diagonal is stored twice."""
    line = diags([-1.0, 2.5, -2.0], [-1, 0, 1], (5, 5))
    return kron(line, eye(5)) + kron(eye(5), line)


def scattered():
    """Three entries in each row and each column, out of order, and padding that holds NaN."""
    random = np.random.default_rng(0)
    rows, cols = (random.permutation(np.arange(60) % 20) for _ in range(2))
    rows[7] = cols[7] = 20
    return SparseMatrix(np.where(rows < 20, random.normal(size=60), np.nan), (rows, cols), (20, 20))


MATRICES = {"grid": grid, "scattered": scattered, "wide": lambda: diags([1.0, 2], [0, 3], (8, 10))}


@pytest.mark.slow
@pytest.mark.parametrize("name", MATRICES)
def test_to_second_order_with_no_scatter(name):
    A = MATRICES[name]()
    point = A.data, jnp.cos(jnp.arange(A.shape[1]) * 1.0)

    def derivatives(convert):
        def loss(data, x):
            B = convert(A.with_data(data))
            return jnp.sin(jnp.sin(B @ x) @ B).sum()

        return lambda *point: jax.jvp(jax.grad(loss, (0, 1)), point, point)

    ours = jax.jit(derivatives(lambda B: B)).lower(*point).compile()
    jax.tree.map(lambda x, y: close(x, y, 1e-3), ours(*point), jax.jit(derivatives(dense))(*point))
    assert " scatter(" not in ours.as_text() or jax.default_backend() != "cpu"


@pytest.mark.parametrize("name", ["grid", "scattered"])
def test_nan_reaches_only_the_rows_that_store_its_column(name, monkeypatch):
    monkeypatch.setattr(bands, "_MOST_LAID_OUT", 0)
    A = MATRICES[name]()
    x = jnp.arange(A.shape[1] * 1.0).at[0].set(jnp.nan).at[5].set(jnp.nan)
    np.testing.assert_allclose(jax.jit(lambda x: A @ x)(x), A @ x, 1e-5)


def test_each_of_two_patterns_gets_its_own_code_and_is_not_kept_alive():
    x = jnp.arange(8.0)
    for offset in (1, -1):
        A = diags(np.ones(7), offset)
        close(jax.jit(lambda x, A=A: A @ x)(x), np.eye(8, k=offset) @ x)
    indices = weakref.ref(A.indices)
    del A
    gc.collect()
    assert indices() is None


@pytest.mark.slow
def test_an_iteration_and_its_transpose():
    A, b = grid(), jnp.arange(25.0)
    found = jax.grad(lambda b: jnp.sum(solve(A, b, "gmres") ** 2))(b)
    np.testing.assert_allclose(
        found, 2 * np.linalg.solve(dense(A).T, np.linalg.solve(dense(A), b)), 1e-3
    )
