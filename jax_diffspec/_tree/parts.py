"""Taking a tree apart into chosen leaves and the rest, and putting it back.

Every transform, update and rule is a thin layer on `Parts`. A gradient takes three steps:
`take_apart` gives the tangent buffers, JAX differentiates the function of `Parts.perturbed`, and
`Parts.derivative` puts the result into the user's classes. `plans.py` explains the words position,
span, point and repeat.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_array, is_tracer, shape_of
from .._declare.libraries import jax_sparse
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, Buffer, PyTree, PyTreeDef, Shape
from .._jax_tools.varying import without_value
from .levels import Levels, levels_of
from .marked_classes import with_marks
from .plan_cache import flatten
from .plans import Branch, Ignored, Leaf, Node, Plan, own_span
from .spaces.space import Chart
from .unflatten_check import first_changed_leaf
from .unknown_leaves import refusal


def take_apart(
    tree: PyTree, label: str, role: Role = Role.TANGENT, ignored: Ignored = Ignored.NO_MARKS
) -> Parts:
    """Takes a tree apart by its declarations, and chooses its tangent leaves.

    Args:
        tree: the user's tree.
        label: what errors call it.
        role: the role of its root. With the constant role, no declaration applies.
        ignored: the marks that do not count. Without its mark, a frozen buffer is a tangent.
    """
    parts = _flattened(tree, label, role, ignored)
    if not parts.plan.points:
        return parts

    # The buffers of a point are the leaves of its zero tangent, so those must join the tree.
    parts = _flattened(_with_zero_tangents(parts), label, role, ignored)
    _check_zero_tangents(parts)
    return parts


def _flattened(tree: PyTree, label: str, role: Role, ignored: Ignored) -> Parts:
    leaves, treedef, plan = flatten(tree, label, role, ignored)
    levels = levels_of(tree, plan) if plan.points or plan.repeats else {}
    return Parts(label, plan, treedef, levels, leaves, plan.tangent)


def _with_zero_tangents(parts: Parts) -> PyTree:
    """The tree with a `Chart`, which holds a point and its zero tangent, in each point's place."""
    charts: dict[Branch, Chart] = {}
    for point in parts.plan.points:
        assert point.space is not None
        charts[point] = point.space.chart(parts.whole(point), parts.place(point))
    return parts._build(parts.plan.root, parts.levels(), charts)


def _check_zero_tangents(parts: Parts) -> None:
    for point in parts.plan.points:
        assert point.space is not None
        if point.tangent is None or not parts.plan.holds_floats(point.tangent):
            raise point.space.refusal(parts.place(point))


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Parts:
    """A tree that was taken apart. Its `buffers` are the chosen leaves: at first, the tangents.

    No method changes it: each gives a new `Parts`, or builds a tree.
    """

    label: str  # What errors call the tree.
    plan: Plan
    treedef: PyTreeDef
    known_levels: Levels  # All copies share it, and `levels` fills it in if it is empty.
    leaves: list[AnyLeaf]
    chosen: Sequence[int]  # The positions of the buffers.
    left_out: frozenset[int] = frozenset()  # The positions that `wrt=` does not select.

    # Reading

    @property
    def buffers(self) -> list[Buffer]:
        return [self.leaves[position] for position in self.chosen]

    @property
    def paths(self) -> list[str]:
        """The path of each buffer."""
        return [self.plan.leaves[position].path for position in self.chosen]

    @property
    def names(self) -> list[str]:
        """A distinct name for each buffer: its path, with a number if that is taken.

        Two buffers can have one path, as in `{"a.b": x, "a": {"b": y}}`.
        """
        names: dict[str, None] = {}  # A set that keeps its order.
        for path in self.paths:
            name = path
            number = 1
            while name in names:
                number += 1
                name = f"{path}#{number}"
            names[name] = None
        return list(names)

    def levels(self) -> Levels:
        """The treedef of each node. Most calls build no single node, and never find these."""
        if not self.known_levels:
            self.known_levels.update(levels_of(self.whole(), self.plan))
        return self.known_levels

    def place(self, where: int | Node) -> str:
        """What an error calls a node, or the leaf at a position."""
        node = self.plan.leaves[where] if isinstance(where, int) else where
        return errors.place(self.label, node.path)

    def trained(self, under: Node | None = None) -> list[int]:
        """The positions of the tangent leaves that `wrt=` does not leave out."""
        tangent = self.plan.positions(under=under)
        return [position for position in tangent if position not in self.left_out]

    def checked(self) -> Parts:
        """Itself, unless something in a tangent's place cannot be differentiated."""
        if self.plan.faults:
            node, fault = self.plan.faults[0]
            raise TypeError(f"{self.place(node)} {fault}")
        for position in self.plan.not_floats:
            if position not in self.left_out:
                raise TypeError(f"{self.place(position)} {self._why_it_is_no_tangent(position)}")
        return self

    def _why_it_is_no_tangent(self, position: int) -> str | None:
        value = self.leaves[position]
        leaf = self.plan.leaves[position]
        if leaf.kind not in (Kind.INTEGER, Kind.KEY):
            return refusal(value)
        dtype = getattr(value, "dtype", type(value).__name__)
        return (
            f"is a tangent field, {leaf.why}, but holds {dtype} ({leaf.kind}). Convert it to a "
            "float dtype, or declare the field as structure or leave it constant."
        )

    # Choosing other leaves as the buffers

    def choosing(self, positions: Sequence[int]) -> Parts:
        return self._with(self.leaves, positions)

    def tangents(self) -> Parts:
        """With the leaves that train as its buffers."""
        return self.choosing(self.trained())

    def leaving_out(self, left_out: Iterable[int]) -> Parts:
        """With all tangent leaves as its buffers, but for those at these positions."""
        return dataclasses.replace(self, left_out=frozenset(left_out)).tangents()

    # Replacing values

    def with_leaves(self, leaves: list[AnyLeaf]) -> Parts:
        return self._with(leaves, self.chosen)

    def _with(self, leaves: list[AnyLeaf], chosen: Sequence[int]) -> Parts:
        return Parts(
            self.label, self.plan, self.treedef, self.known_levels, leaves, chosen, self.left_out
        )

    def with_buffers(self, buffers: Iterable[Buffer]) -> Parts:
        leaves = list(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        return self.with_leaves(leaves)

    def without_buffers(self) -> Parts:
        """With `None` for each buffer. If no other leaf is a tracer, it can outlive their trace."""
        return self.with_buffers([None] * len(self.chosen))

    def without_values(self) -> Parts:
        """With just the shape and dtype of each array, so that it keeps little memory alive.

        Structure and points keep their values, which it takes to build and read derivatives.
        """
        needed = set(self.plan.structure)
        for point in self.plan.points:
            needed.update(own_span(point))
        leaves = list(self.leaves)
        for position, leaf in enumerate(self.leaves):
            if position not in needed:
                leaves[position] = without_value(leaf)
        return self.with_leaves(leaves)

    def stopped(self, positions: Iterable[int]) -> Parts:
        """With no derivative flowing through the leaves at these positions."""
        leaves = list(self.leaves)
        for position in positions:
            leaf = self.leaves[position]
            # Only a tracer can carry a derivative, so every other leaf stays the same object.
            if is_tracer(leaf) and is_array(leaf):
                leaves[position] = jax.lax.stop_gradient(leaf)
        return self.with_leaves(leaves)

    # Building trees

    def whole(self, node: Node | None = None) -> PyTree:
        """The tree, or one node of it, around these leaves."""
        if node is None and not self.plan.points and not self.plan.repeats:
            # JAX's own unflatten is much faster than `_build`, and each eager call comes here.
            return self.treedef.unflatten(self.leaves)
        if isinstance(node, Leaf):
            return self.leaves[node.span.start]
        return self._build(node or self.plan.root, self.levels(), {})

    def perturbed(self, buffers: Iterable[Buffer]) -> PyTree:
        """The tree as a differentiable function of its buffers."""
        parts = self.with_buffers(buffers)
        for matrix in self.plan.padded:
            # The values of a sparse matrix are its first leaf. Its padding gets no derivative.
            values_position = matrix.span.start
            if self.trained(matrix) == [values_position]:
                parts.leaves[values_position] = jax_sparse.data_with_padding_stopped(
                    parts.whole(matrix)
                )
        return parts._with_points_moved(is_update=False)

    def moved(self, buffers: Sequence[Buffer]) -> PyTree:
        """The tree after an update; a buffer given as `NoTangent` stays as it is."""
        updated: dict[int, Buffer] = {}
        for position, buffer in zip(self.chosen, buffers, strict=True):
            if buffer is not NoTangent:
                updated[position] = buffer
        parts = self.choosing(list(updated)).with_buffers(updated.values())
        return parts._with_points_moved(is_update=True)

    def _with_points_moved(self, is_update: bool) -> PyTree:
        """The tree, in which each point with a chosen buffer is moved along its tangent."""
        if not self.plan.points:
            return self.whole()
        chosen = set(self.chosen)
        moved_points: dict[Branch, PyTree] = {}
        for point in self.plan.points:
            assert point.space is not None
            if chosen.isdisjoint(point.span):
                continue
            move = point.space.retract if is_update else point.space.perturb
            moved_points[point] = move(self.whole(point), self.whole(point.tangent), point.path)
        return self._build(self.plan.root, self.levels(), moved_points)

    def derivative(
        self, buffers: Sequence[Buffer], keep_structure: bool, lead: Shape | None = None
    ) -> PyTree:
        """A derivative in the user's classes, with `NoTangent` for each leaf that is not chosen.

        Args:
            buffers: the derivative of each buffer.
            keep_structure: whether the structure leaves are kept, such as a matrix's indices.
            lead: for a block of a Jacobian, the axes that each buffer has in front.
        """
        plan = self.plan
        parts = self.with_leaves(self._leaves_of_derivative(buffers, keep_structure, lead))
        built = {point: parts.whole(point.tangent) for point in plan.points}
        if lead is not None:
            for node in plan.branches:
                if jax_sparse.spec(node.cls):
                    built[node] = jax_sparse.as_block(parts.whole(node), self.whole(node), lead)
        # The leaves of a derivative hold a shared NNX Variable once, so that a norm counts it once.
        omitted = {repeat for repeat in plan.repeats if plan.holds_floats(repeat)}
        if built or omitted:
            tree = parts._build(plan.root, self.levels(), built, omitted)
        else:
            tree = parts.whole()  # This is the fast way, which most eager gradients take.
        if plan.has_own_unflatten and not omitted:
            parts._refuse_changes_in(tree)
        return tree

    def _refuse_changes_in(self, derivative: PyTree) -> None:
        position = first_changed_leaf(self.leaves, derivative)
        if position is not None:
            raise TypeError(
                f"the derivative by {self.place(position)} was changed by the unflatten of its "
                "class. Move that step out of the constructor, or let jax_diffspec.register "
                "flatten the class."
            )

    def _leaves_of_derivative(
        self, buffers: Sequence[Buffer], keep_structure: bool, lead: Shape | None
    ) -> list[AnyLeaf]:
        leaves: list[AnyLeaf] = [NoTangent] * len(self.leaves)
        for position, buffer in zip(self.chosen, buffers, strict=True):
            leaves[position] = buffer
        if keep_structure:
            for position in self.plan.structure:
                leaf = self.leaves[position]
                if lead and is_array(leaf):
                    leaf = jnp.broadcast_to(leaf, lead + shape_of(leaf))
                leaves[position] = leaf
        return leaves

    def _build(
        self,
        node: Node,
        levels: Levels,
        built: dict[Branch, PyTree],
        omitted: Container[Node] = (),
    ) -> PyTree:
        """Builds a subtree node by node.

        Args:
            node: the top of the subtree.
            levels: the result of `levels`.
            built: the values to use for some nodes, in place of their leaves. Each node that is
                built is added, so that a repeat gets the same object as its first appearance.
            omitted: the nodes that become `NoTangent`.
        """
        if node in omitted:
            return NoTangent
        if not isinstance(node, Branch):
            return self.leaves[node.span.start]
        first = node.first or node
        if first not in built:
            children = []
            # A comprehension would take a second Python frame for each level of a deep tree.
            for child in node.children:
                children.append(self._build(child, levels, built, omitted))
            built[first] = with_marks(levels[node].unflatten(children), node.marks)
        return built[first]

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the user's own tree and the names of its buffers, and nothing of ours."""
        names = _names_of_all_leaves(self)
        chosen_names = [names[position] for position in self.chosen]
        return take_apart_again, (self.whole(), self.label, chosen_names)


def take_apart_again(tree: PyTree, label: str, chosen: list[str]) -> Parts:
    """Restores a pickled `Parts` from its tree and the names of its buffers."""
    parts = take_apart(tree, label)
    position_of = {name: position for position, name in enumerate(_names_of_all_leaves(parts))}
    kept = [position_of[name] for name in chosen]
    left_out = set(position_of.values()).difference(kept)
    return parts.leaving_out(left_out).choosing(kept)


def _names_of_all_leaves(parts: Parts) -> list[str]:
    return parts.choosing(range(len(parts.leaves))).names
