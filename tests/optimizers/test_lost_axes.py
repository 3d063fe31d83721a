"""`only` with a mask that chooses every entry: the step is that of plain optax, or an error."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jax_diffspec as jds
from jax_diffspec.constraints import only

PARAMS = {"b": jnp.ones(3), "w": jnp.sin(jnp.arange(12.0)).reshape(4, 3)}
GRADIENT = jax.tree.map(jnp.cos, PARAMS)
EVERY_ENTRY = {"w": only(np.ones((4, 3), bool))}


def matrices(params):
    return jax.tree.map(lambda array: array.ndim > 1, params)


def step(optimizer):
    return jax.jit(optimizer.update)(GRADIENT, optimizer.init(PARAMS), PARAMS)[0]["w"]


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1, mask=matrices),
        optax.partition({True: optax.sgd(0.1), False: optax.sgd(1.0)}, matrices),
        optax.chain(optax.adamw(0.1, mask=matrices), optax.contrib.reduce_on_plateau()),
        optax.contrib.muon(0.1),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        optax.adaptive_grad_clip(0.1),
        optax.centralize(),
    ],
)
def test_an_optimizer_that_reads_the_axes_is_refused(inner):
    with pytest.raises(ValueError, match=r"'w' has shape \(4, 3\).*sees \(12,\)"):
        jds.wrap_optimizer(inner, constraints=EVERY_ENTRY).init(PARAMS)


@pytest.mark.every_jax
@pytest.mark.parametrize(
    "inner",
    [
        optax.adamw(0.1, weight_decay=0.5, mask=matrices(PARAMS)),
        optax.chain(optax.clip_by_global_norm(0.1), optax.lamb(0.1)),
        optax.lars(0.1),
        optax.scale_by_lbfgs(),
        optax.novograd(0.1),
        optax.MultiSteps(optax.sgd(0.1), 1),
    ],
)
def test_any_other_takes_its_plain_step(inner):
    wrapped = jds.wrap_optimizer(inner, constraints=EVERY_ENTRY)
    np.testing.assert_allclose(step(wrapped), step(inner), 1e-5)


def test_a_slice_keeps_the_axis_that_an_index_takes():
    inner = optax.add_decayed_weights(0.5, matrices)
    with pytest.raises(ValueError, match="give only a slice"):
        jds.wrap_optimizer(inner, constraints={"w": only(-1)}).init(PARAMS)
    wrapped = jds.wrap_optimizer(inner, constraints={"w": only(slice(-1, None))})
    np.testing.assert_allclose(step(wrapped)[-1], step(inner)[-1])


def test_muon_can_prune_by_masking_its_updates():
    mask = PARAMS["w"] > 0
    pruning = optax.stateless(lambda updates, _: {**updates, "w": updates["w"] * mask})
    wrapped = jds.wrap_optimizer(optax.chain(optax.contrib.muon(0.1), pruning))
    np.testing.assert_allclose(step(wrapped), step(optax.contrib.muon(0.1)) * mask, 1e-5)
