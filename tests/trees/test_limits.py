import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import Frozen, Pair, close, sample

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

ENTRY_POINTS = {
    "grad": jds.grad(lambda _: 0.0),
    "jvp": lambda tree: jds.jvp(lambda _: 0.0, (1.0,), (tree,)),
    "output": lambda tree: jds.vjp(lambda _: tree, 1.0),
    "aux": lambda tree: jds.grad(lambda x: (x, tree), has_aux=True)(1.0),
    "explain": jds.explain,
    "split": jds.split,
    "stop_gradient": jds.stop_gradient,
}


def nested(depth, wrap):
    tree = jnp.ones(())
    for _ in range(depth):
        tree = wrap(tree)
    return tree


def in_list(tree):
    return [tree]


def in_pair(tree):
    return Pair(tree, None)


class LimitsTest(parameterized.TestCase):
    @parameterized.parameters(in_list, in_pair)
    def test_the_deepest_tree_works(self, wrap):
        tree = nested(256, wrap)
        g = jax.jit(jds.grad(lambda t: 3 * jax.tree.leaves(t)[0]))(tree)
        optimizer = jds.wrap_optimizer(optax.sgd(1.0))
        moved = jds.apply_updates(tree, optimizer.update(g, optimizer.init(tree), tree)[0])
        self.assertEqual(jax.tree.leaves(moved), [-2.0])

    @parameterized.parameters(*ENTRY_POINTS)
    def test_deep_trees_and_cycles_leave_the_process_usable(self, name):
        cycle = [1.0]
        cycle.append(Pair(cycle, cycle))
        for _ in range(5):
            for wrap in (in_list, in_pair):
                with self.assertRaisesRegex(ValueError, "deeper than the limit of 256"):
                    ENTRY_POINTS[name](nested(2000, wrap))
            with self.assertRaisesRegex(ValueError, "'1.a' is a list that contains itself"):
                ENTRY_POINTS[name](cycle)
        self.assertLen(jax.tree.leaves(jds.stop_gradient(nested(250, in_pair))), 1)

    @parameterized.parameters("grad", "jacfwd", "jacrev", "hessian", "vjp", "custom", "update")
    def test_nothing_is_kept_alive(self, name):
        def loss(x):
            return jnp.sum(x.w**2), x.c

        x = Frozen(jnp.ones(2), np.arange(2), (np.ones(3), lambda: None))
        if name == "vjp":
            jds.vjp(loss, x, has_aux=True)[1](1.0)
        elif name == "update":
            jds.apply_updates(x, jds.zero_tangent(x))
        elif name == "custom":
            custom = jds.custom_vjp(lambda x: x.w.sum())
            custom.defvjp(lambda x: (x.w.sum(), x), lambda x, _: (jds.zero_tangent(x),))
            jds.grad(custom)(x)
        else:
            getattr(jds, name)(loss, has_aux=True)(x)
        watched = [weakref.ref(item) for item in (loss, x, x.w, x.index, *x.c)]
        del loss, x
        gc.collect()
        self.assertEqual([ref() for ref in watched], [None] * 6)

    def test_the_argument_is_not_changed(self):
        params = {"m": sample(Frozen), "seen": []}

        def loss(p):
            p["seen"].append(1)
            return p["m"].w.sum()

        close(jds.grad(loss)(params)["m"].w, [1, 1])
        self.assertEqual(params["seen"], [])
