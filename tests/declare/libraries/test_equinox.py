import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from absl.testing import parameterized
from support import close, lenient

import jax_diffspec as jds

nn, KEY = eqx.nn, jax.random.key(0)
ABSTRACT = {"AdaptivePool", "Conv", "ConvTranspose", "Pool", "StatefulLayer", "StateIndex"}


def linear():
    return nn.Linear(4, 4, key=KEY)


def layers():
    """Each layer's maker, and how to call it."""
    v, m = jnp.linspace(-1, 1, 4), jnp.linspace(-1, 1, 8).reshape(2, 4)

    def on(*args, **kwargs):
        return lambda layer, state: layer(*args, **kwargs)

    for n in (1, 2, 3):
        x = jnp.linspace(-1, 1, 2 * 2**n).reshape((2,) * (n + 1))
        for name in ("Conv", "ConvTranspose"):
            yield f"{name}{n}d", (lambda cls: cls(2, 2, 1, key=KEY), on(x))
        for name in ("AvgPool", "MaxPool", "AdaptiveAvgPool", "AdaptiveMaxPool"):
            yield f"{name}{n}d", (lambda cls: cls(2), on(x))
    for name in ("LayerNorm", "RMSNorm"):
        yield name, (lambda cls: cls(4), on(v))
    for name in ("Linear", "GRUCell", "LSTMCell"):
        extra = {"Linear": (), "GRUCell": (v,), "LSTMCell": ((v, v),)}[name]
        yield name, (lambda cls: cls(4, 4, key=KEY), on(v, *extra))
    yield "PReLU", (lambda cls: cls(), on(v))
    yield "Identity", (lambda cls: cls(), on(v))
    yield "Lambda", (lambda cls: cls(jnp.tanh), on(v))
    yield "Dropout", (lambda cls: cls(0.5), on(v, key=KEY))
    yield "GroupNorm", (lambda cls: cls(1, 2), on(m))
    yield "Embedding", (lambda cls: cls(3, 4, key=KEY), on(jnp.array(1)))
    yield "RotaryPositionalEmbedding", (lambda cls: cls(4), on(m))
    yield "MLP", (lambda cls: cls(4, 2, 3, 1, key=KEY), on(v))
    yield "MultiheadAttention", (lambda cls: cls(1, 4, key=KEY), on(m, m, m))
    yield "Sequential", (lambda cls: cls([linear(), nn.Dropout(0.0)]), on(v))
    yield "WeightNorm", (lambda cls: cls(linear()), on(v))
    yield (
        "Shared",
        (
            lambda cls: cls((linear(), linear()), lambda t: t[1].weight, lambda t: t[0].weight),
            lambda layer, state: layer()[1](layer()[0](v)),
        ),
    )
    yield (
        "SpectralNorm",
        (
            lambda cls: cls(linear(), "weight", key=KEY),
            lambda layer, state: layer(v, state)[0],
        ),
    )
    yield (
        "BatchNorm",
        (
            lambda cls: cls(4, "b", mode="batch"),
            lambda layer, state: jax.vmap(lambda x: layer(x, state)[0], axis_name="b")(m),
        ),
    )


LAYERS = dict(layers())


class EquinoxTest(parameterized.TestCase):
    def test_the_list_is_whole(self):
        names = {name for name, x in vars(nn).items() if dataclasses.is_dataclass(x)}
        self.assertEqual(names - ABSTRACT, LAYERS.keys())

    @parameterized.parameters(*LAYERS)
    @pytest.mark.slow
    def test_gives_filter_grads_gradient(self, name):
        make, call = LAYERS[name]

        def fresh_state():
            return treedef.unflatten(leaves)

        def loss(model):
            return model[1] * sum(
                jnp.sum(jnp.sin(y)) for y in jax.tree.leaves(call(model[0], fresh_state()))
            )

        with lenient():
            model = make(getattr(nn, name)), jnp.ones(())
            leaves, treedef = jax.tree.flatten(nn.State(model))
            both = eqx.filter_jit(lambda x: (jds.grad(loss)(x), eqx.filter_grad(loss)(x)))(model)
        ours, theirs = (dict(jax.tree.leaves_with_path(g)) for g in both)
        for path in [x for x in theirs if jax.tree_util.GetAttrKey("init") in x]:
            self.assertFalse(theirs.pop(path).any())  # a StateIndex's first state is no parameter
        self.assertEqual(ours.keys(), theirs.keys())
        for path in ours:
            close(ours[path], theirs[path])

    def test_only_stock_floats_are_held(self):
        class Mine(nn.Dropout):
            gain: float

            def __init__(self, p):
                super().__init__(p)
                self.gain = jnp.array(2.0)

        model = [Mine(0.5), nn.Dropout(0.5)]
        optimizer = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=1.0))
        state = optimizer.init(model)
        moved = jds.apply_updates(model, optimizer.update(jds.zero_tangent(model), state, model)[0])
        self.assertEqual([layer.p for layer in moved], [0.5, 0.5])
        close(moved[0].gain, 1.8)
        self.assertEqual([type(x) for x in state[0].mu], [Mine, nn.Dropout])

    def test_ones_own_declaration_wins(self):
        class Learned(nn.Dropout):
            p: float = jds.field("tangent")

            def __init__(self, p):
                super().__init__(p)

        self.assertEqual(list(jds.split(Learned(0.5))[0]), ["p"])
