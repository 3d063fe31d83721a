"""What is in the files under `released/0.4.0`, whose pickles name this module and its classes."""

import collections
import dataclasses
from typing import Any

import attrs
import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import stored_trees
from jax.experimental.sparse import BCOO
from stored_fits import WITHIN, Decay, loss
from stored_trees import DENSE, Ends, Module, Scale

import jax_diffspec as jds
from jax_diffspec import constraints as c
from jax_diffspec.fit import least_squares
from jax_diffspec.sparse import SparseMatrix


@jds.register(tangent=("low", "high"))
class Plain:
    def __init__(self, low, high):
        self.low, self.high = low, high


@jds.register
@attrs.define
class Attrs:
    low: Any
    high: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class JaxDataclass:
    low: Any
    high: Any


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Reversed:
    low: Any
    high: Any

    def tree_flatten(self):
        return (self.high, self.low), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*reversed(children))


def frozen_trees():
    """Those of the earlier releases, and more kinds."""
    low, high, last = jnp.array([1.0, 2]), jnp.array([3.0, 4]), jnp.array([5.0, 6])
    bcoo, matrix = BCOO.fromdense(jnp.array(DENSE)), SparseMatrix.fromdense(jnp.array(DENSE))
    layers = {"layers": [{"w": low, "b": high}, Ends(last, (low + 6, high + 6))], "n": jnp.array(3)}
    held = {"bcoo": bcoo, "matrix": matrix, "space": Scale(low), "w": last}
    module = Module([low, high], Module(last, low + 6))
    return stored_trees.frozen_trees() | {
        "int keys": jds.freeze({10: low, 2: high, 1: last}, "10"),
        "mixed keys": jds.freeze(collections.OrderedDict({"b": low, 0: high, "a": last}), "b", "0"),
        "nested keys": jds.freeze({"b": {1: low, 0: high}, "a": last}, "b.1", "a"),
        "tuple keys": jds.freeze({("b", 0): low, ("a", 1): high}, lambda _, leaf: leaf is low),
        "defaultdict": jds.freeze(collections.defaultdict(list, low=low, high=high), "low"),
        "FrozenDict": jds.freeze({"p": flax.core.FrozenDict(low=low, high=high), "q": last}, "p"),
        "plain": jds.freeze(Plain(low, high), "low"),
        "attrs": jds.freeze(Attrs(low, high), "low"),
        "jax dataclass": jds.freeze(JaxDataclass(low, high), "low"),
        "own flatten": jds.freeze(Reversed(low, high), lambda _, leaf: leaf is low),
        "whole list": jds.freeze([low, (high, last)]),
        "whole layers": jds.freeze(layers),
        "some layers": jds.freeze(layers, "layers.0", "layers.1.high.1"),
        "module of layers": jds.freeze(module, "low.1", "high.low"),
        "held": jds.freeze(held, "bcoo", "matrix", "space"),
        "listed": jds.freeze([bcoo, matrix, Scale(low), Scale(high)], "0", "2"),
    }


def layout(tree):
    """The key path and the values of each leaf, in their order."""
    pairs = jax.tree.leaves_with_path(tree)
    return [[jax.tree_util.keystr(path), np.asarray(leaf).tolist()] for path, leaf in pairs]


def twice_the_share(params):
    return 2 * params["share"]


TIES = {
    "share": c.between(0.1, 0.9),
    "widths.*": c.shared(c.positive),
    "end": c.derived(twice_the_share),
    "rows": c.only(np.array([2, 0])),
    "gains": c.only(slice(1, None), c.positive),
}
CONSTRAINTS = (
    WITHIN | TIES | {"bounds": c.between(np.array([-1.0, 0]), None), "equal.*": c.shared()}
)
OPTIMIZERS = {
    "only": jds.wrap_optimizer(
        optax.adam(0.05), constraints={x: TIES[x] for x in ("rows", "gains")}
    ),
    "shared": jds.wrap_optimizer(optax.adam(0.05), constraints={"widths.*": c.shared()}),
    "all": jds.wrap_optimizer(optax.adam(0.05), constraints=TIES),
    "by_rows": jds.wrap_optimizer(optax.adam(0.05)),
}
WAYS = {
    "natural": {"constraints": False},
    "narrowed": {"wrt": "!rows", "constraints": {}},
    "tied": {"constraints": TIES},
    "bounds": {"constraints": {"share": TIES["share"]}, "bounds": True},
    "tied bounds": {"constraints": TIES, "bounds": True},
}


def start():
    return {
        "decay": jds.freeze(Decay(jnp.array([2.0, 0.5]), jnp.array(3.0)), "amp"),
        "share": jnp.array(0.25),
        "end": jnp.array(0.5),
        "widths": [jnp.array(1.5), jnp.array(1.5)],
        "rows": jnp.arange(6.0).reshape(3, 2),
        "gains": jnp.array([-1.0, 2, 3]),
        "steps": jnp.array(7),
    }


def curved_loss(params):
    """Its gradient changes at each step, so Adam's steps depend on the moments."""
    return loss(jax.tree.map(jnp.square, params))


def look_up(params):
    return jnp.sum(params["rows"][jnp.array([2, 0, 2])] ** 2)


def run(name, params, state, steps):
    gradient = jds.grad(look_up, rows="rows") if name == "by_rows" else jds.grad(curved_loss)

    @jax.jit
    def step(params, state):
        updates, state = OPTIMIZERS[name].update(gradient(params), state, params)
        return jds.apply_updates(params, updates), state

    for _ in range(steps):
        params, state = step(params, state)
    return params, state


def residuals(params):
    """The data fall below zero, so a positive offset ends at its bound."""
    t = jnp.arange(8.0)
    y = 3 * jnp.exp(-t / 2) - 0.2 + 0.05 * jnp.cos(5 * t)
    return params["amp"] * jnp.exp(-t / params["taus"][0]) + params["offset"] - y


def area(params):
    return params["amp"] * params["taus"][0]


# What each fit adds to the start, and its constraints.
FITS = {
    "plain": ({}, {}),
    "at a bound": ({}, {"offset": c.positive, "amp": c.between(0, 10)}),
    "tied": (
        {"taus": [1.0, 1.0], "area": 0.0},
        {"taus.*": c.shared(c.positive), "area": c.derived(area)},
    ),
    "undetermined": ({"unused": 1.0}, {}),
    "frozen": ({"taus": jds.freeze([1.0, 5.0], "1")}, {}),
}


def fit_of(name, **options):
    more, constraints = FITS[name]
    params = {"amp": 2.0, "taus": [1.0], "offset": 0.1} | more
    return least_squares(residuals, params, constraints=constraints, **options)


def readings(fit):
    """The numbers that a user reads from a fit."""
    return {
        "params": dict(layout(fit.params)),
        "errors": {path: error.tolist() for path, error in fit.errors.items()},
        "covariance": fit.covariance.tolist(),
        "chi_square": fit.chi_square,
        "degrees_of_freedom": fit.degrees_of_freedom,
        "error_of": float(fit.error_of(area)),
    }
