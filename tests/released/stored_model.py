"""The model in the files under `released/`. Their pickles name this module and its classes."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import optax

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

OPTIMIZER = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=0.5))


@jds.register(tangent=("gain", "offset"), structure="order", static="name")
@dataclasses.dataclass(frozen=True)
class Head:
    gain: Any
    offset: Any
    order: Any
    scale: Any
    name: str


@jds.register(tangent=("low", "high"))
@dataclasses.dataclass(frozen=True, slots=True)
class Band:
    low: Any
    high: Any


def start():
    head = Head(jnp.array([1.0, 2]), jnp.array([3.0, 4]), jnp.array([1, 0]), jnp.float32(0.5), "h")
    return {
        "A": SparseMatrix.fromdense(jnp.array([[2.0, 0], [1, 3]])),
        "head": jds.freeze(head, "offset"),
        "band": jds.freeze(Band(jnp.float32(1), jnp.float32(2)), "low"),
    }


def loss(params):
    head, band = params["head"], params["band"]
    y = (params["A"] @ head.gain + head.offset)[head.order] * head.scale
    return jnp.sum(y**2) + band.low * band.high**2


def step(params, state):
    updates, state = OPTIMIZER.update(jds.grad(loss)(params), state, params)
    return jds.apply_updates(params, updates), state


def double(x):
    return 2 * x


def layers():
    """Other libraries' layers, with floats that the first release took for parameters."""
    from flax import nnx

    norm = {"scale": nnx.Param(jnp.ones(2)), "mean": nnx.BatchStat(jnp.ones(2))}
    return {"dropout": eqx.nn.Dropout(0.5), "norm": norm}


def layers_step(params, state):
    gradient = jds.grad(lambda p: jnp.sum(p["norm"]["scale"][...] ** 2))(params)
    updates, state = OPTIMIZER.update(gradient, state, params)
    return jds.apply_updates(params, updates), state
