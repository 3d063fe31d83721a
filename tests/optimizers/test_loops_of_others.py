"""A wrapped optimizer in the loops and the idioms of optax, Equinox and Flax."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import Frozen, close, identical, leaves_close, lenient, neighbour

import jax_diffspec as jds
from jax_diffspec.constraints import only, orthogonal, positive, shared, simplex


class OptaxTest(parameterized.TestCase):
    def test_init_on_shapes_gives_what_optax_does(self):
        shapes = jax.eval_shape(lambda: {"w": jnp.ones(2), "b": jnp.ones((), "bfloat16")})
        identical(jds.wrap_optimizer(optax.adam(0.1)).init(shapes), optax.adam(0.1).init(shapes))

    def test_init_on_shapes_with_constraints_has_the_form_of_a_real_state(self):
        params = {"p": jnp.ones(2) / 2, "q": jnp.eye(2), "r": jnp.ones(3), "s": [1.0, 1.0]}
        params = jds.freeze(params | {"x": Frozen(jnp.ones(2), jnp.arange(2), 1.0), "y": 1.0}, "y")
        within = {"p": simplex, "q": orthogonal, "r": only(0, positive), "s.*": shared()}
        optimizer = jds.wrap_optimizer(optax.adam(0.1), constraints=within)
        state = optimizer.init(jax.eval_shape(lambda: params))
        expected = jax.eval_shape(optimizer.init, params)
        self.assertEqual(
            *(jax.tree.map(lambda x: (x.shape, x.dtype), s) for s in (state, expected))
        )

    @parameterized.parameters("mask", "labels")
    def test_a_mask_that_was_made_before_unfreezing(self, kind):
        def make(params):
            mask = jds.mask(params, "!bias")
            if kind == "mask":
                return jds.wrap_optimizer(optax.adamw(0.1, mask=mask))
            rates = {True: optax.adam(0.1), False: optax.sgd(0.1)}
            return jds.wrap_optimizer(optax.partition(rates, lambda _: mask))

        new = {"a": Frozen(jnp.ones(2), (), ()), "b": jnp.ones(2), "bias": jnp.ones(2)}
        old = jds.freeze(new, "a")
        state = make(old).init(old)
        with self.assertRaisesRegex(ValueError, f"{kind} has nothing for 'a.w'.*make it again"):
            jds.transfer_state(make(old), state, old, new)
        updates, _ = make(new).update(new, jds.transfer_state(make(new), state, old, new), new)
        self.assertTrue(updates["a"].w.all())


class EquinoxTest(parameterized.TestCase):
    @parameterized.parameters(eqx.apply_updates, optax.apply_updates, jds.apply_updates)
    def test_its_loop_on_plain_containers(self, apply_updates):
        def make(k, w):
            inner = [jnp.array(k), jnp.array(-0.0)]
            tree = {"k": inner, "n": jnp.array(4), "x": Frozen(jnp.array(w), (), jnp.array(3.0))}
            return jds.freeze(tree, "k.1")

        params, optimizer = make(2.0, 5.0), jds.wrap_optimizer(optax.sgd(1.0))
        gradient = eqx.filter_grad(lambda p: sum(p["k"]) * p["x"].w * p["x"].c)(params)
        updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        identical(apply_updates(params, updates), make(-13.0, -1.0))


@pytest.mark.nnx
class NNXTest(parameterized.TestCase):
    def setUp(self):
        self.nnx = neighbour("flax.nnx")
        if not hasattr(self.nnx, "List"):
            self.skipTest("nnx.Optimizer takes a frozen model from Flax 0.12")
        self.enterContext(lenient())

    def search(self, model, loss, as_state=False):
        """One step of L-BFGS through `nnx.Optimizer`."""
        nnx = self.nnx
        optimizer = nnx.Optimizer(model, jds.wrap_optimizer(optax.lbfgs()), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            value, gradient = jds.value_and_grad(loss)(model)
            extra = {"grad": gradient, "value_fn": loss}
            if as_state:
                graph, _, others = nnx.split(model, nnx.Param, ...)
                extra["grad"] = nnx.state(gradient, nnx.Param)
                extra["value_fn"] = lambda state: loss(nnx.merge(graph, state, others))
            optimizer.update(model, gradient, value=value, **extra)

        step(model, optimizer)

    def by_hand(self, kernel, loss):
        value, gradient = jax.value_and_grad(loss)(kernel)
        lbfgs = optax.lbfgs()
        extra = {"value": value, "grad": gradient, "value_fn": loss}
        return kernel + lbfgs.update(gradient, lbfgs.init(kernel), kernel, **extra)[0]

    @pytest.mark.slow
    def test_a_line_search_on_the_model(self):
        model = jds.freeze(self.nnx.Linear(2, 1, rngs=self.nnx.Rngs(0)), "bias")
        expected = self.by_hand(model.kernel[...], lambda kernel: jnp.sum((kernel - 1) ** 2))
        self.search(model, lambda model: jnp.sum((model(jnp.eye(2)) - 1) ** 2))
        leaves_close([model.kernel[...], model.bias[...]], [expected, np.zeros(1)])

    @pytest.mark.slow
    def test_a_line_search_on_a_model_with_other_state_is_told_the_cure(self):
        model = self.nnx.Linear(2, 1, rngs=self.nnx.Rngs(0))
        model.shift = self.nnx.BatchStat(jnp.array(1.0))

        def loss(model):
            return jnp.sum((model.kernel[...] - model.shift[...]) ** 2)

        with self.assertRaisesRegex(ValueError, r"does not hand on 'shift'.*nnx.merge"):
            self.search(model, loss)
        expected = self.by_hand(model.kernel[...], lambda kernel: jnp.sum((kernel - 1) ** 2))
        self.search(model, loss, as_state=True)
        close(model.kernel[...], expected)

    def test_transfer_of_an_optimizer_that_keeps_a_buffer_in_a_set(self):
        nnx = self.nnx
        old = jds.freeze(nnx.LayerNorm(2, rngs=nnx.Rngs(0)), "bias")
        tx = jds.wrap_optimizer(optax.sgd(0.1, 0.5), constraints={"scale": positive})

        @nnx.jit
        def step(model, optimizer):
            gradient = jds.grad(lambda m: jnp.sum(jnp.log(m.scale[...]) + m.bias[...]))(model)
            optimizer.update(model, gradient)

        before = nnx.Optimizer(old, tx, wrt=nnx.Param)
        step(old, before)
        new = jds.unfreeze(old)
        step(new, jds.transfer_state(tx, before, old, new))
        leaves_close(
            [jnp.log(new.scale[...]), new.bias[...]], [np.full(2, -0.25), np.full(2, -0.1)]
        )
        self.assertEqual(before.step[...], 1)
