"""The trees in the files under `released/0.2.0`, whose pickles name this module and its classes."""

import collections
import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import optax
from jax.experimental.sparse import BCOO
from stored_model import Band, Head, double

import jax_diffspec as jds
from jax_diffspec.sparse import SparseMatrix

OPTIMIZER = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=0.5))
DENSE = [[2.0, 0], [1, 3]]


class Ends(NamedTuple):
    low: Any
    high: Any


@flax.struct.dataclass
class Struct:
    low: Any
    high: Any


class Module(eqx.Module):
    low: Any
    high: Any
    unit: float = jds.field("constant", default=0.5)


@jds.register(static=("name", "unit"))
@dataclasses.dataclass(frozen=True)
class Labelled:
    low: Any
    high: Any
    name: str = "labelled"
    unit: str = "m"


def zero(x):
    return jnp.zeros_like(x.value)


def retract(x, t):
    return Scale(x.value * jnp.exp(t))


@jds.register_tangent_space(zero=zero, retract=retract)
class Scale(NamedTuple):
    value: Any


def frozen_trees():
    """A tree of each kind, with a frozen buffer and, where it has two, a free one."""
    low, high = jnp.array([1.0, 2]), jnp.array([3.0, 4])
    head = Head(low, high, jnp.array([1, 0]), jnp.float32(0.5), "h")
    by_name = {
        "dict": {"low": low, "high": high},
        "ordered": collections.OrderedDict(low=low, high=high),
        "namedtuple": Ends(low, high),
        "struct": Struct(low, high),
        "module": Module(low, high),
        "slots": Band(low, high),
        "labelled": Labelled(low, high),
    }
    return {name: jds.freeze(tree, "low") for name, tree in by_name.items()} | {
        "list": jds.freeze([low, high], "0"),
        "tuple": jds.freeze((low, high), "0"),
        "dataclass": jds.freeze(head, "offset"),
        "from above": jds.freeze(Labelled(Labelled(low, high), high), "low.high"),
        "bcoo": jds.freeze(BCOO.fromdense(jnp.array(DENSE))),
        "matrix": jds.freeze(SparseMatrix.fromdense(jnp.array(DENSE))),
        "space": jds.freeze(Scale(low)),
    }


def partitioned():
    """Trees and their `wrt=`, whose `rest` that release could pickle and load again."""
    frozen, w = frozen_trees(), jnp.array([5.0, 6])
    plain = {"w": w, "n": jnp.arange(2), "f": double, "name": "plain", "none": None, "skip": w}
    kinds = ("dict", "ordered", "namedtuple", "struct", "labelled", "list", "tuple")
    return {
        "plain": (plain, "w"),
        "frozen": ({name: frozen[name] for name in (*kinds, "from above", "bcoo")}, None),
        "bcoo": (BCOO.fromdense(jnp.array(DENSE)), None),
        "space": ([Scale(w), frozen["space"], jax.random.PRNGKey(0)], None),
        "state": ([equinox_state(), w], None),
    }


def equinox_state():
    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")[1]


def held_by_others():
    """What other libraries hold fixed, and that release took for parameters."""
    import paramax
    from flax import nnx

    return {
        "w": jnp.array([1.0, 2]),
        "paramax": paramax.NonTrainable(jnp.array([3.0, 4])),
        "state": equinox_state(),
        "metric": nnx.metrics.MetricState(jnp.ones(2)),
    }


def step(params, state):
    """Every buffer gets a gradient of ones, which needs no loss for each kind of tree."""
    gradient = jds.tree.map(jnp.ones_like, jds.zero_tangent(params))
    updates, state = OPTIMIZER.update(gradient, state, params)
    return jds.apply_updates(params, updates), state
