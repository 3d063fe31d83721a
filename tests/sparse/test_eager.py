"""What NumPy and SciPy do when nothing is traced, against the traced path."""

import sys
import tracemalloc
import unittest

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized
from jax.experimental import sparse
from support import close, compilations, python

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, block, diags, eye, kron

ROWS = np.array([3, 0, -1, 0])


def untidy(seed, dtype="float32"):
    """Unsorted, with duplicates, stored zeros, sums that cancel, and padding that holds junk."""
    random, nse = np.random.default_rng(seed), 14 + seed
    indices, data = random.integers(0, 5, (nse, 2)), random.integers(-2, 3, nse)
    indices[2], data[2] = 5, 9
    return SparseMatrix(data.astype(jnp.dtype(dtype)), indices, (5, 5))


def everything(A, B):
    x = np.arange(10).reshape(5, 2).astype(A.dtype)
    results = [A * B, A + B, A @ B, abs(A), A**2, A.T, A * 2, A / 2, A * x[:, :1], A @ x, x.T @ A]
    results += [A[ROWS], A[:, ROWS], A[1:], A[::-2, 1:3], A[4:2], A[2], A[::-2, 1], A[1, 2]]
    results += [A[ROWS, ROWS[::-1]], A.sum(), A.sum(0), A.sum(1), A.diagonal(-1), A.todense()]
    return [*results, A.sum_duplicates(nse=30), kron(A, B), block([[A, None], [B, A]])]


class EagerTest(parameterized.TestCase):
    @parameterized.parameters("float32", "bfloat16", "complex64", "int8", "bool")
    @pytest.mark.slow
    def test_has_the_entries_of_the_traced_path(self, dtype):
        A, B = untidy(0, dtype), untidy(1, dtype)
        traced = jax.jit(lambda a, b: everything(A._with(data=a), B._with(data=b)))(A.data, B.data)
        for n, (ours, theirs) in enumerate(zip(everything(A, B), traced, strict=True)):
            if n in (3, 4):  # under `jit`, these keep the slots of the duplicates as padding
                theirs = jax.tree.map(lambda x, nse=ours.nse: x[:nse], theirs)
            for x, y in zip(*map(jax.tree.leaves, (ours, theirs)), strict=True):
                self.assertEqual((n, x.dtype, x.shape), (n, y.dtype, y.shape))
                np.testing.assert_array_equal(x, y, str(n))

    @pytest.mark.every_jax
    def test_a_new_pattern_compiles_nothing(self):
        def run(seed):
            A, B = untidy(seed), untidy(seed + 1)
            dense = np.tri(5, k=seed - 4, dtype="float32")
            made = SparseMatrix.fromdense(dense), SparseMatrix.from_scipy(A.to_scipy()), eye(seed)
            return everything(A, B), A - B, A.with_data(np.ones(A.nse)), made

        run(2)
        self.assertEqual(compilations(run, 4), 0)

    def test_long_sums_keep_their_digits(self):
        count = 1_000_000
        A = SparseMatrix(np.full(count, 0.1), np.zeros((count, 2), int), (2, 2))
        row = SparseMatrix(A.data, np.arange(count)[:, None] * np.array([[0, 1]]), (1, count))
        sums = A.sum(), A[0, 0], A.todense()[0, 0], abs(A).data[0], 10 * (row @ row.T).data[0]
        close(sums, [count / 10] * 5)

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_memory_follows_the_entries(self, compile):
        A = SparseMatrix([5.0, 7.0], [[3, 3], [5, 2]], (2 * 10**9,) * 2)

        def parts(A):
            return A[1:], A[::-1, 2:], A[5, 2:5], A[[3, 10**9]], A[[3, 5], [3, 3]], A * A, abs(A)

        tracemalloc.start()
        self.addCleanup(tracemalloc.stop)
        tail, turned, row, _, values, squares, _ = compile(parts)(A)
        self.assertLess(tracemalloc.get_traced_memory()[1], 50e6)
        self.assertEqual(tail.indices.tolist(), [[2, 3], [4, 2]])
        self.assertEqual(turned.indices.tolist(), [[2 * 10**9 - 4, 1], [2 * 10**9 - 6, 0]])
        close([*row, *values, *squares.data], [7, 0, 0, 5, 0, 25, 49])

    def test_a_batch_counts_in_the_size_check(self):
        A = eye(2000)
        batch = jax.tree.map(lambda x: jnp.broadcast_to(x, (3000, *x.shape)), A)
        with self.assertRaisesRegex(ValueError, "kron gives 12,000,000,000 entries"):
            kron(batch, A)
        column = SparseMatrix.fromdense(np.ones((2000, 1), "float32"))
        batch = jax.tree.map(lambda x: jnp.broadcast_to(x, (30_000, *x.shape)), column[:200])
        with self.assertRaisesRegex(ValueError, "needs 12,000,000,000 scalar products"):
            batch @ column.T

    @pytest.mark.slow
    @unittest.skipUnless(sys.platform == "linux", "it limits the address space")
    def test_a_limit_on_the_address_space_counts(self):
        script = """
import resource, numpy as np
from jax_diffspec.sparse import SparseMatrix, kron
A = SparseMatrix.fromdense(np.ones((10_000, 1), "float32"))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, -1))
for product in (kron, SparseMatrix.__matmul__):
    try:
        product(A, A.T)
    except ValueError as error:
        print("fit here" in str(error), product(A[:100], A.T).nse)
"""
        self.assertEqual(python("-c", script).stdout, "True 1000000\n" * 2)


class InputTest(parameterized.TestCase):
    def test_the_callers_arrays_may_change_later(self):
        room = np.zeros(96, np.int32)
        aligned = room[-room.ctypes.data % 64 // 4 :]  # JAX reads such memory in place
        at, values = aligned[:32].reshape(16, 2), aligned[32:48].view("float32")
        A = SparseMatrix(values, at, (2, 2))
        made = jax.block_until_ready([A, A.with_data(values), diags(values).data])
        at[:], values[:] = 1, 1
        self.assertFalse(any(x.any() for x in jax.tree.leaves(made)))

    def test_integers_that_do_not_fit_are_refused(self):
        large = np.array([[3_000_000_000]])
        for make, given in [
            (SparseMatrix.from_scipy, scipy.sparse.csr_array(large)),
            (SparseMatrix.fromdense, large),
            (eye(1).with_data, -large[0]),
        ]:
            with self.assertRaisesRegex(OverflowError, "3000000000.*int32.*astype"):
                make(given)

    def test_stored_zeros_on_a_diagonal(self):
        matrix = scipy.sparse.diags_array([[1.0, 0, 2], [0, 3.0]], offsets=[0, -1], shape=(3, 4))
        A = SparseMatrix.from_scipy(matrix)
        self.assertEqual(A.indices.tolist(), [[0, 0], [1, 0], [1, 1], [2, 1], [2, 2]])
        close(A.todense(), matrix.toarray())

    def test_a_traced_unsigned_index_does_not_wrap(self):
        A, last = eye(2), jnp.uint32(2**32 - 1)
        self.assertTrue(np.isnan(jax.jit(lambda i: (A[i, 1], A[i][1]))(last)).all())
        close(jax.jit(lambda i: eye(300)[i, 200])(jnp.uint8(200)), 1)
        padded = sparse.BCOO((jnp.ones(1), jnp.full((1, 2), last)), shape=(2, 2))
        close(SparseMatrix.from_bcoo(padded).todense(), np.zeros((2, 2)))

    @parameterized.product(
        cls=[sparse.COO, sparse.CSR, sparse.CSC, sparse.BCOO, sparse.BCSR], corner=[0.0, 5.0]
    )
    @pytest.mark.slow
    def test_padding_in_jaxs_formats_has_no_derivative(self, cls, corner):
        dense = jnp.array([[corner, 1], [2, 0]])
        A, stored = cls.fromdense(dense, nse=5), dense != 0
        losses = [lambda A: A.todense().sum(), lambda A: (A @ jnp.ones(2)).sum()]
        for loss in losses[: 1 if cls is sparse.CSC else 2]:  # JAX's rule for CSC @ v is wrong
            for gradient in (jds.grad(loss), jax.jit(jds.grad(loss))):
                close(jds.tree.norm(gradient(A)) ** 2, stored.sum())
                close(jds.apply_updates(A, gradient(A)).todense(), dense + stored)
