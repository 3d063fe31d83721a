import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl.testing import parameterized
from jax.experimental.sparse import BCOO
from support import DENSE, close, leaves_close, operations, sparse_loss

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

SGD = jds.wrap_optimizer(optax.sgd(0.1))
USES = {
    "map": lambda a, b: jds.tree.map(jnp.add, a, b),
    "vdot": jds.tree.vdot,
    "apply_updates": jds.apply_updates,
    "optimizer": lambda a, b: SGD.update(b, SGD.init(a), a),
    "jvp": lambda a, b: jds.jvp(lambda a: jax.tree.leaves(a)[0].sum(), (a,), (b,))[1],
    "vjp": lambda a, b: jds.vjp(lambda a: a, a)[1](b),
}


class PairingTest(parameterized.TestCase):
    @parameterized.product(cls=[SparseMatrix, BCOO], use=list(USES))
    def test_another_pattern_is_refused(self, cls, use):
        U = cls.fromdense(jnp.array([[1.0, 2], [3, 4]]))
        for other in (U.T, jds.zero_tangent(U.T, keep_structure=True)):
            with self.assertRaisesRegex(ValueError, "'U.indices' differs.*one pattern"):
                USES[use]({"U": U}, {"U": other})

    @parameterized.product(cls=[SparseMatrix, BCOO], scale=[0.5, -1.0, 0.0])
    def test_indices_that_a_rate_has_spoilt_are_not_read(self, cls, scale):
        A = cls.fromdense(DENSE)
        g = jds.grad(sparse_loss, keep_structure=True)(A)
        scaled = jax.tree.map(lambda x: scale * x, g)
        close(jds.apply_updates(A, scaled).data, A.data + scale * g.data)
        close(jds.tree.vdot(scaled, g), scale * g.data @ g.data)
        close(jds.tree.map(jnp.add, g, scaled).data, (1 + scale) * g.data)

    def test_indices_that_are_a_multiple_of_each_other(self):
        A, B = (SparseMatrix(np.ones(2), [[0, 0], [i, i]], (3, 3)) for i in (1, 2))
        with self.assertRaisesRegex(ValueError, "one pattern"):
            jds.tree.vdot(A, B)

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_padding_is_no_entry(self, compile):
        A = SparseMatrix([3.0, np.nan, 4.0], [[0, 0], [2, 2], [1, 0]], (2, 2))
        close([compile(jds.tree.norm)(A), compile(jds.tree.vdot)(A, A)], [5, 25])

    @parameterized.product(cls=[SparseMatrix, BCOO], use=list(USES))
    def test_another_traced_pattern_gives_nan(self, cls, use):
        U = cls.fromdense(jnp.array([[1.0, 2], [3, 4]]))
        compiled = jax.jit(USES[use])
        self.assertTrue(np.isnan(jax.tree.leaves(compiled(U, U.T))[0]).all())
        leaves_close(compiled(U, jax.tree.map(jnp.copy, U)), USES[use](U, U))

    def test_a_stack_of_traced_indices_is_compared_with_each(self):
        A, B = (SparseMatrix(np.ones(2), [[0, 0], [i, i]], (3, 3)) for i in (1, 2))

        def total(*matrices):
            stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *matrices)
            return jax.jit(lambda a, b: jds.tree.map(lambda x, y: x + y.sum(0), a, b))(
                A, stack
            ).data

        close(total(A, A), [3, 3])
        self.assertTrue(np.isnan(total(A, B)).all())

    def test_an_update_with_no_indices_adds_no_operation(self):
        A = SparseMatrix.fromdense(DENSE)
        by_hand = operations(jnp.add, A.data, A.data)
        self.assertEqual(operations(jds.apply_updates, A, jds.zero_tangent(A)), by_hand)
