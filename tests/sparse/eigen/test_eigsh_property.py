"""Drawn kinds, sizes, scales and dtypes. Each value and derivative is right, or else NaN."""

import jax
import numpy as np
import pytest
import scipy.linalg
from eigen_problems import diagonal, grid, laplacian, random_graph, random_hermitian
from support import x64

from jax_diffspec.sparse import SparseMatrix, diags, eigsh

K = 3
KINDS = [
    lambda size, seed: grid(size),
    lambda size, seed: grid(size // 4, 4),
    lambda size, seed: random_graph(size, 6, seed),
    lambda size, seed: laplacian(random_graph(size, 10, seed)),
    lambda size, seed: random_hermitian(size, seed),
    lambda size, seed: grid(size) + diagonal(np.geomspace(1e-3, 1e3, size)),
]


def padded(matrix, dtype):
    """With one number of slots for each size, so that all draws share a compiled program."""
    entries = matrix.tocoo()
    spare = 12 * matrix.shape[0] - entries.nnz
    indices = np.pad(np.stack(entries.coords, axis=1), [(0, spare), (0, 0)])
    return SparseMatrix(np.pad(entries.data, (0, spare)).astype(dtype), indices, matrix.shape)


def dense_results(A, masses, weights, which, sigma):
    """The values; the gradient by A's diagonal of a loss on their span; and the gap around it."""
    values, vectors = scipy.linalg.eigh(A, np.diag(masses))
    distances = {"SA": values, "LA": -values, None: abs(values - sigma)}[which]
    order = np.argsort(distances)
    inside, outside = vectors[:, order[:K]], vectors[:, order[K:]]
    gaps = values[None, order[:K]] - values[order[K:], None]
    parts = outside.conj().T @ (weights[:, None] * inside) / gaps
    gradient = 2 * (outside @ parts * inside.conj()).real.sum(axis=1)
    return np.sort(values[order[:K]]), gradient, np.diff(np.sort(values)).min(), abs(gaps).min()


@pytest.mark.parametrize(
    ("size", "dtype", "which"),
    [
        (100, np.float32, "SA"),
        pytest.param(100, np.float64, None, marks=pytest.mark.slow),
        pytest.param(12, np.float64, "SA", marks=pytest.mark.slow),
        pytest.param(200, np.float64, "LA", marks=pytest.mark.slow),
        pytest.param(100, np.complex128, "SA", marks=pytest.mark.slow),
        pytest.param(40, np.complex64, None, marks=pytest.mark.slow),
    ],
)
def test_right_or_refused(size, dtype, which):
    real = np.finfo(dtype).dtype
    rng = np.random.default_rng(size)

    @jax.jit
    def results(A, masses, weights, sigma):
        def loss(potential):
            choice = {"which": which} if which else {"sigma": sigma}
            values, vectors = eigsh(A + diags(potential), K, diags(masses), **choice)
            return weights @ (abs(vectors) ** 2).sum(axis=1), values

        return jax.grad(loss, has_aux=True)(np.zeros(size, real))

    draws = 2 * len(KINDS)
    refused = 0
    for draw in range(draws):
        scale, mass = 10 ** rng.uniform(-6, 6, 2)
        A = KINDS[draw % len(KINDS)](size, draw) * scale
        if dtype != real:
            phases = diagonal(np.exp(1j * rng.normal(size=size)))
            A = phases @ A @ phases.conj()
        A = A.astype(dtype)
        masses = (mass * rng.uniform(1, rng.choice([1, 3]), size)).astype(real)
        weights = rng.normal(size=size).astype(real)
        sigma = real.type(rng.uniform(0, 2) * scale / mass)
        with x64():
            gradient, values = map(np.asarray, results(padded(A, dtype), masses, weights, sigma))

        wide = A.toarray().astype(complex if dtype != real else float)
        exact, slopes, least_gap, gap = dense_results(
            wide, masses.astype(float), weights, which, sigma
        )
        noise = 200 * np.finfo(dtype).eps * abs(wide).sum(axis=1).max() / mass
        if not np.isnan(values).all():
            np.testing.assert_allclose(values, exact, rtol=0, atol=noise)
        if np.isnan(gradient).any():
            refused += 1
            continue
        tolerance = (1e-9 + noise / min(gap, max(least_gap, 1e-3 * gap))) * abs(slopes).max()
        np.testing.assert_allclose(gradient, slopes, rtol=0, atol=tolerance)
    assert refused <= draws // 4
