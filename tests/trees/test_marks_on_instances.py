"""A class chooses buffers, and a mark belongs to one instance and not to a class."""

import copy
import dataclasses
import pickle
from typing import Any

import attrs
import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import KINDS, Pair, Positive, identical, sample

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax


def trained(tree, wrt=None):
    return list(jds.split(tree, wrt=wrt)[0])


def test_a_class_chooses_its_instances_and_what_lies_under_them():
    linear = eqx.nn.Linear(1, 1, use_bias=False, key=jax.random.key(0))
    tree = {"layer": linear, "host": np.ones(1), "number": 1.0, "point": Positive(np.ones(1))}
    assert trained(tree, eqx.nn.Linear) == trained(tree, eqx.Module) == ["layer.weight"]
    assert trained(tree, [Positive, float]) == ["number", "point"]
    assert trained(jds.freeze(tree, np.ndarray, float)) == ["layer.weight"]
    assert trained(jds.unfreeze(jds.freeze(tree), eqx.nn.Linear)) == ["layer.weight"]
    assert trained(jds.freeze(linear, float)) == ["weight"]
    with pytest.raises(ValueError, match="selector LayerNorm chooses no tangent buffer"):
        jds.freeze(tree, eqx.nn.LayerNorm)


@pytest.mark.parametrize("cls", [float, np.ndarray, jax.Array])
def test_the_class_of_a_value_is_refused_among_tracers(cls):
    with pytest.raises(TypeError, match=r"at 'w' is a tracer.*outside jit"):
        jax.jit(lambda tree: jds.freeze(tree, cls))({"w": 1.0})


@pytest.mark.parametrize("cls", KINDS)
def test_calling_a_marked_class_makes_an_instance_that_trains(cls):
    frozen = jds.freeze(sample(cls))
    assert type(sample(type(frozen))) is cls
    assert trained(jax.jit(lambda tree: tree)(frozen)) == []


@jds.register
@attrs.define
class Affine:
    w: Any
    b: Any

    def shifted(self):
        return type(self)(self.w, self.b + 1)

    def doubled(self):
        return type(self)(2 * self.w, self.b)

    def doubled_twice(self):
        return [type(self)(factor * self.w, self.b) for factor in (2, 2)]


@pytest.mark.parametrize("run", [lambda f: f, jax.jit], ids=["eager", "jit"])
@pytest.mark.parametrize("method", [Affine.doubled, lambda layer: layer.doubled_twice()[0]])
def test_a_method_that_replaces_a_frozen_buffer_leaves_it_unclear_what_trains(run, method):
    made = run(method)(jds.freeze(Affine(1.0, 2.0), "w"))
    made = pickle.loads(pickle.dumps(made.shifted()))
    for use in (trained, lambda made: jds.freeze(made, "b"), lambda made: jds.unfreeze(made, "b")):
        with pytest.raises(ValueError, match=r"a copy or a new Affine.*'w'.*unfreeze on the tree"):
            use(made)
    assert trained(jds.unfreeze(made)) == ["w", "b"]
    assert trained(jds.freeze(jds.unfreeze(made), "w")) == ["b"]


def test_a_loss_may_make_such_an_instance():
    def loss(layer):
        return layer.doubled().w * layer.doubled().b

    gradient = jds.grad(loss)(jds.freeze(Affine(3.0, 2.0), "w"))
    assert jds.split(gradient)[0] == {"b": jax.grad(loss)(Affine(3.0, 2.0)).b}


def test_a_changed_copy_keeps_its_marks():
    layer = jds.freeze(Affine(1.0, 2.0), "w")
    assert type(layer.shifted()) is type(attrs.evolve(layer, w=2.0)) is type(layer)
    assert trained(dataclasses.replace(jds.freeze(Pair(1.0, 2.0), "a"), a=3.0)) == ["b"]
    assert trained(copy.copy(jds.freeze({"a": 1.0, "b": 2.0}, "a"))) == ["b"]


@pytest.mark.parametrize("base", [eqx.Module, flax.struct.PyTreeNode])
def test_no_marked_class_reaches_a_users_registry(base):
    seen = []

    class Listing(type(base)):
        def __init__(cls, *args):
            super().__init__(*args)
            seen.append(cls)

    class Layer(base, metaclass=Listing):
        def __init_subclass__(cls):
            super().__init_subclass__()
            seen.append(cls)

    class Dense(Layer):
        w: Any
        b: Any

    frozen = jax.jit(lambda tree: tree)(jds.freeze(Dense(jnp.ones(1), jnp.ones(1)), "w"))
    assert trained(frozen) == ["b"]
    assert set(seen) == {Layer, Dense}


def test_only_an_empty_list_restores_marks_from_keys():
    rebuilt = {**jds.freeze({"a": 1.0, "b": 2.0, "c": 3.0}, "a")}
    assert trained(jds.freeze(rebuilt, [])) == ["b", "c"]
    assert trained(jds.freeze(rebuilt, "b")) == ["a", "c"]


def test_equal_literals_are_no_move():
    params = jds.freeze({"scale": 1.0, "tau": 5.0}, "scale")
    params["tau"] = 1.0
    assert trained(params) == ["tau"]


def test_a_container_prints_its_marks():
    frozen = jds.freeze({"a": 1.0, "b": [2.0, 3.0], "c": (4.0,)}, "a", "b.1", "c")
    text = (
        "dict[frozen a]({'a': 1.0, 'b': list[frozen 1]([2.0, 3.0]), 'c': tuple[frozen 0]((4.0,))})"
    )
    assert repr(frozen) == text


@pytest.mark.parametrize(
    "plain",
    [{"w": 1.0}, {"w": 1.0, "b": 2.0}, {"b": 2.0, "w": 1.0, "a": 3.0}, [1.0, 2.0], (1.0, 2.0, 3.0)],
    ids=str,
)
def test_a_container_flattens_alike_each_time(plain):
    frozen = jds.freeze(plain, "w" if isinstance(plain, dict) else "0")
    for _ in range(3):
        leaves, treedef = jax.tree.flatten(frozen)
        assert leaves == jax.tree.leaves(plain)
        for again in (treedef, pickle.loads(pickle.dumps(treedef))):
            identical(again.unflatten(leaves), frozen)
            assert again.unflatten(leaves) == plain
