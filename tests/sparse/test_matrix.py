import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized
from jax.experimental import sparse
from support import DENSE, close, identical, real_matrix

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

SHAPE = (4, 5)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def awkward(batch=(), seed=0):
    """Unsorted, with duplicates, an explicit zero, and padding that holds junk."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(0, SHAPE, (*batch, 12, 2))
    indices[..., 1, :], indices[..., 5, :] = indices[..., 8, :], SHAPE
    data = rng.normal(size=(*batch, 12)).astype(np.float32)
    data[..., 2], data[..., 5] = 0, np.nan
    return SparseMatrix(data, indices, SHAPE)


def densifier(A):
    """The map from data to the dense matrix, made without the code under test."""
    hot = [np.eye(size + 1, size)[np.asarray(A.indices)[..., i]] for i, size in enumerate(SHAPE)]
    return lambda data: jnp.einsum("...e,...er,...ec->...rc", jnp.nan_to_num(data), *hot)


def dense(x):
    return x.todense() if hasattr(x, "todense") else x


def transposed(A):
    return A.T if isinstance(A, SparseMatrix) else A.mT


def either(on_sparse, on_dense):
    return lambda A: on_sparse(A) if isinstance(A, SparseMatrix) else on_dense(A)


OPERATIONS = {
    "products": lambda A: (A @ normal(5), A @ normal(5, 3), normal(4) @ A, normal(3, 4) @ A),
    "batched_operands": lambda A: (A @ normal(2, 5, 3), normal(3, 1, 2, 4) @ A),
    "transpose": lambda A: (transposed(A), transposed(A) @ normal(4)),
    "scaling": lambda A: (2 * A, A * np.float32(3), jnp.array(2.0) * A, A / 4, -A),
    "elementwise": lambda A: (A * normal(4, 5), normal(5) * A, A * normal(3, 1, 4, 1)),
    "add": lambda A: (A + A * normal(4, 5), A - 3 * A, A + A * normal(3, 1, 4, 5)),
    "sum": lambda A: [A.sum(axis) for axis in (None, 0, -1, -2, (0, -1), (-1, -2))],
    "diagonal": either(
        lambda A: [A.diagonal(k) for k in (0, 2, -1, 9)],
        lambda D: [jnp.diagonal(D, k, -2, -1) for k in (0, 2, -1, 9)],
    ),
    "same_matrix": either(
        lambda A: (A.sum_duplicates(), A.to_bcoo(), SparseMatrix.from_bcoo(A.to_bcoo())),
        lambda D: (D, D, D),
    ),
}


class OperationsTest(parameterized.TestCase):
    @parameterized.product(name=tuple(OPERATIONS), batch=((), (2,)))
    @pytest.mark.slow
    def test_value_and_gradient_against_dense(self, name, batch):
        A, op = awkward(batch), OPERATIONS[name]

        def loss(A):
            results = [dense(x) for x in op(A)]
            return sum(jnp.sum(jnp.sin(x)) for x in results), results

        g, results = jax.jit(jds.grad(loss, has_aux=True))(A)
        with jax.numpy_rank_promotion("allow"):
            oracle = jax.grad(lambda data: loss(densifier(A)(data)), has_aux=True)
            expected_g, expected = jax.jit(oracle)(A.data)
        for result, wanted in zip(results, expected, strict=True):
            close(result, wanted, 1e-4)
        close(g.data, expected_g, 1e-4)

    def test_a_jacobian_of_a_sparse_output_is_a_working_matrix(self):
        A, t = awkward(), normal(3)

        def make(t):
            return A * (t[0] * normal(4, 5) + t[2] ** 2)

        ops = (
            OPERATIONS["products"],
            lambda A: (A.T, A + A, 2 * A, A.sum(0), A.sum(1), A.diagonal()),
        )
        for op in ops:
            actual = jax.jit(
                lambda t, op=op: [*map(dense, op(jds.jacfwd(make, keep_structure=True)(t)))]
            )(t)
            expected = jax.jit(jax.jacfwd(lambda t, op=op: [*map(dense, op(make(t)))]))(t)
            for a, b in zip(actual, expected, strict=True):
                close(a, b)

    def test_sum_duplicates(self):
        A = SparseMatrix([1.0, 2, 9, 4, 0], [[1, 1], [0, 2], [2, 3], [1, 1], [0, 0]], (2, 3))
        merged = A.sum_duplicates()
        self.assertEqual(merged.indices.tolist(), [[0, 0], [0, 2], [1, 1]])
        close(merged.data, [0, 2, 5])
        self.assertEqual(jax.jit(SparseMatrix.sum_duplicates)(A).indices.tolist()[3:], [[2, 3]] * 2)
        with self.assertRaisesRegex(ValueError, "nse=3 or more"):
            A.sum_duplicates(2)

    def test_long_sums_keep_their_precision(self):
        places = np.stack([np.arange(10**6) % 2, np.zeros(10**6, int)], axis=-1)
        A = SparseMatrix(jnp.full(10**6, 0.1), places, (2, 1))
        close(jax.grad(lambda s: (A * s).sum())(1.0), 1e5)
        close(jax.grad(lambda s: (A * s).sum())(jnp.ones((2, 1))), [[5e4], [5e4]])
        close(A.sum(1), [5e4, 5e4])
        for dtype, total in [(jnp.bfloat16, 2000), (jnp.bool_, True)]:
            A = SparseMatrix(jnp.ones(2000, dtype), np.zeros((2000, 2), int), (1, 1))
            for result in (A.todense(), A.diagonal(), A.sum_duplicates().data):
                self.assertEqual((result.dtype, result.item()), (dtype, total))

    def test_pythons_sum(self):
        A = SparseMatrix.fromdense(DENSE)
        close(sum([A, A, A]).todense(), 3 * DENSE)
        close((0 - A).todense(), -DENSE)

    def test_export_with_symbolic_sizes(self):
        def loss(data, indices, X):
            return jnp.sum((SparseMatrix(data, indices, SHAPE) @ X) ** 2)

        nse, k = jax.export.symbolic_shape("nse, k")
        forms = [((nse,), "f4"), ((nse, 2), "i4"), ((5, k), "f4")]
        gradient = jax.jit(jax.grad(loss, (0, 2)))
        exported = jax.export.export(gradient)(*(jax.ShapeDtypeStruct(*form) for form in forms))
        args = awkward().data, awkward().indices, normal(5, 3)
        jax.tree.map(close, exported.call(*args), gradient(*args))

    def test_padding_is_inert_beside_inf(self):
        A = SparseMatrix([2.0, 5.0], [[0, 0], [2, 2]], (2, 2))
        x = np.array([3.0, np.inf], np.float32)

        def loss(A, x):
            return (A @ x)[0] ** 2 + (x @ A)[0] ** 2 + (A * x).sum() ** 2

        close(jax.jit(jds.grad(loss))(A, x).data, [108, 0])
        close(jax.jit(jds.grad(loss, 1))(A, x), [72, 0])
        close(jax.jit(jds.hessian(loss))(A, x).data.data, [[54, 0], [0, 0]])

    def test_nothing_builds_the_dense_matrix(self):
        n = 10**6
        A = SparseMatrix([1.0, 2.0], [[0, n - 1], [n - 1, 0]], (n, n))

        def loss(A, x):
            B = (A + A.T * x[None]).sum_duplicates()
            return jnp.sum((B @ x) ** 2) + B.diagonal().sum() + B.sum(0)[0]

        close(jax.jit(jds.hessian(loss))(A, jnp.ones(n)).data.data, np.full((2, 2), 4))

    def test_operations_keep_the_frozen_mark(self):
        A = SparseMatrix.fromdense(DENSE)
        g = jds.grad(lambda A: A.sum())(A)
        frozen = jds.freeze(A)
        self.assertEqual(jds.explain(frozen.with_data(g.data).T).trainable_size, 0)
        close(jds.jvp(lambda s: s * frozen, (2.0,), (1.0,))[1].data, A.data)


class ConversionTest(parameterized.TestCase):
    def test_fromdense(self):
        stack = np.stack([DENSE, DENSE * [1, 0, 0]])
        A = SparseMatrix.fromdense(stack)
        self.assertEqual(repr(A), "SparseMatrix(float32[2, 2, 3], nse=3)")
        self.assertEqual(A.indices[1].tolist(), [[0, 0], [2, 3], [2, 3]])
        identical(jax.vmap(lambda D: SparseMatrix.fromdense(D, nse=3))(stack), A)
        close(jax.grad(lambda D: SparseMatrix.fromdense(D).sum())(DENSE), DENSE != 0)
        self.assertEqual(A.astype(jnp.bfloat16).dtype, jnp.bfloat16)

    def test_fromdense_never_drops_an_entry(self):
        with self.assertRaisesRegex(ValueError, "nse=2.*has 3 entries"):
            SparseMatrix.fromdense(DENSE, nse=2)
        with self.assertRaisesRegex(TypeError, "Pass nse="):
            jax.jit(SparseMatrix.fromdense)(DENSE)
        self.assertTrue(np.isnan(jax.jit(lambda D: SparseMatrix.fromdense(D, 2))(DENSE).data).all())

    @parameterized.parameters((0, "f4"), (2, "i4"), (2, "?"))
    @pytest.mark.slow
    def test_too_few_slots_fail_where_nan_has_no_place(self, nse, dtype):
        self.addCleanup(
            jax.debug.callback, lambda: None
        )  # or JAX reports the failure again at exit

        def from_dense(D):
            return SparseMatrix.fromdense(D, nse).todense()

        def merged(D):
            return SparseMatrix.fromdense(D, 6).sum_duplicates(nse).todense()

        fitting = (3 - nse < DENSE).astype(dtype)
        for f in (from_dense, merged):
            close(jax.jit(jax.vmap(f))(fitting[None])[0], fitting)
            with self.assertRaisesRegex((ValueError, RuntimeError), f"nse={nse}, which is too few"):
                jax.block_until_ready(jax.jit(f)(DENSE.astype(dtype)))
        if nse:
            with self.assertRaisesRegex(NotImplementedError, "exported program cannot check"):
                jax.export.export(jax.jit(from_dense))(fitting)

    def test_fromdense_with_no_rows(self):
        A = SparseMatrix.fromdense(jnp.zeros((0, 3)), nse=2)
        self.assertEqual((A.indices.tolist(), A.todense().shape), ([[0, 3]] * 2, (0, 3)))

    def test_scipy(self):
        coo = scipy.sparse.coo_array(([1.0, 2.0, 0.0], ([1, 1, 0], [2, 2, 0])), shape=(2, 3))
        A = SparseMatrix.from_scipy(coo)
        self.assertEqual((A.data.tolist(), A.indices.tolist()), ([0, 3], [[0, 0], [1, 2]]))
        self.assertEqual(coo.nnz, 3)
        close(awkward().to_scipy().toarray(), densifier(awkward())(awkward().data))

    @parameterized.parameters(("west0479", 1910), ("young1c", 4089), ("lp_e226", 2768))
    def test_real_matrices(self, name, entries):
        matrix = real_matrix(name)
        A, x = SparseMatrix.from_scipy(matrix), normal(matrix.shape[1])
        self.assertEqual(A.nse, entries)
        self.assertLess(np.linalg.norm(A @ x - matrix @ x), 1e-6 * np.linalg.norm(matrix @ x))

    @pytest.mark.slow
    def test_from_bcoo(self):
        odd = sparse.BCOO(
            (jnp.array([1.0, 2, 3]), jnp.array([[0, -1], [1, 1], [7, 0]])), shape=(2, 3)
        )
        shared = sparse.BCOO((normal(2, 2), jnp.array([[[0, 0], [1, 2]]])), shape=(2, 2, 3))
        for matrix in (odd, shared, sparse.BCSR.fromdense(DENSE)):
            close(SparseMatrix.from_bcoo(matrix).todense(), matrix.todense())
        with self.assertRaisesRegex(ValueError, "update_layout"):
            SparseMatrix.from_bcoo(sparse.BCOO.fromdense(DENSE, n_batch=1))


class RefusalTest(parameterized.TestCase):
    @parameterized.parameters(
        ([[0.0, 1.0]], (2, 3), TypeError, "indices has dtype float"),
        ([[0, 1], [1, 1]], (2, 3), ValueError, "do not match"),
        ([[0, -1]], (2, 3), ValueError, r"indices\[0\] is \(0, -1\), which is negative"),
        ([[2, 0]], (2, 3), ValueError, r"out of range.*padding with exactly \(2, 3\)"),
        ([[2**32, 0]], (2, 3), ValueError, "out of range"),
        ([[0, 0]], (2,), ValueError, "rows, columns"),
        ([[0, 0]], (2.5, 3), ValueError, "rows, columns"),
    )
    def test_constructor(self, indices, shape, error, pattern):
        with self.assertRaisesRegex(error, pattern):
            SparseMatrix([1.0], indices, shape)

    def test_operands(self):
        A, reduced = awkward(), jds.tree.map(lambda data: data.mean(0), awkward((3,)))
        for use, error, pattern in [
            (lambda: A @ normal(4), ValueError, r"\(4, 5\) @ \(4,\)"),
            (lambda: normal(5) @ A, ValueError, r"\(5,\) @ \(4, 5\)"),
            (lambda: A @ A.T.to_bcoo(), TypeError, "from_bcoo"),
            (lambda: A / A, TypeError, r"A.with_data\(A.data / B.data\)"),
            (lambda: reduced.todense(), ValueError, "batch axes differ.*with_data"),
            (lambda: reduced @ normal(5), ValueError, "batch axes differ"),
            (lambda: A * normal(4), ValueError, "does not broadcast"),
            (lambda: normal(4, 5) - A, TypeError, "would make it dense"),
            (lambda: A + A.T, ValueError, "cannot add"),
            (lambda: awkward((2,)) + awkward((3,)), ValueError, "batch shapes"),
            (lambda: A.sum(2), ValueError, "from -2 to 1"),
            (lambda: A.with_data(normal(3)), ValueError, r"\(12,\)"),
            (lambda: awkward((2,)).to_scipy(), ValueError, "one matrix"),
        ]:
            with self.assertRaisesRegex(error, pattern):
                use()
