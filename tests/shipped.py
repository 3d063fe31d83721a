"""A model that `test_shipping.py` sends to other processes, which import this module."""

import dataclasses
import enum
from typing import Any, NamedTuple

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Settings:
    dtype: Any
    sizes: tuple


@jds.register
@dataclasses.dataclass(frozen=True)
class Layer:
    weight: Any
    gain: Any = jds.field("constant")
    options: Any = jds.field("static")


@jds.register(constant="gain")
class Ends(NamedTuple):
    weight: Any
    gain: Any


@jds.register
class Module(eqx.Module):
    weight: Any
    gain: Any = jds.field("constant")
    options: Any = eqx.field(static=True)


@jds.register(constant="gain")
@flax.struct.dataclass
class Struct:
    weight: Any
    gain: Any
    options: Any = flax.struct.field(pytree_node=False)


def model():
    options = (Mode.FAST, jax.nn.relu, Settings(jnp.dtype("bfloat16"), (1, 2.5, None, "a")), True)
    one, two = jnp.array(1.5), jnp.array(2.0)
    nodes = [Layer(one, two, options), Ends(one, two)]
    nodes += [Module(one, two, options), Struct(one, two, options)]
    tree = {
        "free": nodes,
        "frozen": jds.freeze(nodes),
        "calibrated": jds.unfreeze(nodes[0], "gain"),
        "A": SparseMatrix.fromdense(jnp.eye(2)),
        "pair": (one, two),
        "by number": {1: one, 0: two},
        "bias": one,
    }
    return jds.freeze(tree, "bias", "pair.0", "by number.1")


def loss(tree):
    floats = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.sum(leaf**2) for leaf in floats)
