"""Attention on a graph, with its gradient, over the same by segment sums."""

import jax
import jax.numpy as jnp
import numpy as np
from timing import compare, print_machine

from jax_diffspec.sparse import SparseMatrix, sampled_product, softmax


def ours(queries, keys, values, graph):
    return softmax(sampled_product(queries, keys, graph)) @ values


def by_hand(queries, keys, values, graph):
    if queries.ndim > 2:
        return jax.vmap(by_hand, (0, 0, 0, None))(queries, keys, values, graph)
    rows, cols = graph.indices.T
    scores = jnp.sum(queries[rows] * keys[cols], axis=1)
    shifts = jax.ops.segment_max(jax.lax.stop_gradient(scores), rows, len(queries))
    terms = jnp.exp(scores - shifts[rows])
    weights = terms / jax.ops.segment_sum(terms, rows, len(queries))[rows]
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


if __name__ == "__main__":
    print_machine()
    attention("a million edges, 32 features", 100_000, 1_000_000, 32)
    attention("the same out of order", 100_000, 1_000_000, 32, in_order=False)
    attention("the same with hubs", 100_000, 1_000_000, 32, hubs=True)
    attention("4 heads of 16, 300,000 edges", 30_000, 300_000, 16, heads=(4,))
    attention("8 heads of 8, 10,000 edges out of order", 2_700, 10_000, 8, (8,), in_order=False)
    attention("500 edges, 16 features", 100, 500, 16)
