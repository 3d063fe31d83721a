import concurrent.futures
import contextlib
import copy
import copyreg
import dataclasses
import functools
import inspect
import pickle
import threading
import time
from typing import NamedTuple
from unittest import mock

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from absl.testing import parameterized
from jax.experimental import sparse
from support import (
    DENSE,
    KINDS,
    OURS,
    SAMPLE_GRADIENT,
    Frozen,
    Pair,
    Plain,
    by_name,
    close,
    identical,
    python,
    sample,
    sample_loss,
)

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax


def new_class(*fields):
    return dataclasses.make_dataclass("Fresh", fields or ("a", "b"))


def paths(tree):
    return [jax.tree_util.keystr(path) for path, _ in jax.tree_util.tree_leaves_with_path(tree)]


class KindsTest(parameterized.TestCase):
    @parameterized.named_parameters(by_name(KINDS))
    def test_roles(self, cls):
        x = sample(cls)
        for gradient in (jds.grad(sample_loss), jax.jit(jds.grad(sample_loss))):
            g = gradient(x)
            self.assertIs(type(g), cls)
            close(g.w, SAMPLE_GRADIENT)
            self.assertEqual((g.index, g.c), (jds.NoTangent, jds.NoTangent))

    @parameterized.named_parameters(by_name(KINDS))
    def test_two_fields_hold_one_array(self, cls):
        shared = jnp.array([2.0, 3.0])
        g = jds.grad(lambda x: jnp.sum(x.w * x.c**2))(cls(w=shared, index=None, c=shared))
        close(g.w, [4.0, 9.0])
        self.assertIs(g.c, jds.NoTangent)

    @parameterized.named_parameters(by_name(OURS))
    def test_named_paths_and_copies(self, cls):
        x = sample(cls)
        self.assertCountEqual(paths(x), [".w", ".index", ".c"])
        for clone in (copy.copy(x), copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
            identical(clone, x)

    def test_a_dataclass_stays_a_dataclass(self):
        x = Pair(1.0, 2.0)
        self.assertEqual(dataclasses.replace(x, b=3.0), Pair(1.0, 3.0))
        self.assertEqual(jax.tree.map(lambda leaf: leaf, x), x)
        self.assertEqual(list(inspect.signature(Pair).parameters), ["a", "b", "name"])
        self.assertEqual(dataclasses.asdict(jds.freeze(x)), {"a": 1.0, "b": 2.0, "name": "pair"})

    def test_other_attributes_are_constants_and_caches_are_dropped(self):
        @jds.register(tangent="a")
        @dataclasses.dataclass
        class Cached:
            a: float

            def __post_init__(self):
                self.offset = 2.0

            @functools.cached_property
            def square(self):
                return self.a**2

        x = Cached(3.0)
        self.assertEqual(x.square, 9.0)
        self.assertEqual(paths(x), [".a", ".offset"])
        close(jds.grad(lambda x: x.square * x.offset)(x).a, 12.0)

    def test_instances_with_different_attributes(self):
        small, large = sample(Plain), sample(Plain)
        large.extra = 1.0
        self.assertEqual([len(jax.tree.leaves(x)) for x in (small, large, small)], [3, 4, 3])

    def test_tangent_as_a_function(self):
        @jds.register(tangent=lambda m: m.free)
        class Chooser(eqx.Module):
            a: float
            b: float
            free: str = eqx.field(static=True)

        gradient = jax.jit(jds.grad(lambda m: m.a * m.b))
        self.assertEqual(jax.tree.leaves(gradient(Chooser(2.0, 3.0, "a"))), [3.0])
        self.assertEqual(jax.tree.leaves(gradient(Chooser(2.0, 3.0, "b"))), [2.0])

    def test_fields_behind_properties(self):
        @jds.register(tangent="value")
        @jax.tree_util.register_pytree_node_class
        class Packed:
            def __init__(self, *buffers):
                self._buffers = buffers

            value = property(lambda self: self._buffers[1])

            def tree_flatten(self):
                return self._buffers, None

            @classmethod
            def tree_unflatten(cls, _, children):
                return cls(*children)

        g = jds.grad(lambda p: p._buffers[0] * p.value)(Packed(2.0, 2.0))
        self.assertEqual(g._buffers, (jds.NoTangent, 2.0))

    @parameterized.parameters("BCOO", "BCSR", "COO", "CSR", "CSC")
    def test_jax_sparse_types_come_registered(self, name):
        cls = getattr(sparse, name)
        self.assertEqual(jds.spec_of(cls).tangent, ("data",))
        g = jds.grad(lambda A: jnp.sum(A.data**2), keep_structure=True)(
            cls.fromdense(jnp.asarray(DENSE))
        )
        close(g.todense(), 2 * DENSE)

    def test_importing_is_light(self):
        heavy = ("scipy", "optax", "jax.experimental.sparse", "jax_diffspec.sparse")
        code = f"import sys, jax_diffspec; print([m for m in {heavy} if m in sys.modules])"
        self.assertEqual(python("-c", code).stdout.strip(), "[]")


class DeclarationTest(parameterized.TestCase):
    def test_a_closed_declaration_is_not_inherited(self):
        self.assertEqual(jds.spec_of(Frozen), jds.Spec(("w",), ("index",)))
        self.assertIsNone(jds.spec_of(type("Sub", (Frozen,), {})))
        self.assertIsNone(jds.spec_of(dict))

    def test_twice_is_harmless(self):
        cls, other = new_class(), new_class()
        jds.register(cls, tangent=("a", "b"))
        self.assertIs(jds.register(cls, tangent=["b", "a"]), cls)
        jds.register(other, tangent=lambda x: "a")
        jds.register(other, tangent=lambda x: "a")
        with self.assertRaisesRegex(ValueError, "already registered"):
            jds.register(other, tangent=lambda x: "b")

    @pytest.mark.slow
    def test_replace_reaches_functions_that_were_compiled(self):
        cls = jds.register(new_class(), tangent="a")
        gradient = jax.jit(jds.grad(lambda x: x.a * x.b))
        self.assertEqual(gradient(cls(2.0, 3.0)), cls(3.0, jds.NoTangent))
        with self.assertRaisesRegex(ValueError, "Fresh is already registered.*replace=True"):
            jds.register(cls, tangent="b")
        jds.register(cls, tangent="b", replace=True)
        self.assertEqual(gradient(cls(2.0, 3.0)), cls(jds.NoTangent, 2.0))
        jds.register(cls, tangent="b", static="a", replace=True)
        self.assertEqual(gradient(cls(2.0, 3.0)), cls(2.0, 2.0))

    def test_the_latest_function_holds_however_alike(self):
        cls = jds.register(new_class(), tangent=lambda x, *, k="a": k)
        gradient = jax.jit(jds.grad(lambda x: x.a * x.b))
        self.assertEqual(gradient(cls(2.0, 3.0)), cls(3.0, jds.NoTangent))
        jds.register(cls, tangent=lambda x, *, k="b": k)
        self.assertEqual(gradient(cls(2.0, 3.0)), cls(jds.NoTangent, 2.0))

    @parameterized.parameters({}, {"slots": True})
    def test_the_class_stays_as_it_was_written(self, **options):
        namespace = {"twice": functools.cached_property(lambda x: 2 * x.a)}
        cls = dataclasses.make_dataclass("Mine", ["a", "b"], namespace=namespace, **options)
        before = dict(vars(cls))
        frozen = jds.freeze(jds.register(cls)(1.0, 2.0), "a")
        after = {name: x for name, x in vars(cls).items() if name != "__jds_declaration__"}
        self.assertEqual((jds.ravel(frozen)[0], after), (2, before))
        self.assertNotIn(cls, copyreg.dispatch_table)

    def test_dataclass_above_register_keeps_marks(self):
        @dataclasses.dataclass
        @jds.register(tangent=("b", "a"))
        class Late:
            b: float
            a: float

        replaced = dataclasses.replace(jds.freeze(Late(1.0, 2.0), "b"), a=3.0)
        self.assertEqual(jds.split(replaced)[0], {"a": 3.0})
        self.assertEqual(paths(replaced), [".a", ".b"])

    def test_a_class_that_assigns_to_its_cached_property(self):
        class Scaled:
            def __init__(self, scale):
                self.scale = scale

            @functools.cached_property
            def scale(self):
                return 1.0

        with self.assertRaisesRegex(TypeError, "assigns to its cached_property 'scale'"):
            jds.register(Scaled)

    def test_a_value_that_is_assigned_to_a_cached_property_from_outside(self):
        @jds.register
        class Scaled:
            def __init__(self, w):
                self.w = w

            @functools.cached_property
            def scale(self):
                return 2 * self.w

        layer, slope = Scaled(3.0), jds.grad(lambda layer: layer.w * layer.scale)
        self.assertEqual((layer.scale, slope(layer).w), (6, 12))
        layer.scale = 5.0
        self.assertEqual(layer.scale, 5)
        for use in (slope, jax.jit(lambda layer: layer.scale)):
            with self.assertRaisesRegex(TypeError, "assigns to its cached_property 'scale'"):
                use(layer)
        del layer.scale
        self.assertEqual(slope(layer).w, 12)

    def test_slots_under_a_base_with_none(self):
        base = jds.register(type("Base", (), {"__slots__": ()}), tangent=())
        cls = jds.register(type("Sub", (base,), {"__slots__": ("a", "b")}), tangent=("a", "b"))
        x = cls()
        x.a, x.b = 2.0, 3.0
        g = jax.jit(jds.grad(lambda x: x.a * x.b))(jds.freeze(x, "b"))
        self.assertEqual((g.a, g.b), (3.0, jds.NoTangent))

    @parameterized.parameters(jds.explain, jax.jit(jds.grad(lambda x: x.b["w"])))
    def test_a_constant_that_aliases_a_tangent_subtree(self, use):
        cls, layer = jds.register(new_class(), tangent="a"), {"w": 3.0}
        with self.assertRaisesRegex(ValueError, "'b'.*same dict.*'a.0'.*property"):
            use(cls([layer], layer))
        use(cls([layer], dict(layer)))
        literal = (1.0, 2.0)
        jds.explain([cls(literal, literal), jds.freeze(Pair(layer, layer), "b")])

    def test_from_several_threads(self):
        cls, barrier = new_class(), threading.Barrier(4)
        register = jax.tree_util.register_pytree_with_keys

        def slowly(*args):
            time.sleep(0.1)  # lets every other thread reach the same class
            register(*args)

        def declare(name):
            barrier.wait()
            with contextlib.suppress(ValueError):
                jds.register(cls, tangent=name)
                return name

        slow = mock.patch.object(jax.tree_util, "register_pytree_with_keys", slowly)
        with slow, concurrent.futures.ThreadPoolExecutor(4) as pool:
            accepted = set(pool.map(declare, "abab")) - {None}
        self.assertEqual(accepted, set(jds.spec_of(cls).tangent))


class RefusalTest(parameterized.TestCase):
    def refused(self, tree, pattern, error=TypeError):
        with self.assertRaisesRegex(error, pattern):
            jds.grad(lambda _: 0.0)({"x": 1.0, "y": tree})

    def test_unknown_field_changes_nothing(self):
        cls = new_class("data", "indices")
        with self.assertRaisesRegex(ValueError, "Fresh has no field 'dta'.*'data'"):
            jds.register(cls, tangent="dta")
        self.assertIsNone(jds.spec_of(cls))
        self.assertEqual(jax.tree.leaves(cls(1, 2)), [cls(1, 2)])

    def test_unknown_field_of_an_instance(self):
        cls = jds.register(type("Loose", (), {}), tangent="wieght")
        loose = cls()
        loose.weight = 1.0
        self.refused(loose, "Loose has no field 'wieght'.*'weight'", ValueError)

    def test_bad_declarations(self):
        with self.assertRaisesRegex(ValueError, "'a' as both tangent and static"):
            jds.register(new_class(), tangent="a", static="a")
        with self.assertRaisesRegex(TypeError, "field names"):
            jds.register(new_class(), tangent=3)
        with self.assertRaisesRegex(TypeError, "only a class"):
            jds.register("a", tangent="a")
        with self.assertRaisesRegex(TypeError, "built-in container"):
            jds.register(type("Bag", (dict,), {}), tangent="a")
        with self.assertRaisesRegex(ValueError, "'b' static, but its own flatten"):
            jds.register(NamedTuple("Two", [("a", int), ("b", int)]), tangent="a", static="b")

    def test_a_declaration_that_contradicts_the_flatten(self):
        cls = jax.tree_util.register_dataclass(new_class(), ["a"], ["b"])
        self.refused(jds.register(cls, tangent="b")(1.0, 2.0), "'b' as a buffer", ValueError)

    @parameterized.named_parameters(by_name(KINDS))
    def test_integers_in_a_tangent_field(self, cls):
        self.refused(cls(w=jnp.arange(2), index=0, c=0), f"'y.w'.*{cls.__name__}.*int32.*float")

    def test_unregistered_subclass(self):
        self.refused(sample(type("Sub", (Frozen,), {})), "'y' is a Sub.*subclass.*Frozen.*register")

    def test_objects_that_hide_buffers(self):
        self.refused(new_class()(1.0, 2.0), "'y'.*dataclass Fresh.*not a pytree.*register")
        self.refused(scipy.sparse.eye_array(2), "'y'.*SciPy.*from_scipy")
        holder = type("Holder", (), {})()
        holder.weights = [jnp.ones(2)]
        self.refused(holder, "'y'.*Holder.*not a pytree")

    def test_a_constant_field_may_hold_them(self):
        x = Frozen(1.0, None, (new_class()(1.0, 2.0), scipy.sparse.eye_array(2)))
        self.assertEqual(jds.grad(lambda x: x.w * x.c[0].b)(x).w, 2.0)

    def test_array_in_a_static_field(self):
        jax.tree.leaves(Pair(1.0, 2.0))
        for name in (jnp.ones(2), (np.ones(2),)):
            self.refused(Pair(1.0, 2.0, name), "static field 'name' of Pair holds an array")
            with self.assertRaisesRegex(TypeError, "static field 'name'"):
                jax.tree.leaves(Pair(1.0, 2.0, name))

    def test_ref(self):
        new_ref = jax.new_ref if hasattr(jax, "new_ref") else jax.experimental.mutable_array
        self.refused(Pair(new_ref(jnp.ones(2)), 1.0), "'y.a' holds a jax.Ref")
        with self.assertRaisesRegex(TypeError, "'a' holds a jax.Ref"):
            jax.jit(jds.grad(lambda p: p.b))(Pair(new_ref(jnp.ones(2)), 1.0))

    @parameterized.parameters([3], [{"n": 3}], ["text"], [Frozen(None, 1, 2)])
    def test_argument_with_no_tangent(self, argument):
        with self.assertRaisesRegex(TypeError, "argument 0 has no tangent.*float"):
            jds.grad(lambda _: 0.0)(argument)
