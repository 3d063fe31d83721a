"""Taking a tree apart into chosen leaves and the rest, and putting it back.

Every transform, update and rule is a thin layer on `Parts`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from . import errors
from .flatten import is_alias
from .kinds import Kind, is_array, is_tracer, shape_and_dtype, shape_of
from .no_tangent import NoTangent
from .node_forms import Shape
from .plans import Branch, Node, Plan, own_span, plan_of
from .refusals import refusal, subclass_refusal
from .roles import Role
from .scan import Scan


class Parts:
    """A tree that was taken apart. Its `buffers` are the chosen leaves: at first, the tangents."""

    def __init__(
        self, label: str, plan: Plan, statics: list[Any], leaves: list[Any], chosen: Sequence[int]
    ) -> None:
        self.label = label  # what errors call the tree
        self.plan, self.statics, self.leaves, self.chosen = plan, statics, leaves, chosen

    @property
    def buffers(self) -> list[Any]:
        return [self.leaves[i] for i in self.chosen]

    @property
    def paths(self) -> list[str]:
        return [self.plan.leaves[i].path for i in self.chosen]

    @property
    def names(self) -> list[str]:
        """The paths of the buffers, with a number after each that repeats an earlier one."""
        return _unique(self.paths)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the user's own tree and the paths of its buffers, and nothing of ours."""
        names = self.choosing(range(len(self.leaves))).names
        return take_apart_again, (self.whole(), self.label, [names[i] for i in self.chosen])

    def place(self, position: int) -> str:
        return errors.place(self.label, self.plan.leaves[position].path)

    def choosing(self, positions: Sequence[int]) -> Parts:
        return Parts(self.label, self.plan, self.statics, self.leaves, positions)

    def tangents(self) -> Parts:
        return self.choosing(self.plan.tangent)

    def narrowed(self, left_out: Iterable[int]) -> Parts:
        plan = self.plan.narrowed(frozenset(left_out))
        return Parts(self.label, plan, self.statics, self.leaves, plan.tangent)

    def with_leaves(self, leaves: list[Any]) -> Parts:
        return Parts(self.label, self.plan, self.statics, leaves, self.chosen)

    def with_buffers(self, buffers: Iterable[Any]) -> Parts:
        leaves = list(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        return self.with_leaves(leaves)

    def without_buffers(self) -> Parts:
        """It can outlive the trace of the buffers, if they are its only tracers."""
        return self.with_buffers([None] * len(self.chosen))

    def whole(self, node: Node | None = None) -> Any:
        """The tree, or one node of it, around these leaves."""
        return self._build(node or self.plan.root, {})

    def perturbed(self, buffers: Iterable[Any]) -> Any:
        """The tree as a differentiable function of its buffers."""
        return self.with_buffers(buffers)._build_moved(self.plan.tangent, is_update=False)

    def moved(self, buffers: Sequence[Any]) -> Any:
        """The tree after an update; a buffer given as `NoTangent` stays as it is."""
        given = {i: x for i, x in zip(self.chosen, buffers, strict=True) if x is not NoTangent}
        parts = self.choosing(list(given)).with_buffers(given.values())
        return parts._build_moved(given, is_update=True)

    def derivative(self, buffers: Sequence[Any], keep_structure: bool, lead: Shape = ()) -> Any:
        """A derivative in the user's classes; `lead` is the axes that a Jacobian block adds."""
        leaves: list[Any] = [NoTangent] * len(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        if keep_structure:
            for position in self.plan.structure:
                leaf = self.leaves[position]
                if lead and is_array(leaf):
                    leaf = jnp.broadcast_to(leaf, lead + shape_of(leaf))
                leaves[position] = leaf
        return self.with_leaves(leaves).as_derivative(self.plan.root, lead)

    def as_derivative(self, node: Node, lead: Shape = ()) -> Any:
        """One node around these leaves, as a derivative has it."""
        return self._build(node, {}, lead)

    def _build_moved(self, moving: Iterable[int], is_update: bool) -> Any:
        """The tree, in which each node is moved by its stand-in, if that has a moving leaf."""
        built: dict[int, Any] = {}
        moving = self.plan.in_stand_ins.intersection(moving) if self.plan.with_stand_ins else set()
        for node in self.plan.with_stand_ins:
            assert node.stand_in and node.form.stand_in
            if not moving.isdisjoint(node.span):
                move = node.form.stand_in.retract if is_update else node.form.stand_in.perturb
                point, tangent = self._build(node, built), self._build(node.stand_in, built)
                built[node.first] = move(point, tangent, node.path)
        for node in () if is_update else self.plan.padded:
            children = self.leaves[node.span.start : node.span.stop]
            built[node.first] = node.form.perturbed(self.statics[node.number], children)  # type: ignore[attr-defined]
        return self._build(self.plan.root, built)

    def _build(self, node: Node, built: dict[int, Any], lead: Shape | None = None) -> Any:
        """With a `lead`, it builds a derivative. `built` has nodes that must not be built again."""
        if lead is not None:
            node = node.stand_in or node
        if type(node) is not Branch:
            return self.leaves[node.span.start]
        if node.first in built:
            return built[node.first]
        if node.only_leaves:
            children = self.leaves[node.only_leaves]
        else:
            children = []
            for child in node.children:  # a comprehension would cost a second frame a level
                children.append(self._build(child, built, lead))
        form, static = node.form, self.statics[node.number]
        if lead is None:
            value = form.build(static, children)
        else:
            value = form.build_derivative(static, children, lead)
        if form.keeps_identity:
            built[node.first] = value
        return value

    def without_values(self) -> Parts:
        """Only what it takes to build and read derivatives, and a shape for each other array."""
        needed = set(self.plan.structure).union(*map(own_span, self.plan.with_stand_ins))
        leaves = enumerate(self.leaves)
        return self.with_leaves([x if i in needed else shape_and_dtype(x) for i, x in leaves])

    def stopped(self, positions: Iterable[int]) -> Parts:
        """With no derivative flowing through these leaves."""
        # Only a tracer can carry a derivative, so every other leaf stays the same object.
        traced = self.choosing([i for i in positions if is_tracer(self.leaves[i])])
        values = (jax.lax.stop_gradient(x) if is_array(x) else x for x in traced.buffers)
        return self.with_leaves(traced.with_buffers(values).leaves)

    def checked(self) -> Parts:
        """Itself, unless a tangent's place holds what cannot be differentiated."""
        if self.plan.refused:
            node = self.plan.refused[0]
            raise TypeError(f"{errors.place(self.label, node.path)} {self._refusal(node)}")
        return self

    def _refusal(self, node: Node) -> str | None:
        if isinstance(node, Branch):
            return subclass_refusal(node.form.cls)
        leaf = self.leaves[node.span.start]
        if node.kind not in (Kind.INTEGER, Kind.KEY):
            return refusal(leaf)
        return (
            f"is a tangent field, {node.why}, but holds "
            f"{getattr(leaf, 'dtype', type(leaf).__name__)} ({node.kind}). Convert it to a float "
            "dtype, or declare the field as structure or leave it constant."
        )


def take_apart(
    tree: Any, label: str, role: Role = Role.TANGENT, ignore_marks: bool = False
) -> Parts:
    """Takes a tree apart by its declarations.

    With the constant role none applies, nothing is refused, and objects that hide tracers open.
    """
    scan = Scan(label, ignore_marks, opens_objects=role is Role.CONSTANT)
    scan.visit(tree, "", is_tangent=role is Role.TANGENT)
    plan = plan_of(tuple(scan.outline), role, None)
    if plan.constant_subtrees:
        _warn_of_aliases(label, plan, scan.nodes)
    return Parts(label, plan, scan.statics, scan.leaves, plan.tangent)


def take_apart_again(tree: Any, label: str, chosen: list[str]) -> Parts:
    """Pickles name this function."""
    parts = take_apart(tree, label)
    everything = range(len(parts.leaves))
    position = dict(zip(parts.choosing(everything).names, everything, strict=True))
    kept = [position[name] for name in chosen]
    return parts.narrowed(set(everything).difference(kept)).choosing(kept)


def _unique(paths: list[str]) -> list[str]:
    """Numbers the repeats that dict keys with dots can cause: `{"a.b": x, "a": {"b": y}}`."""
    unique: dict[str, None] = {}
    for path in paths:
        names = itertools.chain([path], (f"{path}#{n}" for n in itertools.count(2)))
        unique[next(name for name in names if name not in unique)] = None
    return list(unique)


def _warn_of_aliases(label: str, plan: Plan, nodes: list[Any]) -> None:
    """Of one object in both a constant and a tangent field of an instance."""
    tangent: dict[int, list[Branch]] = {}
    for branch in plan.branches:
        if branch.role is Role.TANGENT and branch.span:
            tangent.setdefault(id(nodes[branch.number]), []).append(branch)
    for owner, constant in plan.constant_subtrees:
        node = nodes[constant.number]
        for twin in tangent.get(id(node), ()):
            if twin.span.start in owner.span and plan.positions(under=twin) and is_alias(node):
                errors.warn_of_alias(errors.place(label, constant.path), twin.path, type(node))
