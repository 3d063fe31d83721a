import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import close, real_matrix, x64

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix, diags, eye

INDICES = [[0, 1], [3, 0], [0, 1], [2, 2], [4, 3], [3, 2]]  # a duplicate, and padding
A = SparseMatrix([1.0, 2, 3, 0, 9, 5], INDICES, (4, 3))
KEYS = [
    np.s_[1:],
    np.s_[::-2, :2],
    np.s_[:, [2, -3]],
    np.s_[np.array([True, False, False, True])],
    np.s_[np.array([3, 0], np.uint8), 1:],
    np.s_[:, []],
    np.s_[3:1],
]
OPERATIONS = {
    "T": lambda A: A.T,
    "sum": lambda A: A + A - A,
    "scaled": lambda A: -(A * jnp.ones((2, 1, 1))).sum(0) / 2,
    "merged": lambda A: A.sum_duplicates(),
    "product": lambda A: A.T.conj() @ A + eye(3),
    "selected": lambda A: A[[0, 0, 3]][:, 1:],
    "diags": lambda A: diags(A.data, -1),
    "bcoo": lambda A: SparseMatrix.from_bcoo(A.to_bcoo()),
    "fromdense": lambda A: SparseMatrix.fromdense(np.eye(2)) * A.data[0],
}


class AssemblyTest(parameterized.TestCase):
    @parameterized.parameters(*range(len(KEYS)))
    @pytest.mark.slow
    def test_selecting_is_that_of_the_dense_matrix(self, number):
        key = KEYS[number]

        def loss(dense):
            return jnp.sum(dense**2 * jnp.arange(dense.size).reshape(dense.shape))

        def both(select):
            return select(A), jds.grad(lambda A: loss(select(A)))(A).data

        expected = both(lambda A: A.todense()[key])
        for compile in (lambda f: f, jax.jit):
            jax.tree.map(close, both(compile(lambda A: A[key].todense())), expected)

    def test_a_selection_stores_only_its_entries(self):
        self.assertEqual(A[[3, 3, 1]].nse, 4)
        close(A[[3, 3, 1]].todense(), np.asarray(A.todense())[[3, 3, 1]])
        matrix, free = real_matrix("494_bus"), np.arange(494) % 3 > 0
        with x64():
            reduced = SparseMatrix.from_scipy(matrix)[free][:, free]
        self.assertEqual(reduced.nse, matrix[free][:, free].nnz)
        self.assertEqual(abs(reduced.to_scipy() - matrix[free][:, free]).max(), 0)

    @parameterized.parameters(
        (lambda: A[[0, 1], [0, 1, 2]], IndexError, r"A\[rows\]\[:, cols\]"),
        (lambda: A[:, [3]], IndexError, "3 is out of range for 3 columns"),
        (lambda: A[np.ones(3, bool)], IndexError, "a mask of 4 bools"),
        (lambda: (A * jnp.ones((2, 1, 1)))[:1], IndexError, "a batch"),
        (lambda: jax.jit(lambda i: A[i])(jnp.arange(2)), TypeError, "rows to select are traced"),
        (lambda: jax.jit(lambda A: A[[0, 0]])(A), TypeError, "an index is repeated"),
        (lambda: list(A), TypeError, "not iterable"),
        (lambda: diags(jnp.eye(2)), ValueError, "one vector"),
        (lambda: eye(-1), ValueError, "not negative"),
    )
    def test_mistakes(self, run, error, pattern):
        with self.assertRaisesRegex(error, pattern):
            run()

    def test_diagonals_and_conjugates(self):
        values = jnp.array([1 + 2j, 0, 3])
        for offset in (0, 2, -1):
            close(diags(values, offset).conj().todense(), np.diag(values.conj(), offset))
        close(jax.grad(lambda x: diags(x).sum())(jnp.zeros(2)), [1, 1])
        close(eye(3).todense(), np.eye(3))
        self.assertEqual((eye(0).shape, eye(2, int).dtype), ((0, 0), jnp.int32))

    @pytest.mark.every_jax
    @parameterized.parameters(*OPERATIONS)
    @pytest.mark.slow
    def test_a_concrete_pattern_stays_concrete_under_jit(self, name):
        def run(data):
            result = OPERATIONS[name](A.with_data(data))
            self.assertNotIsInstance(result.indices, jax.core.Tracer)
            return result.todense()

        close(jax.jit(run)(A.data), run(A.data))

    def test_sum_duplicates_keeps_nse_under_jit(self):
        merged = jax.jit(lambda data: A.with_data(data).sum_duplicates())(A.data)
        self.assertEqual((merged.nse, A.sum_duplicates().nse), (6, 4))
