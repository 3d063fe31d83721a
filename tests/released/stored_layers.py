"""The NNX models in the files under `released/0.4.0/nnx`. They need Flax 0.12 or a later one."""

import jax
import jax.numpy as jnp
from flax import nnx
from stored_fits import loss
from stored_trees import OPTIMIZER

import jax_diffspec as jds


class Layer(nnx.Module):
    def __init__(self, first):
        self.w, self.b = nnx.Param(jnp.array([first, first + 1])), nnx.Param(jnp.array(first + 2))


class Net(nnx.Module):
    def __init__(self, layers):
        self.layers, self.head = layers, Layer(7.0)
        self.mean = nnx.BatchStat(jnp.array(0.5))


def listed():
    return Net(nnx.List([Layer(1.0), Layer(4.0)]))


def frozen_models():
    named = Net(nnx.Dict(second=Layer(1.0), first=Layer(4.0)))
    sequence = nnx.Sequential(Layer(1.0), Layer(4.0))
    long = nnx.List([nnx.Param(jnp.array(float(n))) for n in range(11)])  # "10" sorts before "2"
    linear = nnx.Linear(1, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    shared = listed()
    shared.head.w = shared.layers[0].w
    return {
        "module": jds.freeze(Layer(1.0), "w"),
        "linear": jds.freeze(linear, "kernel"),
        "variable": jds.freeze(nnx.Param(jnp.ones(2))),
        "list, whole model": jds.freeze(listed()),
        "list, all layers": jds.freeze(listed(), "layers"),
        "list, one layer": jds.freeze(listed(), "layers.0"),
        "list, one buffer": jds.freeze(listed(), "layers.1.w"),
        "long list": jds.freeze(long, "2", "10"),
        "sequential, whole model": jds.freeze(sequence),
        "sequential, one layer": jds.freeze(sequence, "layers.1"),
        "dict, whole model": jds.freeze(named),
        "dict, one layer": jds.freeze(named, "layers.second"),
        "shared, frozen": jds.freeze(shared, "head.w"),
        "shared, free": jds.freeze(shared, "head.b"),
    }


def trained_models():
    return {"plain": listed(), "frozen": jds.freeze(listed(), "layers.0")}


def run(model, state, steps):
    for _ in range(steps):
        gradient = jds.grad(lambda x: loss(jax.tree.map(jnp.square, x)))(model)
        updates, state = OPTIMIZER.update(gradient, state, model)
        model = jds.apply_updates(model, updates)
    return model, state
