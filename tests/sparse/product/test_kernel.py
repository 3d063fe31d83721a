import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized
from support import close

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix


def problem(nse, k, shape=(300, 200), seed=0, ordered=False):
    rng = np.random.default_rng(seed)
    data, indices = rng.normal(size=nse).astype(np.float32), rng.integers(0, shape, (nse, 2))
    indices = indices[np.argsort(indices[:, 0])] if ordered else indices
    return SparseMatrix(data, indices, shape), rng.normal(size=(shape[1], k)).astype(np.float32)


def loss(A, X):
    return jnp.sum(jnp.abs(A @ X) ** 2)


def dense_loss(A, X):
    return jnp.sum(jnp.abs((A.todense()[..., None] * X[None]).sum(1)) ** 2)


class KernelTest(parameterized.TestCase):
    @parameterized.product(
        size=((16_384, 32), (140_001, 33), (70_000, 8), (600_000, 1)), ordered=(False, True)
    )
    @pytest.mark.slow
    def test_many_blocks_against_scipy(self, size, ordered):
        A, X = problem(*size, ordered=ordered)
        rows, cols = np.asarray(A.indices).T
        matrix = scipy.sparse.coo_array((np.asarray(A.data, float), (rows, cols)), A.shape)
        A_bar, X_bar = jax.jit(jds.grad(loss, (0, 1)))(A, X)
        Y_bar = 2 * (matrix @ X)
        for actual, expected in [
            (X_bar, matrix.T @ Y_bar),
            (A_bar.data, (Y_bar @ X.T)[rows, cols]),
        ]:
            close(actual / abs(expected).max(), expected / abs(expected).max())

    @parameterized.parameters(itertools.product(("jacfwd", "jacrev"), repeat=2))
    @pytest.mark.slow
    def test_second_order_in_both_operands(self, outer, inner):
        args = problem(7, 2, (3, 4))
        actual, expected = (
            jax.jit(getattr(jds, outer)(getattr(jds, inner)(f, (0, 1)), (0, 1)))(*args)
            for f in (loss, dense_loss)
        )
        jax.tree.map(close, actual, expected)

    @parameterized.parameters(
        [axes] for axes in itertools.product((0, None), repeat=3) if 0 in axes
    )
    @pytest.mark.slow
    def test_vmap_inside_and_outside_grad(self, axes):
        cases = [problem(7, 2, (3, 4), seed) for seed in range(3)]
        stacks = map(np.stack, zip(*((A.data, A.indices, X) for A, X in cases), strict=True))
        args = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]

        def both(f):
            def one(data, indices, X):
                return f(SparseMatrix(data, indices, (3, 4)), X)

            outside = jax.vmap(jax.grad(one, (0, 2)), axes)
            inside = jax.grad(lambda *args: jax.vmap(one, axes)(*args).sum(), (0, 2))
            return jax.jit(lambda *args: (outside(*args), inside(*args)))(*args)

        jax.tree.map(close, both(loss), both(dense_loss))

    @pytest.mark.every_jax
    def test_dtypes(self):
        A, X = problem(7, 12, (3, 4))
        for args in [(A * (1 + 2j), X), (A, X * (2 - 1j))]:
            jax.tree.map(close, *(jax.jit(jds.grad(f, (0, 1)))(*args) for f in (loss, dense_loss)))
        for dtype in (jnp.int32, jnp.bool_, jnp.bfloat16):
            ones = SparseMatrix(jnp.ones(1024, dtype), np.zeros((1024, 2), int), (1, 1))
            y = ones @ jnp.ones(1, dtype)
            self.assertEqual((y.dtype, y.item()), (dtype, 1 if dtype == jnp.bool_ else 1024))

    def test_empty_axes(self):
        for rows, cols, k in [(0, 2, 2), (2, 0, 2), (2, 2, 0)]:
            A = SparseMatrix([1.0], [[rows, cols]], (rows, cols))
            close(A @ np.ones((cols, k)), np.zeros((rows, k)))
            close(jds.grad(loss)(A, jnp.ones((cols, k))).data, [0])

    @pytest.mark.every_jax
    def test_the_tuned_loops_under_vmap_and_grad(self):
        for k in (4, 32):
            A, X = problem(20_000, k, ordered=True)
            results = [jax.jit(jds.grad(f, (0, 1)))(A, X) for f in (loss, dense_loss)]
            mapped = jax.jit(jax.vmap(jds.grad(loss, (0, 1)), (None, 0)))(A, X[None])
            for actual in (results[0], jax.tree.map(lambda x: x[0], mapped)):
                jax.tree.map(lambda a, b: close(a / 100, b / 100, 1e-4), actual, results[1])

    @parameterized.parameters(False, True)
    def test_padding_and_extreme_values_in_a_large_product(self, ordered):
        A, _ = problem(20_000, 32, ordered=ordered)
        padding = SparseMatrix(np.full(3, np.nan, np.float32), [A.shape] * 3, A.shape)
        X = np.full((200, 32), 1e30, np.float32)
        X[:, 1], X[:, 2], X[-1, 3], X[-1, 4] = 1e-30, 0, np.inf, np.nan
        A = A.with_data(abs(A.data))
        np.testing.assert_allclose((A + padding) @ X, A.to_scipy() @ X, rtol=1e-5)

    @parameterized.parameters(8, 32, 33, 200)
    @pytest.mark.slow
    def test_scratch_memory_is_a_few_numbers_an_entry_whatever_k(self, k):
        A, X = problem(2_000_000, k)
        gradient = jds.grad(loss, (0, 1))
        for f in (gradient, lambda A, X: jds.jvp(gradient, (A, X), (A, X))):
            memory = jax.jit(f).lower(A, X).compile().memory_analysis()
            self.assertLess(memory.temp_size_in_bytes, 3 * A.data.nbytes)

    def test_a_new_pattern_causes_no_retrace(self):
        traces = []
        gradient = jax.jit(jds.grad(lambda A, X: traces.append(1) or loss(A, X)))
        for seed in range(2):
            args = problem(7, 2, (3, 4), seed)
            close(gradient(*args).data, jax.jit(jds.grad(dense_loss))(*args).data)
        self.assertLen(traces, 1)
