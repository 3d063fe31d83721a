"""After one changed import, the same buffers train as under `equinox.filter_grad`."""

import random
import re
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import close, lenient, python

import jax_diffspec as jds

KEY = jax.random.key(0)
THE_ERROR = r"Python float in an Equinox module.*freeze\(model, float\)"


class Norm(eqx.Module):
    scale: jax.Array
    eps: float = 1e-5

    def __call__(self, x):
        return self.scale * x / jnp.sqrt(jnp.mean(x**2) + self.eps)


class Block(eqx.Module):
    """A transformer block, whose output layer is tied to its embedding."""

    ends: eqx.nn.Shared
    norm: Norm
    attention: eqx.nn.MultiheadAttention
    dropout: eqx.nn.Dropout
    causal: jax.Array
    temperature: float = 2.0

    def __init__(self):
        pair = eqx.nn.Embedding(5, 4, key=KEY), eqx.nn.Linear(4, 5, key=KEY)
        self.ends = eqx.nn.Shared(pair, lambda pair: pair[1].weight, lambda pair: pair[0].weight)
        self.norm = Norm(jnp.ones(4))
        self.attention = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=KEY)
        self.dropout = eqx.nn.Dropout(0.2)
        self.causal = jnp.tril(jnp.ones((3, 3), bool))

    def loss(self):
        embed, head = self.ends()
        x = jax.vmap(self.norm)(jax.vmap(embed)(jnp.array([0, 3, 1])))
        x += self.dropout(self.attention(x, x, x, self.causal, key=KEY), key=KEY)
        return -jax.nn.log_softmax(jax.vmap(head)(x) / self.temperature)[:, 0].mean()


def test_a_transformer_block_trains_as_in_equinox():
    plain = optax.adamw(0.1)
    wrapped = jds.wrap_optimizer(plain)

    @eqx.filter_jit
    def their_step(model, state):
        arrays = eqx.filter(model, eqx.is_inexact_array)
        updates, state = plain.update(eqx.filter_grad(Block.loss)(model), state, arrays)
        return eqx.apply_updates(model, updates), state

    @eqx.filter_jit
    def our_step(model, state):
        updates, state = wrapped.update(jds.grad(Block.loss)(model), state, model)
        return jds.apply_updates(model, updates), state

    for first_call in (jds.grad(Block.loss), eqx.filter_jit(jds.grad(Block.loss)), wrapped.init):
        with pytest.raises(TypeError, match=f"'norm.eps' is a {THE_ERROR}"):
            first_call(Block())
    model = jds.freeze(Block(), float)
    ours = model, wrapped.init(model)
    theirs = Block(), plain.init(eqx.filter(Block(), eqx.is_inexact_array))
    with lenient():
        for _ in range(2):
            ours, theirs = our_step(*ours), their_step(*theirs)
    numbers = [jax.tree.leaves(eqx.filter(run[0], eqx.is_array_like)) for run in (ours, theirs)]
    for actual, expected in zip(*numbers, strict=True):
        close(np.asarray(actual, float), np.asarray(expected, float), 1e-4)
    assert (ours[0].norm.eps, ours[0].temperature) == (1e-5, 2)


class Holder(eqx.Module):
    first: Any
    second: Any


def random_part(rng, depth):
    leaves = [jnp.ones(2), np.ones(1), np.float32(2), 0.5, 2j]
    leaves += [3, jnp.arange(2), "name", jnp.tanh]
    layers = [eqx.nn.Linear(1, 1, key=KEY), eqx.nn.Dropout(0.1), Norm(jnp.ones(1))]
    layers += [eqx.filter_vmap(layers[0]), eqx.Partial(jnp.add, 1.0, jnp.ones(1))]
    if depth == 0 or rng.random() < 0.3:
        return rng.choice(leaves + layers)
    make = rng.choice([Holder, Holder, lambda *parts: parts, lambda a, b: {"a": a, "b": [b]}])
    return make(random_part(rng, depth - 1), random_part(rng, depth - 1))


def sum_of_squares(model):
    numbers = filter(eqx.is_array_like, jax.tree.leaves(model))
    floats = [leaf for leaf in numbers if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)]
    return sum(jnp.sum(abs(leaf) ** 2) for leaf in floats)


@pytest.mark.parametrize("seed", range(30))
def test_random_modules(seed):
    model = Holder(jnp.ones(1), random_part(random.Random(seed), depth=3))
    expected = dict(jax.tree.leaves_with_path(eqx.filter_grad(sum_of_squares)(model)))
    try:
        gradient = jds.grad(sum_of_squares)(model)
    except TypeError as error:
        cure = re.search(r"jax_diffspec\.freeze\(.*?\)", str(error))[0]
        gradient = jds.grad(sum_of_squares)(eval(cure, {"jax_diffspec": jds, "model": model}))
    actual = dict(jax.tree.leaves_with_path(gradient))
    assert actual.keys() == expected.keys()
    for path in actual:
        close(actual[path], expected[path])


def test_the_other_cures():
    class Declared(eqx.Module):
        scale: jax.Array
        eps: float = jds.field("constant", default=1e-5)

    norm = Norm(jnp.ones(2))
    assert list(jds.split(Declared(jnp.ones(2)))[0]) == ["scale"]
    assert list(jds.split(Norm(jnp.ones(2), jnp.array(1e-5)))[0]) == ["scale", "eps"]
    assert list(jds.split(norm, wrt="!eps")[0]) == ["scale"]
    assert list(jds.split(norm, wrt=True)[0]) == ["scale", "eps"]
    assert jds.explain(norm)[1].why == "Python float: freeze it, or give wrt="


@pytest.mark.parametrize("first", [[float], [], ["0", "1.eps"]], ids=str)
@pytest.mark.parametrize("then", [[], ["0"], [Norm]], ids=str)
def test_a_float_that_jit_has_made_an_array_stays_frozen(first, then):
    model = jax.jit(lambda model: model)(jds.freeze([Norm(jnp.ones(2)), Norm(jnp.ones(2))], *first))
    trained = jds.split(jds.unfreeze(jds.freeze(model, "1"), *then))[0]
    assert "0.scale" in trained and not any("eps" in path for path in trained)
    assert "0.eps" in jds.split(jds.unfreeze(model, "0.eps"))[0]


def test_floats_stay_frozen_when_their_layer_is_unfrozen():
    model = jds.freeze([Norm(jnp.ones(2))])
    assert list(jds.split(jds.unfreeze(model, "0"))[0]) == ["0.scale"]
    assert list(jds.split(jds.unfreeze(model, float), wrt=True)[0]) == ["0.eps"]
    assert list(jds.split(jds.unfreeze(model))[0]) == ["0.scale"]
    assert type(jds.unfreeze(model, "**", float)[0]) is Norm


def test_a_bare_register_keeps_the_constants_of_a_stock_layer():
    code = "import equinox as e, jax_diffspec as j; j.register(e.nn.Dropout); "
    done = python("-c", code + "print(j.explain(e.nn.Dropout(0.5)).trainable_size)")
    assert done.stdout == "0\n", done.stderr


@pytest.mark.parametrize("wrt", ["second", "**", Norm])
def test_a_broad_wrt_takes_in_the_floats_that_are_not_frozen(wrt):
    model = Holder(None, Norm(jnp.ones(1)))
    assert "second.eps" in jds.split(model, wrt=wrt)[0]
    assert list(jds.split(jds.freeze(model, float), wrt=wrt)[0]) == ["second.scale"]
