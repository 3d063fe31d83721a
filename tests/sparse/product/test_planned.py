import pickle
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import DENSE, close, mesh, real_matrix, using, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, plan_product
from jax_diffspec.sparse import _patterns as patterns
from jax_diffspec.sparse._product import terms


def untidy(seed, shape, dtype=np.float32):
    """With duplicates, an explicit zero, and padding that holds a value."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(0, shape, (8, 2))
    data = rng.normal(size=11) + (1j * rng.normal(size=11) if dtype == np.complex64 else 0)
    data[2] = 0
    return SparseMatrix(data.astype(dtype), [*indices, *indices[:2], shape], shape)


def pattern(A):
    return np.asarray(A.with_data(jnp.ones(A.nse)).todense()) > 0


class ProductTest(parameterized.TestCase):
    @parameterized.parameters(np.float32, np.complex64)
    @pytest.mark.slow
    def test_values_and_derivatives_are_the_dense_ones(self, dtype):
        A, B = untidy(0, (3, 4), dtype), untidy(1, (4, 5))
        plan, values = plan_product(A, B), (A.data, B.data)
        options = {"argnums": (0, 1), "holomorphic": dtype == np.complex64}
        values = tuple(x.astype(dtype) for x in values)

        def results(multiply):
            def f(a, b):
                return multiply(A.with_data(a), B.with_data(b)) ** 2

            stacked = jax.vmap(f, (0, None))(jnp.stack([values[0], 2 * values[0]]), values[1])
            forward, reverse = jax.jacfwd(f, **options), jax.jacrev(f, **options)
            second = jax.jacfwd(reverse, **options), jax.jacrev(reverse, **options)
            return stacked, [g(*values) for g in (forward, reverse, *second)]

        expected = jax.jit(lambda: results(lambda A, B: A.todense() @ B.todense()))()
        for multiply in (
            lambda A, B: (A @ B).todense(),
            jax.jit(lambda A, B: plan(A, B).todense()),
        ):
            jax.tree.map(
                lambda x, y: close(x, y, 1e-4),
                jax.jit(results, static_argnums=0)(multiply),
                expected,
            )

    @pytest.mark.every_jax
    def test_the_pattern_depends_on_the_patterns_alone(self):
        for seed in range(5):
            A, B = untidy(seed, (4, 3)), untidy(seed + 9, (3, 6))
            self.assertEqual(
                (A @ B).indices.tolist(), np.argwhere(pattern(A) @ pattern(B)).tolist()
            )
        cancelled = SparseMatrix.fromdense([[1.0, 1]]) @ SparseMatrix.fromdense([[1.0], [-1]])
        self.assertEqual(cancelled.data.tolist(), [0])

    @parameterized.parameters("1138_bus", "ash219", "lp_e226", "west0479", "young1c", "karate")
    def test_real_matrices(self, name):
        matrix = real_matrix(name)
        with x64():
            A = SparseMatrix.from_scipy(matrix)
            normal = jax.jit(lambda plan, A: plan(A.T.conj(), A))(plan_product(A.T, A), A)
            expected = matrix.T.conj() @ matrix
            self.assertLessEqual(
                abs(normal.to_scipy() - expected).max(), 1e-14 * abs(expected).max()
            )

    def test_empty_results_and_huge_shapes(self):
        top = SparseMatrix([1.0], [[0, 1]], (2, 2))
        for A, B in [(top, top), (top[:0], top), (top[:, :0], top[:0])]:
            close((A @ B).todense(), A.todense() @ B.todense())
            close(jds.grad(lambda A, B=B: (A @ B).sum())(A).data, np.zeros(A.nse))
        n = 2**31 - 2
        huge = SparseMatrix([2.0, 3.0], [[n - 1, 5], [5, n - 1]], (n, n))
        self.assertEqual((huge @ huge).indices.tolist(), [[5, 5], [n - 1, n - 1]])

    @parameterized.parameters("bool", "int32", "float16")
    def test_dtypes(self, dtype):
        A = SparseMatrix.fromdense(DENSE.astype(dtype))
        self.assertEqual((A.T @ A).dtype, dtype)
        np.testing.assert_array_equal((A.T @ A).todense(), (DENSE.T @ DENSE).astype(dtype))

    def test_a_long_sum_keeps_its_precision(self):
        column = SparseMatrix.fromdense(np.full((1_000_000, 1), 0.1, np.float32))
        close((column.T @ column).data, [10_000])

    def test_a_batch_on_one_pattern(self):
        batch = SparseMatrix.fromdense(np.stack([DENSE, 2 * DENSE]))
        other = SparseMatrix.fromdense(DENSE.T)
        close((batch @ other).todense(), batch.todense() @ DENSE.T)
        close(
            jax.vmap(plan_product(batch, other), (0, None))(batch, other).data, (batch @ other).data
        )

    def test_under_explicit_sharding(self):
        A = untidy(0, (4, 4))
        expected = (A @ A).data
        with using(devices := mesh("Explicit")):
            A = jax.device_put(A, jax.NamedSharding(devices, jax.sharding.PartitionSpec()))
            close(jax.jit(lambda plan, A: plan(A, A).data)(plan_product(A, A), A), expected)

    def test_a_plan_refuses_other_matrices(self):
        A = untidy(0, (4, 4))
        plan = pickle.loads(pickle.dumps(plan_product(A, A)))
        with self.assertRaisesRegex(ValueError, "other indices.*second matrix.*plan_product"):
            plan(A, A.T)
        with self.assertRaisesRegex(ValueError, r"first matrix of shape \(4, 4\) with nse=11"):
            jax.jit(plan)(A + A, A)
        self.assertTrue(np.isnan(jax.jit(plan)(A, A.T).data).all())
        self.assertTrue(np.isnan(jax.jit(jds.grad(lambda A: plan(A, A.T).sum()))(A).data[0]))

    def test_mistakes(self):
        A, column = SparseMatrix.fromdense(DENSE), SparseMatrix.fromdense(np.ones((100_000, 1)))
        unlike = SparseMatrix.fromdense(np.stack([DENSE, DENSE[::-1]]))
        for run, error, message in [
            (lambda: jax.jit(lambda A: A.T @ A)(A), TypeError, "traced indices.*plan_product"),
            (lambda: A @ A, ValueError, r"\(2, 3\) @ \(2, 3\) do not match"),
            (lambda: column @ column.T, ValueError, "10,000,000,000 scalar products.*700.0 GB"),
            (lambda: unlike @ A.T, ValueError, "batch with no one pattern"),
            (lambda: plan_product(A, DENSE), TypeError, "not a ndarray"),
        ]:
            with self.assertRaisesRegex(error, message):
                run()


def with_traced_values(A, B):
    return jax.jit(lambda data: A.with_data(data) @ B)(A.data)


class RepeatedProductTest(parameterized.TestCase):
    def setUp(self):
        terms._cache.clear()
        self.plans = self.enterContext(
            mock.patch.object(patterns, "product", wraps=patterns.product)
        )

    def test_equal_patterns_are_planned_once_and_others_anew(self):
        A = untidy(0, (4, 4))
        twin = SparseMatrix(2 * A.data, np.array(A.indices), A.shape)
        reordered = SparseMatrix(A.data, A.indices[::-1], A.shape)
        wider = (
            SparseMatrix(A.data[:-1], A.indices[:-1], (4, 4)),
            SparseMatrix(A.data[:-1], A.indices[:-1], (4, 5)),
        )
        for B, count in [
            (A, 1),
            (twin, 1),
            (A.T, 2),
            (reordered, 3),
            (wider[0], 4),
            (wider[1], 5),
            (A, 5),
        ]:
            close(with_traced_values(A, B).todense(), A.todense() @ B.todense())
            self.assertEqual(self.plans.call_count, count)

    def test_an_eager_product_is_planned_once_its_patterns_recur(self):
        A, counts = untidy(0, (4, 4)), []
        for _ in range(6):
            close((A @ A).todense(), A.todense() @ A.todense())
            counts.append(self.plans.call_count)
        self.assertEqual(counts, [0, 0, 0, 1, 1, 1])

    def test_the_plans_stay_within_their_limit(self):
        matrices = [untidy(seed, (4, 4)) for seed in range(9)]
        with mock.patch.object(terms, "_MAX_BYTES", 60_000):
            for A in (*matrices, matrices[-1]):
                with_traced_values(A, A)
            large = SparseMatrix.fromdense(np.ones((30, 30)))
            close(with_traced_values(large, large).data, np.full(900, 30))
        self.assertEqual((self.plans.call_count, len(terms._cache)), (10, 3))
        self.assertLessEqual(terms._cache.nbytes, 60_000)

    @pytest.mark.every_jax
    def test_a_result_may_be_donated(self):
        A = SparseMatrix.fromdense(np.triu(np.ones((40, 40), np.float32)))
        first, second = A @ A, A @ A
        jax.jit(lambda C: jax.tree.map(lambda x: x + 1, C), donate_argnums=0)(first)
        for result in (second, A @ A):
            close(result.todense(), A.todense() @ A.todense())
