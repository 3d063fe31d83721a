"""Making tangent buffers of one tree constant."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from .._declare.leaf_kinds import Kind, is_tracer, shape_of
from .._declare.nodes import one_level
from .marks import WHOLE_FIELD, unmarked, with_marks, with_plain_keys
from .nnx_copies import sharing_state
from .parts import Parts, take_apart
from .plans import Branch, Node, own_span, stands_for_a_buffer
from .selectors import select

T = TypeVar("T")


def freeze(obj: T, *names: Any) -> T:
    """Makes tangent buffers of a tree constant. The mark is part of the treedef.

    Args:
        obj: any tree but a bare array.
        names: selectors, as for `wrt=`. With none, every buffer is frozen. The path of an integer
            scalar is taken too, and tells a fit that it is no start.

    Returns:
        A copy with the same attributes, key paths and leaf order. A node that holds a mark is an
        instance of a subclass, so the treedef no longer matches a plain tree's.

    Examples:
        >>> params = jds.freeze({"encoder": {"w": 2.0}, "head": {"w": 3.0}}, "encoder")
        >>> jds.grad(lambda p: p["encoder"]["w"] * p["head"]["w"])(params)["encoder"]
        {'w': NoTangent}
    """
    parts, frozen = _with_frozen_buffers(obj)
    added = _selected(parts, names, "freeze") if names else set(parts.chosen)
    return _marked_anew(obj, parts, frozen | added)


def unfreeze(obj: T, *names: Any) -> T:
    """Undoes `freeze`.

    Args:
        obj: any tree.
        names: selectors, as for `wrt=`. With none, every buffer is unfrozen.

    Returns:
        A copy in which those buffers are tangent again. A node with no mark left has its own type.

    Examples:
        >>> params = jds.unfreeze(jds.freeze({"base": 2.0, "lora_a": 3.0}), "lora_*")
        >>> list(jds.split(params)[0])
        ['lora_a']
    """
    parts, frozen = _with_frozen_buffers(obj)
    removed = _selected(parts, names, "unfreeze") if names else frozen
    return _marked_anew(obj, parts, frozen - removed)


def freeze_numpy(tree: T) -> T:
    """Freezes each tangent buffer that is now a NumPy array or scalar. Call it outside `jit`.

    Args:
        tree: any tree. An object with a tangent space is frozen if all its arrays are NumPy's.

    Returns:
        A copy with those buffers frozen.

    Examples:
        >>> import numpy as np
        >>> list(jds.split(jds.freeze_numpy({"field": np.ones(3), "rate": jnp.ones(())}))[0])
        ['rate']
    """
    parts, frozen = _with_frozen_buffers(tree)
    free = set(parts.chosen) - frozen
    for node in parts.plan.movers:
        buffers = free.intersection(node.span)
        arrays = [parts.leaves[i] for i in own_span(node) if hasattr(parts.leaves[i], "dtype")]
        if buffers and any(map(is_tracer, arrays)):
            raise TypeError(
                f"{parts.place(min(buffers))} is a tracer, which no longer shows whether it was a "
                "NumPy array. Call freeze_numpy once, outside jit and the other transforms."
            )
        if arrays and all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            frozen |= buffers
    return _marked_anew(tree, parts, frozen)


def _with_frozen_buffers(tree: Any) -> tuple[Parts, set[int]]:
    """The tree with its marks ignored, and the buffers that they freeze, or froze before."""
    parts = take_apart(tree, "the tree", ignore_marks=True)
    plan = parts.plan
    lost = {position for node in plan.lost_marks for position in node.span}
    frozen = {plan.first_position(position) for position in plan.frozen | lost}
    integers = {position for position in frozen if _is_integer_scalar(parts, position)}
    return parts, frozen.intersection(parts.chosen) | integers


def _is_integer_scalar(parts: Parts, position: int) -> bool:
    """It never trains, but freezing it by its path tells a fit that it is no start."""
    is_undeclared = parts.plan.leaves[position].why == Kind.INTEGER
    return is_undeclared and not shape_of(parts.leaves[position])


def _selected(parts: Parts, selectors: tuple[Any, ...], what: str) -> set[int]:
    paths = {selector for selector in selectors if isinstance(selector, str)}
    integers = {
        leaf.path: position
        for position, leaf in enumerate(parts.plan.leaves)
        if leaf.path in paths and _is_integer_scalar(parts, position)
    }
    others = [x for x in selectors if not (isinstance(x, str) and x in integers)]
    (chosen,) = select([parts], others, what)
    return {i for i in parts.chosen if parts.plan.leaves[i] in chosen}.union(integers.values())


def _marked_anew(tree: T, parts: Parts, frozen: set[int]) -> T:
    """A copy with marks for these buffers, and no others."""
    refusals: dict[Branch, str] = {}
    while True:
        marks = _place_marks(parts, frozen, refusals)
        count = len(refusals)
        result = _build(parts.plan.root, tree, marks, {}, refusals)
        if len(refusals) == count:
            return sharing_state(tree, result)  # type: ignore[no-any-return]


def _place_marks(
    parts: Parts, frozen: set[int], refusals: dict[Branch, str]
) -> dict[Branch, set[str]]:
    """For each node that gets a mark, the names in it. `refusals` says why some can hold none."""
    plan = parts.plan
    marks: dict[Branch, set[str]] = {}

    def visit(node: Node) -> set[int]:
        """Marks what it can, and gives the frozen buffers that are left for the node above."""
        if not isinstance(node, Branch):
            return frozen.intersection(node.span)
        if node.first:
            return set()
        if node.tangent:  # a point has no buffers of its own, and is frozen as a whole
            return frozen.intersection(node.span)
        is_one_buffer = node is not plan.root and stands_for_a_buffer(node)
        if is_one_buffer and frozen.issuperset(parts.trained(node)):
            return frozen.intersection(node.span)

        left: set[int] = set()
        for name, field in node.fields:
            unmarked_inside = visit(field)
            if unmarked_inside and node not in refusals and frozen.issuperset(parts.trained(field)):
                ending = "" if stands_for_a_buffer(field) else WHOLE_FIELD
                marks.setdefault(node, set()).add(name + ending)
            else:
                left |= unmarked_inside
        return left

    left = visit(plan.root)
    if left and plan.root in plan.points and frozen.issuperset(plan.tangent):
        return {root: set(root.names) for root in plan.points}  # it has no node above it
    if left:
        causes = [cause for node, cause in refusals.items() if min(left) in node.span]
        cause = causes[0] if causes else "no node there can hold a mark for it alone"
        raise TypeError(
            f"{parts.place(min(left))} cannot be frozen: {cause}. Leave it out with wrt=, or "
            "freeze all of a dict or a module that holds it."
        )
    return marks


def _build(
    node: Node,
    value: Any,
    marks: dict[Branch, set[str]],
    built: dict[Branch, Any],
    refusals: dict[Branch, str],
) -> Any:
    """A copy of `value` with these marks. Adds the nodes that cannot keep theirs to `refusals`."""
    if not isinstance(node, Branch):
        return value
    first = node.first or node
    if first in built:
        return built[first]

    _, children, treedef = one_level(with_plain_keys(unmarked(value)))
    for n, child in enumerate(node.children):
        children[n] = _build(child, children[n], marks, built, refusals)
    built[first] = treedef.unflatten(children)

    # A class's unflatten may copy a marked child into a plain container.
    kept = one_level(built[first])[1] if any(x in marks for x in node.children) else ()
    for child, given, held in zip(node.children, children, kept, strict=False):
        if isinstance(child, Branch) and child in marks and type(held) is not type(given):
            refusals[child] = "the class around it drops the mark"
    try:
        built[first] = with_marks(built[first], tuple(sorted(marks.get(node, ()))))
    except TypeError:
        refusals[node] = f"a {node.cls.__name__} takes no subclass to hold the mark"
    return built[first]
