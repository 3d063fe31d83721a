from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import optax
import pytest
from absl.testing import parameterized
from jax.experimental import sparse
from support import Frozen, Plain, close

import jax_diffspec as jds

pytestmark = pytest.mark.every_jax

record = dataclasses.dataclass(frozen=True, kw_only=True)


def static():
    return dataclasses.field(metadata={"static": True})  # what `jax.tree.static` gives


def roles(tree):
    return {row.path: row.role for row in jds.explain(tree)}


def dataclass_layers():
    @jds.register
    @record
    class Linear:
        w: Any
        index: Any = jds.field("structure")

    @jds.register(constant="gain")
    @record
    class Scaled(Linear):
        gain: Any
        size: int = static()

    @jds.register
    @record
    class Affine(Scaled):
        b: Any
        steps: Any

    return Affine


def module_layers():
    class Linear(eqx.Module):
        w: Any
        index: Any = jds.field("structure")

    @jds.register(constant="gain")
    class Scaled(Linear):
        gain: Any
        size: int = eqx.field(static=True)

    class Affine(Scaled):
        b: Any
        steps: Any

    return Affine


def struct_layers():
    class Linear(flax.struct.PyTreeNode):
        w: Any
        index: Any = jds.field("structure")

    class Scaled(Linear):
        gain: Any = jds.field("constant")
        size: int = jds.field("static")

    class Affine(Scaled):
        b: Any
        steps: Any

    return Affine


def layer_of(cls):
    return cls(w=jnp.array([1.0, 2.0]), index=jnp.array([1, 1]), gain=3.0, size=2, b=0.5, steps=7)


def output(layer):
    return layer.gain * jnp.sum(layer.w[layer.index] + layer.b * jnp.ones(layer.size))


class OpenFormTest(parameterized.TestCase):
    @parameterized.parameters(dataclass_layers, module_layers, struct_layers)
    def test_three_levels_name_each_role_once(self, layers):
        layer = layer_of(layers())
        optimizer = jds.wrap_optimizer(optax.adamw(0.1, weight_decay=1.0))
        for gradient in (jds.grad(output), jax.jit(jds.grad(output))):
            g = gradient(layer)
            close(g.w, [0, 6])
            self.assertEqual((g.b, g.gain, g.steps, g.size), (6, jds.NoTangent, jds.NoTangent, 2))
            self.assertIs(g.index, jds.NoTangent)
        moved = jds.apply_updates(layer, optimizer.update(g, optimizer.init(layer), layer)[0])
        self.assertEqual((moved.gain, moved.steps), (3.0, 7))
        self.assertEqual(
            {row.path: row.why for row in jds.explain(layer) if row.role != "tangent"},
            {"index": "inherited from Linear", "steps": "integer or bool"}
            | dict.fromkeys(["gain", "size"], "inherited from Scaled"),
        )
        self.assertEqual(
            jds.spec_of(type(layer)), jds.Spec(None, ("index",), ("size",), None, ("gain",))
        )

    def test_the_first_source_wins(self):
        @jds.register(constant=("a", "b", "c", "d"))
        @record
        class Base:
            a: Any
            b: Any
            c: Any
            d: Any = jds.field("tangent")

        @jds.register(structure="a")
        @record
        class Child(Base):
            a: Any = jds.field("tangent")
            b: Any = jds.field("tangent", metadata={"static": True})
            c: Any = static()
            e: Any

        rows = jds.explain(Child(a=1.0, b=1.0, c=1.0, d=1.0, e=1.0))
        self.assertCountEqual(
            [(row.path, row.role, row.why) for row in rows],
            [
                ("a", "structure", "declared by Child"),
                ("b", "tangent", "field of Child"),
                ("c", "static", "static marker in Child"),
                ("d", "constant", "inherited from Base"),
                ("e", "tangent", "float or complex"),
            ],
        )

    def test_a_closed_bases_unnamed_fields_stay_constant(self):
        child = jds.register(record(type("Child", (Frozen,), {"__annotations__": {"b": Any}})))
        expected = {"w": "tangent", "index": "structure", "c": "constant", "b": "tangent"}
        self.assertEqual(roles(child(1.0, 0, 2.0, b=3.0)), expected)

    def test_a_base_that_chooses_by_a_function(self):
        base = dataclasses.make_dataclass("Base", ["a", "b", "free"])
        jds.register(base, tangent=lambda x: x.free, static="free")
        child = jds.register(dataclasses.make_dataclass("Child", ["c"], bases=(base,)))
        self.assertEqual(list(jds.split(child(1.0, 1.0, "b", 1.0))[0]), ["b", "c"])

    def test_a_later_declaration_reaches_heirs_and_compiled_functions(self):
        class Base(eqx.Module):
            a: Any
            b: Any

        class Child(Base):
            pass

        gradient = jax.jit(jds.grad(lambda x: x.a * x.b))
        self.assertEqual(gradient(Child(2.0, 3.0)).b, 2.0)
        jds.register(Base, constant="b")
        self.assertIs(gradient(Child(2.0, 3.0)).b, jds.NoTangent)

        base = dataclasses.make_dataclass("Base", ["a", "b"])
        child = jds.register(dataclasses.make_dataclass("Child", [], bases=(base,)))
        jds.register(base, static="b")
        self.assertEqual(jax.tree.leaves(child(2.0, 3.0)), [2.0])

    def test_only_a_marked_tangent_refuses_integers(self):
        fields = [("free", Any), ("w", Any, jds.field("tangent"))]
        cls = jds.register(dataclasses.make_dataclass("Marked", fields))
        self.assertEqual(roles(cls(1, 1.0)), {"free": "constant", "w": "tangent"})
        with self.assertRaisesRegex(TypeError, "'w' is a tangent field, field of Marked"):
            jds.explain(cls(1.0, 1))

    def test_ones_own_declaration_of_bcoo_needs_no_replace(self):
        cls = type("BCOO", (), {"__module__": sparse.BCOO.__module__})
        self.assertEqual(jds.spec_of(cls).tangent, ("data",))
        self.assertEqual(jds.spec_of(jds.register(cls, tangent=())).tangent, ())

    def test_refusals(self):
        with self.assertRaisesRegex(ValueError, "role 'fixed'.*'constant'"):
            jds.field("fixed")
        with self.assertRaisesRegex(TypeError, "'a', but is no dataclass.*above @dataclasses"):
            jds.register(type("Early", (), {"a": jds.field("constant")}))

        class Two(NamedTuple):
            a: Any = jds.field("constant")

        with self.assertRaisesRegex(TypeError, "Two has a dataclass field 'a'.*by keyword"):
            jds.register(Two)
        with self.assertRaisesRegex(TypeError, "Sub lists no fields.*constant in Plain"):
            jds.register(type("Sub", (Plain,), {}))
        with self.assertRaisesRegex(ValueError, "no field 'gian'.*'gain'"):
            jds.register(dataclasses.make_dataclass("Typo", ["gain"]), constant="gian")
        heir = type("Heir", (dataclass_layers(),), {})
        self.assertIsNone(jds.spec_of(heir))
        with self.assertRaisesRegex(TypeError, "unregistered subclass.*register on Heir"):
            jds.explain(layer_of(heir))


class ClosedFormTest(parameterized.TestCase):
    @parameterized.parameters(
        (lambda: (Frozen,), [], "'w' .tangent, inherited from Frozen.*'index' .structure"),
        (lambda: (jds.register(dataclasses.make_dataclass("Open", ["w"])),), [], "'w' .tangent"),
        (tuple, [("n", int, static())], "'n' .static, static marker in Child"),
        (tuple, [("n", int, jds.field("structure"))], "'n' .structure, field of Child"),
    )
    def test_refuses_to_hide_a_role(self, make_bases, fields, pattern):
        bases = make_bases()
        frozen = Frozen in bases
        cls = dataclasses.make_dataclass("Child", ["b", *fields], bases=bases, frozen=frozen)
        with self.assertRaisesRegex(TypeError, f"{pattern}.*Drop tangent="):
            jds.register(cls, tangent="b")
        others = [field.name for field in dataclasses.fields(cls) if field.name != "b"]
        jds.register(cls, tangent="b", constant=others)
        instance = cls(b=1.0, **dict.fromkeys(others, 1.0))
        self.assertEqual(roles(instance), {"b": "tangent"} | dict.fromkeys(others, "constant"))
