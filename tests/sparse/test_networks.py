"""Graph networks on padded batches with repeated edges, against the same in dense JAX."""

import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, close
from untidy_matrices import dense

from jax_diffspec.sparse import diags, eye

example = types.SimpleNamespace(**runpy.run_path(str(ROOT / "examples/sparse/attention.py")))
GRAPHS, FEATURES, _ = example.make_batch(np.random.default_rng(1), 3)
PARAMS = example.make_params(np.random.default_rng(2))


def dense_attention(params, edges, features):
    values = jnp.einsum("nf,hfw->hnw", features, params["values"])
    target, source = (jnp.einsum("hnw,hw->hn", values, params[x]) for x in ("target", "source"))
    scores = jax.nn.leaky_relu(target[:, :, None] + source[:, None, :])
    terms = jnp.where(edges[None], jnp.exp(scores), 0)
    weights = terms / jnp.where(edges.any(1), terms.sum(2), 1)[..., None]
    return jnp.einsum("hnw,hwc->nc", jax.nn.elu(weights @ values), params["out"])


def convolution(params, graph, features):
    graph = graph + eye(len(features), dtype=bool)
    scale = diags(graph.sum(1) ** -0.5)
    return jnp.tanh(scale @ graph @ scale @ features @ params["values"][0])


def dense_convolution(params, edges, features):
    edges = edges | jnp.eye(len(features), dtype=bool)
    scale = jnp.diag(edges.sum(1) ** -0.5)
    return jnp.tanh(scale @ edges @ scale @ features @ params["values"][0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"), [(example.predict, dense_attention), (convolution, dense_convolution)]
)
def test_values_and_gradients(ours, theirs):
    def results(network, graphs):
        def loss(params):
            outputs = jax.vmap(network, (None, 0, 0))(params, graphs, FEATURES)
            return jnp.sin(outputs).sum(), outputs

        return jax.grad(loss, has_aux=True)(PARAMS)

    with jax.numpy_rank_promotion("allow"):
        expected = jax.jit(results, static_argnums=0)(theirs, dense(GRAPHS * 1.0) > 0)
    found = jax.jit(results, static_argnums=0)(ours, GRAPHS)
    jax.tree.map(lambda x, y: close(x, y, 1e-4), found, expected)
