"""Derivatives of `eigsh`, against a dense `eigh`, differences and closed forms."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized
from eigen_problems import grid, ours, random_hermitian, random_mass, with_factors
from jax.sharding import PartitionSpec as P
from support import around_shard_map, close, mesh, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, diags, eigsh
from jax_diffspec.sparse._eigen import bordered
from jax_diffspec.sparse._solve import host

SIZE = 70  # too large for the dense path
SECOND_ORDER = {
    "forward over reverse": lambda f: jax.jacfwd(jax.jacrev(f)),
    "forward over forward": lambda f: jax.jacfwd(jax.jacfwd(f)),
    "reverse over reverse": lambda f: jax.jacrev(jax.jacrev(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
}


def lowest(A, k, M=None):
    return eigsh(A, k, M, which="SA")


def dense_lowest(A, k, M=None):
    if M is None:
        values, vectors = jnp.linalg.eigh(A.todense())
        return values[:k], vectors[:, :k]
    root = jnp.linalg.inv(jnp.linalg.cholesky(M.todense()))
    values, vectors = jnp.linalg.eigh(root @ A.todense() @ root.conj().T)
    return values[:k], root.conj().T @ vectors[:, :k]


def loss_of(pairs):
    """It reads every value and vector, and no sign or phase."""
    values, vectors = pairs
    weights = np.random.default_rng(0).normal(size=vectors.shape).astype(values.dtype)
    return (values**2).sum() + (weights * (vectors * jnp.roll(vectors, 1, 0).conj()).real).sum()


def family(is_complex):
    """Hermitian matrices `A` and `M` as a function of two numbers."""
    A = ours(random_hermitian(SIZE, 0, is_complex))
    M = ours(random_mass(SIZE, 1, is_complex))
    dA = ours(random_hermitian(SIZE, 2, is_complex))
    dM = ours(random_hermitian(SIZE, 3, is_complex))
    return lambda t: (A + dA * (t[0] + t[1] ** 2), M + dM * (t[1] / 10))


def on_square(t):
    """At `t = 0`, the second and third values are equal."""
    bumps = np.random.default_rng(0).normal(size=(81, 2))
    return ours(grid(9, 9)) + diags(bumps @ t)


def differences(function, t, step=1e-5):
    columns = [(function(t + d) - function(t - d)) / (2 * step) for d in step * np.eye(len(t))]
    return np.stack(columns, axis=-1)


@pytest.mark.parametrize("size", [11, 65, 99, 201])
@pytest.mark.slow
def test_the_zero_mode_of_a_chain_with_a_zero_diagonal(size):
    """The edge state has the density `1 - t**2` on its first site, and no potential moves that."""
    potential = np.random.default_rng(0).random(size)

    def density(t):
        hops = jnp.where(np.arange(size - 1) % 2, 1.0, t[0])
        chain = diags(hops, 1) + diags(hops, -1) + diags(t[1] * potential)
        return eigsh(chain, 1, sigma=0.0)[1][0, 0] ** 2

    with x64():
        slopes = jax.jit(lambda t: [jax.jacfwd(density)(t), jax.grad(density)(t)])
        np.testing.assert_allclose(slopes(jnp.array([0.1, 0.0])), [[-0.2, 0]] * 2, atol=1e-7)


@pytest.mark.every_jax
@pytest.mark.slow
def test_a_hessian_through_a_scan():
    def final(pairs_of, t):
        def step(t, _):
            A, M = ours(random_hermitian(6, 0)), ours(random_mass(6, 1))
            pairs = pairs_of(A + diags(t * jnp.arange(6.0)), 1, M * (1 + t**2))
            return t + loss_of(pairs) / 50, None

        return jax.lax.scan(step, t, length=2)[0]

    def hessian(pairs_of):
        return jax.jit(jax.hessian(lambda t: final(pairs_of, t)))(0.1)

    with x64():
        np.testing.assert_allclose(hessian(lowest), hessian(dense_lowest), 1e-8)


class DerivativesTest(parameterized.TestCase):
    def setUp(self):
        self.enterContext(x64())

    @parameterized.parameters((False, False), (True, True))
    @pytest.mark.slow
    def test_gradient_at_each_stored_entry(self, is_complex, has_mass):
        A = ours(random_hermitian(SIZE, 0, is_complex))
        M = ours(random_mass(SIZE, 1, is_complex)) if has_mass else None
        # Duplicates that differ between the triangles, and padding that holds NaN.
        share = np.random.default_rng(0).uniform(size=A.nse)
        data = np.concatenate([A.data * share, A.data * (1 - share), [np.nan]])
        A = SparseMatrix(data, np.concatenate([A.indices, A.indices, [A.shape]]), A.shape)

        def gradient(method):
            return jax.jit(jds.grad(lambda AM: loss_of(method(AM[0], 3, AM[1]))))((A, M))

        for actual, expected in zip(gradient(lowest), gradient(dense_lowest), strict=True):
            if expected is not None:
                close(actual.data, expected.data, 1e-9)

    @parameterized.parameters(False, True)
    def test_signs_and_phases_follow_differences(self, is_complex):
        matrices = family(is_complex)

        @jax.jit
        def flat(t):
            A, M = matrices(t)
            values, vectors = eigsh(A, 2, M, sigma=0.1)
            return jnp.concatenate([values, vectors.real.ravel(), vectors.imag.ravel()])

        t = np.zeros(2)
        close(jax.jit(jax.jacfwd(flat))(t), differences(flat, t, 1e-6), 1e-5)

    @parameterized.parameters(*SECOND_ORDER)
    @pytest.mark.slow
    def test_hessian(self, mode):
        matrices = family(is_complex=True)

        def loss(method):
            return lambda t: loss_of(method(matrices(t)[0], 3, matrices(t)[1]))

        t = np.zeros(2)
        expected = differences(jax.jit(jax.grad(loss(dense_lowest))), t, 1e-6)
        close(jax.jit(SECOND_ORDER[mode](loss(lowest)))(t), expected, 1e-6)

    @pytest.mark.slow
    def test_hessians_of_a_batch(self):
        matrices = family(False)
        batch = np.array([[0.0, 0], [0.1, 0.2]])

        def hessians(method):
            def loss(t):
                A, M = matrices(t)
                return loss_of(method(A, 2, M))

            return jax.jit(jax.vmap(jax.hessian(loss)))(batch)

        close(hessians(lowest), hessians(dense_lowest), 1e-7)

    @pytest.mark.slow
    def test_single_precision(self):
        A = ours(random_hermitian(SIZE, 0))
        gradient = jax.jit(jds.grad(lambda A: loss_of(lowest(A, 2))))
        single = gradient(A.astype(np.float32)).data
        self.assertEqual(single.dtype, np.float32)
        close(single, jds.grad(lambda A: loss_of(dense_lowest(A, 2)))(A).data, 1e-4)

    @parameterized.parameters((np.float64, 1e-9, 1e-4), (np.float32, 1e-4, 1e-2))
    def test_a_loss_on_a_span_near_a_double_value(self, dtype, split, tol):
        weights, potential = np.random.default_rng(0).normal(size=(2, 81))
        potential = (split * potential).astype(dtype)
        A = grid(9, 9).astype(dtype)

        # Only the terms between the span and its complement remain in the exact gradient.
        values, vectors = np.linalg.eigh(A.toarray().astype(float) + np.diag(potential))
        inside, outside = vectors[:, :3], vectors[:, 3:]
        parts = outside.T @ (weights[:, None] * inside) / (values[None, :3] - values[3:, None])
        exact = 2 * (outside @ parts * inside).sum(axis=1)

        @jax.jit
        @jax.grad
        def gradient(potential):
            return (lowest(ours(A) + diags(potential), 3)[1] ** 2).sum(axis=1) @ weights

        close(gradient(potential) / abs(exact).max(), exact / abs(exact).max(), tol)
        with with_factors():
            close(gradient(potential) / abs(exact).max(), exact / abs(exact).max(), tol)

    def test_a_shift_that_is_exactly_singular(self):
        """The vector of `diag(0, 1, ...) + t * coupling` leans to its neighbour by `-t`."""
        self.enterContext(with_factors())
        A = ours(scipy.sparse.diags_array(np.arange(float(SIZE))))
        coupling = SparseMatrix([1.0, 1.0], [[0, 1], [1, 0]], A.shape)
        slope = jax.jit(jax.jacfwd(lambda t: lowest(A + coupling * t, 1)[1][:, 0]))(0.0)
        close(slope, -np.eye(SIZE)[1], 1e-12)

    def test_only_a_vector_that_is_read_takes_a_solve(self):
        A = ours(grid(9, 8))
        honest = bordered.Systems.solve
        with mock.patch.object(
            bordered.Systems, "solve", autospec=True, side_effect=honest
        ) as solve:
            jax.block_until_ready(jds.grad(lambda A: lowest(A, 3)[0].sum())(A))
            jax.block_until_ready(jax.jit(jax.jacfwd(lambda s: lowest(A * s, 3)[0]))(1.0))
            self.assertEqual(solve.call_count, 0)
            jax.block_until_ready(jds.grad(lambda A: lowest(A, 3)[1][0, 1])(A))
            self.assertEqual(solve.call_count, 1)

    def test_repeated_values_to_first_order(self):
        def losses(method, t):
            values, vectors = method(on_square(t), 3)
            return jnp.stack([values[1] + values[2], loss_of((values[:1], vectors[:, :1]))])

        t = np.zeros(2)
        expected = differences(jax.jit(lambda t: losses(dense_lowest, t)), t)
        for jacobian in (jax.jacfwd, jax.jacrev):
            close(jax.jit(jacobian(lambda t: losses(lowest, t)))(t), expected, 1e-6)

    @parameterized.parameters(jax.jacfwd, jax.jacrev)
    def test_a_repeated_vector_has_no_derivative_though_its_twin_is_cut_off(self, jacobian):
        def entries(t):
            vectors = lowest(on_square(t), 2)[1]
            return vectors[3] - vectors[20]

        simple, repeated = jax.jit(jacobian(entries))(np.zeros(2))
        self.assertTrue(np.isfinite(simple).all())
        self.assertTrue(np.isnan(repeated).all())

    @parameterized.parameters(*SECOND_ORDER)
    @pytest.mark.slow
    def test_repeated_values_to_second_order(self, mode):
        def simple(method, t):
            values, vectors = method(on_square(t), 3)
            return loss_of((values[:1], vectors[:, :1]))

        t = np.zeros(2)
        hessian = SECOND_ORDER[mode]
        slope = jax.jit(lambda t: simple(dense_lowest, t))
        expected = differences(lambda t: differences(slope, t, 1e-4), t, 1e-4)
        close(jax.jit(hessian(lambda t: simple(lowest, t)))(t), expected, 1e-4)
        self.assertTrue(
            np.isnan(jax.jit(hessian(lambda t: lowest(on_square(t), 2)[0][1]))(t)).all()
        )

    def test_the_route_for_accelerators(self):
        A = ours(random_hermitian(11, 0, is_complex=True))  # no other test has compiled this size
        with mock.patch.object(host, "_in_place", wraps=host._on_copies) as route:
            actual = jax.jit(jax.jacrev(lambda s: abs(lowest(A + diags(s), 2)[1][0])))(np.ones(11))
        self.assertTrue(route.called)
        expected = jax.jacrev(lambda s: abs(dense_lowest(A + diags(s), 2)[1][0]))
        close(actual, jax.jit(expected)(np.ones(11)), 1e-9)

    def test_a_failure_has_a_gradient_of_nan(self):
        A = ours(grid(9, 8))
        gradient = jax.jit(jds.grad(lambda A: loss_of(lowest(A, 2))))
        self.assertTrue(np.isnan(gradient(A.with_data(A.data.at[1].add(1))).data).all())

    @pytest.mark.slow
    def test_shard_map(self):
        A = ours(grid(9, 8))
        scales = np.arange(1.0, 5)

        def local(A, scale):
            return loss_of(lowest(A * scale[0], 2))[None]

        sharded = jax.shard_map(local, mesh=mesh(), in_specs=(P(), P("d")), out_specs=P("d"))
        with around_shard_map():
            actual = jax.jit(jds.grad(lambda A: sharded(A, scales).sum()))(A)
        expected = jds.grad(lambda A: sum(loss_of(dense_lowest(A * s, 2)) for s in scales))(A)
        close(actual.data, expected.data, 1e-8)
