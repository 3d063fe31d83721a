"""Entrywise products and powers, dense indexing, `block` and `kron`, against dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized
from support import DENSE, close, poisson, real_matrix, x64
from untidy_matrices import SHAPE, dense, untidy

import jax_diffspec as jds
from jax_diffspec.sparse import (
    SparseMatrix,
    block,
    diags,
    eye,
    kron,
    sampled_product,
    softmax,
    tril,
    triu,
)

ROWS, COLS = np.array([0, -1, 2, 1, 0]), np.array([1, 3, -1, 0, 1])


def dense_kron(a, b):
    return jnp.vectorize(jnp.kron, signature="(a,b),(c,d)->(e,f)")(a, b)


def dense_block(a, b):
    a, b = jnp.broadcast_arrays(a, b)
    return jnp.block([[a, 0 * a], [b, a]])


def entrywise(A, B):
    return A * B, B * A, A * A, abs(A), A**3, abs(A) ** 0.5


def dense_entrywise(a, b):
    safe = jnp.where(a == 0, 1, a)  # at zero, some of the derivatives are not finite
    each = abs(safe), safe**3, abs(safe) ** 0.5
    return a * b, b * a, a * a, *(jnp.where(a == 0, 0, x) for x in each)


def indexed(A, B):
    return (
        *(A[..., 1, :], A[..., -2], A[..., 1, ::-2], B[..., 2, -1]),
        *(A[..., ROWS, COLS], A[..., ROWS, 1], A[..., ROWS[None], COLS[:, None]]),
    )


def reduced(A, B):
    of_lines = A.max(-1), A.min(-2, keepdims=True), A.mean(-1), A.sum(-2, keepdims=True)
    return *of_lines, A.max(), A.min(0), A.mean(0, keepdims=True), A.real.max((0, -1)), A.imag


def on_graphs(A, B):
    features = dense(A)[..., :2], dense(B).mT
    sampled = sampled_product(features[0], features[1][..., :2], A)
    scaled = diags(features[0][..., 0].reshape(-1)[:3]) @ B @ diags(jnp.arange(4.0))
    return (
        sampled,
        scaled,
        softmax(A),
        softmax(A, -2),
        A.map(lambda x: jnp.log(x**2)),
        tril(A),
        triu(A, 1),
    )


def dense_on_graphs(a, b):
    stored = a != 0
    sampled = jnp.where(stored, a[..., :2] @ b.mT[..., :2].mT, 0)
    scaled = a[..., 0].reshape(-1)[:3, None] * b * jnp.arange(4.0)[None]
    terms = jnp.where(stored, jnp.exp(a), 0)
    totals = [terms.sum(axis, keepdims=True) for axis in (-1, -2)]
    weights = [terms / jnp.where(total == 0, 1, total) for total in totals]
    mapped = jnp.where(stored, jnp.log(jnp.where(stored, a, 1) ** 2), 0)
    return sampled, scaled, *weights, mapped, jnp.tril(a), jnp.triu(a, 1)


# Each on sparse matrices, and on dense ones.
OPERATIONS = {
    "reduced": (reduced, reduced),
    "on_graphs": (on_graphs, dense_on_graphs),
    "entrywise": (entrywise, dense_entrywise),
    "indexed": (indexed, indexed),
    "assembled": (
        lambda A, B: (block([[A, None], [B, A]]), kron(A, B)),
        lambda a, b: (dense_block(a, b), dense_kron(a, b)),
    ),
}


class OperationsTest(parameterized.TestCase):
    @parameterized.product(
        ({"dtype": "float32", "batch": ()}, {"dtype": "complex64", "batch": (2,)}),
        name=list(OPERATIONS),
    )
    @pytest.mark.slow
    def test_to_second_order(self, name, dtype, batch):
        A, B = untidy(0, batch, dtype), untidy(1)
        ours, theirs = OPERATIONS[name]

        def derivatives(operation, A, B):
            def loss(a, b):
                results = [*map(dense, operation(A.with_data(a), B.with_data(b)))]
                return sum(jnp.sum(jnp.sin(x.real + 2 * x.imag)) for x in results), results

            values = A.data, B.data
            direction = tuple(jnp.cos(jnp.nan_to_num(x)) for x in values)
            return jax.jvp(jax.grad(loss, (0, 1), has_aux=True), values, direction)

        with jax.numpy_rank_promotion("allow"):
            expected = jax.jit(derivatives, static_argnums=0)(
                lambda A, B: theirs(dense(A), dense(B)), A, B
            )
        traced = jax.jit(derivatives, static_argnums=0)(ours, A, B)
        concrete = jax.jit(lambda: derivatives(ours, A, B))()
        for actual in (traced, concrete):
            jax.tree.map(lambda x, y: close(x, y, 2e-4), actual, expected)

    @parameterized.parameters(*OPERATIONS)
    @pytest.mark.slow
    def test_vmap_over_patterns(self, name):
        (ours, theirs), A, B = OPERATIONS[name], untidy(0, (2,)), untidy(1, (2,))
        dense_results = jax.jit(jax.vmap(theirs))(dense(A), dense(B))
        for actual, expected in zip(jax.jit(jax.vmap(ours))(A, B), dense_results, strict=True):
            close(dense(actual), expected)

    def test_empty_matrices(self):
        A, none = untidy(0), SparseMatrix([], [], SHAPE)

        def results(A, none, flat):
            every = none * A, A * none, abs(none), none**2, none[1], none[1, 2], A[[], []]
            return *every, flat * flat, abs(flat), flat[:, 0], kron(flat, A), kron(none, A)

        def total(A, *others):
            return sum(x.sum() for x in results(A, *others))

        shapes = [*[SHAPE] * 4, (4,), (), (0,), (0, 4), (0, 4), (0,), (0, 16), (9, 16)]
        for run in (results, jax.jit(results)):
            for result, shape in zip(run(A, none, A[:0]), shapes, strict=True):
                close(dense(result), np.zeros(shape))
        close(jax.jit(jds.grad(total))(A, none, A[:0]).data, np.zeros(A.nse))
        close(dense(block([[A[:0], None], [none, A[:, :0]]])), np.zeros(SHAPE))

    def test_a_concrete_product_has_the_common_coordinates_alone(self):
        A, B = untidy(0), untidy(1)
        found = sorted((A * B).indices.tolist())
        self.assertEqual(found, np.argwhere(dense(A) * dense(B)).tolist())

    def test_concrete_patterns_stay_so_under_jit(self):
        A = untidy(0)

        def gram(data):
            B = A.with_data(data)
            C = block([[abs(B) * B**2], [kron(eye(1), B)], [np.ones((1, 4))]])
            return (C.T @ C).todense()

        C = np.vstack([abs(dense(A)) ** 3, dense(A), np.ones((1, 4))])
        close(jax.jit(gram)(A.data), C.T @ C)

    def test_a_result_of_arithmetic_is_not_frozen(self):
        F = jds.freeze(untidy(0))
        for result in (F * F, abs(F), F**2, kron(F, F), block([[F]])):
            self.assertEqual(jds.explain(result).trainable_size, result.nse)

    @parameterized.parameters("bool", "int32", "bfloat16")
    def test_dtypes(self, dtype):
        D = jnp.asarray(DENSE, dtype)
        A = SparseMatrix.fromdense(D)
        ours = jax.jit(lambda A, i: (A * A, abs(A), A**2, A[i], A[i, 1], kron(A, A)))(A, 1)
        for x, y in zip(ours, (D * D, abs(D), D**2, D[1], D[1, 1], np.kron(D, D)), strict=True):
            x = x.todense() if isinstance(x, SparseMatrix) else x
            self.assertEqual((x.dtype, x.tolist()), (y.dtype, y.tolist()))

    def test_a_traced_exponent(self):
        A = SparseMatrix.fromdense(DENSE, nse=4)
        slope = jax.jit(jax.grad(lambda p: (A**p).sum()))
        close(slope(2.0), 4 * np.log(2) + 9 * np.log(3))
        self.assertTrue(np.isnan(slope(-1.0)))

    @parameterized.parameters("west0479", "young1c")
    @pytest.mark.slow
    def test_real_matrices(self, name):
        with x64():
            self.check_against_scipy(real_matrix(name))

    @pytest.mark.slow
    def test_a_million_rows(self):
        self.check_against_scipy(poisson(1000).astype("float32"))

    def check_against_scipy(self, M):
        A, pair = SparseMatrix.from_scipy(M), scipy.sparse.csr_array([[2.0, 0], [0, 1]])
        for ours, theirs in [
            (A * A.T, M * M.T),
            (abs(A - 2 * A.T) ** 2, abs(M - 2 * M.T) ** 2),
            (
                block([[A, A[:5].T], [A[:5], None]]),
                scipy.sparse.block_array([[M, M[:5].T], [M[:5], None]]),
            ),
            (kron(SparseMatrix.from_scipy(pair), A), scipy.sparse.kron(pair, M)),
        ]:
            self.assertLessEqual(abs(ours.to_scipy() - theirs).max(), 1e-12 * abs(theirs).max())
        rows, cols = np.random.default_rng(0).permutation(np.transpose(M.nonzero())).T
        close(A[cols, rows], M[cols, rows])
        close(A[-7], M[[-7]].toarray()[0])


class IndexingTest(parameterized.TestCase):
    @pytest.mark.every_jax
    def test_keys_are_read_as_numpy_reads_them(self):
        A, batch, mask = untidy(0), untidy(0, (2,)), np.array([True, False, True])
        for key in [
            1,
            np.int8(-1),
            (0, [1, 1]),
            (mask, 2),
            (mask, [0, 1]),
            np.ix_(mask, COLS),
            ...,
        ]:
            close(dense(A[key]), np.asarray(dense(A))[key])
        self.assertIsInstance(A[np.ix_(ROWS, COLS)], SparseMatrix)
        for key in [-1, (1, 2), (slice(None), 2), (0, 1, 2), (1, slice(1, None))]:
            close(dense(batch[key]), dense(batch)[key])

    @pytest.mark.every_jax
    def test_a_traced_index_counts_from_the_end_or_gives_nan(self):
        A, batch, places = untidy(0), untidy(0, (3,)), np.array([0, -3, 2, 3, -4], np.int8)

        def reads(A, batch, i):
            return A[i], A.T[:, i], A[i, 1], A[[i, i], COLS[:2]], batch[i, 0]

        for n, result in enumerate(jax.jit(jax.vmap(reads, (None, None, 0)))(A, batch, places)):
            close(result[:3], np.stack([reads(dense(A), dense(batch), i)[n] for i in (0, -3, 2)]))
            self.assertTrue(np.isnan(result[3:]).all())
        entries = jax.jit(lambda i: A[i, 1])(places)
        self.assertEqual(np.isnan(entries).tolist(), [False, False, False, True, True])

    def test_a_jacobian_keeps_its_trailing_axes(self):
        A = untidy(0)
        J = jds.jacfwd(lambda t: A * (t @ t), keep_structure=True)(jnp.array([1.0, 2.0]))
        close(J[1], J.todense()[1])
        close(jax.jit(lambda rows: J[rows, COLS])(ROWS), J.todense()[ROWS, COLS])
        close(block([[J], [J]]).todense(), np.vstack([J.todense()] * 2))
        for use in (abs, lambda J: J * J, lambda J: J**2, lambda J: kron(J, A)):
            with self.assertRaisesRegex(ValueError, "a Jacobian with trailing axes"):
                use(J)

    def test_a_shape_whose_coordinates_fit_no_one_integer(self):
        n = 2**31 - 2
        A = SparseMatrix([2.0, 3.0, 5.0], [[n - 1, 5], [5, n - 1], [6, n - 1]], (n, n))
        close(A[[-1, 5, 6, 5], [5, -1, -1, 5]], [2, 3, 5, 0])
        close((A * A.T).data, [6, 6])
        with self.assertRaisesRegex(ValueError, "needs 64-bit indices"):
            kron(A, eye(2))
        with x64():
            self.assertEqual(block([[A], [A]]).indices[3].tolist(), [2 * n - 1, 5])
            self.assertEqual(kron(A, eye(2)).indices[1].tolist(), [2 * n - 1, 11])


class AssemblyTest(parameterized.TestCase):
    def test_the_layout_is_scipys(self):
        A, M = SparseMatrix.fromdense(DENSE), scipy.sparse.csr_array(DENSE)
        for layout in (
            lambda x: [[x], [x]],
            lambda x: [[x, np.eye(2)]],
            lambda x: [[None, x.T], [x, None]],
            lambda x: [[None, x], [None, None]],
        ):
            close(dense(block(layout(A))), scipy.sparse.block_array(layout(M)).toarray())

    def test_a_zero_in_a_dense_block_has_its_derivative(self):
        def total(x):
            return block([[eye(2), x]]).sum() + kron(x, eye(3)).sum()

        close(jax.grad(total)(jnp.zeros((2, 1))), [[4], [4]])


A = SparseMatrix.fromdense(DENSE)


class MistakesTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: A * A.T, ValueError, r"\(2, 3\) and \(3, 2\) entry by entry"),
        (lambda: A * A.to_bcoo(), TypeError, "from_bcoo"),
        (lambda: A**0, ValueError, "p=0.*above 0"),
        (lambda: A**1j, ValueError, "one real number"),
        (lambda: A ** np.ones(3), ValueError, "one real number"),
        (lambda: A[2], IndexError, "2 is out of range for 2 rows"),
        (lambda: jax.jit(lambda A: A[:, -4])(A), IndexError, "-4 is out of range for 3 columns"),
        (lambda: A[[0, 1], [0, 3]], IndexError, "3 is out of range for 3 columns"),
        (lambda: A[0.0], IndexError, "cannot select rows by float"),
        (lambda: A[True], IndexError, "cannot select rows by bool"),
        (lambda: A[0, 0, 0], IndexError, "2 indices at most"),
        (lambda: A[None], IndexError, "no None"),
        (lambda: jax.jit(lambda m: A[m, 0])(np.ones(2, bool)), TypeError, "traced"),
        (lambda: untidy(0, (2,))[2], IndexError, "out of range for 2 matrices"),
        (lambda: untidy(0, (2,))[:, :1], IndexError, "a batch.*vmap"),
        (lambda: block([[A, A.T]]), ValueError, r"\[0\]\[0\] .*\(2, 3\).*\[0\]\[1\] .*\(3, 2\)"),
        (lambda: block([[A], [None], [A.T]]), ValueError, r"\[0\]\[0\].*\[2\]\[0\].*columns"),
        (lambda: block([[A, A], [A]]), ValueError, r"blocks\[1\] has 1"),
        (lambda: block([[untidy(0, (2,)), untidy(0, (3,))]]), ValueError, r"\[0\]\[1\].*batch"),
        (lambda: block([A, A]), TypeError, "a list of rows"),
        (lambda: block([[A, 0]]), TypeError, r"blocks\[0\]\[1\] is a int"),
        (lambda: kron(A.to_scipy(), A), TypeError, "first matrix.*from_scipy"),
        (
            lambda: kron(*[SparseMatrix.fromdense(np.ones((300, 300)))] * 2),
            ValueError,
            "8,100,000,000 entries",
        ),
    )
    def test_the_error_names_the_cause(self, run, error, message):
        with self.assertRaisesRegex(error, message):
            run()
