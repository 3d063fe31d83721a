"""A `Rows` in other code: the dense gradient's result, or an error."""

import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from jax.flatten_util import ravel_pytree
from support import leaves_close

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

RNG = np.random.default_rng(0)
TABLE = RNG.normal(size=(6, 2)).astype("f")


def pair(ids):
    """A tree with a `Rows`, and its dense twin."""
    values, dense = RNG.normal(size=(len(ids), 2)).astype("f"), np.zeros((6, 2), "f")
    np.add.at(dense, ids, values)
    return {"t": jds.Rows(ids, values, (6, 2)), "w": 2.0}, {"t": jnp.asarray(dense), "w": 2.0}


def densely(tree):
    def is_rows(node):
        return isinstance(node, jds.Rows)

    return jax.tree.map(lambda x: x.todense() if is_rows(x) else x, tree, is_leaf=is_rows)


def params():
    return {"t": jnp.asarray(TABLE), "w": 1.0}


class RowsTest(parameterized.TestCase):
    def setUp(self):
        (self.a, self.dense_a), (self.b, self.dense_b) = pair([4, 1, 4, -1]), pair([0, 1, 5, 5])

    @parameterized.parameters(
        lambda a, b: 0.5 * a["t"] - b["t"] / 4,
        lambda a, b: np.float32(2) * a["t"] + jnp.ones(()) * -b["t"],
        lambda a, b: sum([a["t"], b["t"], a["t"]]),
        lambda a, b: (TABLE + a["t"], jnp.asarray(TABLE) - b["t"], a["t"] - TABLE),
        lambda a, b: jax.tree.map(lambda p, g: p - 0.1 * g, params(), a),
        lambda a, b: (optax.apply_updates(params(), a), jds.apply_updates(params(), a)),
        lambda a, b: jds.tree.norm(a),
        lambda a, b: [jds.tree.vdot(*x) for x in [(a, b), (a, params()), (params(), b)]],
        lambda a, b: jds.tree.map(operator.add, a, b),
        lambda a, b: jds.tree.map(operator.add, jds.zero_tangent(params()), b),
        lambda a, b: jax.tree.map(jnp.zeros_like, a),
        lambda a, b: jax.tree.map(lambda x, y: jnp.where(False, x, y), a, b),
        lambda a, b: jds.grad(lambda x: (x, jds.tree.map(lambda g: x * g, a)), has_aux=True)(3.0),
        lambda a, b: jax.grad(lambda x: x * jds.tree.norm(jds.stop_gradient(x * a["t"])))(3.0),
    )
    @pytest.mark.slow
    def test_the_dense_result(self, use):
        expected = use(self.dense_a, self.dense_b)
        for run in (use, jax.jit(use)):
            leaves_close(densely(run(self.a, self.b)), expected)

    @parameterized.parameters(
        lambda a, b: ravel_pytree(a),
        lambda a, b: jds.ravel(a),
        lambda a, b: jax.tree.map(jnp.add, a, b),
        lambda a, b: jax.tree.map(lambda g: g * 0.5, a),
        lambda a, b: jax.tree.map(jnp.mean, a),
        lambda a, b: jds.tree.map(jnp.square, a),
        lambda a, b: optax.sgd(0.1).update(a, optax.sgd(0.1).init(params())),
        lambda a, b: (
            jax.vmap(lambda _: jax.lax.all_gather(a, "i"), axis_name="i")(TABLE)["t"] + TABLE
        ),
        lambda a, b: a["t"] * b["t"],
        lambda a, b: a["t"] * TABLE,
        lambda a, b: a["t"] + 1.0,
        lambda a, b: np.asarray(a["t"]),
        lambda a, b: jds.Rows([0.5], TABLE[:1], (6, 2)),
    )
    def test_an_error_that_names_it(self, use):
        with self.assertRaisesRegex((TypeError, ValueError), "Rows"):
            use(self.a, self.b)

    def test_optaxs_norm_fails(self):
        with self.assertRaises((NotImplementedError, TypeError, ValueError)):
            optax.tree.norm(self.a)

    def test_a_pickle(self):
        leaves_close(densely(pickle.loads(pickle.dumps(self.a))), self.dense_a)


@pytest.mark.parametrize("use", [len, bool, list, lambda r: r != 0, lambda r: r == TABLE])
def test_pythons_defaults_are_errors(use):
    rows = jds.Rows([2], jnp.ones((1, 2)), (6, 2))
    with pytest.raises(TypeError, match="Rows"):
        use(rows)
    assert rows not in (None, jds.NoTangent)
