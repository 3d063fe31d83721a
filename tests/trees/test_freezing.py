import collections
import copy
import dataclasses
import functools
import pickle
import tempfile

import attrs
import cloudpickle
import equinox as eqx
import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized
from flax import serialization
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.experimental.sparse import BCOO
from support import (
    OURS,
    OWN_FLATTEN,
    Attrs,
    Frozen,
    Module,
    Pair,
    Positive,
    Slotted,
    by_name,
    close,
    identical,
    orbax,
    sample,
    trees_close,
)

import jax_diffspec as jds
from jax_diffspec import NoTangent
from jax_diffspec.sparse import SparseMatrix

pytestmark = pytest.mark.every_jax


Point = collections.namedtuple("Point", "x y")


class Weights(flax.struct.PyTreeNode):
    x: jax.Array
    y: jax.Array


def product(p):
    return p.a**2 * p.b**2


def trainable(tree):
    return list(jds.split(tree)[0])


class FreezeTest(parameterized.TestCase):
    @parameterized.named_parameters(by_name(OURS))
    def test_marks_a_copy_and_the_mark_lasts(self, cls):
        x = sample(cls)
        frozen = jds.freeze(x, "w")
        self.assertIsInstance(frozen, cls)
        self.assertIs(frozen.w, x.w)
        self.assertEqual(trainable(x), ["w"])
        clones = [copy.copy(frozen), copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))]
        clones += [jax.jit(lambda x: x)(frozen), jax.tree.map(jnp.negative, frozen)]
        if cls in (Frozen, Slotted):
            clones.append(dataclasses.replace(frozen, w=x.c))
        if cls is Attrs:
            clones.append(attrs.evolve(frozen, w=x.c))
        self.assertEqual([trainable(clone) for clone in clones], [[]] * len(clones))
        self.assertEqual(jax.tree.structure(jds.unfreeze(frozen, "w")), jax.tree.structure(x))

    def test_holds_in_nested_transforms(self):
        p = jds.freeze(Pair(2.0, 3.0), "a")
        self.assertEqual(jax.jit(jds.grad(product))(p), Pair(NoTangent, 24.0))
        self.assertEqual(jds.grad(lambda p: jds.grad(product)(p).b)(p), Pair(NoTangent, 8.0))
        self.assertEqual(jds.hessian(product)(p), Pair(NoTangent, Pair(NoTangent, 8.0)))

    def test_a_new_value_causes_no_retrace(self):
        traces = []

        @jax.jit
        def gradient(p):
            traces.append(1)
            return jds.grad(product)(p).b

        p = jds.freeze(Pair(2.0, 3.0), "a")
        others = dataclasses.replace(p, a=1.0), jds.freeze(Pair(4.0, 3.0), "a")
        self.assertEqual([gradient(x) for x in (p, *others)], [24, 6, 96])
        self.assertLen(traces, 1)

    def test_order_of_names_does_not_matter(self):
        p = Pair(1.0, 2.0)
        one_by_one = jds.freeze(jds.freeze(p, "b"), "a")
        self.assertEqual(jax.tree.structure(one_by_one), jax.tree.structure(jds.freeze(p)))

    def test_unfreezing_reaches_inner_instances(self):
        plain = Pair(Pair(1.0, 2.0), [3.0, 4.0])
        both = jds.freeze(Pair(jds.freeze(plain.a, "a"), plain.b), "a.b", "b.0")
        self.assertEqual((trainable(both), trainable(both.a)), (["b.1"], []))
        identical(jds.unfreeze(both), plain)
        self.assertEqual(trainable(jds.unfreeze(both, "a")), ["a.a", "a.b", "b.1"])

    def test_arithmetic_on_a_matrix_is_never_frozen(self):
        F = jds.freeze(SparseMatrix.fromdense(jnp.eye(2)))
        batch = jax.tree.map(lambda x: x[None], F)
        for result in (-F, F * -1, F / 2, F + F, 0 - F, sum([F]), batch.sum(0)):
            self.assertEqual(trainable(result), ["data"])
        for result in (F.T, F.astype(float), F.with_data(F.data), F.sum_duplicates()):
            self.assertEqual(trainable(result), [])

    def test_only_tangent_fields(self):
        with self.assertRaisesRegex(ValueError, "'c' is constant.*only narrow"):
            jds.freeze(sample(Frozen), "c")


class FreezeNumpyTest(parameterized.TestCase):
    def test_holds_under_jit(self):
        tree = [Pair(np.array(2.0), jnp.array(3.0)), Pair([np.ones(1)], Pair(np.ones(1), 1.0))]
        frozen = jds.freeze_numpy(tree)
        self.assertEqual(trainable(frozen), ["0.b", "1.b.b"])
        g = jax.jit(jds.grad(lambda t: product(t[0])))(frozen)
        self.assertIs(g[0].a, NoTangent)
        close(g[0].b, 24.0)

    def test_refuses_tracers(self):
        with self.assertRaisesRegex(TypeError, "'a' is a tracer"):
            jax.jit(jds.freeze_numpy)(Pair(np.ones(1), 1.0))

    def test_any_tree(self):
        one = np.array(1.0, np.float32)
        tree = {"m": Module(one, 0, 0), "l": [one, 1.0], "s": 1 / one, "p": Positive(one)}
        tree |= {"q": Positive(jnp.ones(())), "t": (np.arange(2), jnp.ones(1))}
        self.assertEqual(
            trainable(jax.jit(lambda x: x)(jds.freeze_numpy(tree))), ["l.1", "q", "t.1"]
        )
        self.assertEqual(trainable(jds.freeze_numpy(Positive(one))), [])
        self.assertEqual(trainable(jds.unfreeze(jds.freeze(Positive(one)))), [""])

    def test_refuses_a_bare_array(self):
        with self.assertRaisesRegex(TypeError, "cannot be frozen.*wrt="):
            jds.freeze_numpy(np.ones(1))


def trees():
    """For each kind of node: a tree, a selector, and what still trains."""
    a, b = jnp.ones(2), jnp.full(2, 2.0)
    mlp = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    linen = nn.Dense(2).init(jax.random.key(0), a)
    yield "mlp", (mlp, "layers.0", ["layers.1.weight", "layers.1.bias"])
    yield "linen", (linen, "**.kernel", ["params.bias"])
    yield "frozen_dict", (flax.core.freeze(linen["params"]), "kernel", ["bias"])
    yield "namedtuple", (Point(a, b), "x", ["y"])
    yield "struct", (Weights(a, b), "x", ["y"])
    yield "list", ([a, b], "0", ["1"])
    yield "tuple", ((a, b), lambda path, leaf: leaf[0] == 1, ["1"])
    yield "ordered", (collections.OrderedDict(z=a, a=b), "z", ["a"])
    yield "default", (collections.defaultdict(list, z=a, a=b), "z", ["a"])
    for cls in OWN_FLATTEN:
        yield cls.__name__, (cls({"a": a, "b": b}, jnp.arange(2), b), "w.a", ["w.b"])
        yield f"whole_{cls.__name__}", (sample(cls), "w", [])


TREES = dict(trees())


def arrays(tree):
    return eqx.filter(tree, eqx.is_array)


def node_types(tree):
    return jax.tree.structure(tree), type(tree)


class AnyTreeTest(parameterized.TestCase):
    @parameterized.parameters(*TREES)
    def test_is_used_as_the_original_and_unfreezes_to_it(self, name):
        tree, selector, free = TREES[name]
        frozen = jds.freeze(tree, selector)
        self.assertIsInstance(frozen, type(tree))
        self.assertEqual(jax.tree.leaves_with_path(frozen), jax.tree.leaves_with_path(tree))
        self.assertEqual(node_types(jds.freeze(tree, selector)), node_types(frozen))
        self.assertEqual(node_types(jds.unfreeze(frozen)), node_types(tree))
        self.assertEqual(node_types(jds.unfreeze(frozen, selector)), node_types(tree))
        stored = arrays(frozen)
        leaves, treedef = jax.tree.flatten(stored)
        clones = [frozen, copy.copy(frozen), copy.deepcopy(frozen), jax.jit(lambda x: x)(stored)]
        clones += [pickle.loads(pickle.dumps(stored)), cloudpickle.loads(cloudpickle.dumps(stored))]
        if not isinstance(tree, eqx.Module):  # whose treedefs do not survive a pickle as it is
            clones += [pickle.loads(pickle.dumps(treedef)).unflatten(leaves)]
        clones += [jax.lax.scan(lambda x, _: (x, None), stored, length=1)[0]]
        self.assertEqual([trainable(clone) for clone in clones], [free] * len(clones))

    @parameterized.parameters(*TREES)
    @pytest.mark.slow
    def test_trains_as_with_wrt(self, name):
        tree, selector, free = TREES[name]

        def step(tree, wrt):
            optimizer = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=1.0), wrt)
            g = jds.grad(lambda t: sum(jnp.sum(x**2.0) for x in jax.tree.leaves(t)), wrt=wrt)(tree)
            updates, state = optimizer.update(g, optimizer.init(tree), tree)
            return jds.apply_updates(tree, updates), state

        frozen, state = jax.jit(step, static_argnums=1)(jds.freeze(arrays(tree), selector), None)
        self.assertEqual(trainable(frozen), free)
        trees_close((jds.unfreeze(frozen), state), step(arrays(tree), free))

    def test_checkpoints_restore_either_way(self):
        names = "mlp", "linen", "namedtuple", "struct", "list", "tuple"
        plain = {name: arrays(TREES[name][0]) for name in names}
        frozen = {name: jds.freeze(plain[name], TREES[name][1]) for name in names}
        with tempfile.TemporaryDirectory() as folder, orbax() as checkpointer:
            for n, (saved, target) in enumerate(
                [(plain, frozen), (frozen, plain), (frozen, frozen)]
            ):
                checkpointer.save(f"{folder}/{n}", saved)
                checkpointer.wait_until_finished()
                zeros = jax.tree.map(jnp.zeros_like, target)
                identical(checkpointer.restore(f"{folder}/{n}", zeros), target)
        del plain["mlp"], frozen["mlp"]
        self.assertEqual(serialization.to_bytes(frozen), serialization.to_bytes(plain))
        zeros = jax.tree.map(jnp.zeros_like, frozen)
        identical(serialization.from_bytes(zeros, serialization.to_bytes(plain)), frozen)

    def test_each_librarys_own_ways_keep_the_mark(self):
        x, (mlp, *_), (linen, *_) = jnp.ones(2), TREES["mlp"], TREES["linen"]
        frozen = jds.freeze(mlp, "layers.0")
        close(frozen(x), mlp(x))
        close(nn.Dense(2).apply(jds.freeze(linen), x), nn.Dense(2).apply(linen, x))
        edited = eqx.tree_at(lambda m: m.layers[0].bias, frozen, x)
        self.assertEqual(jax.tree.structure(edited), jax.tree.structure(frozen))
        point, weights = jds.freeze(Point(x, x), "x"), jds.freeze(Weights(x, x), "x")
        table = jds.freeze({"x": x, "y": x}, "x")
        clones = [point._replace(x=x), weights.replace(x=x), table.copy(), table | {"x": x}]
        self.assertEqual([trainable(clone) for clone in clones], [["y"]] * 4)
        self.assertEqual(trainable(jds.freeze(linen, "params")["params"]), [])

    def test_the_treedef_depends_only_on_what_is_frozen(self):
        tree = {"l": [1.0, 2.0], "A": BCOO.fromdense(jnp.eye(2)), "p": Pair([1.0, 2.0], 3.0)}
        stepwise = functools.reduce(jds.freeze, ["l.1", "p.a.0", "A", "l.0", "p.a.1"], tree)
        identical(stepwise, jds.freeze(tree, "!p.b"))
        self.assertIs(type(stepwise["A"]), BCOO)
        self.assertEqual(trainable(tree), ["A.data", "l.0", "l.1", "p.a.0", "p.a.1", "p.b"])

    def test_a_rule_gets_zeros_and_a_plain_gradient_fits(self):
        total = jds.custom_jvp(lambda p: p["a"] + p["b"])
        total.defjvp(lambda p, t: (total(*p), t[0]["a"] + t[0]["b"]))
        frozen = jds.freeze({"a": 1.0, "b": 2.0}, "a")
        self.assertEqual(jds.grad(total)(frozen), {"a": NoTangent, "b": 1.0})
        self.assertEqual(jds.apply_updates(frozen, {"a": 1.0, "b": 1.0}), {"a": 1.0, "b": 3.0})

    @parameterized.parameters(
        lambda tree: {**tree},
        lambda tree: {key: value for key, value in tree.items()},  # noqa: C416
        lambda tree: unflatten_dict(flatten_dict(tree)),
        lambda tree: pickle.loads(pickle.dumps(dict(tree))),
        flax.core.freeze,
    )
    def test_a_dict_that_was_built_anew_is_refused(self, rebuild):
        plain = {"base": jnp.ones(3), "head": jnp.ones(2), "inner": {0: 1.0, 1: 2.0}}
        everything = trainable(rebuild(plain))  # this must not stand for the next, from a cache
        rebuilt = rebuild(jax.jit(lambda x: x)(jds.freeze(plain, "base", "inner.0")))
        sgd, gradient = jds.wrap_optimizer(optax.sgd(1.0)), jds.grad(lambda p: p["head"].sum())
        for use in (jds.ravel, sgd.init, gradient, jax.jit(gradient), jds.zero_tangent):
            with self.assertRaisesRegex(ValueError, "was frozen.*Freeze the tree again"):
                use(rebuilt)
        self.assertEqual(trainable(jds.freeze(rebuilt, [])), ["head", "inner.1"])
        self.assertEqual(trainable(jds.unfreeze(rebuilt)), everything)

    def test_a_gradient_may_be_built_anew(self):
        frozen = jds.freeze({"a": 1.0, "b": 2.0}, "a")
        gradient = {**jds.grad(lambda p: 3 * p["b"])(frozen)}
        self.assertEqual(
            (jds.tree.norm(gradient), jds.apply_updates(frozen, gradient)["b"]), (3, 5)
        )

    def test_a_node_that_would_drop_the_mark_is_refused(self):
        with self.assertRaisesRegex(TypeError, "cannot be frozen.*drops the mark.*wrt="):
            jds.freeze(jax.tree_util.Partial(max, 1.0, 2.0), "0.0")
