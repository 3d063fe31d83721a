import chex
import diffrax
import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import DENSE, Frozen, close, identical, lenient, neighbour

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

X = np.array([1.0, -2.0], np.float32)


def step(loss, params):
    optimizer = jds.wrap_optimizer(optax.sgd(0.1))
    updates, _ = optimizer.update(jds.grad(loss)(params), optimizer.init(params), params)
    return jds.apply_updates(params, updates)


class NeighboursTest(parameterized.TestCase):
    def test_equinox(self):
        def loss(model):
            return model(X).sum()

        model = eqx.nn.MLP(2, 1, 3, 1, activation=jnp.tanh, key=jax.random.key(0))
        g = eqx.filter_jit(eqx.filter_grad(loss))(model)
        expected = eqx.apply_updates(model, jax.tree.map(lambda x: -0.1 * x, g))
        self.assertTrue(eqx.tree_equal(eqx.filter_jit(step)(loss, model), expected, atol=1e-6))

    @parameterized.product(decorate=(flax.struct.dataclass, chex.dataclass), declared=(False, True))
    def test_dataclasses(self, decorate, declared):
        @decorate
        class State:
            w: jax.Array
            rate: jax.Array
            count: jax.Array

        if declared:
            jds.register(State, tangent="w")
        state = State(w=X, rate=jnp.float32(2), count=jnp.int32(16777217))
        moved = jax.jit(lambda s: step(lambda s: s.rate * s.w.sum(), s))(state)
        close(moved.w, X - 0.2)
        close(moved.rate, 2.0 if declared else 2.1)
        identical(moved.count, state.count)

    def test_nnx_state(self):
        nnx = neighbour("flax.nnx")
        with lenient():
            rngs = nnx.Rngs(0)
            model = nnx.Sequential(nnx.Linear(2, 1, rngs=rngs), nnx.Dropout(0.0, rngs=rngs))
            graph, state = nnx.split(model)
            moved = nnx.merge(graph, step(lambda state: nnx.merge(graph, state)(X).sum(), state))
        close(moved.layers[0].kernel[...], model.layers[0].kernel[...] - 0.1 * X[:, None])
        identical(nnx.state(moved, nnx.RngState), nnx.state(model, nnx.RngState))

    @pytest.mark.slow
    def test_diffrax(self):
        def final(box):
            term = diffrax.ODETerm(lambda t, y, box: -box.w * box.c * y)
            return diffrax.diffeqsolve(
                term, diffrax.Heun(), 0, 1, 0.01, 1.0, box, max_steps=128
            ).ys[0]

        with lenient():
            moved = jax.jit(lambda box: step(final, box))(Frozen(0.5, 1, 2.0))
        close(moved.w, 0.5 + 0.2 * np.exp(-1), 1e-4)
        self.assertEqual((moved.index, moved.c), (1, 2.0))

    def test_lineax(self):
        def through_lineax(A):
            operator = lineax.FunctionLinearOperator(lambda x: A @ x, jax.eval_shape(lambda: X))
            return lineax.linear_solve(operator, X, lineax.LU()).value.sum()

        def through_dense(A):
            return jnp.linalg.solve(A.todense(), X).sum()

        A = SparseMatrix.fromdense(DENSE[:, [2, 1]] + np.eye(2, k=1))
        with lenient():
            moved, expected = (
                jax.jit(step, static_argnums=0)(f, A) for f in (through_lineax, through_dense)
            )
        close(moved.data, expected.data)
        identical(moved.indices, A.indices)
