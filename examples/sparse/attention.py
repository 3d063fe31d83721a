"""Train a graph attention network, with several heads, on padded batches of random graphs.

A few nodes of each graph are leaders. Each node must tell the colour of the leader among its
neighbours, whatever the colours of the others, so it has to learn where to look.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_diffspec.sparse import SparseMatrix, sampled_product, softmax

NODES, EDGES = 24, 160  # what each graph is padded to
COLOURS, HEADS, WIDTH = 4, 3, 8


def make_graph(rng):
    """The edges, a row of features for each node, and its label, which is -1 for padding."""
    size = rng.integers(12, NODES + 1)
    colours, leaders = rng.integers(0, COLOURS, size), rng.integers(0, 3, size)
    neighbours = np.column_stack([leaders, rng.integers(3, size, (size, 5))])  # with repeats
    indices = np.full((EDGES, 2), NODES)
    indices[: neighbours.size, 0] = np.arange(size).repeat(6)
    indices[: neighbours.size, 1] = neighbours.ravel()

    features, labels = np.zeros((NODES, COLOURS + 1), np.float32), np.full(NODES, -1)
    features[np.arange(size), colours] = 1
    features[:3, -1] = 1
    labels[:size] = colours[leaders]
    return indices, features, labels


def make_batch(rng, count):
    graphs = [make_graph(rng) for _ in range(count)]
    indices, features, labels = map(np.stack, zip(*graphs, strict=True))
    return SparseMatrix(np.ones((count, EDGES), bool), indices, (NODES, NODES)), features, labels


def attention_weights(params, graph, features):
    """A matrix for each head, whose rows add up to one; and the features that each head passes."""
    values = jnp.einsum("nf,hfw->hnw", features, params["values"])
    target = jnp.einsum("hnw,hw->hn", values, params["target"])
    source = jnp.einsum("hnw,hw->hn", values, params["source"])
    # The sum target[i] + source[j] is the product of (target[i], 1) and (1, source[j]).
    ones = jnp.ones_like(target)
    scores = sampled_product(jnp.stack([target, ones], -1), jnp.stack([ones, source], -1), graph)
    return softmax(scores.map(jax.nn.leaky_relu)), values


def dropout(values, key, rate):
    return jnp.where(jax.random.bernoulli(key, 1 - rate, values.shape), values / (1 - rate), 0)


def predict(params, graph, features, key=None):
    """The logits of each node of one graph. With a key, a tenth of the edges drop out."""
    weights, values = attention_weights(params, graph, features)
    if key is not None:
        weights = weights.map(lambda each: dropout(each, key, 0.1))
    return jnp.einsum("hnw,hwc->nc", jax.nn.elu(weights @ values), params["out"])


def loss(params, graphs, features, labels, key):
    keys = jax.random.split(key, len(labels))
    logits = jax.vmap(predict, (None, 0, 0, 0))(params, graphs, features, keys)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return losses.mean(where=labels >= 0)


def make_params(rng):
    shapes = {
        "values": (HEADS, COLOURS + 1, WIDTH),
        "target": (HEADS, WIDTH),
        "source": (HEADS, WIDTH),
        "out": (HEADS, WIDTH, COLOURS),
    }
    return {name: jnp.asarray(rng.normal(0, 0.3, shape)) for name, shape in shapes.items()}


def main():
    rng = np.random.default_rng(0)
    params, optimizer = make_params(rng), optax.adam(0.02)

    @jax.jit
    def step(params, state, batch, count):
        value, gradient = jax.value_and_grad(loss)(params, *batch, jax.random.key(count))
        updates, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for count in range(201):
        params, state, value = step(params, state, make_batch(rng, 8), count)
        if count % 50 == 0:
            print(f"step {count:3d}  loss {value:.3f}")

    graphs, features, labels = make_batch(rng, 50)
    logits = jax.jit(jax.vmap(predict, (None, 0, 0)))(params, graphs, features)
    accuracy = np.mean(logits.argmax(-1) == labels, where=labels >= 0)
    print(f"accuracy on new graphs: {accuracy:.1%}")
    assert accuracy > 0.98


if __name__ == "__main__":
    main()
