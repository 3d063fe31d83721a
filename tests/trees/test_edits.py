"""A mark stays with its buffer when a frozen tree is edited, or the next call is an error."""

import collections
import dataclasses
import gc
import pickle
import random
import weakref
from typing import Any

import equinox as eqx
import flax.linen as nn
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from support import neighbour

import jax_diffspec as jds


@jds.register
@dataclasses.dataclass(frozen=True)
class Record:
    first: Any
    second: Any


class Module(eqx.Module):
    first: Any
    second: Any


@jax.tree_util.register_pytree_node_class
class Custom:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def tree_flatten(self):
        return (self.first, self.second), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


KEYS = [("a", "b", "c"), (0, 1, 2), ((0, "a"), (0, "b"), (1, "a")), (0.5, 1.5, 2.5)]


class Trees:
    """Random trees and edits. Each buffer has a value of its own, by which it is tracked."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.count = 0

    def buffer(self):
        self.count += 1
        return np.full((), self.count, "float32")

    def node(self, depth):
        def child():
            return self.node(depth - 1) if depth and self.random.random() < 0.6 else self.buffer()

        kind = self.random.choice(
            [list, tuple, dict, collections.OrderedDict, Record, Module, Custom]
        )
        if kind in (list, tuple):
            return kind(child() for _ in range(3))
        if issubclass(kind, dict):
            return kind((key, child()) for key in self.random.choice(KEYS))
        return kind(child(), child())

    def edited(self, node):
        """The node after one edit, in it or below it."""
        steps = self.steps(node)
        step = self.random.choice(steps)
        child = self.get(node, step)
        if not hasattr(child, "dtype") and self.random.random() < 0.6:
            return self.put(node, step, self.edited(child))
        edits = [
            lambda: self.put(node, step, self.node(0)),
            lambda: {"base": node, "adapter": self.node(0)},
        ]
        # An array that is read out of a tuple, and left out of the new one, leaves no trace.
        if not isinstance(node, tuple) or not hasattr(child, "dtype"):
            edits.append(lambda: self.put(node, step, Record(child, self.buffer())))
        if isinstance(node, list | tuple):
            kind = list if isinstance(node, list) else tuple
            edits += [
                lambda: node[::-1],
                lambda: node[1:] + kind([self.buffer()]),
                lambda: kind([self.buffer()]) + node[:2],
                lambda: node[2:] + node[:2],
            ]
        if isinstance(node, list):
            edits += [
                lambda: node.insert(0, self.buffer()) or node,
                lambda: node.insert(0, node.pop()) or node,
                lambda: node.append(self.buffer()) or node,
                lambda: node.reverse() or node,
                lambda: self.swapped(node, steps[0], steps[-1]),
            ]
        if isinstance(node, dict):
            new_key = max(node) + max(node) if max(node) else 1
            edits += [
                lambda: {**node},
                lambda: dict(reversed(node.items())),
                lambda: node | {new_key: self.buffer()},
                lambda: {new_key: self.buffer()} | node,
                lambda: node.update({new_key: node.pop(step)}) or node,
                lambda: self.swapped(node, steps[0], steps[-1]),
            ]
        return self.random.choice(edits)()

    @staticmethod
    def swapped(node, one, other):
        node[one], node[other] = node[other], node[one]
        return node

    @staticmethod
    def steps(node):
        if isinstance(node, dict):
            return list(node)
        return list(range(len(node))) if isinstance(node, list | tuple) else ["first", "second"]

    @staticmethod
    def get(node, step):
        return node[step] if isinstance(node, dict | list | tuple) else getattr(node, step)

    @staticmethod
    def put(node, step, value):
        if isinstance(node, tuple):
            return node[:step] + (value,) + node[step + 1 :]  # noqa: RUF005
        if isinstance(node, Module):
            return eqx.tree_at(lambda module: getattr(module, step), node, value)
        if isinstance(node, Record):
            return dataclasses.replace(node, **{step: value})
        if isinstance(node, Custom):
            setattr(node, step, value)
        else:
            node[step] = value
        return node


def values(tree):
    return {float(leaf) for leaf in jax.tree.leaves(tree)}


def trained(tree):
    return values(jds.split(tree)[0])


def paths(tree):
    return list(jds.split(tree)[0])


def test_random_edits():
    outcomes = collections.Counter()
    for seed in range(400):
        trees = Trees(seed)
        tree = trees.node(2)
        frozen = {x for x in sorted(values(tree)) if trees.random.random() < 0.6} or values(tree)
        tree = jds.freeze(tree, lambda _, leaf, frozen=frozen: float(leaf) in frozen)
        for _ in range(3):
            try:
                tree = trees.edited(tree)
                found = trained(tree)
            except (TypeError, ValueError) as error:
                assert "freeze" in str(error), seed
                outcomes["refused"] += 1
                break
            assert found == values(tree) - frozen, seed
            outcomes["kept"] += 1
    assert outcomes["kept"] > 2 * outcomes["refused"] > 0, outcomes


def test_random_edits_of_nnx_models_are_never_refused():
    nnx = neighbour("flax.nnx")
    for seed in range(20):
        choices, numbers = random.Random(seed), iter(range(100))

        def layer(numbers=numbers):
            module = nnx.Module()
            module.w, module.b = (nnx.Param(jnp.float32(next(numbers))) for _ in "wb")
            return module

        model = nnx.Sequential(*(layer() for _ in range(4)))
        frozen = set(choices.sample(range(8), 6))
        model = jds.freeze(model, lambda _, leaf, frozen=frozen: float(leaf) in frozen)
        layers = model.layers
        layers[0].w, layers[3].b = layers[3].b, layers[0].w
        layers.insert(choices.randrange(4), layer())
        layers[1] = nnx.Sequential(layers[1], layer())
        layers[choices.randrange(5)] = layer()
        layers.reverse()
        model = nnx.Sequential(*layers[1:], layer())
        assert trained(model) == values(nnx.state(model)) - frozen


def test_a_box_of_linen_is_opened():
    init = nn.with_partitioning(nn.initializers.ones, (None, None))
    boxed = nn.Dense(2, kernel_init=init).init(jax.random.key(0), jnp.ones(2))
    frozen = jds.freeze(boxed, "**.kernel")
    assert paths(frozen) == paths(nn.unbox(frozen)) == ["params.bias"]


def test_marked_dicts_are_joined():
    first, second = jds.freeze({"a": 1.0, "b": 2.0}, "a"), jds.freeze({"c": 3.0, "d": 4.0}, "c")
    assert paths(first | second) == paths({"c": 0.0} | first | second) == ["b", "d"]
    first.update(second)
    assert paths(jax.jit(lambda x: x)(first)) == ["b", "d"]


def test_a_flat_dict_of_flax_shows_its_lost_marks():
    flat = flatten_dict(jds.freeze({"layer": {"w": 1.0, "b": 2.0}}, "layer.w"))
    with pytest.raises(ValueError, match="was frozen"):
        paths(flat)
    assert trained(jds.freeze(flat, [])) == {2}


def test_a_refused_edit_changes_nothing_and_its_cure_works():
    weights = jds.freeze([1.0, 2.0], "0")
    with pytest.raises(TypeError, match=r"\['0'\].*slices and \+"):
        weights.insert(0, 3.0)
    assert weights == [1, 2] and trained([3.0] + weights) == {2, 3}  # noqa: RUF005

    wrapped = jax.tree.map(lambda x: {"base": x, "delta": 0.0}, weights)
    with pytest.raises(ValueError, match=r"'0' was a frozen buffer, and is now a dict.*unfreeze"):
        paths(wrapped)
    assert paths(jds.freeze(jds.unfreeze(wrapped), "*.base")) == ["0.delta", "1.delta"]


def test_a_node_that_can_hold_no_mark_is_frozen_as_a_whole():
    tree = jds.freeze({"f": jax.tree_util.Partial(max, 1.0, 2.0), "w": 3.0}, "f")
    for same in (tree, pickle.loads(pickle.dumps(tree)), jds.freeze(tree, []), tree | {}):
        assert paths(same) == ["w"]


def test_a_frozen_dataclass_of_any_library_equals_its_original():
    plain = jax.tree_util.register_dataclass(dataclasses.make_dataclass("P", ["a"], frozen=True))
    struct = flax.struct.dataclass(type("S", (), {"__annotations__": {"a": float}}))
    for cls in (plain, struct):
        assert jds.freeze(cls(1.0)) == cls(1.0) == jds.freeze(cls(1.0)) != cls(2.0)
        assert hash(jds.freeze(cls(1.0))) == hash(cls(1.0))


@pytest.mark.parametrize("base", [eqx.Module, flax.struct.PyTreeNode])
def test_a_new_default_keeps_the_role(base):
    class Quiet(base):
        w: float
        gain: float = jds.field("constant", default=1.0)

    class Loud(Quiet):
        gain: float = 2.0

    gradient = jds.grad(lambda m: m.w * m.gain)(Loud(3.0))
    assert (gradient.w, gradient.gain) == (2, jds.NoTangent)


@pytest.mark.parametrize("make", [lambda cls: cls, jax.tree_util.register_dataclass])
def test_an_alias_is_refused_after_a_clean_instance(make):
    Net = jds.register(make(dataclasses.make_dataclass("Net", ["all", "first"])), constant="first")
    layer = {"w": jnp.array(3.0)}
    gradient = jds.grad(lambda net: net.all[0]["w"] * net.first["w"])
    assert gradient(Net([layer], dict(layer))).all[0]["w"] == 3
    with pytest.raises(ValueError, match="holds the same dict"):
        gradient(Net([layer], layer))


@jds.register_tangent_space(
    zero=lambda x: jnp.zeros(x.values.shape[:-1]), retract=lambda x, t: x, static="f"
)
@dataclasses.dataclass
class Point:
    values: Any
    f: Any


@pytest.mark.parametrize("depth", [0, 12])
@pytest.mark.parametrize(
    "use",
    [
        lambda tree: jds.apply_updates(tree, jds.zero_tangent(tree)),
        lambda tree: jds.grad(lambda _: 0.0)(tree),
        lambda tree: jds.partition(jds.freeze(tree)),
        lambda tree: jds.explain(Point(jnp.ones((2, 3)), tree.f)),
    ],
)
def test_no_cache_keeps_an_array_in_a_static_closure_alive(use, depth):
    Model = jds.register(dataclasses.make_dataclass("Model", ["w", "f"]), static="f")

    def watched():
        array = held = np.ones(3)
        for _ in range(depth):
            held = [held]
        use(Model(jnp.ones(2), lambda: held))
        return weakref.ref(array)

    array = watched()
    gc.collect()
    assert array() is None


def test_no_cache_keeps_the_bounds_of_a_constraint_alive():
    within = jds.constraints.between(np.zeros(3), None)
    jds.partition({"w": jnp.ones(3)}, constraints={"w": within})
    bound = weakref.ref(within.low)
    del within
    gc.collect()
    assert bound() is None


def test_a_mutable_holder_is_not_told_to_register_in_silence():
    def holder(module):
        namespace = {"__module__": module, "freeze": None}
        instance = type("Parameter", (), namespace)()
        instance.value = jnp.ones(2)
        return instance

    with pytest.raises(TypeError, match=r"Do not register.*untie.*pz\.unbind_params"):
        jds.grad(lambda p: p.value.sum())(holder("penzai.core.variables"))
    with pytest.raises(TypeError, match=r"register\(Parameter\).*unties shared weights"):
        jds.grad(lambda p: p.value.sum())(holder("mine"))


def test_a_function_that_chooses_nothing():
    for use in (jds.freeze, jds.mask, lambda tree, wrt: jds.split(tree, wrt=wrt)):
        with pytest.raises(ValueError, match=r"chooses no tangent buffer.*such as 'w'"):
            use({"w": 1.0}, lambda path, _: path == "/w")


def test_an_average_of_constants_and_running_statistics():
    @jds.register(constant="mean")
    @dataclasses.dataclass
    class Norm:
        w: float
        mean: float

    def blend(old, new):
        return (old + new) / 2

    old, new = Norm(0.0, 2.0), Norm(2.0, 4.0)
    with pytest.raises(ValueError, match=r"'mean' is constant.*constants=True.*constants=False"):
        jds.tree.map(blend, old, new, frozen=True)
    assert jds.tree.map(blend, old, new, constants=True) == Norm(1, 3)
    assert jds.tree.map(blend, old, new, constants=False) == Norm(1, 2)
    assert jds.tree.map(blend, old, Norm(2.0, 2.0)) == Norm(1, 2)

    layer, before = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
    _, after = jax.vmap(layer, (0, None), (0, None), axis_name="batch")(jnp.ones((2, 1)), before)
    average = jds.tree.map(
        blend, (before, eqx.nn.Dropout()), (after, eqx.nn.Dropout(0.1)), frozen=True
    )
    means = [state.get(layer.batch_state_index)[0] for state in (before, after, average[0])]
    assert means[2] == blend(*means[:2]) != means[0] and average[1].p == 0.5
    assert average[0].get(layer.batch_counter) == 1


def test_a_subclass_of_list_refuses_to_shift_its_marks():
    class Layers(list):
        pass

    jax.tree_util.register_pytree_node(Layers, lambda x: (list(x), None), lambda _, x: Layers(x))
    layers = jds.freeze(Layers([jnp.array(1.0), jnp.array(2.0)]), "0")
    with pytest.raises(TypeError, match="unfreeze"):
        layers.reverse()
    with pytest.raises(TypeError, match="cannot move"):
        layers[1] = layers[0]
    layers.append(jnp.array(3.0))
    assert jds.split(layers)[0] == {"1": 2, "2": 3}


def test_setdefault_brings_a_mark_along():
    base = jds.freeze({"a": jnp.array(1.0), "b": jnp.array(2.0), "c": jnp.array(3.0)}, "a")
    model = jds.freeze({"c": jnp.array(4.0)})
    assert [model.setdefault(key, value) for key, value in base.items()] == [1, 2, 4]
    assert list(jds.split(model)[0]) == ["b"]
