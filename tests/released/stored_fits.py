"""The fits in the files under `released/0.3.0`, whose pickles name this module and its classes."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from stored_trees import Scale, frozen_trees

import jax_diffspec as jds
from jax_diffspec import constraints as c

TURN = np.array([[0.6, 0.8, 0], [0.8, -0.6, 0], [0, 0, 1]], "float32")  # its determinant is -1

WITHIN = {
    "share": c.between(0.1, 0.9),
    "weights": c.simplex,
    "knots": c.ordered,
    "axis": c.unit_norm,
    "turn": c.orthogonal,
    "frame": c.orthogonal,
    "covariance": c.positive_definite,
    "rows": c.only(np.array([2, 0])),
    "gains": c.only(slice(1, None), c.positive),
}
OPTIMIZERS = {
    "adam": jds.wrap_optimizer(optax.adam(0.05), constraints=WITHIN),
    "schedule_free": jds.wrap_optimizer(optax.contrib.schedule_free_sgd(0.05), constraints=WITHIN),
    "rows": jds.wrap_optimizer(optax.adam(0.05), "rows", constraints={"rows": WITHIN["rows"]}),
}


@jds.register
@dataclasses.dataclass(frozen=True)
class Decay:
    tau: Any = jds.field(constraint=c.positive)
    amp: Any = 1.0


def start():
    return {
        "decay": jds.freeze(Decay(jnp.array([2.0, 0.5]), jnp.array(3.0)), "amp"),
        "share": jnp.array(0.3),
        "weights": jnp.array([0.2, 0.3, 0.5]),
        "knots": jnp.array([-1.0, 0.5, 4]),
        "axis": jnp.array([0.6, 0, -0.8]),
        "turn": jnp.array(TURN),
        "frame": jnp.array(TURN[:, :2]),
        "covariance": jnp.eye(2) + 1,
        "rows": jnp.arange(6.0).reshape(3, 2),
        "gains": jnp.array([-1.0, 2, 3]),
        "steps": jnp.array(7),
    }


def loss(params):
    waves = (x * jnp.cos(jnp.arange(x.size).reshape(x.shape)) for x in jax.tree.leaves(params))
    return sum(map(jnp.sum, waves))


def run(name, params, state, steps):
    @jax.jit
    def step(params, state):
        updates, state = OPTIMIZERS[name].update(jds.grad(loss)(params), state, params)
        return jds.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def taken_apart():
    """Trees, and the options with which they were given to `partition` and `ravel`."""
    frozen = frozen_trees()
    del frozen["module"]  # Equinox's treedefs do not pickle on every JAX
    return {
        "constrained": (start(), {"constraints": WITHIN}),
        "frozen": (frozen, {}),
        "narrowed": ([Scale(jnp.ones(2)), Scale(jnp.ones(1)), "name", 2.0], {"wrt": "!1"}),
        "complex": ({"x": jnp.array([1.0, 2]), "z": jnp.array([3 + 4j])}, {}),
    }


def nnx_model():
    """It has a bare array, which that release trained, and a Variable in two places."""
    from flax import nnx

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    model.kernel[...] = jnp.eye(2)
    model.positions, model.tied = jnp.arange(2.0), model.kernel
    return model
