"""Taking a tree apart into chosen leaves and the rest, and putting it back.

Every transform, update and rule is a thin layer on `Parts`.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_array, is_tracer, shape_and_dtype, shape_of
from .._declare.libraries import jax_sparse
from .._declare.no_tangent import NoTangent
from .._declare.types import Shape
from .marks import with_marks
from .plan_cache import flatten
from .plans import Branch, Node, Plan, own_span
from .unknown_leaves import refusal


def take_apart(
    tree: Any, label: str, role: Role = Role.TANGENT, ignore_marks: bool = False
) -> Parts:
    """Takes a tree apart by its declarations. With the constant role, none applies."""
    leaves, treedef, plan = flatten(tree, label, role, ignore_marks)
    parts = Parts(label, plan, treedef, leaves, plan.tangent)
    if not plan.points:
        return parts
    # The zero tangent of each point joins it, and supplies the buffers.
    charts = {x: x.space.chart(parts.whole(x), parts.place(x)) for x in plan.points if x.space}
    leaves, treedef, plan = flatten(parts._build(plan.root, charts), label, role, ignore_marks)
    parts = Parts(label, plan, treedef, leaves, plan.tangent)
    for point in plan.points:
        kinds = {plan.leaves[i].kind for i in point.tangent.span} if point.tangent else set()
        if point.space and Kind.FLOAT not in kinds:
            raise point.space.refusal(parts.place(point))
    return parts


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Parts:
    """A tree that was taken apart. Its `buffers` are the chosen leaves: at first, the tangents."""

    label: str  # what errors call the tree
    plan: Plan
    treedef: Any
    leaves: list[Any]
    chosen: Sequence[int]
    left_out: frozenset[int] = frozenset()  # by `wrt=`

    @property
    def buffers(self) -> list[Any]:
        return [self.leaves[i] for i in self.chosen]

    @property
    def paths(self) -> list[str]:
        return [self.plan.leaves[i].path for i in self.chosen]

    @property
    def names(self) -> list[str]:
        """The paths, with a number after a repeat, as `{"a.b": x, "a": {"b": y}}` has."""
        unique: dict[str, None] = {}
        for path in self.paths:
            names = itertools.chain([path], (f"{path}#{n}" for n in itertools.count(2)))
            unique[next(name for name in names if name not in unique)] = None
        return list(unique)

    def place(self, where: int | Node) -> str:
        node = self.plan.leaves[where] if isinstance(where, int) else where
        return errors.place(self.label, node.path)

    def trained(self, under: Node | None = None) -> list[int]:
        """The positions of the tangent leaves that `wrt=` does not leave out."""
        return [i for i in self.plan.positions(under=under) if i not in self.left_out]

    def choosing(self, positions: Sequence[int]) -> Parts:
        return Parts(self.label, self.plan, self.treedef, self.leaves, positions, self.left_out)

    def tangents(self) -> Parts:
        return self.choosing(self.trained())

    def leaving_out(self, left_out: Iterable[int]) -> Parts:
        return dataclasses.replace(self, left_out=frozenset(left_out)).tangents()

    def with_leaves(self, leaves: list[Any]) -> Parts:
        return Parts(self.label, self.plan, self.treedef, leaves, self.chosen, self.left_out)

    def with_buffers(self, buffers: Iterable[Any]) -> Parts:
        leaves = list(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        return self.with_leaves(leaves)

    def without_buffers(self) -> Parts:
        """It can outlive the trace of the buffers, if they are its only tracers."""
        return self.with_buffers([None] * len(self.chosen))

    def without_values(self) -> Parts:
        """Only what it takes to build and read derivatives, and a shape for each other array."""
        needed = set(self.plan.structure).union(*map(own_span, self.plan.points))
        leaves = enumerate(self.leaves)
        return self.with_leaves([x if i in needed else shape_and_dtype(x) for i, x in leaves])

    def stopped(self, positions: Iterable[int]) -> Parts:
        """With no derivative flowing through these leaves."""
        # Only a tracer can carry a derivative, so every other leaf stays the same object.
        traced = self.choosing([i for i in positions if is_tracer(self.leaves[i])])
        values = (jax.lax.stop_gradient(x) if is_array(x) else x for x in traced.buffers)
        return self.with_leaves(traced.with_buffers(values).leaves)

    def checked(self) -> Parts:
        """Itself, unless something in a tangent's place cannot be differentiated."""
        for node, fault in self.plan.faults:
            raise TypeError(f"{self.place(node)} {fault}")
        for position in itertools.filterfalse(self.left_out.__contains__, self.plan.not_floats):
            leaf, node = self.leaves[position], self.plan.leaves[position]
            cause = (
                f"is a tangent field, {node.why}, but holds "
                f"{getattr(leaf, 'dtype', type(leaf).__name__)} ({node.kind}). Convert it to a "
                "float dtype, or declare the field as structure or leave it constant."
            )
            is_number = node.kind in (Kind.INTEGER, Kind.KEY)
            raise TypeError(f"{self.place(node)} {cause if is_number else refusal(leaf)}")
        return self

    def whole(self, node: Node | None = None) -> Any:
        """The tree, or one node of it, around these leaves."""
        if node is None and not self.plan.points and not self.plan.repeats:
            return self.treedef.unflatten(self.leaves)
        return self._build(node or self.plan.root, {})

    def perturbed(self, buffers: Iterable[Any]) -> Any:
        """The tree as a differentiable function of its buffers."""
        parts = self.with_buffers(buffers)
        for matrix in self.plan.padded:
            if self.trained(matrix) == [matrix.span.start]:
                parts.leaves[matrix.span.start] = jax_sparse.live_data(parts.whole(matrix))
        return parts._with_points_moved(is_update=False)

    def moved(self, buffers: Sequence[Any]) -> Any:
        """The tree after an update; a buffer given as `NoTangent` stays as it is."""
        given = {i: x for i, x in zip(self.chosen, buffers, strict=True) if x is not NoTangent}
        parts = self.choosing(list(given)).with_buffers(given.values())
        return parts._with_points_moved(is_update=True)

    def _with_points_moved(self, is_update: bool) -> Any:
        if not self.plan.points:
            return self.whole()
        built, moving = {}, set(self.chosen)
        for point in self.plan.points:
            if point.space and not moving.isdisjoint(point.span):
                move = point.space.retract if is_update else point.space.perturb
                built[point] = move(self.whole(point), self.whole(point.tangent), point.path)
        return self._build(self.plan.root, built)

    def derivative(
        self, buffers: Sequence[Any], keep_structure: bool, lead: Shape | None = None
    ) -> Any:
        """A derivative in the user's classes. A Jacobian's block has the axes `lead` in front."""
        leaves: list[Any] = [NoTangent] * len(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        for position in self.plan.structure if keep_structure else ():
            leaves[position] = leaf = self.leaves[position]
            if lead and is_array(leaf):
                leaves[position] = jnp.broadcast_to(leaf, lead + shape_of(leaf))
        parts = self.with_leaves(leaves)
        built = {point: parts.whole(point.tangent) for point in self.plan.points}
        # The leaves of a derivative hold a shared NNX Variable once, so that a norm counts it once.
        omitted = {x for x in self.plan.repeats if self.plan.holds_floats(x)}
        for node in self.plan.branches if lead is not None else ():
            if jax_sparse.spec(node.cls):
                built[node] = jax_sparse.as_block(parts.whole(node), self.whole(node), lead or ())
        return parts._build(self.plan.root, built, omitted) if built or omitted else parts.whole()

    def _build(self, node: Node, built: dict[Branch, Any], omitted: Container[Node] = ()) -> Any:
        """Node by node, where some in `built` stand in for the leaves under them, or are shared."""
        if node in omitted:
            return NoTangent
        if not isinstance(node, Branch):
            return self.leaves[node.span.start]
        first = node.first or node
        if first not in built:
            children = []
            for child in node.children:  # a comprehension would cost a second frame a level
                children.append(self._build(child, built, omitted))
            built[first] = with_marks(node.treedef.unflatten(children), node.marks)
        return built[first]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the user's own tree and the paths of its buffers, and nothing of ours."""
        names = self.choosing(range(len(self.leaves))).names
        return take_apart_again, (self.whole(), self.label, [names[i] for i in self.chosen])


def take_apart_again(tree: Any, label: str, chosen: list[str]) -> Parts:
    """Pickles name this function."""
    parts = take_apart(tree, label)
    everything = range(len(parts.leaves))
    position = dict(zip(parts.choosing(everything).names, everything, strict=True))
    kept = [position[name] for name in chosen]
    return parts.leaving_out(set(everything).difference(kept)).choosing(kept)
