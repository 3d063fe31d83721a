"""Train a Flax NNX model that has a sparse layer beside BatchNorm and dropout.

It needs Flax 0.12.1 or later, for `get_value` and an optimizer that takes a pytree in a Variable.
"""

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

INPUTS, HIDDEN, OFFSET = 16, 128, 3.0


class SparseLinear(nnx.Module):
    def __init__(self, rng, inputs, outputs, density):
        weight = rng.normal(size=(inputs, outputs)) * (rng.random((inputs, outputs)) < density)
        self.weight = nnx.Param(SparseMatrix.fromdense(weight))

    def __call__(self, x):
        return x @ self.weight.get_value()


class Classifier(nnx.Module):
    def __init__(self, rng, rngs):
        self.norm = nnx.BatchNorm(INPUTS, momentum=0.9, rngs=rngs)
        self.hidden = SparseLinear(rng, INPUTS, HIDDEN, density=0.25)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(HIDDEN, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.hidden(self.norm(x)))))


def make_data(rng, count):
    """The class is whether the first two features lie on the same side of their mean."""
    x = rng.normal(size=(count, INPUTS)).astype(np.float32)
    return x + OFFSET, (x[:, 0] * x[:, 1] > 0).astype(int)


def loss(model, x, labels):
    return optax.softmax_cross_entropy_with_integer_labels(model(x), labels).mean()


@nnx.jit
def step(model, optimizer, x, labels):
    value, gradient = jds.value_and_grad(loss)(model, x, labels)
    optimizer.update(model, gradient)
    return value


def main():
    rng = np.random.default_rng(0)
    model = Classifier(rng, nnx.Rngs(0))
    pattern = model.hidden.weight.get_value().indices
    optimizer = nnx.Optimizer(model, jds.wrap_optimizer(optax.adamw(2e-2)), wrt=nnx.Param)
    for count in range(401):
        value = step(model, optimizer, *make_data(rng, 128))
        if count % 100 == 0:
            print(f"step {count:3d}  loss {value:.3f}")

    model.eval()
    x, labels = make_data(rng, 2000)
    accuracy = jnp.mean(model(x).argmax(axis=1) == labels)
    print(f"accuracy on new points: {accuracy:.1%}")
    assert accuracy > 0.9
    np.testing.assert_allclose(model.norm.mean[...], OFFSET, atol=0.1)
    assert model.dropout.rngs.count[...] == 401  # a new mask at each step
    assert np.array_equal(model.hidden.weight.get_value().indices, pattern)


if __name__ == "__main__":
    main()
