"""What is in the files under `released/0.5.0`, whose pickles name this module and its classes.

The functions for NNX need Flax 0.12 or a later one, so they import it when they are called.
"""

import collections
import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from stored_fits import loss
from stored_ties import Reversed, twice_the_share
from stored_trees import Ends, Scale

import jax_diffspec as jds
from jax_diffspec import constraints as c

# Its determinant is -1. It has no zeros, where Adam would magnify a gradient's rounding error.
TURN = np.array([[2, -1, 2], [2, 2, -1], [1, -2, -2]], "float32") / 3


def layout(tree):
    """The key path and the values of each leaf, in their order. A function goes by its name."""
    return [
        [jax.tree_util.keystr(path), leaf.__name__ if callable(leaf) else np.asarray(leaf).tolist()]
        for path, leaf in jax.tree.leaves_with_path(tree)
    ]


def numbered(model):
    """The model with arrays that depend on no random generator."""
    leaves, treedef = jax.tree.flatten(model)
    return treedef.unflatten(
        jnp.asarray((np.arange(x.size).reshape(x.shape) + n + 1) / 8, x.dtype)
        if eqx.is_inexact_array(x)
        else x
        for n, x in enumerate(leaves)
    )


def containers():
    a, b, d, e = (jnp.array([n, n + 1.0]) for n in (1, 3, 5, 7))
    listed, tupled = jds.freeze([a, b, d], "1"), jds.freeze((a, b, d), "0", "2")
    named = jds.freeze({"a": a, "b": b}, "a")
    whole = jds.freeze([Sealed(a, b), d], "0")
    extended = jds.freeze([e], "0")
    extended += listed
    updated = jds.freeze({"d": d, "e": e}, "e")
    updated.update(named)
    return {
        "list": listed,
        "tuple": tupled,
        "dict": named,
        "long list": jds.freeze([jnp.array(float(n)) for n in range(11)], "2", "10"),
        "nested": jds.freeze({"x": [a, (b, {"y": d})], "z": Ends(e, [a + 8])}, "x.1", "z.high"),
        "all frozen": jds.freeze([a, (b, {"y": d}), jnp.array(3)]),
        "points": jds.freeze([Scale(a), Scale(b)], "1"),
        "own flatten": jds.freeze([Reversed(a, b)], lambda _, leaf: leaf is a),
        "sliced list": listed[1:],
        "sliced tuple": tupled[:0:-1],
        "joined lists": [e] + listed,  # noqa: RUF005
        "joined tuples": tupled[:2] + jds.freeze((e, d), "0"),
        "extended list": extended,
        "joined dicts": {"d": d} | named,
        "updated dict": updated,
        "copied keys": {**named, "d": d},
        "whole field of a list": whole,
        "whole field, moved": whole[1:] + whole[:1],
        "whole field of a tuple": jds.freeze((d, Sealed(a, b)), "1"),
        "whole field of a dict": jds.freeze({"s": Sealed(a, b), "d": d}, "s"),
        "int keys": jds.freeze({10: a, 2: b, 1: d}, "10"),
        "float keys": jds.freeze({0.5: a, 1.5: b}, lambda _, leaf: leaf is b),
        "bytes keys": jds.freeze({b"a": a, b"b": b}, lambda _, leaf: leaf is a),
        "tuple keys": jds.freeze({("b", 0): a, ("a", 1): b}, lambda _, leaf: leaf is a),
        "mixed keys": jds.freeze(collections.OrderedDict({"b": a, 0: b, "a": d}), "b", "0"),
        "defaultdict": jds.freeze(collections.defaultdict(list, a=a, b=b), "b"),
    }


@jax.tree_util.register_pytree_node_class
class Sealed:
    """It refuses subclasses, so release 0.5.0 marked it as a whole field of the node above."""

    def __init__(self, low, high):
        self.low, self.high = low, high

    def __init_subclass__(cls):
        raise TypeError("Sealed takes no subclass")

    def tree_flatten(self):
        return (self.low, self.high), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def bend(x):
    return jnp.tanh(x)


class Norm(eqx.Module):
    scale: jax.Array
    eps: float = 1e-5


def equinox_models():
    key = jax.random.key(0)
    mlp = numbered(eqx.nn.MLP(2, 1, 2, 1, bend, bend, key=key))
    stack = eqx.nn.Sequential([mlp.layers[0], eqx.nn.Dropout(0.25), numbered(eqx.nn.LayerNorm(2))])
    return {
        "linear": jds.freeze(mlp.layers[0], "weight"),
        "whole mlp": jds.freeze(mlp),
        "mlp, one layer": jds.freeze(mlp, "layers.0"),
        "mlp, biases": jds.freeze(mlp, "**.bias"),
        "sequential": jds.freeze(stack, "layers.2"),
    }


def nnx_models():
    from flax import nnx
    from stored_layers import Layer, Net, listed

    rngs = nnx.Rngs(0)
    stock = numbered(nnx.Sequential(nnx.Linear(1, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)))
    named = Net(nnx.Dict(second=Layer(1.0), first=Layer(4.0)))
    shared = listed()
    shared.head.w = shared.layers[0].w
    return {
        "module": jds.freeze(Layer(1.0), "w"),
        "stock": jds.freeze(stock, "layers.0.kernel", "layers.1"),
        "whole model": jds.freeze(listed()),
        "list": jds.freeze(listed(), "layers.0"),
        "dict": jds.freeze(named, "layers.second"),
        "shared": jds.freeze(shared, "head.w"),
    }


class Above(c.Constraint):
    def __init__(self, floor):
        self.floor = floor

    def to_free(self, value):
        return jnp.log(value - self.floor)

    def from_free(self, free):
        return self.floor + jnp.exp(free)


def start(name):
    """The parameters of each run."""
    return {
        "only": lambda: {"rows": jnp.arange(6.0).reshape(3, 2), "gains": jnp.array([-1.0, 2, 3])},
        "ties": lambda: {
            "share": jnp.array(0.25),
            "end": jnp.array(0.5),
            "widths": [jnp.array(1.5), jnp.array(1.5)],
        },
        "sets": lambda: {
            "tau": jnp.array([2.0, 0.5]),
            "turn": jnp.array(TURN),
            "frame": jnp.array(TURN[:, :2]),
            "level": jnp.array(3.0),
        },
        "marks": lambda: containers()["nested"],
        "mlp": lambda: equinox_models()["mlp, one layer"],
        "float field": lambda: Norm(jnp.array([1.0, 2])),
        "nnx": lambda: nnx_models()["list"],
        "plain variable": with_a_plain_variable,
    }[name]()


def with_a_plain_variable():
    from flax import nnx
    from stored_layers import Layer

    model = Layer(1.0)
    model.table = nnx.Variable(jnp.array([4.0, 5]))
    return model


WITHIN = {
    "only": {"rows": c.only(np.array([2, 0])), "gains": c.only(slice(1, None), c.positive)},
    "ties": {
        "share": c.between(0.1, 0.9),
        "widths.*": c.shared(c.positive),
        "end": c.derived(twice_the_share),
    },
    "sets": {"tau": c.positive, "turn": c.orthogonal, "frame": c.orthogonal, "level": Above(1.0)},
}
RUNS = [*WITHIN, "marks", "mlp"]


def optimizer(name):
    return jds.wrap_optimizer(optax.adam(0.05), constraints=WITHIN.get(name, {}))


def curved_loss(params):
    """Its gradient changes at each step, so Adam's steps depend on the moments."""
    return loss([jnp.square(x) for x in jax.tree.leaves(params) if not callable(x)])


@functools.cache
def step_of(name):
    @eqx.filter_jit
    def step(params, state):
        updates, state = optimizer(name).update(jds.grad(curved_loss)(params), state, params)
        return jds.apply_updates(params, updates), state

    return step


def run(name, params, state, steps):
    for _ in range(steps):
        params, state = step_of(name)(params, state)
    return params, state


def nnx_optimizer(model):
    from flax import nnx

    within = {"head.w.value": c.positive, "layers.1.w.value": c.only(1)}
    wrapped = jds.wrap_optimizer(optax.adam(0.05), constraints=within)
    return nnx.Optimizer(model, wrapped, wrt=nnx.Param)


def run_in_place(model, optimizer, steps):
    from flax import nnx

    step = nnx.jit(step_in_place)
    for _ in range(steps):
        step(model, optimizer)


def step_in_place(model, optimizer):
    optimizer.update(model, jds.grad(curved_loss)(model))


# The parameters that were given to `partition` and `ravel`, and the options.
WAYS = {
    "marks": ("marks", {}),
    "narrowed": ("marks", {"wrt": "x"}),
    "mlp": ("mlp", {}),
    **{name: (name, {"constraints": within}) for name, within in WITHIN.items()},
    "bounds": ("ties", {"constraints": WITHIN["ties"], "bounds": True}),
}
