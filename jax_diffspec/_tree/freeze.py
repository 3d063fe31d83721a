"""`freeze` and its relatives, which make tangent buffers of one tree constant.

Each works out which buffers are to be frozen from now on. `mark_placement.py` then marks them.
"""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from .._declare.field_roles import Role
from .._declare.frameworks import traits_of
from .._declare.leaf_kinds import is_tracer, shape_of
from .._declare.types import PyTree, Selector
from . import path_patterns
from .mark_placement import marked_anew
from .marks import WAS_A_FLOAT
from .parts import Parts, take_apart
from .plans import Ignored, Node, own_span
from .selectors import members_of, select
from .training import refuse_doubted_marks

T = TypeVar("T")


def freeze(obj: T, *names: Selector) -> T:
    """Makes tangent buffers of a tree constant. The mark is part of the treedef.

    Args:
        obj: any tree but a bare array.
        names: selectors, as for `wrt=`. With none, every buffer is frozen. The path of an integer
            scalar is taken too, and tells a fit that it is no start. With `[]`, a dict that was
            built anew from a frozen one gets its marks back.

    Returns:
        A copy with the same attributes, key paths and leaf order. A node that holds a mark is an
        instance of a subclass, so the treedef no longer matches a plain tree's.

    Examples:
        >>> params = jds.freeze({"encoder": {"w": 2.0}, "head": {"w": 3.0}}, "encoder")
        >>> jds.grad(lambda p: p["encoder"]["w"] * p["head"]["w"])(params)["encoder"]
        dict[frozen w]({'w': NoTangent})
    """
    parts, frozen = _with_frozen_buffers(obj)
    if names:
        refuse_doubted_marks(parts)
    added = _selected(parts, names, "freeze") if names else set(parts.chosen)
    if names and not members_of(names):
        added = _once_frozen(parts)
    return marked_anew(obj, parts, frozen | added)


def unfreeze(obj: T, *names: Selector) -> T:
    """Undoes `freeze`, or lets a declared constant train in this one instance.

    Args:
        obj: any tree.
        names: selectors, as for `wrt=`. With none, every frozen buffer is unfrozen. A constant,
            or a Python float of an Equinox module, is chosen only by a path that ends with the name
            of its field, such as `"**.gamma"`.

    Returns:
        A copy in which those buffers are tangent again. A node with no mark left has its own type.

    Examples:
        >>> params = jds.unfreeze(jds.freeze({"base": 2.0, "lora_a": 3.0}), "lora_*")
        >>> list(jds.split(params)[0])
        ['lora_a']
    """
    parts, frozen = _with_frozen_buffers(obj)
    if not names:
        return marked_anew(obj, parts, _former_floats(parts, names))
    refuse_doubted_marks(parts)
    fields = _constants_named(parts, names)
    if fields:
        # They become frozen tangents first, so that a later `!` path can leave some of them so.
        obj = marked_anew(obj, parts, frozen, fields)
        parts, frozen = _with_frozen_buffers(obj)
        paths = {field.path for field in fields}
        nodes: list[Node] = [*parts.plan.branches, *parts.plan.leaves]
        for node in nodes:
            if node.path in paths:
                frozen.update(parts.trained(node))
    lifted = _selected(parts, names, "unfreeze") - _former_floats(parts, names)
    return marked_anew(obj, parts, frozen - lifted)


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
    refuse_doubted_marks(parts)
    unfrozen = set(parts.chosen) - frozen
    for node in parts.plan.movers:
        buffers = unfrozen.intersection(node.span)
        values = [parts.leaves[position] for position in own_span(node)]
        arrays = [value for value in values if hasattr(value, "dtype")]
        if buffers and any(map(is_tracer, arrays)):
            raise TypeError(
                f"{parts.place(min(buffers))} is a tracer, which no longer shows whether it was a "
                "NumPy array. Call freeze_numpy once, outside jit and the other transforms."
            )
        if arrays and all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            frozen |= buffers
    return marked_anew(tree, parts, frozen)


def _with_frozen_buffers(tree: PyTree) -> tuple[Parts, set[int]]:
    """The tree taken apart with its frozen marks ignored, and the positions of those buffers."""
    parts = take_apart(tree, "the tree", ignored=Ignored.FROZEN_MARKS)
    return parts, _buffers_among(parts, parts.plan.frozen)


def _once_frozen(parts: Parts) -> set[int]:
    """The buffers whose dict was built anew without their marks, which only its keys remember."""
    positions: set[int] = set()
    for node in parts.plan.lost_marks:
        positions.update(node.span)
    return _buffers_among(parts, positions)


def _buffers_among(parts: Parts, positions: set[int]) -> set[int]:
    """Those that can be frozen. One in a shared NNX object counts where it first stands."""
    firsts = {parts.plan.first_position(position) for position in positions}
    integers = {position for position in firsts if _is_integer_scalar(parts, position)}
    return firsts.intersection(parts.chosen) | integers


def _former_floats(parts: Parts, selectors: tuple[Selector, ...]) -> set[int]:
    """The frozen buffers that were Python floats of an Equinox module, and are not named.

    One that still is such a float is also named by its class.
    """
    members = members_of(selectors)
    patterns = [member for member in members if isinstance(member, str)]
    positions: set[int] = set()
    for branch in parts.plan.branches:
        for name, field in branch.fields:
            if name + WAS_A_FLOAT not in branch.marks:
                continue
            if not any(path_patterns.names(pattern, field.path) for pattern in patterns):
                positions.update(field.span)
    if any(member is float or member is complex for member in members):
        positions.difference_update(parts.plan.unclear)
    return _buffers_among(parts, positions)


def _constants_named(parts: Parts, selectors: tuple[Selector, ...]) -> set[Node]:
    """The fields with floats that do not train by their class, and that a path names."""
    plan = parts.plan
    patterns = [member for member in members_of(selectors) if isinstance(member, str)]
    fields = set()
    for branch in plan.branches:
        if branch.role is not Role.TANGENT or branch.first:
            continue
        is_a_variable = traits_of(branch.cls).is_optional
        for name, field in branch.fields:
            is_constant = branch.spec and field.role is Role.CONSTANT
            if not (is_a_variable or is_constant) or not plan.holds_floats(field):
                continue
            if branch.spec and name in branch.spec.static:
                continue
            # The one field of an NNX Variable also goes by the name of the Variable.
            paths = [field.path, branch.path] if is_a_variable else [field.path]
            if any(path_patterns.names(pattern, path) for pattern in patterns for path in paths):
                fields.add(field)
    return fields


def _is_integer_scalar(parts: Parts, position: int) -> bool:
    """Whether a leaf is a single integer that no declaration covers.

    Such a leaf never trains. But a fit cannot tell whether it was meant as a starting value, and
    freezing it by its path says that it was not.
    """
    is_undeclared = parts.plan.leaves[position].is_fixed_by_its_dtype
    return is_undeclared and not shape_of(parts.leaves[position])


def _selected(parts: Parts, selectors: tuple[Selector, ...], what: str) -> set[int]:
    """The positions of the tangent buffers and the integer scalars that the selectors name."""
    paths = {selector for selector in selectors if isinstance(selector, str)}
    integers: dict[str, int] = {}
    for position, leaf in enumerate(parts.plan.leaves):
        if leaf.path in paths and _is_integer_scalar(parts, position):
            integers[leaf.path] = position

    # `select` would refuse the path of an integer, since it matches no tangent buffer.
    other_selectors = []
    for selector in selectors:
        if not isinstance(selector, str) or selector not in integers:
            other_selectors.append(selector)
    (leaves,) = select([parts], other_selectors, what)
    buffers = {position for position in parts.chosen if parts.plan.leaves[position] in leaves}
    return buffers.union(integers.values())
