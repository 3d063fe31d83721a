"""Attention on a graph, with its gradient, over the same by segment sums."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import compare, print_machine

from jax_diffspec.sparse import SparseMatrix, sampled_product, softmax


def ours(queries, keys, values, graph):
    return softmax(sampled_product(queries, keys, graph)) @ values


def softmax_by_hand(scores, rows, nodes):
    shifts = jax.ops.segment_max(jax.lax.stop_gradient(scores), rows, nodes)
    terms = jnp.exp(scores - shifts[rows])
    return terms / jax.ops.segment_sum(terms, rows, nodes)[rows]


def by_hand(queries, keys, values, graph):
    if queries.ndim > 2:
        return jax.vmap(by_hand, (0, 0, 0, None))(queries, keys, values, graph)
    rows, cols = graph.indices.T
    scores = jnp.sum(queries[rows] * keys[cols], axis=1)
    weights = softmax_by_hand(scores, rows, len(queries))
    return jax.ops.segment_sum(weights[:, None] * values[cols], rows, len(queries))


def random_graph(nodes, edges, in_order, hubs):
    random = np.random.default_rng(0)
    rows = (nodes * random.random(edges) ** (4 if hubs else 1)).astype(int)
    indices = np.unique(np.stack([rows, random.integers(0, nodes, edges)], axis=1), axis=0)
    indices = indices if in_order else random.permutation(indices)
    return SparseMatrix(np.ones(len(indices), bool), indices, (nodes, nodes))


def attention(name, nodes, edges, features, heads=(), in_order=True, hubs=False):
    graph = random_graph(nodes, edges, in_order, hubs)
    arrays = list(0.3 * jax.random.normal(jax.random.key(0), (3, *heads, nodes, features)))

    def compiled(layer):
        gradient = jax.grad(lambda arrays, graph: jnp.sum(layer(*arrays, graph) ** 2))
        return jax.jit(gradient).lower(arrays, graph).compile()

    first, second = compiled(ours), compiled(by_hand)
    np.testing.assert_allclose(first(arrays, graph), second(arrays, graph), atol=1e-3)
    scratch = [program.memory_analysis().temp_size_in_bytes for program in (first, second)]
    name += f" (scratch {scratch[0] / scratch[1]:.3f}x)"
    rounds = 3 if edges > 100_000 else 15
    compare(name, lambda: first(arrays, graph), lambda: second(arrays, graph), rounds)


def heads_of_scores(name, in_order):
    """Scores that the caller works out, as in a GAT, and hands over through `with_data`."""
    graph = random_graph(50_000, 500_000, in_order, hubs=False)
    scores = jax.random.normal(jax.random.key(0), (8, graph.nse))

    def weights_by_hand(scores, graph):
        return jax.vmap(softmax_by_hand, (0, None, None))(scores, graph.indices[:, 0], 50_000)

    def compiled(weights):
        return jax.jit(jax.grad(lambda scores, graph: jnp.sum(weights(scores, graph) ** 2)))

    first = compiled(lambda scores, graph: softmax(graph.with_data(scores)).data)
    second = compiled(weights_by_hand)
    np.testing.assert_allclose(first(scores, graph), second(scores, graph), atol=1e-4)
    compare(name, lambda: first(scores, graph), lambda: second(scores, graph), 3)


if __name__ == "__main__":
    print_machine()
    attention("a million edges, 32 features", 100_000, 1_000_000, 32)
    attention("the same out of order", 100_000, 1_000_000, 32, in_order=False)
    attention("the same with hubs", 100_000, 1_000_000, 32, hubs=True)
    attention("4 heads of 16, 300,000 edges", 30_000, 300_000, 16, heads=(4,))
    attention("8 heads of 8, 10,000 edges out of order", 2_700, 10_000, 8, (8,), in_order=False)
    attention("500 edges, 16 features", 100, 500, 16)
    heads_of_scores("softmax alone, 8 heads, 500,000 edges", in_order=True)
    heads_of_scores("the same out of order", in_order=False)
