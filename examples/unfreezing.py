"""Gradual unfreezing, from the top layer down, with a checkpoint between the stages.

The same network is trained twice: with its layers in a list, where `freeze` holds the lower ones,
and stacked for `scan`, where `only` does. The layers that were training keep their moments, so
both runs end at the same weights.
"""

import pickle

import jax
import jax.numpy as jnp
import optax

import jax_diffspec as jds
from jax_diffspec.constraints import only

DEPTH, WIDTH, STEPS = 4, 8, 40
ADAM = optax.adam(3e-3)


def layer(x, weight):
    return x + jnp.tanh(x @ weight)


def predict(layers, x):
    if not isinstance(layers, list):
        return jax.lax.scan(lambda x, weight: (layer(x, weight), None), x, layers)[0]
    for weight in layers:
        x = layer(x, weight)
    return x


def loss(params, x, y):
    return jnp.mean((predict(params["layers"], x) - y) ** 2)


def in_a_list(params, first):
    """The parameters and the optimizer of the stage that trains the layers from `first` up."""
    lower = [f"layers.{number}" for number in range(first)]
    return jds.freeze(jds.unfreeze(params), lower), jds.wrap_optimizer(ADAM)


def stacked(params, first):
    """As `in_a_list`, for layers that are the rows of one array."""
    return params, jds.wrap_optimizer(ADAM, constraints={"layers": only(slice(first, None))})


def train(optimizer, params, state, x, y):
    def step(carry, _):
        params, state = carry
        updates, state = optimizer.update(jds.grad(loss)(params, x, y), state, params)
        return (jds.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, state), length=STEPS)[0]


def fine_tune(stage, start, x, y):
    params, optimizer = stage({"layers": start}, DEPTH - 1)
    checkpoint = pickle.dumps((params, optimizer.init(params)))
    for first in reversed(range(DEPTH)):
        old, state = pickle.loads(checkpoint)
        params, optimizer = stage(old, first)
        state = jds.transfer_state(optimizer, state, old, params)
        params, state = train(optimizer, params, state, x, y)
        checkpoint = pickle.dumps((params, state))

        print(f"{stage.__name__}, layers {first} and up: loss {loss(params, x, y):.4f}")
        assert all((params["layers"][number] == start[number]).all() for number in range(first))
    return jnp.array(params["layers"])


def main():
    keys = jax.random.split(jax.random.key(0), 3)
    pretrained = 0.3 * jax.random.normal(keys[0], (DEPTH, WIDTH, WIDTH))
    wanted = pretrained + 0.05 * jax.random.normal(keys[1], pretrained.shape)
    x = jax.random.normal(keys[2], (256, WIDTH))
    y = predict(wanted, x)

    from_a_list = fine_tune(in_a_list, list(pretrained), x, y)
    from_a_stack = fine_tune(stacked, pretrained, x, y)
    assert jnp.allclose(from_a_list, from_a_stack, atol=1e-4)
    assert loss({"layers": from_a_stack}, x, y) < loss({"layers": pretrained}, x, y) / 10


if __name__ == "__main__":
    main()
