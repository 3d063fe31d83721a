"""Matrices for the tests of `eigsh`, and the comparison with a dense `eigh`."""

import functools

import numpy as np
import scipy.linalg
import scipy.sparse

from jax_diffspec.sparse import SparseMatrix, eigsh


def line(size):
    return scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size))


def grid(*sides):
    return functools.reduce(scipy.sparse.kronsum, map(line, sides)).tocsr()


def laplacian(adjacency):
    return (scipy.sparse.diags_array(adjacency.sum(axis=1)) - adjacency).tocsr()


def ring(size):
    offsets = [1 - size, -1, 1, size - 1]
    return scipy.sparse.diags_array([1.0] * 4, offsets=offsets, shape=(size, size)).tocsr()


def star(size):
    spokes = np.ones(size - 1), (np.zeros(size - 1, int), np.arange(1, size))
    half = scipy.sparse.csr_array(spokes, shape=(size, size))
    return half + half.T


def copies(matrix, count):
    return scipy.sparse.block_diag([matrix] * count, format="csr")


def random_hermitian(size, seed, is_complex=False):
    """An indefinite matrix on a connected pattern."""
    rng = np.random.default_rng(seed)
    rows = np.tile(np.arange(size), 3)
    cols = np.concatenate([rows[:size], (rows[:size] + 1) % size, rng.integers(0, size, size)])
    data = rng.normal(size=3 * size)
    if is_complex:
        data = data + 1j * rng.normal(size=3 * size)
    half = scipy.sparse.csr_array((data, (rows, cols)), shape=(size, size))
    return (half + half.conj().T).tocsr()


def random_mass(size, seed, is_complex=False):
    """A positive definite matrix whose diagonal does not dominate."""
    matrix = random_hermitian(size, seed, is_complex)
    lowest = np.linalg.eigvalsh(matrix.toarray())[0]
    return (matrix + (1 - lowest) * scipy.sparse.eye_array(size)).tocsr()


def ours(matrix):
    return None if matrix is None else SparseMatrix.from_scipy(matrix)


def spectrum(A, M=None):
    return scipy.linalg.eigh(A.toarray(), None if M is None else M.toarray(), eigvals_only=True)


def check_pairs(A, k, M=None, *, exact=None, tol=1e-10, **choice):
    """Compares `eigsh` on SciPy's matrices with the whole spectrum."""
    values, vectors = map(np.asarray, eigsh(ours(A), k, ours(M), **choice))
    exact = spectrum(A, M) if exact is None else exact
    atol = tol * (abs(exact).max() or 1)
    assert (np.diff(values) >= 0).all()
    if "sigma" in choice:  # either of two values at one distance is right
        nearest = np.sort(abs(exact - choice["sigma"]))[:k]
        np.testing.assert_allclose(np.sort(abs(values - choice["sigma"])), nearest, 0, atol)
    else:
        wanted = exact[:k] if choice["which"] == "SA" else exact[-k:]
        np.testing.assert_allclose(values, wanted, 0, atol)
    weighted = vectors if M is None else M @ vectors
    np.testing.assert_allclose(vectors.conj().T @ weighted, np.eye(k), 0, tol)
    np.testing.assert_allclose(A @ vectors, weighted * values, 0, atol * abs(weighted).max())
    return values, vectors
