"""Matrices for the tests of `eigsh`, and the comparison with a dense `eigh`."""

import contextlib
import functools
from unittest import mock

import numpy as np
import scipy.linalg
import scipy.sparse

from jax_diffspec.sparse import SparseMatrix, eigsh
from jax_diffspec.sparse._eigen import effort, scout
from jax_diffspec.sparse._solve import factors


@contextlib.contextmanager
def with_factors():
    """Makes `eigsh` use factors, as it would not for most matrices of a test's size."""
    with (
        mock.patch.object(effort, "budget", return_value=None),
        mock.patch.object(scout, "_could_stand_apart", return_value=False),
    ):
        yield


def never_factorising():
    return mock.patch.object(factors, "lu_or_none", side_effect=AssertionError("factorised"))


@contextlib.contextmanager
def without_factors():
    """Makes `eigsh` use products however long they take, and any factorisation an error."""
    with (
        mock.patch.object(effort, "budget", side_effect=lambda *_: effort.Budget(1e6)),
        never_factorising(),
    ):
        yield


def diagonal(values):
    return scipy.sparse.diags_array(values, format="csr")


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


def hypercube(dimension):
    edge = scipy.sparse.csr_array([[0.0, 1], [1, 0]])
    return functools.reduce(scipy.sparse.kronsum, [edge] * dimension).tocsr()


def random_graph(size, degree, seed):
    rng = np.random.default_rng(seed)
    ends = rng.integers(size, size=(2, size * degree // 2))
    half = scipy.sparse.csr_array((rng.uniform(0.5, 1, ends.shape[1]), tuple(ends)), (size, size))
    return half + half.T


def heisenberg_ring(spins):
    """The sum of the swaps of neighbours. Rotations and translations repeat its values."""
    states = np.arange(2**spins)
    total = 0
    for site in range(spins):
        other = (site + 1) % spins
        differ = ((states >> site) ^ (states >> other)) & 1
        swapped = states ^ (differ << site) ^ (differ << other)
        total = total + scipy.sparse.csr_array((np.ones(len(states)), (states, swapped)))
    return total


def cantilever(elements):
    """`K` and `M` of a clamped beam whose length, stiffness and mass are 1."""
    h = 1 / elements
    units = np.outer([1, h, 1, h], [1, h, 1, h])
    stiffness = np.array([[12, 6, -12, 6], [6, 4, -6, 2], [-12, -6, 12, -6], [6, 2, -6, 4]]) / h**3
    mass = np.array([[156, 22, 54, -13], [22, 4, 13, -3], [54, 13, 156, -22], [-13, -3, -22, 4]])
    unknowns = 2 * np.arange(elements)[:, None] + np.arange(4)
    places = np.repeat(unknowns, 4, axis=1).ravel(), np.tile(unknowns, 4).ravel()
    return [
        scipy.sparse.csr_array((np.tile((units * block).ravel(), elements), places))[2:, 2:]
        for block in (stiffness, mass * h / 420)
    ]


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
