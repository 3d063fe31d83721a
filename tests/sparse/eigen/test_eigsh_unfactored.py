"""An end of the spectrum by products alone, where factors would fill in."""

from unittest import mock

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from absl.testing import parameterized
from eigen_problems import (
    check_pairs,
    copies,
    diagonal,
    grid,
    heisenberg_ring,
    hypercube,
    laplacian,
    never_factorising,
    ours,
    random_graph,
    random_hermitian,
    spectrum,
    with_factors,
    without_factors,
)
from support import close, x64

from jax_diffspec.sparse import diags, eigsh
from jax_diffspec.sparse._eigen import arpack, effort, scout, shifts
from jax_diffspec.sparse._eigen.pencil import Pencil
from jax_diffspec.sparse._eigen.rounding import Rounding
from jax_diffspec.sparse._eigen.search import search

SYMMETRIC = {
    "hypercube": lambda: hypercube(8),
    "identical parts": lambda: copies(laplacian(random_graph(50, 16, 0)), 5),
    "spin ring": lambda: heisenberg_ring(8),
}


def with_sites(mesh, depths):
    """The mesh, with these numbers added at scattered places on its diagonal."""
    added = np.zeros(mesh.shape[0])
    added[np.random.default_rng(0).choice(len(added), len(depths), replace=False)] = depths
    return mesh + diagonal(added)


def on_host(A, k, which, dtype=np.float64):
    """The search without JAX, which would compile for each `k`."""
    rounded = A.astype(dtype).astype(float)
    return search(rounded, None, k, which, 0.0, Rounding.of(np.dtype(dtype)))


class UnfactoredTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(x64())

    @parameterized.parameters(*SYMMETRIC)
    def test_a_few_k(self, name):
        self.check(name, [4, 13])

    @parameterized.parameters(*SYMMETRIC)
    @pytest.mark.slow
    def test_each_k(self, name):
        self.check(name, range(1, 21))

    def check(self, name, counts):
        self.enterContext(without_factors())
        A = SYMMETRIC[name]()
        exact = spectrum(A)
        for k in counts:
            for which, wanted in (("SA", exact[:k]), ("LA", exact[-k:])):
                values, vectors, repeated = on_host(A, k, which)
                close(values, wanted, 1e-11)
                close(A @ vectors, vectors * values, 1e-10)
                close(vectors.T @ vectors, np.eye(k), 1e-11)
                has_twin = (abs(wanted[:, None] - exact) < 1e-10).sum(axis=1) > 1
                self.assertEqual(repeated.tolist(), has_twin.tolist())

    @parameterized.parameters(0, 2)
    def test_a_value_that_arpack_skips_is_found(self, skipped):
        honest = arpack.call

        def skipping(matrix, count, *args, **options):
            values, vectors = honest(matrix, count + 1, *args, **options)
            kept = np.delete(np.argsort(values), skipped)
            return values[kept], vectors[:, kept]

        A = random_graph(300, 10, 0)
        with without_factors(), mock.patch.object(arpack, "call", skipping):
            close(on_host(A, 3, "SA").values, spectrum(A)[:3], 1e-11)

    def test_zero_modes_that_single_precision_splits(self):
        A = scipy.sparse.block_diag([laplacian(random_graph(15, 8, seed)) for seed in range(40)])
        with without_factors():
            values, _, repeated = on_host(A.tocsr(), 11, "SA", np.float32)
        close(values, np.zeros(11), 1e-6)
        self.assertTrue(repeated.all())

    def test_factors_take_over_when_the_budget_is_spent(self):
        with mock.patch.object(effort, "budget", return_value=effort.Budget(30)):
            check_pairs(grid(9, 8), 3, which="SA")

    def test_the_choice_of_method(self):
        def takes_products(A):
            return effort.budget(Pencil.scaled(A, None), 0) is not None

        for A in (grid(20, 20, 20), laplacian(random_graph(2000, 4, 0)), heisenberg_ring(12)):
            self.assertTrue(takes_products(A))
        for A in (grid(100, 100), grid(5000), grid(300, 4, 4)):
            self.assertFalse(takes_products(A))

    @parameterized.parameters(
        ("SA", [-9, -7, -5]), ("SA", [-6] * 5), ("LA", [90, 70, 50]), ("LA", [9e7, 7e7, 5e7])
    )
    def test_values_that_stand_apart_need_no_factors(self, which, depths):
        A = with_sites(grid(1000), depths)
        exact = scipy.linalg.eigvalsh_tridiagonal(A.diagonal(), A.diagonal(1))
        with never_factorising():
            values = on_host(A, 3, which).values
        np.testing.assert_allclose(values, exact[:3] if which == "SA" else exact[-3:], 1e-12)

    def test_a_shallow_well_needs_no_factors(self):
        line = grid(100)
        well = np.exp(-np.sum((np.indices((100, 100)) - 49.5) ** 2, axis=0).ravel() / 12)
        A = (scipy.sparse.kronsum(line, line) - scipy.sparse.diags_array(0.5 * well)).tocsr()
        with never_factorising():
            values = on_host(A, 1, "SA").values
        np.testing.assert_allclose(values, scipy.sparse.linalg.eigsh(A, 1, sigma=-1)[0], 1e-10)

    def test_more_values_than_stand_apart(self):
        for which, depths in (("SA", [-9, -7]), ("LA", [9e7, 7e7])):
            A = with_sites(grid(600), depths)
            exact = scipy.linalg.eigvalsh_tridiagonal(A.diagonal(), A.diagonal(1))
            wanted = exact[:4] if which == "SA" else exact[-4:]
            np.testing.assert_allclose(on_host(A, 4, which).values, wanted, 1e-12, 1e-7)

    def test_factors_need_no_value_from_the_crowd_beyond_the_wanted(self):
        A = with_sites(grid(400), [-9, -7, -5])
        with with_factors(), mock.patch.object(shifts, "near", side_effect=AssertionError("moved")):
            close(on_host(A, 3, "SA").values, spectrum(A)[:3], 1e-12)

    def test_the_choice_of_method_by_a_sketch(self):
        def takes_products(A):
            return scout.budget_of_a_search(Pencil.scaled(A, None), 4) is not None

        mesh = grid(100, 100)
        disorder = diagonal(np.random.default_rng(0).random(10_000))
        self.assertTrue(takes_products(mesh + 8 * disorder))
        for A in (mesh, -mesh, mesh @ mesh, mesh + disorder / 10, with_sites(mesh, [50])):
            self.assertFalse(takes_products(A))

    @parameterized.parameters(("SA", -1), ("LA", 1))
    @pytest.mark.slow
    def test_the_gradient_of_a_bound_state_needs_no_factors(self, which, sign):
        A = with_sites(grid(400), [5 * sign, 3 * sign])
        weights, change = np.random.default_rng(0).normal(size=(2, 400))

        def loss(t):
            return (weights @ eigsh(ours(A) + diags(t * change), 2, which=which)[1] ** 2).sum()

        def dense_loss(t):
            vectors = np.linalg.eigh(A.toarray() + np.diag(t * change))[1]
            return (weights @ (vectors[:, :2] if which == "SA" else vectors[:, -2:]) ** 2).sum()

        with never_factorising():
            slope = jax.block_until_ready(jax.jit(jax.grad(loss))(0.0))
        close(slope, (dense_loss(1e-5) - dense_loss(-1e-5)) / 2e-5, 1e-7)

    def test_the_gradient_of_a_vector(self):
        self.check_gradient("SA", is_complex=False)

    @pytest.mark.slow
    def test_the_gradient_of_a_complex_vector_at_the_top(self):
        self.check_gradient("LA", is_complex=True)

    def check_gradient(self, which, is_complex):
        A = random_hermitian(300, 0, is_complex) + random_graph(300, 8, 1)
        rng = np.random.default_rng(0)
        masses, (weights, change) = rng.uniform(1, 2, 300), rng.normal(size=(2, 300))

        def loss(t):
            vectors = eigsh(ours(A) + diags(t * change), 2, diags(masses), which=which)[1]
            return weights @ abs(vectors[:, 0]) ** 2

        def dense_loss(t):
            vectors = scipy.linalg.eigh(A.toarray() + np.diag(t * change), np.diag(masses))[1]
            return weights @ abs(vectors[:, 0 if which == "SA" else -2]) ** 2

        with without_factors():
            slope = jax.block_until_ready(jax.jit(jax.grad(loss))(0.0))
        close(slope, (dense_loss(1e-5) - dense_loss(-1e-5)) / 2e-5, 1e-7)

    @pytest.mark.slow
    def test_a_real_size(self):
        """Free spins in fields of different strengths. The gap is twice the weakest field."""
        fields = 1 + np.arange(16) / 8
        flip = scipy.sparse.csr_array([[0.0, 1], [1, 0]])
        A = diagonal(np.zeros(1))
        for field in fields:
            A = scipy.sparse.kronsum(A, field * flip)
        with without_factors():
            values, _ = jax.block_until_ready(eigsh(ours(A), 2, which="SA"))
        close(values, [-fields.sum(), 2 - fields.sum()], 1e-12)
