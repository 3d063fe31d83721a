from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from absl.testing import parameterized
from support import close, poisson, real_matrix, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve
from jax_diffspec.sparse._solve import at_hand, direct, host, systems

METHODS = ("direct", "cg", "gmres")
B = np.array([[1.0, 0], [2, 0], [-1, 0]], np.float32)


def system(method, complex_=False):
    """With duplicates and padding; Hermitian only for cg."""
    D = np.array([[4.0, 1, 0], [1, 5, 2], [0, 2, 6]])
    D = D + complex_ * 1j * np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 0]]) if complex_ else D
    D[2, 0] = method != "cg"
    return SparseMatrix.fromdense(D - np.eye(3), nse=9) + SparseMatrix.fromdense(np.eye(3))


def dense_solve(A, b, method):
    return jnp.linalg.solve(A.todense(), b)


def laplacian(n, shift=0.0):
    """Singular unless shifted, in a way that rounding hides from the pivots."""
    weights = np.random.default_rng(0).uniform(0.5, 2, n - 1)
    W = scipy.sparse.diags_array([weights, weights], offsets=[-1, 1])
    return SparseMatrix.from_scipy(scipy.sparse.diags_array(W.sum(axis=0) + shift) - W)


class SolveTest(parameterized.TestCase):
    @parameterized.product(method=METHODS, complex_=(False, True))
    @pytest.mark.slow
    def test_both_modes_against_dense(self, method, complex_):
        def derivatives(solver):
            def f(A, b):
                return solver(A, b, method)

            def run(A, b):
                y, pullback = jds.vjp(f, A, b)
                return y, pullback(y), jds.jvp(f, (A, b), (A.with_data(A.data**2), b))[1]

            return jax.jit(run)(system(method, complex_), B)

        jax.tree.map(lambda *xs: close(*xs, 1e-4), derivatives(solve), derivatives(dense_solve))

    @parameterized.parameters(*METHODS)
    @pytest.mark.slow
    def test_jacobian_hessian_and_batches(self, method):
        def derivatives(solver):
            def f(A, b):
                return solver(A, b, method)

            def run(A, b):
                batch = A * jnp.array([1.0, 2.0])[:, None, None]
                hessian = jds.hessian(lambda A: jnp.sum(f(A, b) ** 2))(A)
                return hessian, jax.vmap(jds.jacrev(f), (0, None))(batch, b), f(batch, B)

            return jax.jit(run)(system(method), B[:, 0])

        with jax.numpy_rank_promotion("allow"):
            expected = derivatives(dense_solve)
        jax.tree.map(lambda *xs: close(*xs, 1e-4), derivatives(solve), expected)

    @pytest.mark.every_jax
    def test_one_factorisation_serves_everything(self):
        direct._cache.clear()
        at_hand._systems.clear()
        with mock.patch.object(systems, "prepare", wraps=systems.prepare) as prepare:
            jax.block_until_ready(jax.jit(jds.jacrev(solve, (0, 1)))(system("direct"), B))
        self.assertEqual(prepare.call_count, 1)

    def test_the_cache_is_bounded_by_bytes(self):
        def factorisations(matrices):
            direct._cache.clear()
            with mock.patch.object(systems, "prepare", wraps=systems.prepare) as prepare:
                for A in 2 * matrices:
                    close(solve(A, B), dense_solve(A, B, None))
            return prepare.call_count

        matrices = [system("cg") * scale for scale in range(2, 32)]
        self.assertEqual(factorisations(matrices), 30)
        with mock.patch.multiple(direct, _MAX_BYTES=50_000, _MAX_BYTES_OF_FEW=50_000):
            self.assertEqual(factorisations(matrices), 60)
            self.assertBetween(direct._cache.nbytes, 1, 50_000)

    def test_the_same_values_in_other_places_are_another_matrix(self):
        for diagonal in ([1.0, 2, 4], [4.0, 1, 2]):
            close(solve(SparseMatrix.fromdense(np.diag(diagonal)), B), (B.T / diagonal).T)

    @parameterized.parameters(1.3, 3.99, 4.0 - 1e-7)
    def test_indefinite_matrices_keep_their_accuracy(self, shift):
        matrix = poisson(60) - shift * scipy.sparse.eye_array(3600)
        b = np.random.default_rng(0).normal(size=3600)
        with x64():
            x = np.asarray(solve(SparseMatrix.from_scipy(matrix), b))
        self.assertLess(abs(matrix @ x - b).max(), 2e-14 * (abs(matrix) @ abs(x)).max())

    @parameterized.parameters("float32", "float64", "complex128")
    @pytest.mark.slow
    def test_the_route_for_accelerators(self, dtype):
        with x64(), mock.patch.object(host, "_in_place", wraps=host._on_copies) as route:
            jax.clear_caches()
            A = system("direct", dtype == "complex128").astype(dtype)
            sides = np.stack([B, 2 * B]).astype(dtype) / 3
            x = jax.vmap(solve, (None, 0))(A, sides)
            close(x, np.linalg.solve(A.todense(), sides), 10 * np.finfo(dtype).eps)
        route.assert_called()

    @parameterized.parameters("1138_bus", "494_bus", "west0479", "young1c")
    def test_the_adjoint_formula_on_real_matrices(self, name):
        matrix = real_matrix(name)
        b, c = np.random.default_rng(0).normal(size=(2, matrix.shape[0]))
        x, adjoint = np.linalg.solve(matrix.toarray(), b), np.linalg.solve(matrix.toarray().T, c)
        with x64():
            gradient = jds.grad(lambda A, b: (c @ solve(A, b)).real, (0, 1))
            A_bar, b_bar = jax.jit(gradient)(A := SparseMatrix.from_scipy(matrix), b)
        rows, cols = np.asarray(A.indices).T
        for actual, expected in [(A_bar.data, -adjoint[rows] * x[cols]), (b_bar, adjoint.real)]:
            error = np.linalg.norm(np.asarray(actual) - expected)
            self.assertLess(error, 1e-7 * np.linalg.norm(expected))

    @parameterized.parameters("cg", "gmres")
    @pytest.mark.slow
    def test_iterative_methods_at_any_scale(self, method):
        A, b = laplacian(200, 0.01), np.cos(np.arange(200, dtype=np.float32))
        expected = scipy.sparse.linalg.spsolve(A.to_scipy().astype(float), b)
        for scale, side in [(1, 1), (1e-12, 1e-25), (1e12, 1)]:
            close(solve(A * scale, b * side, method) * (scale / side), expected, 2e-3)
        with self.assertRaisesRegex(np.linalg.LinAlgError, "did not converge"):
            solve(A, np.ones(200) + b, method, maxiter=1)

    @parameterized.parameters(*METHODS)
    @pytest.mark.slow
    def test_singular_matrices(self, method):
        with x64():
            for A in (SparseMatrix.fromdense(np.diag([1.0, 0, 1])), laplacian(30)):
                b = np.ones(A.shape[0])
                with self.assertRaisesRegex(np.linalg.LinAlgError, "singular|did not converge"):
                    solve(A, b, method)
                self.assertTrue(np.isnan(jax.jit(solve, static_argnums=2)(A, b, method)).all())

    def test_singular_to_single_precision_fails_each_time(self):
        A = SparseMatrix.fromdense(np.arange(1, 10, dtype=np.float32).reshape(3, 3) / 10)
        for _ in range(2):
            with self.assertRaisesRegex(np.linalg.LinAlgError, "singular to float32.*Float64"):
                solve(A, B)
            self.assertTrue(np.isnan(jax.jit(solve)(A, B)).all())
        exact = np.linalg.solve(np.asarray(A.todense(), float), B)
        close(solve(A, B, check=False) / abs(exact).max(), exact / abs(exact).max())

    def test_double_precision_is_not_advised_where_it_is_in_use(self):
        with x64(), self.assertRaisesRegex(np.linalg.LinAlgError, "singular to float64") as raised:
            solve(laplacian(30, 1e-15), np.ones(30))
        self.assertNotIn("Float64", str(raised.exception))

    def test_a_singular_matrix_spoils_only_its_own_part_of_a_batch(self):
        batch = SparseMatrix.fromdense(np.stack([2 * np.eye(3), np.zeros((3, 3))]))
        x = jax.jit(solve)(batch, B)
        close(x[0], B / 2)
        self.assertTrue(np.isnan(x[1]).all())

    def test_refusals(self):
        A = system("direct")
        for use, pattern in [
            (lambda: solve(A.todense(), B), "takes a SparseMatrix"),
            (lambda: solve(SparseMatrix.fromdense(B), B), "not square"),
            (lambda: solve(A, B.T), r"Give \(3,\) or \(3, k\)"),
            (lambda: solve(A, B, "lu"), "Choose one of"),
            (lambda: solve(A, B, tol=1e-3), "do not apply"),
            (lambda: solve(A, B + np.inf), "NaN or inf"),
        ]:
            with self.assertRaisesRegex((TypeError, ValueError), pattern):
                use()
