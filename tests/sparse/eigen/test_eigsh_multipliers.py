"""Lagrange multipliers, against the dense problem on the null space of the constraints."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse as sp
from eigen_problems import cantilever, diagonal, grid, ours, random_hermitian, random_mass
from support import close, x64

from jax_diffspec.sparse import eigsh
from jax_diffspec.sparse._eigen.outcome import Outcome, SearchError
from jax_diffspec.sparse._eigen.rounding import Rounding
from jax_diffspec.sparse._eigen.search import search


def saddle(K, M, C):
    C = sp.csr_array(C)
    A = sp.block_array([[K, C.T.conj()], [C, None]], format="csr")
    return A, sp.block_diag([M, sp.csr_array((C.shape[0],) * 2)], format="csr")


def reduced(K, M, C):
    """The finite values and their vectors. `K` must be definite on the null space."""
    basis = scipy.linalg.null_space(C / abs(C).max(axis=1, keepdims=True))
    inverses, vectors = scipy.linalg.eigh(basis.T.conj() @ M @ basis, basis.T.conj() @ K @ basis)
    finite = np.flatnonzero(inverses > 1e-14 * inverses.max())[::-1]
    return 1 / inverses[finite], basis @ vectors[:, finite] / np.sqrt(inverses[finite])


def ties(size, count):
    order = np.random.default_rng(0).permutation(size)
    return np.eye(size)[order[:count]] - np.eye(size)[order[count : 2 * count]]


def mesh(C):
    return grid(12, 10), diagonal(np.linspace(1, 2, 120)), C


def complex_problem():
    C = random_hermitian(100, 2, is_complex=True).toarray()[:15]
    return random_mass(100, 0, is_complex=True), random_mass(100, 1, is_complex=True), C


KINDS = {
    "fixed": lambda: mesh(np.eye(120)[::7]),
    "ties": lambda: mesh(ties(120, 20)),
    "a mean": lambda: mesh(np.ones((1, 120))),
    "a hub": lambda: mesh(np.vstack([np.eye(120)[1:41] - np.eye(120)[0], np.eye(120)[:1]])),
    "few freedoms": lambda: mesh(np.eye(120)[np.arange(120) % 12 > 0]),
    "small": lambda: (grid(5, 4), diagonal(np.ones(20)), ties(20, 4)),
    "repeated": lambda: (grid(11, 11), diagonal(np.ones(121)), np.eye(121)[60:61]),
    "a propped beam": lambda: (*cantilever(40), np.eye(80)[[38, 78]]),
    "massless": lambda: (grid(15, 12), diagonal(np.arange(180) % 2 * 1.0), ties(180, 20)),
    "complex": complex_problem,
}


def check(K, M, C, k, unit=1.0):
    exact, _ = reduced(K, M, C)
    A, M = saddle(unit * K, M, C)
    for which, sigma in (("SA", 0), (None, 0), (None, 1.01 * exact[5])):
        found = search(A, M, k, which, unit * sigma, Rounding.of(np.dtype(float)))
        wanted = np.sort(exact[np.argsort(abs(exact - sigma))[:k]])
        np.testing.assert_allclose(found.values, unit * wanted, 1e-8)
        vectors = found.vectors
        close(vectors.T.conj() @ M @ vectors, np.eye(k), 1e-9)
        terms = abs(A) @ abs(vectors)
        residuals = abs(A @ vectors - M @ vectors * found.values)
        assert residuals[: K.shape[0]].max() <= 1e-10 * terms[: K.shape[0]].max()
        motions = vectors[: K.shape[0]]
        assert (abs(C @ motions).max(axis=1) <= 1e-10 * abs(C).max(axis=1)).all()


@pytest.mark.parametrize("kind", KINDS)
def test_the_values_on_the_null_space(kind):
    check(*KINDS[kind](), k=4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_other_k_and_any_units(kind):
    K, M, C = KINDS[kind]()
    units = 10 ** np.random.default_rng(0).uniform(-12, 12, (len(C), 1))
    for k, unit in ((1, 2e11), (2, 1e-9), (10, 1.0)):
        check(K, M, units * C, k, unit)


def test_all_the_finite_values_and_no_more():
    K, M, C = grid(4, 3), random_mass(12, 0), ties(12, 4)
    check(K, M, C, k=8)
    with pytest.raises(SearchError) as caught:
        check(K, M, C, k=9)
    assert caught.value.outcome is Outcome.M_SINGULAR


@pytest.mark.slow
def test_a_redundant_constraint_is_named():
    K, M, C = KINDS["ties"]()
    A, M = saddle(K, M, np.vstack([C, 0.3 * C[0] - 0.7 * C[1]]))
    with x64():
        with pytest.raises(np.linalg.LinAlgError, match="follows from the others"):
            eigsh(ours(A), 3, ours(M), sigma=0)
        values, _ = eigsh(ours(A[:-1, :-1]), 3, ours(M[:-1, :-1]), sigma=0)
    close(values, reduced(*KINDS["ties"]())[0][:3], 1e-10)


@pytest.mark.slow
def test_derivatives_by_the_stiffness_and_the_constraints():
    K, M, C = KINDS["ties"]()
    rng = np.random.default_rng(0)
    of_K, of_C = diagonal(rng.normal(size=120)), C * rng.normal(size=C.shape)
    weights = rng.normal(size=120)
    (A, padded_M), (change, _) = saddle(K, M, 1e-6 * C), saddle(of_K, M, 1e-6 * of_C)

    def loss(t):
        values, vectors = eigsh(ours(A) + ours(change) * t, 2, ours(padded_M), sigma=0)
        return values[0] + weights @ vectors[:120, 1] ** 2

    def dense_loss(t):
        values, vectors = reduced(K + t * of_K, M, C + t * of_C)
        return values[0] + weights @ vectors[:, 1] ** 2

    with x64():
        slope = jax.jit(jax.grad(loss))(0.0)
    close(slope, (dense_loss(1e-5) - dense_loss(-1e-5)) / 2e-5, 1e-7)
