import copy
import dataclasses
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import DENSE, OURS, Frozen, Slotted, by_name, close, identical, sample, sample_loss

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
            self.assertIs(NoTangent + p, p)
        for tau in (2, 0.5, np.float32(2), np.ones(2), jnp.ones(())):
            self.assertIs(tau * NoTangent, NoTangent)
            self.assertIs(-NoTangent / tau, NoTangent)
        self.assertEqual(NoTangent - 2, -2)

    def test_is_a_singleton_with_no_leaves(self):
        for clone in (copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))):
            self.assertIs(clone(NoTangent), NoTangent)
        self.assertIs(jax.jit(lambda x: x)(NoTangent), NoTangent)
        self.assertEqual(jax.tree.leaves(NoTangent), [])

    def test_use_as_an_array_says_what_to_do(self):
        for use in (np.asarray, jnp.asarray, float, lambda x: x[0], lambda x: x.shape, jnp.sin):
            with self.assertRaisesRegex((TypeError, AttributeError), "NoTangent.*zeros_like"):
                use(NoTangent)
        self.assertFalse(hasattr(NoTangent, "dtype"))


class GuardTest(parameterized.TestCase):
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

    @parameterized.named_parameters(by_name(OURS))
    def test_reads_plain_and_survives_copies(self, cls):
        x = sample(cls)
        g = jds.grad(sample_loss)(x)
        self.assertIs(g.index, x.index)
        clones = [copy.copy(g), copy.deepcopy(g), pickle.loads(pickle.dumps(g))]
        clones += [jax.jit(lambda g: g)(g), eqx.combine(*eqx.partition(g, eqx.is_inexact_array))]
        if cls in (Frozen, Slotted):
            clones.append(dataclasses.replace(g, w=g.w + 1))
        for clone in clones:
            identical(clone.index, x.index)
            self.assertIs(step(x, clone).index, x.index)

    def test_survives_scaling_that_spoils_its_buffer(self):
        x = sample(Frozen)
        scaled = jax.tree.map(lambda g: 0.5 * g, jds.grad(sample_loss)(x))
        self.assertIs(step(x, scaled).index, x.index)

    def test_guards_each_leaf_of_a_subtree(self):
        index = {"rows": jnp.arange(2), "inner": sample(Frozen), "none": None}
        x = Frozen(jnp.ones(2), index, [1.0, 2])
        g = jax.jit(jds.grad(lambda x: jnp.sum(x.w * x.index["inner"].w)))(x)
        identical(g.index, index)
        self.assertEqual(g.c, [NoTangent, NoTangent])
        identical(step(x, g).index, index)

    def test_keep_structure_false(self):
        g = jds.grad(sample_loss, keep_structure=False)(sample(Frozen))
        self.assertIs(g.index, NoTangent)
        self.assertLen(jax.tree.leaves(g), 1)
