"""Classes whose derivative would be wrong or missing with no error. They are refused."""

import dataclasses

import jax
import jax.numpy as jnp
from absl.testing import parameterized
from support import Frozen, close

import jax_diffspec as jds


def with_constructor(step):
    @jds.register(tangent="w")
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Own:
        w: jax.Array

        def __post_init__(self):
            self.w = step(self.w) if isinstance(self.w, jax.Array) else self.w

    return Own(jnp.ones(2))


class Layer:
    def __init__(self):
        self.w = jnp.ones(2)

    def __call__(self, x):
        return self.w.sum() * x


class SilentTest(parameterized.TestCase):
    def test_an_unflatten_that_changes_values(self):
        gradient = jds.grad(lambda x: -jnp.sum(x.w**2))
        close(jax.jit(gradient)(with_constructor(jnp.copy)).w, [-2, -2])
        for run in (gradient, jax.jit(gradient)):
            with self.assertRaisesRegex(TypeError, "Own, whose unflatten changes.*'w'"):
                run(with_constructor(jnp.abs))

    def test_a_callable_that_holds_floats(self):
        def loss(params):
            return params["layer"](params["x"])

        with self.assertRaisesRegex(TypeError, r"'layer' is a Layer.*register\(Layer\)"):
            jds.grad(loss)({"layer": Layer(), "x": 1.0})
        close(jds.grad(loss, wrt="x")({"layer": Layer(), "x": 1.0})["x"], 2)
        close(jds.grad(loss)({"layer": jax.jit(jax.nn.relu), "x": 1.0})["x"], 1)
        close(jds.grad(lambda box: box.c(box.w))(Frozen(1.0, 0, Layer())).w, 2)
