"""The options of `solve`, and how each method ends."""

import contextlib

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from absl.testing import parameterized
from support import close, poisson, real_matrix, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, solve

SYMMETRIC = np.array([[4.0, 1, 0], [1, 5, 2], [0, 2, 6]], np.float32)
B = np.array([1.0, 2, -1], np.float32)


def on_host(function, *args):
    """It has no derivative and no transpose."""
    return jax.pure_callback(function, args[-1], *args, vmap_method="sequential")


def by_numpy(A, b):
    return on_host(np.linalg.solve, A.todense(), b)


OPTIONS = {
    "cg_guess": lambda A, b: {"method": "cg", "x0": 50 * b, "preconditioner": "jacobi"},
    "cg_closure": lambda A, b: {
        "method": "cg",
        "x0": b,
        "preconditioner": lambda r: on_host(np.divide, r, A.diagonal()),
    },
    "gmres_closure": lambda A, b: {"method": "gmres", "preconditioner": lambda r: A.T @ r},
    "gmres_opaque": lambda A, b: {"method": "gmres", "preconditioner": lambda r: by_numpy(A, r)},
    "function": lambda A, b: {"method": by_numpy},
    "unchecked": lambda A, b: {"check": False},
}


def counted(function=lambda r: r):
    calls = []

    def apply(r):
        jax.debug.callback(lambda: calls.append(1))
        return function(r)

    return apply, calls


def single(matrix):
    return SparseMatrix.from_scipy(matrix.astype(np.float32))


def neumann(side, weighted):
    weights = -scipy.sparse.triu(poisson(side), 1)
    weights.data = np.random.default_rng(0).uniform(1, 1 + weighted, weights.nnz)
    weights = weights + weights.T
    return scipy.sparse.diags_array(weights.sum(0)) - weights


class OptionsTest(parameterized.TestCase):
    @parameterized.parameters(*OPTIONS)
    @pytest.mark.slow
    def test_second_order_in_both_modes_under_vmap(self, name):
        dense = SYMMETRIC + (0 if name.startswith("cg") else np.eye(3, k=-2, dtype="f4"))
        A = SparseMatrix.fromdense(dense)

        def derivatives(solver):
            def loss(A, b):
                return jnp.sum(solver(A, b) ** 3)

            def run(b):
                along = A.with_data(jnp.cos(A.data)), b**2
                pair = jds.value_and_grad(loss, (0, 1))
                return jds.jvp(pair, (A, b), along), jds.grad(lambda b: pair(A, b)[1][1].sum())(b)

            return jax.jit(jax.vmap(run))(np.stack([B, B[::-1]]))

        actual = derivatives(lambda A, b: solve(A, b, **OPTIONS[name](A, b)))
        expected = derivatives(lambda A, b: jnp.linalg.solve(A.todense(), b))
        jax.tree.map(lambda *xs: close(*xs, 2e-4), actual, expected)

    @pytest.mark.slow
    def test_a_callback_in_a_closure_under_an_eager_gradient(self):
        A = SparseMatrix.fromdense(SYMMETRIC)
        g = jds.grad(lambda A: solve(A, B, **OPTIONS["cg_closure"](A, B)).sum())(A)
        close(g.data, jds.grad(lambda A: jnp.linalg.solve(A.todense(), B).sum())(A).data)

    @pytest.mark.slow
    def test_a_good_guess_saves_steps(self):
        A, b = single(poisson(20)), jnp.ones(400)
        exact, steps = solve(A, b), []
        for x0 in (None, exact * 1.00002, exact + 1e5):
            identity, calls = counted()
            close(solve(A, b, "cg", x0=x0, preconditioner=identity), exact, 1e-4)
            steps.append(len(calls))
        self.assertLess(steps[1], steps[0] / 2)

    @pytest.mark.slow
    def test_gmres_transposes_its_preconditioner(self):
        dense = np.eye(60, dtype="f4") - np.eye(60, k=1, dtype="f4")
        inverse = jnp.linalg.inv(dense)
        options = {"maxiter": 1, "preconditioner": lambda r: inverse @ r}
        gradient = jax.grad(
            lambda b: solve(SparseMatrix.fromdense(dense), b, "gmres", **options)[0]
        )
        close(gradient(jnp.ones(60)), inverse[0])

    @pytest.mark.slow
    def test_jacobi_undoes_bad_scaling(self):
        scales = scipy.sparse.diags_array(np.logspace(0, 3, 100))
        matrix, b = scales @ poisson(10) @ scales, np.ones(100)
        with x64():
            A = SparseMatrix.from_scipy(matrix)
            x = solve(A, b, "cg", maxiter=60, preconditioner="jacobi")
            close(x, np.linalg.solve(matrix.toarray(), b), 1e-8)
            self.assertRaises(np.linalg.LinAlgError, solve, A, b, "cg", maxiter=60)

    @pytest.mark.slow
    def test_unchecked(self):
        matrix = poisson(8)
        found = scipy.sparse.linalg.cg(matrix, np.ones(64), maxiter=2)[0]
        close(solve(single(matrix), np.ones(64), "cg", maxiter=2, check=False), found)
        close(solve(single(matrix), np.ones(64), lambda A, b: 2 * b, check=False), np.full(64, 2))
        values, vectors = np.linalg.eigh(matrix.toarray())
        with x64():
            A = SparseMatrix.from_scipy(matrix - values[0] * scipy.sparse.eye_array(64))
            x = np.asarray(solve(A, np.ones(64), check=False))
            self.assertRaises(np.linalg.LinAlgError, solve, A, np.ones(64))
        close(abs(x) / np.linalg.norm(x), abs(vectors[:, 0]), 1e-10)

    def test_refusals(self):
        A = SparseMatrix.fromdense(SYMMETRIC)
        for use, pattern in [
            (lambda: solve(A, B, x0=B), r"\['x0'\] do not apply"),
            (lambda: solve(A, B, by_numpy, maxiter=3), "do not apply"),
            (lambda: solve(A, B, "cg", x0=B[:2]), "x0 has shape"),
            (lambda: solve(A, B, "cg", preconditioner=A), "no preconditioner.*M @ r"),
            (lambda: solve(A, B, "cg", preconditioner=jnp.sum), r"preconditioner returned shape"),
            (lambda: solve(A, B, lambda A, b: (b, 0)), "function returned a tuple"),
            (
                lambda: solve(jds.jacfwd(lambda s: A * s[0], keep_structure=True)(B), B),
                "a Jacobian",
            ),
            (lambda: jax.export.export(jax.jit(lambda b: solve(A, b)))(B), "export cannot store"),
        ]:
            with self.assertRaisesRegex((ValueError, NotImplementedError), pattern):
                use()


class EndingTest(parameterized.TestCase):
    @parameterized.parameters(("cg", 384, 1e-4), ("gmres", 64, 1e-3))
    @pytest.mark.slow
    def test_as_good_as_single_precision_allows(self, method, side, error):
        matrix, b = poisson(side), np.ones(side**2)
        exact = scipy.sparse.linalg.cg(matrix, b, rtol=1e-9)[0]
        close(solve(single(matrix), b, method, tol=1e-8) / exact.max(), exact / exact.max(), error)

    @parameterized.parameters("494_bus", "1138_bus")
    @pytest.mark.slow
    def test_cg_waits_out_the_plateaus_of_real_matrices(self, name):
        matrix = real_matrix(name)
        b = np.ones(matrix.shape[0])
        exact = np.linalg.solve(matrix.toarray(), b)
        with x64():
            x = np.asarray(solve(SparseMatrix.from_scipy(matrix), b, "cg"))
        close(x / exact.max(), exact / exact.max(), 1e-8)

    @parameterized.product(method=("cg", "gmres"), weighted=(False, True))
    @pytest.mark.slow
    def test_singular_systems_are_refused_in_single_precision(self, method, weighted):
        sides = np.random.default_rng(1).normal(size=(900, 12))
        sides += (np.logspace(-1.5, 1, 12) - sides.mean(0))[None]
        x = jax.jit(solve, static_argnums=2)(single(neumann(30, weighted)), sides, method)
        self.assertTrue(np.isnan(x).all())

    @pytest.mark.slow
    def test_cg_gives_up_early(self):
        drift = scipy.sparse.diags_array([-0.5, 0.5], offsets=[-1, 1], shape=(6400, 6400))
        for matrix in (poisson(80) + drift, neumann(80, False)):
            identity, calls = counted()
            with self.assertRaises(np.linalg.LinAlgError):
                solve(single(matrix), np.arange(6400.0), "cg", preconditioner=identity)
            self.assertLess(len(calls), 1000)

    @pytest.mark.slow
    def test_each_message_names_its_cause(self):
        A, b = single(poisson(10)), np.arange(100.0)
        shift = single(scipy.sparse.csr_array(np.roll(np.eye(100), 1, 0)))
        signs = SparseMatrix.fromdense(np.diag([1.0, -1.0]))
        for use, pattern in [
            (lambda: solve(A * 1e-30, b * 1e30), "overflows float32"),
            (lambda: solve(A * 1e-30, b * 1e30, "cg"), "overflows float32"),
            (lambda: solve(A.astype("f2"), (b * 600).astype("f2")), "overflows float16"),
            (lambda: solve(A * (b[:, None] > 0), b), "whatever its values"),
            (lambda: solve(single(neumann(10, False)), b), "singular to float32 precision"),
            (lambda: solve(A, b, "cg", maxiter=3), "Raise maxiter"),
            (lambda: solve(shift, b, "cg"), "not symmetric"),
            (lambda: solve(signs, np.ones(2), "cg"), "indefinite"),
            (lambda: solve(shift, np.eye(100)[0], "gmres"), "stopped falling"),
            (lambda: solve(A, b, "gmres", x0=b * np.nan), "x0"),
            (lambda: solve(A, b, lambda A, b: b), "function does not solve"),
            (lambda: solve(A * np.nan, b, "cg"), "A or b holds NaN"),
        ]:
            with self.assertRaisesRegex(np.linalg.LinAlgError, pattern):
                use()


@pytest.mark.slow
class PenaltyTest(parameterized.TestCase):
    def system(self, penalty):
        matrix, b = poisson(10).tolil(), np.ones(100)
        matrix[0, 0], b[0] = penalty, 2 * penalty
        return SparseMatrix.from_scipy(matrix), b, np.linalg.solve(matrix.toarray(), b)

    @parameterized.product(method=("cg", "gmres"), preconditioner=(None, "jacobi"))
    def test_it_is_solved_or_fails(self, method, preconditioner):
        run = jax.jit(lambda A, b: solve(A, b, method, preconditioner=preconditioner))
        for precision, tol in [(x64, 1e-6), (contextlib.nullcontext, 1e-2)]:
            for penalty in (1e4, 1e8, 1e12, 1e20, 1e30):
                with precision():
                    A, b, expected = self.system(penalty)
                    x = np.asarray(run(A, b))
                if penalty == 1e4 or not np.isnan(x).all():
                    close(x, expected, tol)

    def test_an_eager_failure_names_the_cure(self):
        with self.assertRaisesRegex(np.linalg.LinAlgError, "rows unsolved.*'direct'"):
            solve(*self.system(1e30)[:2], "gmres")
        A, b, expected = self.system(1e30)
        close(solve(A, b), expected)


class OrderTest(parameterized.TestCase):
    def test_rows_and_columns_in_any_order(self):
        random = np.random.default_rng(0)
        matrix = poisson(100)[random.permutation(10_000)][:, random.permutation(10_000)]
        with x64():
            close(matrix @ solve(SparseMatrix.from_scipy(matrix), np.ones(10_000)), np.ones(10_000))
