"""The one pass over a user's tree. It lists what is there, and leaves all else to the plan."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax

from . import errors
from .attributes import recast
from .declaring import declaration_of
from .fields import open_own
from .instance_marks import original_type
from .kinds import Kind, is_array_type, is_tracer, kind_of, kind_of_dtype
from .no_tangent import NoTangent
from .node_forms import Form, Opened, frozen_form, open_fields, open_object, open_pytree
from .node_kinds import StandIn
from .refusals import hides, kind_of_object

# The scan and the rebuilds use one Python frame a level, and JAX's flatten uses one more.
MAX_DEPTH = 256


class Repeat(NamedTuple):
    """It stands before the form of a node that keeps its identity, and has appeared before."""

    first: int  # the number of that node


Entry = Form | Kind | Repeat


def is_leaf(value: Any) -> bool:
    return value is NoTangent or jax.tree_util.all_leaves((value,))


def open_node(node: Any, ignore_marks: bool = False) -> Opened:
    original = original_type(type(node))
    if original is not type(node):
        form, static, children = open_node(recast(node, original))
        return frozen_form(form, type(node), ignore_marks), static, children
    declaration = declaration_of(type(node))
    if declaration is None or declaration.is_stock_layer:
        return open_pytree(node, declaration)
    if declaration.flattener is None:
        return open_own(node, declaration)
    return open_fields(node, declaration, ignore_marks)


class Scan:
    """A tree as lists.

    Attributes:
        outline: the form of each node and the kind of each leaf, parents first.
        nodes: the nodes themselves.
        statics: the static data of each node.
        leaves: the leaves. Those of a node's stand-in follow its own.
    """

    def __init__(self, label: str, ignore_marks: bool, opens_objects: bool) -> None:
        self.label, self.ignore_marks, self.opens_objects = label, ignore_marks, opens_objects
        self.outline: list[Entry] = []
        self.statics: list[Any] = []
        self.leaves: list[Any] = []
        self.nodes: list[Any] = []
        self._firsts: dict[tuple[int, bool], int] = {}
        self._ancestors: dict[int, str] = {}
        self._fixing_numbers = 0  # how many of the ancestors do

    def visit(self, value: Any, name: str, is_tangent: bool) -> None:
        """`is_tangent` is false under a field that is declared structure or constant."""
        declaration = declaration_of(type(value))
        if declaration and declaration.flattener:
            form, static, children = open_fields(value, declaration, self.ignore_marks)
        elif not is_leaf(value):
            form, static, children = open_node(value, self.ignore_marks)
        elif self.opens_objects and _hides_tracers(value):
            form, static, children = open_object(value)
        else:
            kind = kind_of(value)
            if self._fixing_numbers and type(value) in (float, complex):
                kind = Kind.ARGUMENT
            is_object = is_tangent and kind is Kind.NOT_JAX_TYPE
            self.outline.append(kind_of_object(value) if is_object else kind)
            self.leaves.append(value)
            return

        address, ancestors = id(value), self._ancestors
        is_cycle = address in ancestors
        if form.keeps_identity and not is_cycle and self._is_repeat(value, is_tangent):
            is_tangent = False
        self.outline.append(form)
        self.nodes.append(value)
        self.statics.append(static)
        if not children and form.spec is None:
            return
        if is_cycle or len(ancestors) >= MAX_DEPTH:
            raise self._too_deep(value, name)
        ancestors[address] = name
        stand_in = form.stand_in if is_tangent else None
        self._fixing_numbers += form.fixes_numbers
        for n, child in enumerate(children):
            cls: type = type(child)
            if is_array_type(cls):  # the usual case, which is worth saving a call
                self.outline.append(kind_of_dtype(child.dtype))
                self.leaves.append(child)
            else:
                self.visit(child, form.names[n], is_tangent and form.is_tangent[n] and not stand_in)
        self._fixing_numbers -= form.fixes_numbers
        del ancestors[address]
        if stand_in:
            self._visit_stand_in(value, name, stand_in)

    def _is_repeat(self, node: Any, is_tangent: bool) -> bool:
        """Notes a repeat in the outline. A node that is both fixed and trained counts as two."""
        first = self._firsts.setdefault((id(node), is_tangent), len(self.nodes))
        if first < len(self.nodes):
            self.outline.append(Repeat(first))
        return first < len(self.nodes)

    def _visit_stand_in(self, node: Any, name: str, stand_in: StandIn) -> None:
        def place() -> str:
            return errors.place(self.label, self._path(name))

        zero, start = stand_in.zero(node, place), len(self.outline)
        if type(zero) is not type(node):
            self.visit(zero, name, is_tangent=True)
        added = self.outline[start:]
        if Kind.FLOAT not in added or any(isinstance(x, Form) and x.stand_in for x in added):
            raise stand_in.refusal(zero, place())

    def _too_deep(self, value: Any, name: str) -> ValueError:
        if id(value) in self._ancestors:
            return ValueError(
                f"{errors.place(self.label, self._path(name))} is a {type(value).__name__} that "
                "contains itself. A pytree cannot have a cycle: remove the reference back, or keep "
                "it outside the tree."
            )
        return ValueError(
            f"{errors.place(self.label, self._path(name)[:40] + '...')} is nested deeper than the "
            f"limit of {MAX_DEPTH} levels. Flatten the chain into a list, or stack it into arrays."
        )

    def _path(self, name: str) -> str:
        return ".".join([*self._ancestors.values(), name][1:])


def _hides_tracers(leaf: Any) -> bool:
    return kind_of(leaf) is Kind.NOT_JAX_TYPE and not callable(leaf) and hides(leaf, is_tracer)
