import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from support import OURS, OWN_FLATTEN, Frozen, Module, Pair, Slotted, by_name, close, sample

import jax_diffspec as jds
from jax_diffspec import NoTangent

pytestmark = pytest.mark.every_jax


def product(p):
    return p.a**2 * p.b**2


def trainable(tree):
    return list(jds.split(tree)[0])


class FreezeTest(parameterized.TestCase):
    @parameterized.named_parameters(by_name(OURS))
    def test_marks_a_copy_and_the_mark_lasts(self, cls):
        x = sample(cls)
        frozen = jds.freeze(x, "w")
        self.assertIs(type(frozen), cls)
        self.assertIs(frozen.w, x.w)
        self.assertEqual(trainable(x), ["w"])
        clones = [copy.copy(frozen), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
        clones += [jax.jit(lambda x: x)(frozen), jax.tree.map(jnp.negative, frozen)]
        if cls in (Frozen, Slotted):
            clones.append(dataclasses.replace(frozen, w=x.c))
        self.assertEqual([trainable(clone) for clone in clones], [[]] * len(clones))
        self.assertEqual(jax.tree.structure(jds.unfreeze(frozen, "w")), jax.tree.structure(x))

    def test_holds_in_nested_transforms(self):
        p = jds.freeze(Pair(2.0, 3.0), "a")
        self.assertEqual(jax.jit(jds.grad(product))(p), Pair(NoTangent, 24.0))
        self.assertEqual(jds.grad(lambda p: jds.grad(product)(p).b)(p), Pair(NoTangent, 8.0))
        self.assertEqual(jds.hessian(product)(p), Pair(NoTangent, Pair(NoTangent, 8.0)))

    def test_a_new_value_causes_no_retrace(self):
        traces = []

        @jax.jit
        def gradient(p):
            traces.append(1)
            return jds.grad(product)(p).b

        p = jds.freeze(Pair(2.0, 3.0), "a")
        others = dataclasses.replace(p, a=1.0), jds.freeze(Pair(4.0, 3.0), "a")
        self.assertEqual([gradient(x) for x in (p, *others)], [24, 6, 96])
        self.assertLen(traces, 1)

    def test_order_of_names_does_not_matter(self):
        p = Pair(1.0, 2.0)
        one_by_one = jds.freeze(jds.freeze(p, "b"), "a")
        self.assertEqual(jax.tree.structure(one_by_one), jax.tree.structure(jds.freeze(p)))

    @parameterized.named_parameters(by_name(OWN_FLATTEN))
    def test_another_flatten_is_refused(self, cls):
        with self.assertRaisesRegex(TypeError, "own flatten.*wrt=.*tangent= as a function"):
            jds.freeze(sample(cls), "w")

    def test_only_tangent_fields(self):
        with self.assertRaisesRegex(ValueError, "'c' is not a tangent field of Frozen.*'w'"):
            jds.freeze(sample(Frozen), "c")


class FreezeNumpyTest(parameterized.TestCase):
    def test_holds_under_jit(self):
        tree = [Pair(np.array(2.0), jnp.array(3.0)), Pair([np.ones(1)], Pair(np.ones(1), 1.0))]
        frozen = jds.freeze_numpy(tree)
        self.assertEqual(trainable(frozen), ["0.b", "1.b.b"])
        g = jax.jit(jds.grad(lambda t: product(t[0])))(frozen)
        self.assertIs(g[0].a, NoTangent)
        close(g[0].b, 24.0)

    def test_refuses_tracers(self):
        with self.assertRaisesRegex(TypeError, "'a' is a tracer"):
            jax.jit(jds.freeze_numpy)(Pair(np.ones(1), 1.0))

    def test_refuses_an_array_that_no_mark_can_cover(self):
        for tree in ({"w": np.ones(1)}, Module(np.ones(1), 0, 0), Pair([np.ones(1), 1.0], 1.0)):
            with self.assertRaisesRegex(TypeError, "is a NumPy array.*wrt="):
                jds.freeze_numpy(tree)
