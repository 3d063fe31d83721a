"""Copying a tree with the marks that freeze a given set of its buffers.

A mark goes on the lowest node that can hold it. Whether a node can shows only when it is built, so
the marks are placed, the tree is built, and both are done again until no further node refuses.
"""

from __future__ import annotations

from collections.abc import Container
from typing import TypeAlias, TypeVar

from .._declare import exporting
from .._declare.frameworks import sharing_state, traits_of
from .._declare.nodes import one_level
from .._declare.types import PyTree
from .marked_classes import with_marks
from .marks import THAWED, WAS_A_FLOAT, WHOLE_FIELD, unmarked, with_plain_keys
from .parts import Parts
from .plans import Branch, Leaf, Node, stands_for_a_buffer

T = TypeVar("T")

Placement: TypeAlias = dict[Branch, set[str]]  # The marks of each node that gets any.
Refusals: TypeAlias = dict[Branch, str]  # Why each of some nodes can hold no mark.


def marked_anew(tree: T, parts: Parts, frozen: set[int], to_thaw: Container[Node] = ()) -> T:
    """A copy with marks for the buffers at these positions, and no others.

    `parts` is the tree, taken apart with its frozen marks ignored. The constant fields in
    `to_thaw` will train, as will those that train now, unless all their buffers are to be frozen.
    """
    for branch in parts.plan.branches:
        # Equinox tells `jax.export` of none of its modules. A frozen tree can be exported whole.
        if traits_of(branch.cls).trains_only_arrays:
            exporting.allow(branch.cls)
    thawed, constant_again = _thawed_fields(parts, frozen, to_thaw)
    refusals: Refusals = {}
    while True:
        placement = _place_marks(parts, frozen - constant_again, refusals)
        for branch, marks in thawed.items():
            if branch in refusals:
                raise TypeError(
                    f"no constant of {parts.place(branch)} can be unfrozen: {refusals[branch]}. "
                    "Register its class again with that field tangent."
                )
            placement.setdefault(branch, set()).update(marks)
        known_refusals = len(refusals)
        copy: T = _build(parts.plan.root, tree, placement, {}, refusals)
        if len(refusals) == known_refusals:
            return sharing_state(tree, copy)


def _thawed_fields(
    parts: Parts, frozen: set[int], to_thaw: Container[Node]
) -> tuple[Placement, set[int]]:
    """The marks of the constants that will train, and the positions of those that no longer do."""
    placement: Placement = {}
    constant_again: set[int] = set()
    for branch in parts.plan.branches:
        was_thawed = branch.thawed
        if branch.first or not (was_thawed or to_thaw):
            continue
        for name, field in branch.fields:
            buffers = parts.trained(field) if name in was_thawed else []
            if buffers and frozen.issuperset(buffers):
                # A Variable that is only optional needs a frozen mark, or `wrt=` could choose it.
                if branch.declaration and branch.declaration.roles.of(name, chosen=()):
                    constant_again.update(buffers)
            elif field in to_thaw or name in was_thawed:
                placement.setdefault(branch, set()).add(name + THAWED)
    return placement, constant_again


def _place_marks(parts: Parts, frozen: set[int], refusals: Refusals) -> Placement:
    plan = parts.plan
    floats = set(plan.unclear)
    placement: Placement = {}

    def is_all_frozen(node: Node) -> bool:
        return frozen.issuperset(parts.trained(node))

    def ending(node: Branch, name: str, field: Node) -> str:
        if not stands_for_a_buffer(field):
            return WHOLE_FIELD
        was_a_float = field.span.start in floats or name + WAS_A_FLOAT in node.marks
        return WAS_A_FLOAT if was_a_float and isinstance(field, Leaf) else ""

    def visit(node: Node) -> set[int]:
        """Marks what it can, and gives the frozen buffers that are left for the node above."""
        if not isinstance(node, Branch):
            return frozen.intersection(node.span)
        if node.first:  # A shared NNX object is marked where it first stands.
            return set()
        if node.tangent:  # A point has no buffers of its own, and is frozen as a whole.
            return frozen.intersection(node.span)
        if node is not plan.root and stands_for_a_buffer(node) and is_all_frozen(node):
            return frozen.intersection(node.span)

        left_over: set[int] = set()
        for name, field in node.fields:
            left_in_field = visit(field)
            if left_in_field and node not in refusals and is_all_frozen(field):
                placement.setdefault(node, set()).add(name + ending(node, name, field))
            else:
                left_over |= left_in_field
        return left_over

    left_over = visit(plan.root)
    if not left_over:
        return placement
    root = plan.root
    if isinstance(root, Branch) and root.space and frozen.issuperset(plan.tangent):
        return {root: set(root.names)}  # A point with no node above it holds its own marks.
    raise _cannot_be_frozen(parts, min(left_over), refusals)


def _cannot_be_frozen(parts: Parts, position: int, refusals: Refusals) -> TypeError:
    causes = [cause for node, cause in refusals.items() if position in node.span]
    cause = causes[0] if causes else "no node there can hold a mark for it alone"
    return TypeError(
        f"{parts.place(position)} cannot be frozen: {cause}. Leave it out with wrt=, or "
        "freeze all of a dict or a module that holds it."
    )


def _build(
    node: Node, value: PyTree, placement: Placement, built: dict[Branch, PyTree], refusals: Refusals
) -> PyTree:
    """A copy of `value` with these marks. Adds the nodes that cannot keep theirs to `refusals`.

    `built` has the copies so far, so that a shared NNX object stays one object.
    """
    if not isinstance(node, Branch):
        return value
    first = node.first or node
    if first in built:
        return built[first]

    _, children, treedef = one_level(with_plain_keys(unmarked(value)))
    for index, child in enumerate(node.children):
        children[index] = _build(child, children[index], placement, built, refusals)
    copy = treedef.unflatten(children)

    if any(child in placement for child in node.children):
        # A class's unflatten may copy a marked child into a plain container.
        _, kept_children, _ = one_level(copy)
        for child, passed, kept in zip(node.children, children, kept_children, strict=False):
            if isinstance(child, Branch) and child in placement and type(kept) is not type(passed):
                refusals[child] = "the class around it drops the mark"

    marks = tuple(sorted(placement.get(node, ())))
    try:
        copy = with_marks(copy, marks)
    except TypeError:
        refusals[node] = f"a {node.cls.__name__} takes no subclass to hold the mark"
    built[first] = copy
    return copy
