"""What another library holds fixed is no parameter."""

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from absl.testing import parameterized
from stored_trees import OPTIMIZER, held_by_others, step
from support import close, identical, neighbour

import jax_diffspec as jds


class HeldTest(parameterized.TestCase):
    def setUp(self):
        neighbour("flax.nnx")
        self.params = held_by_others()

    def test_weight_decay_leaves_it_alone(self):
        moved, _ = step(self.params, OPTIMIZER.init(self.params))
        close(moved["w"], [0.85, 1.8])
        identical(moved | {"w": None}, self.params | {"w": None})

    def test_explain_says_why(self):
        self.assertEqual(
            {row.why for row in jds.explain(self.params) if row.path != "w"},
            {f"declared by {name}" for name in ("NonTrainable", "State", "MetricState")},
        )

    def test_layers(self):
        norm = eqx.nn.BatchNorm(2, "batch", mode="batch")
        self.assertEqual(list(jds.split(norm)[0]), ["weight", "bias"])
        knots = paramax.RealToIncreasingOnInterval(
            jnp.ones(3), (0.0, 1.0), min_width=0.1, include_endpoints="both"
        )
        self.assertEqual(list(jds.split(knots)[0]), ["arr"])

    def test_python_numbers_given_to_a_function(self):
        clipped = paramax.Parameterize(jnp.clip, jnp.array(0.5), min=0.0, max=1.0)
        leaky = eqx.nn.Lambda(eqx.Partial(jax.nn.leaky_relu, negative_slope=0.2))
        self.assertEqual(list(jds.split([clipped, leaky, 1.0])[0]), ["0.args.0", "2"])

    def test_parax(self):
        parax = neighbour("parax")
        tree = {
            "scale": parax.Constrained(parax.constraints.GreaterThan(1.0), jnp.array(2.0)),
            "fixed": parax.Fixed(jnp.ones(2)),
            "frozen": parax.Freeze({"w": jnp.ones(2)}),
        }
        self.assertEqual(list(jds.split(tree)[0]), ["scale.raw_value"])
        with self.assertRaisesRegex(TypeError, "raw value inside a Constrained"):
            jds.ravel(tree, constraints={"scale": jds.constraints.positive})

    def test_a_constraint_on_a_raw_value_is_refused(self):
        tree = {"length": paramax.Parameterize(jax.nn.softplus, jnp.array(0.5)), "w": 1.0}
        within = {"**": jds.constraints.positive}
        with self.assertRaisesRegex(TypeError, "'length.args.0'.*raw value.*None"):
            jds.ravel(tree, constraints=within)
        close(jds.ravel(tree, constraints=within | {"length": None})[0], [0.5, 0])
