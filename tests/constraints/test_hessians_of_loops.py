"""A Hessian through a loop, for which JAX drops each custom rule, against one with no loop."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import x64

import jax_diffspec as jds
from jax_diffspec import constraints as c

SQUARE = np.random.default_rng(0).normal(size=(3, 3))


@pytest.fixture(autouse=True)
def _double_precision():
    with x64():
        yield


@pytest.mark.parametrize(
    ("constraint", "start"),
    [
        pytest.param(c.positive, abs(SQUARE), marks=pytest.mark.every_jax),
        pytest.param(c.orthogonal, np.linalg.qr(SQUARE)[0], marks=pytest.mark.every_jax),
        (c.between(-9, 9), SQUARE),
        (c.simplex, np.ones(3) / 3),
        (c.unit_norm, np.ones(4) / 2),
        (c.positive_definite, SQUARE @ SQUARE.T),
    ],
)
@pytest.mark.slow
def test_a_hessian_through_a_map(constraint, start):
    vector, unravel = jds.ravel({"x": jnp.array(start)}, constraints={"x": constraint})
    random = np.random.default_rng(1)
    direction = random.normal(size=len(vector))
    weights = random.normal(size=start.shape)

    def loss(t):
        return (unravel(vector + t * direction)["x"] * weights).sum() ** 2

    looped = jax.jit(jax.hessian(lambda t: jax.lax.map(loss, jnp.stack([t])).sum()))
    plain = jax.jit(jax.hessian(loss))
    for t in (0.0, 0.3):
        np.testing.assert_allclose(looped(t), plain(t), 1e-9)
