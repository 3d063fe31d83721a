"""Making tangent buffers of one tree constant."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from .._core.attributes import is_namedtuple
from .._core.fields import one_level
from .._core.kinds import Kind, is_tracer, shape_of
from .._core.marks import marked, unmarked, with_plain_keys
from .._core.plans import Branch, Node, own_span
from .._core.selectors import select
from .._core.trees import Parts, take_apart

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
    return _marked_anew(obj, parts, frozen | _selected(parts, names, "freeze"))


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
    return _marked_anew(obj, parts, frozen - _selected(parts, names, "unfreeze"))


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
    lost = {i for node in parts.plan.lost_marks for i in node.span}
    frozen = (parts.plan.frozen | lost).intersection(parts.chosen)
    for branch in parts.plan.branches:
        for name, field in branch.fields:
            if name in branch.frozen and not parts.trained(field):  # integers, frozen by name
                frozen.update(field.span)
    return parts, frozen


def _selected(parts: Parts, selectors: tuple[Any, ...], what: str) -> set[int]:
    if not selectors:
        return set(parts.chosen if what == "freeze" else range(len(parts.leaves)))
    integers = [_integers_named(parts, selector) for selector in selectors]
    others = [selector for selector, found in zip(selectors, integers, strict=True) if not found]
    (chosen,) = select([parts], others, what)
    return {i for i in parts.chosen if parts.plan.leaves[i] in chosen}.union(*integers)


def _integers_named(parts: Parts, selector: Any) -> set[int]:
    """An integer never trains, but freezing it by its path tells a fit that it is no start."""
    for position, leaf in enumerate(parts.plan.leaves if isinstance(selector, str) else ()):
        if (
            leaf.path == selector
            and leaf.why == Kind.INTEGER
            and not shape_of(parts.leaves[position])
        ):
            return {position}
    return set()


def _marked_anew(tree: T, parts: Parts, frozen: set[int]) -> T:
    result: T = _build(parts, parts.plan.root, tree, _place_marks(parts, frozen), {})
    # A class's unflatten may copy a marked child into a plain container.
    if frozen and (lost := frozen - take_apart(result, "", ignore_marks=True).plan.frozen):
        raise _cannot_hold(parts, min(lost), "the class around it drops the mark")
    return result


def _place_marks(parts: Parts, frozen: set[int]) -> dict[Branch, set[str]]:
    """For each node that gets a mark, the names of its fields with frozen buffers only."""
    plan, pending = parts.plan, set(frozen)
    shared = {repeat.first for repeat in plan.repeats}
    # A mark goes to the first of these that can take it. The last is for lists, and for classes
    # such as `BCOO`, which other code may know by their exact type.
    holders: list[Callable[[Branch], bool]] = [
        lambda x: x in shared or bool(x.declaration and not x.declaration.flattens_itself),
        lambda x: x.cls is dict or dataclasses.is_dataclass(x.cls) or is_namedtuple(x.cls),
        lambda x: True,
    ]
    placed: dict[Branch, set[str]] = {}
    for can_hold in holders:
        for branch in reversed(plan.branches):  # the innermost first
            if not pending or not can_hold(branch) or branch.span.start in plan.in_spaces:
                continue
            for name, field in branch.fields:
                if not pending.isdisjoint(field.span) and frozen.issuperset(parts.trained(field)):
                    placed.setdefault(branch, set()).add(name)
                    pending.difference_update(field.span)
    if pending and plan.root in plan.points and frozen.issuperset(plan.tangent):
        return {root: set(root.names) for root in plan.points}  # it has no node above it
    if pending:
        raise _cannot_hold(parts, min(pending), "no node there can hold a mark for it alone")
    return placed


def _build(
    parts: Parts, node: Node, value: Any, marks: dict[Branch, set[str]], built: dict[Branch, Any]
) -> Any:
    """A copy of `value` with these marks, and no others."""
    if not isinstance(node, Branch):
        return value
    first = node.first or node
    if first not in built:
        _, children, treedef = one_level(with_plain_keys(unmarked(value)))
        for n, child in enumerate(node.children):
            children[n] = _build(parts, child, children[n], marks, built)
        plain = treedef.unflatten(children)
        try:
            built[first] = marked(plain, tuple(sorted(marks.get(node, ()))))
        except TypeError as error:
            cause = f"a {node.cls.__name__} takes no subclass to hold the mark"
            raise _cannot_hold(parts, node, cause) from error
    return built[first]


def _cannot_hold(parts: Parts, where: int | Node, cause: str) -> TypeError:
    return TypeError(
        f"{parts.place(where)} cannot be frozen: {cause}. Leave it out with wrt=, or freeze a "
        "dict or a module that holds it."
    )
