"""Entries of very different sizes, rounding, and masses that are zero."""

import jax
import numpy as np
import scipy.linalg
import scipy.sparse
from absl.testing import parameterized
from eigen_problems import (
    cantilever,
    copies,
    diagonal,
    grid,
    laplacian,
    line,
    ours,
    random_graph,
    ring,
    spectrum,
)
from support import close, x64

from jax_diffspec.sparse import eigsh
from jax_diffspec.sparse._eigen.outcome import SearchError
from jax_diffspec.sparse._eigen.rounding import Rounding
from jax_diffspec.sparse._eigen.search import search

LOWEST_OF_A_CANTILEVER = 1.875104068711961**4


def on_host(A, k, M=None, which=None, sigma=0.0, dtype=np.float64):
    """The values without JAX, which would compile for each size."""
    A, M = (None if X is None else X.tocsr().astype(dtype).astype(float) for X in (A, M))
    with np.errstate(all="ignore"):
        return search(A, M, k, which, sigma, Rounding.of(np.dtype(dtype))).values


class RoundingTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(x64())

    def test_a_fine_beam_needs_double_precision(self):
        K, M = map(ours, cantilever(200))

        def lowest(dtype):
            return eigsh(K.astype(dtype), 1, M.astype(dtype), which="SA")[0]

        with self.assertRaisesRegex(np.linalg.LinAlgError, "a tenth of its size.*float64"):
            lowest(np.float32)
        self.assertTrue(np.isnan(jax.jit(lambda: lowest(np.float32))()).all())
        close(lowest(np.float64), [LOWEST_OF_A_CANTILEVER], 1e-5)

    def test_no_beam_passes_for_one_with_a_zero_mode(self):
        for elements in range(30, 130, 7):
            K, M = cantilever(elements)
            with self.assertRaises(SearchError):
                on_host(K, 1, M, "SA", dtype=np.float32)
        K, M = cantilever(15)
        close(on_host(K, 1, M, "SA", dtype=np.float32), [LOWEST_OF_A_CANTILEVER], 1e-2)

    def test_double_precision_is_not_advised_where_it_is_in_use(self):
        K, M = map(ours, cantilever(6000))
        with self.assertRaisesRegex(np.linalg.LinAlgError, "even in double.*coarser mesh"):
            eigsh(K, 1, M, which="SA")

    def test_half_precision_is_judged_by_its_own_rounding(self):
        A = ours(line(400)).astype(np.float16)
        values, vectors = eigsh(A, 2, which="LA")
        self.assertEqual((values.dtype, vectors.dtype), (np.float16, np.float16))
        close(values, [4, 4], 1e-3)
        with self.assertRaisesRegex(np.linalg.LinAlgError, "a tenth of its size"):
            eigsh(A, 2, which="SA")

    @parameterized.product(parts=[1, 6], choice=["SA", None])
    def test_zero_modes_in_single_precision(self, parts, choice):
        for graph in (ring(200) * 0.3, random_graph(100, 12, 0)):
            A = copies(laplacian(graph), parts)
            exact = np.repeat(spectrum(laplacian(graph)), parts)
            for k in (1, 3):
                close(on_host(A, k, which=choice, dtype=np.float32), exact[:k], 1e-6)


class PenaltyTest(parameterized.TestCase):
    @parameterized.product(size=[20, 100], share=[0.05, 0.8])
    def test_the_lowest(self, size, share):
        free = round(size * (1 - share))
        for penalty in (1e12, 1e18, 1e30, 1e200):
            A = line(size) + diagonal(penalty * (np.arange(size) >= free))
            for choice in ("SA", None):
                close(on_host(A, 3, which=choice), spectrum(line(free))[:3], 1e-10)

    @parameterized.parameters(1e12, 1e18, 2.2351e29)
    def test_the_highest_beyond_a_few_penalties(self, penalty):
        A = line(100) + diagonal(penalty * (np.arange(100) >= 97))
        exact = np.append(spectrum(line(97))[-2:], [penalty] * 3)
        close(on_host(A, 5, which="LA"), exact, 1e-10)

    @parameterized.product(size=[30, 100], ties=[1, 14])
    def test_a_penalty_that_ties_unknowns_is_right_or_refused(self, size, ties):
        tied = np.random.default_rng(0).permutation(np.eye(size))[: 2 * ties]
        differences = tied[::2] - tied[1::2]
        basis = scipy.linalg.null_space(differences)
        exact = np.linalg.eigvalsh(basis.T @ line(size) @ basis)[:2]
        for power in range(8, 22):
            A = line(size) + scipy.sparse.csr_array(10.0**power * differences.T @ differences)
            try:
                np.testing.assert_allclose(on_host(A, 2, which="SA"), exact, 0.1)
            except SearchError:
                self.assertGreater(power, 10)


class SemidefiniteTest(parameterized.TestCase):
    @parameterized.product(count=[3, 30, 100], is_diagonal=[True, False])
    def test_finite_values(self, count, is_diagonal):
        """With `M = R R^T`, they are the inverses of those of `R^T inv(A) R`."""
        A = grid(15, 10)
        root = np.random.default_rng(0).permutation(np.eye(150))[:, :count]
        if not is_diagonal:
            root = root + 0.5 * np.roll(root, 1, axis=0)
        M = scipy.sparse.csr_array(root @ root.T)
        exact = np.sort(1 / np.linalg.eigvalsh(root.T @ np.linalg.solve(A.toarray(), root)))
        close(on_host(A, 3, M, "SA"), exact[:3], 1e-10)
        close(on_host(A, 1, M, sigma=exact[2] + 1e-6), exact[2:3], 1e-10)

    def test_massless_rotations(self):
        K, _ = cantilever(80)
        masses = np.tile([1 / 80, 0], 80)
        masses[-2] /= 2

        def lowest_and_tip(scale):
            values, vectors = eigsh(ours(K), 1, ours(diagonal(masses)) * scale, sigma=0)
            return values[0], abs(vectors[-2, 0])

        with x64():
            results, slopes = jax.jit(lambda: jax.jvp(lowest_and_tip, (1.0,), (1.0,)))()
        close(np.array(results), [LOWEST_OF_A_CANTILEVER, 2], 1e-3)
        close(np.array(slopes), np.array(results) * [-1, -0.5], 1e-6)
