"""Training in stages, against the same jobs written by hand in JAX and optax."""

import pickle
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from support import close, neighbour, orbax

import jax_diffspec as jds
from jax_diffspec.constraints import only

DEPTH, WIDTH, STEPS = 3, 4, 3
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(DEPTH, WIDTH, WIDTH)).astype("float32") / 2
X, Y = RANDOM.normal(size=(2, 8, WIDTH)).astype("float32")
ADAMW = optax.adamw(0.05, weight_decay=0.1)


def error_of(weights):
    """`weights` is a list of matrices, or one stacked array."""
    if isinstance(weights, list):
        x = X
        for weight in weights:
            x = jnp.tanh(x @ weight)
    else:
        x, _ = jax.lax.scan(lambda x, weight: (jnp.tanh(x @ weight), None), X, weights)
    return jnp.mean((x - Y) ** 2)


@jax.jit
def masked_step(weights, state, mask):
    """Plain optax on all the weights. What is outside the mask has no step and no moments."""
    updates, (adam, *others) = ADAMW.update(jax.grad(error_of)(weights), state, weights)
    adam = adam._replace(mu=adam.mu * mask, nu=adam.nu * mask)
    return weights + updates * mask, (adam, *others)


def by_hand(masks, prunes=False):
    weights = jnp.array(WEIGHTS)
    state = ADAMW.init(weights)
    for mask in masks:
        adam, *others = state
        state = adam._replace(mu=adam.mu * mask, nu=adam.nu * mask), *others
        weights = weights * mask if prunes else weights
        for _ in range(STEPS):
            weights, state = masked_step(weights, state, mask)
    return weights


def from_the_top():
    layers = np.arange(DEPTH).reshape(DEPTH, 1, 1)
    return [np.broadcast_to(layers >= first, WEIGHTS.shape) for first in reversed(range(DEPTH))]


def optimizer_for(stacked, first, path="layers"):
    within = {path: only(slice(first, None))} if stacked else None
    return jds.wrap_optimizer(ADAMW, constraints=within)


def frozen_below(params, stacked, first):
    if stacked:
        return params
    return jds.freeze(jds.unfreeze(params), [f"layers.{layer}" for layer in range(first)])


def train(optimizer, params, state):
    @jax.jit
    def step(params, state):
        gradient = jds.grad(lambda params: error_of(params["layers"]))(params)
        updates, state = optimizer.update(gradient, state, params)
        return jds.apply_updates(params, updates), state

    for _ in range(STEPS):
        params, state = step(params, state)
    return params, state


def through_orbax(tree, target=None):
    with orbax() as checkpointer, tempfile.TemporaryDirectory() as folder:
        checkpointer.save(f"{folder}/stage", tree)
        checkpointer.wait_until_finished()
        return checkpointer.restore(f"{folder}/stage", target)


def zeros_like(tree):
    return jax.tree.map(jnp.zeros_like, tree)


class UnfreezingTest(parameterized.TestCase):
    @parameterized.product(stacked=[False, True], store=["pickle", "orbax", "no target"])
    @pytest.mark.slow
    def test_by_our_loop(self, stacked, store):
        layers = jnp.array(WEIGHTS) if stacked else list(jnp.array(WEIGHTS))
        params = frozen_below({"layers": layers}, stacked, DEPTH - 1)
        optimizer = optimizer_for(stacked, DEPTH - 1)
        params, state = train(optimizer, params, optimizer.init(params))

        for first in reversed(range(DEPTH - 1)):
            previous, optimizer = optimizer_for(stacked, first + 1), optimizer_for(stacked, first)
            if store == "pickle":
                params, state = pickle.loads(pickle.dumps((params, state)))
            elif store == "orbax":
                target = zeros_like(params), previous.init(params)
                params, state = through_orbax((params, state), target)
            else:
                state = through_orbax(state)
            made_by = previous if stacked and store == "no target" else None
            new = frozen_below(params, stacked, first)
            state = jds.transfer_state(optimizer, state, params, new, made_by=made_by)
            params, state = train(optimizer, new, state)
        close(jnp.array(params["layers"]), by_hand(from_the_top()))

    @pytest.mark.nnx
    @parameterized.product(stacked=[False, True], store=["pickle", "orbax"])
    @pytest.mark.slow
    def test_through_an_nnx_optimizer(self, stacked, store):
        nnx = neighbour("flax.nnx")
        if not stacked and not hasattr(nnx, "List"):
            self.skipTest("nnx.Optimizer takes a frozen model from Flax 0.12")

        class Model(nnx.Module):
            def __init__(self, weights):
                layers = nnx.Param(weights) if stacked else [nnx.Param(w) for w in weights]
                self.layers = layers if stacked else nnx.List(layers)

            def weights(self):
                return self.layers[...] if stacked else [layer[...] for layer in self.layers]

        def start(weights, first):
            model = frozen_below(Model(jnp.array(weights)), stacked, first)
            return model, nnx.Optimizer(model, optimizer_for(stacked, first), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            optimizer.update(model, jds.grad(lambda model: error_of(model.weights()))(model))

        model, optimizer = start(WEIGHTS, DEPTH - 1)
        for first in reversed(range(DEPTH)):
            if first < DEPTH - 1:
                saved = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
                model, optimizer = start(0 * WEIGHTS, first + 1)
                if store == "pickle":
                    saved = pickle.loads(pickle.dumps(saved))
                else:
                    target = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
                    saved = through_orbax(saved, target)
                nnx.update(model, saved["model"])
                nnx.update(optimizer, saved["optimizer"])

                new = frozen_below(model, stacked, first)
                optimizer = jds.transfer_state(optimizer_for(stacked, first), optimizer, model, new)
                model = new
            for _ in range(STEPS):
                step(model, optimizer)
        self.assertIs(type(optimizer), nnx.Optimizer)
        self.assertEqual(optimizer.step[...], DEPTH * STEPS)
        close(jnp.array(model.weights()), by_hand(from_the_top()))


class PruningTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_three_rounds_and_back_to_dense(self):
        params, optimizer = {"layers": jnp.array(WEIGHTS)}, jds.wrap_optimizer(ADAMW)
        params, state = train(optimizer, params, optimizer.init(params))
        masks = [np.ones(WEIGHTS.shape, bool)]
        for share in (0.25, 0.5, 0.75, None):
            sizes = np.abs(params["layers"])
            masks.append(masks[0] if share is None else sizes > np.quantile(sizes, share))
            within = None if share is None else {"layers": only(masks[-1])}
            optimizer = jds.wrap_optimizer(ADAMW, constraints=within)
            pruned = {"layers": params["layers"] * masks[-1]}
            state = jds.transfer_state(optimizer, state, params, pruned)
            self.assertEqual(state[0].mu["layers"].size, masks[-1].sum())
            params, state = train(optimizer, pruned, state)
        close(params["layers"], by_hand(masks, prunes=True))


def test_a_buffer_under_another_label_is_refused_unless_it_had_no_state():
    def with_head_in(group):
        groups = {"a": optax.trace(0.5), "b": optax.trace(0.5), "fixed": optax.set_to_zero()}
        return jds.wrap_optimizer(optax.partition(groups, {"body": "a", "head": group}))

    def transferred(group):
        _, state = with_head_in(group).update(params, with_head_in(group).init(params))
        return jds.transfer_state(with_head_in("a"), state, params, params)

    params = {"body": jnp.ones(1), "head": jnp.ones(1)}
    with pytest.raises(ValueError, match=r"'head' is in another part.*Keep its label"):
        transferred("b")
    close(jax.tree.leaves(transferred("fixed")), [[1], [0]])


def test_a_new_group_counts_its_steps_from_zero():
    def with_groups(**rates):
        groups = {name: optax.adam(rate) for name, rate in rates.items()}
        labels = {"head": "head", "body": "body" if "body" in rates else None}
        return jds.wrap_optimizer(optax.partition(groups, labels))

    params = {"body": jnp.ones(1), "head": jnp.ones(1)}
    old, first = jds.freeze(params, "body"), with_groups(head=0.1)
    _, state = first.update(old, first.init(old), old)
    second = with_groups(head=0.1, body=optax.linear_schedule(0.01, 1, 10))
    updates, _ = second.update(params, jds.transfer_state(second, state, old, params), params)
    close([updates["body"], updates["head"]], [[-0.01], [-0.1]], 1e-4)


def test_a_schedule_that_has_moved_in_its_chain_does_not_start_again():
    params, schedule = {"w": jnp.ones(1)}, optax.cosine_decay_schedule(0.1, 10)
    state = jds.wrap_optimizer(optax.adam(schedule)).init(params)
    with pytest.raises(ValueError, match="may have moved"):
        jds.transfer_state(jds.wrap_optimizer(optax.adamw(schedule)), state, params, params)
