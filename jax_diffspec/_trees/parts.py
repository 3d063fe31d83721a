"""Taking a tree apart into chosen leaves and the rest, and putting it back.

Every transform, update and rule is a thin layer on `Parts`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._classes import errors
from .._classes.flatten import is_alias
from .._classes.no_tangent import NoTangent
from .._classes.roles import Role
from .._spaces import moving as charts
from .forms import Shape
from .leaves import (
    Kind,
    is_array,
    is_tracer,
    refusal,
    shape_and_dtype,
    shape_of,
    subclass_refusal,
)
from .plan import Branch, Chart, Leaf, Node, Plan, plan_of
from .scan import Scan

Move = Callable[[Chart, Any, Any], Any]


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
        return self._build(node or self.plan.root, None, {})

    def perturbed(self, buffers: Iterable[Any]) -> Any:
        """The tree as a differentiable function of its buffers."""
        return self.with_buffers(buffers)._build(self.plan.root, charts.perturb, {})

    def moved(self, buffers: Sequence[Any]) -> Any:
        """The tree after an update; a buffer given as `NoTangent` stays as it is."""
        given = {i: x for i, x in zip(self.chosen, buffers, strict=True) if x is not NoTangent}

        def move(chart: Chart, point: Any, tangent: Any) -> Any:
            still = given.keys().isdisjoint(chart.span)
            return point if still else charts.retract(chart, point, tangent)

        return (
            self.choosing(list(given)).with_buffers(given.values())._build(self.plan.root, move, {})
        )

    def derivative(self, buffers: Sequence[Any], keep_structure: bool, lead: Shape = ()) -> Any:
        """A derivative in the user's classes; `lead` is the axes that a Jacobian block adds."""
        leaves: list[Any] = [NoTangent] * len(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        for position in self.plan.structure if keep_structure else ():
            leaf = self.leaves[position]
            stack = lead and is_array(leaf)
            leaves[position] = jnp.broadcast_to(leaf, lead + shape_of(leaf)) if stack else leaf
        return self.with_leaves(leaves).build_derivative(self.plan.root, lead, keep_structure)

    def _build(self, node: Node, move: Move | None, built: dict[int, Any]) -> Any:
        """`built` has the references that were built so far, so that they stay shared."""
        if type(node) is Branch:
            if node.reference in built:
                return built[node.reference]
            if node.only_leaves:
                children = self.leaves[node.span.start : node.span.stop]
            else:
                children = []
                for child in node.children:  # a comprehension would cost a second frame a level
                    children.append(self._build(child, move, built))
            value = node.form.build(self.statics[node.number], children)
            return value if node.reference is None else built.setdefault(node.reference, value)
        if type(node) is Chart:
            point = self._build(node.point, None, built)
            if move is None or not self.plan.positions(under=node):
                return point
            return move(node, point, self._build(node.tangent, None, built))
        return self.leaves[node.span.start]

    def build_derivative(self, node: Node, lead: Shape = (), guard: bool = False) -> Any:
        """One node around these leaves, as a derivative has it."""
        return self._build_derivative(node, lead, guard, {})

    def _build_derivative(self, node: Node, lead: Shape, guard: bool, built: dict[int, Any]) -> Any:
        if type(node) is Chart:
            node = node.tangent
        if type(node) is not Branch:
            return self.leaves[node.span.start]
        if node.reference in built:
            return built[node.reference]
        if node.only_leaves:
            children = self.leaves[node.span.start : node.span.stop]
        else:
            children = []
            for child in node.children:
                children.append(self._build_derivative(child, lead, guard, built))
        guard = guard and node.role is Role.TANGENT
        value = node.form.build_derivative(self.statics[node.number], children, lead, guard)
        return value if node.reference is None else built.setdefault(node.reference, value)

    def without_values(self) -> Parts:
        """Only what it takes to build and read derivatives: structure, and each chart's point."""
        needed = {*self.plan.structure, *(i for c in self.plan.charts for i in c.point.span)}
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

    def _refusal(self, node: Leaf | Branch) -> str | None:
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
    if plan.constant_fields:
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
    tangent: dict[int, list[Branch]] = {}
    for branch in plan.branches:
        if branch.role is Role.TANGENT and branch.span:
            tangent.setdefault(id(nodes[branch.number]), []).append(branch)
    for owner, constant in plan.constant_fields:
        node = nodes[constant.number]
        for twin in tangent.get(id(node), ()):
            if twin.span.start in owner.span and plan.positions(under=twin) and is_alias(node):
                errors.warn_of_alias(errors.place(label, constant.path), twin.path, type(node))
