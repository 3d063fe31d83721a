"""Taking a tree apart into its tangent buffers and a rest, and putting it back.

Every transform, update and rule is a thin layer on `Parts`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from .._classes import errors
from .._classes.no_tangent import NoTangent
from . import charts
from .forms import Shape
from .leaves import Kind, is_array, shape_of
from .plan import Branch, Chart, Leaf, Node, Role, Skeleton
from .scan import walk
from .selection import narrow

Move = Callable[[Chart, Any, Any], Any]


class Parts:
    """A skeleton and its leaves. `buffers` are the leaves that autodiff sees."""

    def __init__(self, skeleton: Skeleton, leaves: list[Any]) -> None:
        self.skeleton, self.leaves = skeleton, leaves
        self.positions = skeleton.positions()

    @property
    def buffers(self) -> list[Any]:
        return [self.leaves[i] for i in self.positions]

    @property
    def paths(self) -> list[str]:
        return [self.skeleton.slots[i].path for i in self.positions]

    def place(self, position: int) -> str:
        return errors.place(self.skeleton.label, self.skeleton.slots[position].path)

    def with_buffers(self, buffers: Sequence[Any]) -> Parts:
        leaves = list(self.leaves)
        for position, buffer in zip(self.positions, buffers, strict=True):
            leaves[position] = buffer
        return Parts(self.skeleton, leaves)

    def whole(self, node: Node | None = None) -> Any:
        """The tree, or one node of it, around these leaves."""
        return self._build(node or self.skeleton.root, None)

    def perturbed(self, buffers: Sequence[Any]) -> Any:
        """The tree as a differentiable function of its buffers."""
        return self.with_buffers(buffers)._build(self.skeleton.root, charts.perturb)

    def moved(self, buffers: Sequence[Any]) -> Any:
        """The tree after an update; a buffer given as `NoTangent` stays as it is."""
        pairs = list(zip(self.positions, buffers, strict=True))
        given = {position for position, buffer in pairs if buffer is not NoTangent}

        def move(chart: Chart, point: Any, tangent: Any) -> Any:
            return point if given.isdisjoint(chart.span) else charts.retract(chart, point, tangent)

        filled = [
            buffer if position in given else self.leaves[position] for position, buffer in pairs
        ]
        return self.with_buffers(filled)._build(self.skeleton.root, move)

    def _build(self, node: Node, move: Move | None) -> Any:
        if isinstance(node, Leaf):
            return self.leaves[node.span.start]
        if isinstance(node, Chart):
            point = self._build(node.point, None)
            if move is None or not self.skeleton.positions(under=node):
                return point
            return move(node, point, self._build(node.tangent, None))
        children = []
        for child in node.children:  # a comprehension would cost a second frame a level
            children.append(self._build(child, move))
        return node.level.build(children)

    def derivative(self, buffers: Sequence[Any], keep_structure: bool, lead: Shape = ()) -> Any:
        """A derivative in the user's classes; `lead` is the axes that a Jacobian block adds."""
        values: list[Any] = [NoTangent] * len(self.leaves)
        for position, buffer in zip(self.positions, buffers, strict=True):
            values[position] = buffer
        for position in self.skeleton.positions(Role.STRUCTURE) if keep_structure else ():
            leaf = self.leaves[position]
            stack = lead and is_array(leaf)
            values[position] = jnp.broadcast_to(leaf, lead + shape_of(leaf)) if stack else leaf
        return build_derivative(self.skeleton.root, values, lead, keep_structure)

    def only_holds(self, *kinds: Kind) -> bool:
        return all(slot.kind in kinds for slot in self.skeleton.slots)

    def raise_refusals(self) -> Parts:
        for position in self.positions:
            if refusal := self.skeleton.slots[position].refusal:
                raise TypeError(f"{self.place(position)} {refusal}")
        return self


def build_derivative(node: Node, values: Any, lead: Shape = (), guard: bool = False) -> Any:
    if isinstance(node, Chart):
        node = node.tangent
    if not isinstance(node, Branch):
        return values[node.span.start]
    children = []
    for child in node.children:
        children.append(build_derivative(child, values, lead, guard))
    return node.level.build_derivative(children, lead, guard and node.role is Role.TANGENT)


def take_apart(tree: Any, label: str, wrt: Any = None, thaw: bool = False) -> Parts:
    """Takes a tree apart by its declarations. Errors call it by `label`."""
    skeleton, leaves = walk(tree, label, Role.TANGENT, thaw)
    if wrt is not None:
        narrow([skeleton], wrt)
    return Parts(skeleton, leaves).raise_refusals()


def take_apart_anything(tree: Any, label: str) -> Parts:
    """Takes a tree apart with every leaf constant, so that no leaf is refused."""
    return Parts(*walk(tree, label, Role.CONSTANT))
