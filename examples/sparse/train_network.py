"""Train a network whose weights are sparse matrices, with adamw and clipping."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix


def make_layer(rng, inputs, outputs, density=0.3):
    weight = rng.normal(size=(inputs, outputs)) * (rng.random((inputs, outputs)) < density)
    weight = SparseMatrix.fromdense(weight / np.sqrt(density * inputs))
    return {"weight": weight, "bias": jnp.zeros((1, outputs))}


def predict(layers, x):
    for layer in layers[:-1]:
        x = jax.nn.gelu(x @ layer["weight"] + layer["bias"])
    return x @ layers[-1]["weight"] + layers[-1]["bias"]


def loss(layers, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(predict(layers, x), labels).mean()


def make_data(rng, count):
    """Four classes: whether the first two features agree in sign, and the sign of the third."""
    x = rng.normal(size=(count, 6)).astype(np.float32)
    return x, 2 * (x[:, 0] * x[:, 1] > 0) + (x[:, 2] > 0)


def main():
    rng = np.random.default_rng(0)
    start = layers = [make_layer(rng, *sizes) for sizes in itertools.pairwise([6, 64, 64, 4])]
    print(jds.explain(layers))
    optimizer = jds.wrap_optimizer(
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2, weight_decay=1e-2))
    )

    @jax.jit
    def step(layers, state, x, labels):
        value, gradient = jds.value_and_grad(loss)(layers, x, labels)
        updates, state = optimizer.update(gradient, state, layers)
        return jds.apply_updates(layers, updates), state, value

    state = optimizer.init(layers)
    for count in range(401):
        layers, state, value = step(layers, state, *make_data(rng, 128))
        if count % 100 == 0:
            print(f"step {count:3d}  loss {value:.3f}")

    x, labels = make_data(rng, 2000)
    accuracy = np.mean(np.argmax(jax.jit(predict)(layers, x), axis=1) == labels)
    print(f"accuracy on new points: {accuracy:.1%}")
    assert accuracy > 0.9
    for before, after in zip(start, layers, strict=True):
        assert np.array_equal(before["weight"].indices, after["weight"].indices)


if __name__ == "__main__":
    main()
