"""The pairs that `eigsh` returns, and its errors."""

from unittest import mock

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from absl.testing import parameterized
from eigen_problems import (
    check_pairs,
    copies,
    diagonal,
    grid,
    laplacian,
    line,
    ours,
    random_hermitian,
    random_mass,
    ring,
    spectrum,
    star,
    with_factors,
)
from support import close, identical, python, real_matrix, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, eigsh
from jax_diffspec.sparse._eigen import arpack, inertia
from jax_diffspec.sparse._eigen.pencil import Pencil

CHOICES = [{"which": "SA"}, {"which": "LA"}, {"sigma": 0.3}]


def identity(size):
    return scipy.sparse.eye_array(size, format="csr")


def with_phases(matrix):
    """A complex matrix with the same eigenvalues."""
    phases = diagonal(np.exp(1j * np.arange(matrix.shape[0])))
    return (phases @ matrix @ phases.conj()).tocsr()


REPETITIVE = {
    "square": lambda: grid(12, 12),
    "cube": lambda: grid(8, 8, 8),
    "complex cube": lambda: with_phases(grid(5, 5, 5)),
    "rings": lambda: copies(laplacian(ring(12)), 9),
}
AWKWARD = {
    "zero": lambda: identity(100) * 0,
    "identity": lambda: identity(100),
    "no diagonal": lambda: copies(ring(8), 12),
    "lone nodes": lambda: scipy.sparse.block_diag([laplacian(ring(96)), identity(4) * 0]).tocsr(),
    "far from zero": lambda: grid(300) + 1e4 * identity(300),
    "one far below": lambda: grid(300) - diagonal(1e6 * np.eye(300)[100]),
    "ill-conditioned": lambda: grid(300) @ grid(300),
    "huge": lambda: grid(10, 10) * 1e100,
    "tiny": lambda: grid(10, 10) * 1e-100,
}


class PairsTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(x64())

    @parameterized.product(size=[12, 100], is_complex=[False, True], has_mass=[False, True])
    @pytest.mark.slow
    def test_indefinite(self, size, is_complex, has_mass):
        A = random_hermitian(size, 0, is_complex)
        M = random_mass(size, 1, is_complex) if has_mass else None
        for choice in CHOICES:
            check_pairs(A, 4, M, **choice)

    @parameterized.parameters(1, 2, 70)
    def test_every_pair(self, size):
        check_pairs(random_hermitian(size, 0), size, random_mass(size, 1), which="SA")

    @parameterized.parameters(*AWKWARD)
    @pytest.mark.slow
    def test_awkward_spectra(self, name):
        A = AWKWARD[name]()
        exact = spectrum(A)
        for choice in ({"which": "SA"}, {"which": "LA"}, {"sigma": exact[7]}, {"sigma": 0.0}):
            check_pairs(A, 6, exact=exact, tol=1e-12, **choice)
            with with_factors():
                check_pairs(A, 6, exact=exact, tol=1e-12, **choice)

    @parameterized.parameters(1e-13, 1e-11, 1e-9, 1e-7)
    def test_a_cluster_that_is_barely_split(self, spread):
        A = grid(12, 12) + diagonal(spread * np.random.default_rng(0).normal(size=144))
        check_pairs(A, 10, tol=1e-12, sigma=4.0)

    def test_sigma_far_outside(self):
        A = grid(10, 9)
        close(eigsh(ours(A), 3, sigma=1e25)[0], spectrum(A)[-3:], 1e-12)
        close(eigsh(ours(A), 3, sigma=-1e25)[0], spectrum(A)[:3], 1e-12)

    @parameterized.parameters(12, 100)
    def test_a_penalty_fixes_an_unknown(self, size):
        """What is left is a chain with fixed ends, whose values are known."""
        A = line(size) + diagonal(1e30 * np.eye(size)[0])
        exact = 2 - 2 * np.cos(np.pi * np.arange(1, 4) / size)
        close(eigsh(ours(A), 3, which="SA")[0], exact, 1e-12)

    def test_duplicates_padding_and_integers(self):
        A = ours(grid(9, 8).astype(int))
        data = np.concatenate([A.data - 1, np.ones(A.nse, int), [99]])
        messy = SparseMatrix(data, np.concatenate([A.indices, A.indices, [A.shape]]), A.shape)
        close(eigsh(messy, 3, which="SA")[0], spectrum(grid(9, 8))[:3], 1e-12)

    @parameterized.parameters(np.float32, np.complex64)
    def test_low_precision_is_computed_in_double(self, dtype):
        values, vectors = eigsh(ours(line(400)).astype(dtype), 2, which="SA")
        self.assertEqual((values.dtype, vectors.dtype), (np.finfo(dtype).dtype, dtype))
        exact = 2 - 2 * np.cos(np.pi * np.arange(1, 3) / 401)
        np.testing.assert_allclose(values, exact, rtol=float(np.finfo(dtype).eps))

    @parameterized.parameters("494_bus", "1138_bus", "dwt_992", "karate")
    @pytest.mark.slow
    def test_real_matrices(self, name):
        A = real_matrix(name).astype(float)
        for matrix in (A, laplacian(abs(A))):
            exact = spectrum(matrix)
            for choice in CHOICES:
                check_pairs(matrix, 6, exact=exact, **choice)

    def test_each_call_gives_the_same_bits(self):
        A = ours(with_phases(grid(9, 9)))
        first = eigsh(A, 5, which="SA")
        eigsh(A, 5, which="LA")
        identical(eigsh(A, 5, which="SA"), first)
        self.assertTrue((eigsh(ours(grid(9, 9)), 1, which="SA")[1] > 0).all())

    def test_batches(self):
        A = ours(grid(9, 8))
        exact = spectrum(grid(9, 8))
        batch = jax.tree.map(lambda *buffers: jnp.stack(buffers), A, A * 2)
        close(eigsh(batch, 2, ours(identity(72) * 2), which="SA")[0], [exact[:2] / 2, exact[:2]])
        nearest = jax.jit(jax.vmap(lambda sigma: eigsh(A, 1, sigma=sigma)[0][0]))
        close(nearest(exact[[3, 9]] + 1e-3), exact[[3, 9]], 1e-12)


class NoneMissedTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(with_factors())
        self.enterContext(x64())

    @parameterized.parameters(*REPETITIVE)
    @pytest.mark.slow
    def test_a_few_k(self, name):
        A = REPETITIVE[name]()
        for k in (3, 14):
            check_pairs(A, k, which="SA")

    @parameterized.parameters("square", "cube", "rings")
    @pytest.mark.slow
    def test_each_k(self, name):
        A = REPETITIVE[name]()
        exact = spectrum(A)
        for k in range(1, 21):
            check_pairs(A, k, exact=exact, which="SA")
        for k in (2, 11):
            check_pairs(A, k, exact=exact, sigma=exact[30])

    @parameterized.parameters(*CHOICES)
    def test_a_value_that_arpack_skips_is_found(self, **choice):
        honest = arpack._run

        def skipping(operator, count, *args):
            if operator.complement.known.size:
                return honest(operator, count, *args)
            distances, vectors = honest(operator, count + 1, *args)
            kept = np.argsort(abs(distances))[1:]
            return distances[kept], vectors[:, kept]

        with mock.patch.object(arpack, "_run", skipping):
            check_pairs(random_hermitian(100, 0), 4, **choice)

    def test_a_cluster_around_sigma_in_a_complex_matrix(self):
        check_pairs(REPETITIVE["complex cube"](), 5, sigma=6.0)

    def test_the_copies_of_the_last_value_are_not_all_sought(self):
        with mock.patch.object(arpack, "_run", wraps=arpack._run) as run:
            values, _ = eigsh(ours(laplacian(star(2000))), 3, which="SA")
        close(values, [0, 1, 1], 1e-10)
        self.assertLess(run.call_count, 6)

    def test_a_count_is_right_or_is_withheld(self):
        """Near a zero diagonal, the pivots are tiny and their signs can be wrong."""
        for seed in range(5):
            A = random_hermitian(60, seed)
            A = A - diagonal(A.diagonal())
            pencil = Pencil(A, identity(60), 1, 1)
            exact = spectrum(A)
            for shift in (0, 1e-18, -1e-17, 1e-16):
                self.assertIn(inertia.count_below(pencil, shift), (None, (exact < shift).sum()))
            self.assertEqual(inertia.count_below(pencil, 0.1), (exact < 0.1).sum())

    @pytest.mark.slow
    def test_a_real_size(self):
        chain = 2 - 2 * np.cos(np.pi * np.arange(1, 9) / 201)
        exact = np.sort(np.add.outer(chain, chain).ravel())
        close(eigsh(ours(grid(200, 200)), 5, which="SA")[0], exact[:5], 1e-13)


class FailureTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(with_factors())
        self.enterContext(x64())

    def check_fails(self, pattern, A, M=None, **choice):
        def run(A, M):
            return eigsh(A, 2, M, **(choice or {"which": "SA"}))

        with self.assertRaisesRegex(np.linalg.LinAlgError, pattern):
            run(ours(A), ours(M))
        for result in jax.jit(run)(ours(A), ours(M)):
            self.assertTrue(np.isnan(result).all())

    def test_bad_matrices(self):
        A = grid(9, 8)
        self.check_fails("A is not symmetric.*both of its triangles", scipy.sparse.triu(A))
        self.check_fails("A is not symmetric", A * 1j)
        self.check_fails("M is not symmetric", A, scipy.sparse.triu(A))
        self.check_fails("NaN or inf", A * np.nan)
        self.check_fails("NaN or inf", A, A * np.inf)
        self.check_fails("NaN or inf", A, sigma=np.nan)
        for M in (-A, A - identity(72), A * 0, ring(72)):
            self.check_fails("M is zero, or has a negative eigenvalue", A, M)
        self.check_fails(
            "M is singular.*positive diagonal", A, diagonal(np.arange(72.0)), which="LA"
        )
        self.check_fails("M is singular.*fewer", A, diagonal(np.eye(72)[0]))
        single = A.astype(np.float32)
        self.check_fails("overflows", single * np.float32(1e30), single * np.float32(1e-30))

    def test_the_cure_for_an_asymmetric_matrix(self):
        A = ours(scipy.sparse.triu(random_hermitian(12, 0, is_complex=True)))
        close(eigsh((A + A.T.conj()) / 2, 12, which="SA")[0], jnp.linalg.eigvalsh(A.todense()))

    def test_the_cure_for_an_indefinite_mass(self):
        A, M = grid(4, 3), random_hermitian(12, 0)
        values = 1 / eigsh(ours(M), 12, ours(A), which="SA")[0]
        close(np.sort(values), np.sort(scipy.linalg.eigvals(A.toarray(), M.toarray()).real), 1e-9)

    def test_no_convergence(self):
        error = scipy.sparse.linalg.ArpackNoConvergence("", np.zeros(0), np.zeros((72, 0)))
        with mock.patch.object(scipy.sparse.linalg, "eigsh", side_effect=error):
            self.check_fails("did not converge", grid(9, 8))

    def test_no_count(self):
        with mock.patch.object(inertia, "count_below", return_value=None):
            self.check_fails("no eigenvalue was missed", grid(9, 8))

    def test_a_failure_is_raised_under_grad_and_spoils_no_other_of_a_batch(self):
        A = ours(grid(9, 8))
        with self.assertRaisesRegex(np.linalg.LinAlgError, "NaN or inf"):
            jds.grad(lambda A: eigsh(A, 1, which="SA")[0][0])(A * np.nan)
        values = jax.vmap(lambda s: eigsh(A * s, 1, which="SA")[0][0])(np.array([np.nan, 1]))
        self.assertEqual(np.isnan(values).tolist(), [True, False])

    def test_bad_arguments(self):
        A = ours(grid(3))
        cases = [
            (ValueError, "not square", {"A": A[:2]}),
            (TypeError, "from_scipy", {"A": grid(3)}),
            (TypeError, "as M", {"M": np.eye(3)}),
            (ValueError, "one size", {"M": ours(grid(4))}),
            (ValueError, "from 1 to 3", {"k": 0}),
            (ValueError, "from 1 to 3", {"k": 4}),
            (TypeError, "Python integer", {"k": 1.0}),
            (ValueError, "neither", {"which": None}),
            (ValueError, "both", {"sigma": 0}),
            (ValueError, "no which='SM'", {"which": "SM"}),
            (ValueError, "one real number", {"which": None, "sigma": 1j}),
            (ValueError, "one real number", {"which": None, "sigma": np.ones(2)}),
        ]
        for error, pattern, changes in cases:
            with self.subTest(pattern), self.assertRaisesRegex(error, pattern):
                eigsh(**{"A": A, "k": 1, "which": "SA"} | changes)
        with self.assertRaisesRegex(TypeError, "static"):
            jax.jit(lambda k: eigsh(A, k, which="SA"))(1)
        with self.assertRaisesRegex(NotImplementedError, "jax.export cannot store"):
            jax.export.export(jax.jit(lambda: eigsh(A, 1, which="SA")))()

    @pytest.mark.slow
    def test_interrupts(self):
        result = python("tests/sparse/eigen/interrupted.py")
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertNotRegex(result.stderr, "Exception|Traceback")
