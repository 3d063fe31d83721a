"""What newer releases of JAX have added to their transforms."""

import inspect

import jax
import jax.numpy as jnp
import pytest
from absl.testing import parameterized
from support import Frozen, Pair, Positive, close

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax


def needs(function, option):
    if option not in inspect.signature(function).parameters:
        pytest.skip(f"this JAX has no {option}=")


def loss(tree, x):
    return tree["pair"].a * tree["pair"].b * tree["box"].w * tree["scale"].value * x


TREE = {"box": Frozen(5.0, 0, 1.0), "pair": Pair(2.0, 3.0), "scale": Positive(1.0)}


class OptionsTest(parameterized.TestCase):
    def test_in_nzs_follows_the_users_tree(self):
        needs(jax.vjp, "in_nzs")
        as_tuples = ((False, True, True), (True, False), True)
        for flags in (as_tuples, {"box": False, "pair": Pair(True, False), "scale": True}):
            g, x_bar = jds.vjp(loss, TREE, 1.0, in_nzs=(flags, False))[1](1.0)
            close([*jds.ravel(g)[0], x_bar], [0, 15, 0, 30, 0])
        close(jds.linearize(loss, TREE, 1.0, in_nzs=(False, True))[1](jds.NoTangent, 1.0), 30)
        with self.assertRaisesRegex(ValueError, r"in_nzs= has the entries \['0'\] for a dict"):
            jds.vjp(loss, TREE, 1.0, in_nzs=((True,), True))

    def test_saveable_args_is_refused_by_name(self):
        needs(jax.vjp, "saveable_args")
        self.assertLen(jds.vjp(jnp.multiply, 2.0, 3.0, saveable_args=False)[1].args_res, 2)
        close(jds.vjp(loss, TREE, 1.0, saveable_args=True)[1](1.0)[1], 30)
        with self.assertRaisesRegex(TypeError, "saveable_args= needs.*partition"):
            jds.vjp(loss, TREE, 1.0, saveable_args=(True, False))

    def test_with_logs_is_refused_beside_rows(self):
        needs(jax.grad, "with_logs")
        for transform in (jds.grad, jds.value_and_grad):
            with self.assertRaisesRegex(TypeError, "with_logs= does not work with rows="):
                transform(lambda table: table[0], rows=True, with_logs=True)
        gradient = jds.grad(lambda table: table[0], rows=True, with_logs=False)(jnp.ones(2))
        close(gradient.todense(), [1, 0])

    def test_defvjp_passes_options_on(self):
        f = jds.custom_vjp(lambda pair, x: (2 * pair.a, x))
        rules = lambda *args: (f(*args), None), lambda _, g: (Pair(2 * g[0] + 0 * g[1], None), g[1])
        with self.assertRaisesRegex(TypeError, "no_such_option"):
            f.defvjp(*rules, no_such_option=True)
        needs(jax.custom_vjp.defvjp, "generic_batching")
        f.defvjp(*rules, generic_batching=True)
        shared = jax.vmap(f, (None, 0), (None, 0))
        close(jds.grad(lambda pair: shared(pair, jnp.ones(3))[0])(Pair(1.0, 1.0)).a, 2)

    def test_jaxs_further_methods_serve_plain_trees(self):
        f = jds.custom_vjp(lambda x: sum(jax.tree.leaves(x)))
        self.assertEqual(
            hasattr(f, "defvjp_with_logs"), hasattr(jax.custom_vjp, "defvjp_with_logs")
        )
        needs(jax.grad, "with_logs")
        f.defvjp_with_logs(lambda x: (f(x), None), lambda _, g: ((3 * g,), {"seen": g}))
        g, logs = jds.grad(lambda pair: 2 * f(pair.a), with_logs=True)(Pair(1.0, 1.0))
        close([g.a, logs["seen"]], [6, 2])
        with self.assertRaisesRegex(TypeError, "defvjp_with_logs, which takes no declared class"):
            f(Pair(1.0, 1.0))

    @parameterized.parameters(lambda f: f, jax.jit)
    def test_a_backward_rule_writes_to_a_ref(self, compile):
        if not hasattr(jax, "new_ref"):
            pytest.skip("this JAX has no jax.new_ref")
        f, ref = jds.custom_vjp(lambda pair, ref: pair.a), jax.new_ref(jnp.zeros(()))

        def backward(ref, g):
            ref[...] = g
            return Pair(g, None), None

        f.defvjp(lambda pair, ref: (pair.a, ref), backward)
        close(compile(jds.grad(lambda pair, ref: 3 * f(pair, ref)))(Pair(1.0, 1.0), ref).a, 3)
        close(ref[...], 3)
