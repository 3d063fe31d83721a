import copy
import operator
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import DENSE, Frozen, close, identical, sample

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax


def step(params, grads):
    return jax.tree.map(lambda p, g: p + -0.1 * g, params, grads)


class NoTangentTest(parameterized.TestCase):
    def test_absorbs(self):
        for p in (1, 2.0, True, "text", np.ones(2), np.float32(1), jnp.ones(2), jax.random.key(0)):
            self.assertIs(p + NoTangent, p)
            self.assertIs(p - NoTangent, p)
            for combine in (operator.add, operator.sub):
                with self.assertRaisesRegex(TypeError, "decay.*frozen.*tree.map"):
                    combine(NoTangent, p)
        for tau in (2, 0.5, np.float32(2), np.ones(2), jnp.ones(())):
            self.assertIs(tau * NoTangent, NoTangent)
            self.assertIs(-NoTangent / tau, NoTangent)
        self.assertIs(NoTangent + NoTangent - NoTangent, NoTangent)

    def test_is_a_singleton_with_no_leaves(self):
        for clone in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
            self.assertIs(clone(NoTangent), NoTangent)
        self.assertIs(jax.jit(lambda x: x)(NoTangent), NoTangent)
        self.assertEqual(jax.tree.leaves(NoTangent), [])

    def test_use_as_an_array_says_what_to_do(self):
        for use in (np.asarray, jnp.asarray, float, lambda x: x[0], lambda x: x.shape, jnp.sin):
            with self.assertRaisesRegex((TypeError, AttributeError), "NoTangent.*wrap_optimizer"):
                use(NoTangent)
        self.assertFalse(hasattr(NoTangent, "dtype"))


class StepTest(parameterized.TestCase):
    def test_a_plain_tree_map_moves_only_tangents(self):
        fixed = {
            "count": jnp.int32(16777217),
            "flag": jnp.array(True),
            "key": jax.random.key(1),
            "legacy": jax.random.PRNGKey(2),
        }
        params = {"A": SparseMatrix.fromdense(DENSE), "fixed": fixed}

        def once(p):
            return step(p, jds.grad(lambda p: jnp.sum(p["A"].data ** 2))(p))

        def scanned(p):
            return jax.lax.scan(lambda p, _: (once(p), None), p, length=1)[0]

        for run in (once, jax.jit(once), scanned):
            moved = run(params)
            close(moved["A"].data, 0.8 * params["A"].data)
            identical((moved["fixed"], moved["A"].indices), (fixed, params["A"].indices))
            self.assertEqual(jax.tree.structure(moved), jax.tree.structure(params))

    def test_structure_that_is_a_subtree(self):
        index = {"rows": jnp.arange(2), "inner": sample(Frozen), "none": None}
        x = Frozen(jnp.ones(2), index, [1.0, 2])

        def loss(x):
            return jnp.sum(x.w * x.index["inner"].w)

        g = jax.jit(jds.grad(loss))(x)
        self.assertEqual((len(jax.tree.leaves(g)), g.c), (1, [NoTangent, NoTangent]))
        identical(step(x, g).index, index)
        identical(jax.jit(jds.grad(loss, keep_structure=True))(x).index, index)


def test_it_is_false_as_none_and_zero_are():
    assert not jds.NoTangent
