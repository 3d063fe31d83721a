"""Putting frozen marks on a tree: which node holds the mark for which buffers."""

from __future__ import annotations

import copy
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

from .._core import errors
from .._core import instance_marks as marks
from .._core.attributes import is_namedtuple
from .._core.marks import with_frozen_names
from .._core.node_forms import FieldsForm, Form, unmarked
from .._core.plans import Branch, Node
from .._core.scan import open_node
from .._core.trees import Parts

Marks = dict[Branch, set[str]]


def keeps_its_type(form: Form) -> bool:
    return isinstance(form, FieldsForm)


def _is_record(form: Form) -> bool:
    return form.cls is dict or dataclasses.is_dataclass(form.cls) or is_namedtuple(form.cls)


# A mark goes to the first of these that has a field with frozen buffers only. The last is for
# lists, and for classes such as `BCOO`, which other code may know by their exact type.
_HOLDERS: list[Callable[[Form], bool]] = [keeps_its_type, _is_record, lambda form: True]


def present_marks(parts: Parts) -> Marks:
    return {branch: _names(branch.form) for branch in parts.plan.branches if branch.form.frozen}


def _names(form: Form) -> set[str]:
    return set(form.layout.frozen if isinstance(form, FieldsForm) else form.frozen)


def covered_by(parts: Parts, placed: Marks) -> set[int]:
    """The buffers under these marks, in a tree that was taken apart with its marks ignored."""
    covered: set[int] = set()
    for branch, names in placed.items():
        if names and branch.stand_in:
            covered.update(branch.span)
        for name, field in branch.fields:
            if name in names or (keeps_its_type(branch.form) and marks.FROM_ABOVE + name in names):
                covered.update(field.span)
    return covered.intersection(parts.plan.tangent)


def place_marks(parts: Parts, frozen: set[int], pending: set[int], prefix: str = "") -> Marks:
    """Marks that cover the buffers in `pending`, and none outside `frozen`."""
    plan, pending = parts.plan, set(pending)
    placed: Marks = {}
    for can_hold in _HOLDERS:
        for branch in reversed(plan.branches):  # the innermost first
            if not pending or not can_hold(branch.form) or branch.span.start in plan.in_stand_ins:
                continue
            for name, field in branch.fields:
                if pending.isdisjoint(field.span):
                    continue
                if frozen.issuperset(plan.positions(under=field)):
                    from_above = keeps_its_type(branch.form) and branch is not plan.root
                    placed.setdefault(branch, set()).add(prefix + name if from_above else name)
                    pending.difference_update(field.span)
    # With no node above it, a root that has a stand-in is marked in all its fields.
    if pending and plan.root in plan.with_stand_ins and frozen.issuperset(plan.tangent):
        return {root: set(root.form.names) for root in plan.with_stand_ins}
    if pending:
        raise cannot_hold(parts, min(pending), "no node there can hold a mark for it alone")
    return placed


def cannot_hold(parts: Parts, position: int, cause: str) -> TypeError:
    return TypeError(
        f"{parts.place(position)} cannot be frozen: {cause}. Leave it out with wrt=, or freeze a "
        "dict or a module that holds it."
    )


def build_marked(
    parts: Parts, node: Node, value: Any, placed: Marks, shared: dict[int, Any]
) -> Any:
    """`value` with these marks, and no others. A subtree that has them already is not copied."""
    if not isinstance(node, Branch):
        return value
    if node.first in shared:
        return shared[node.first]
    form, static, before = open_node(value)
    children = []
    for child, held in zip(node.children, before, strict=True):
        children.append(build_marked(parts, child, held, placed, shared))
    names = placed.get(node, set())
    unchanged = names == _names(form) and all(map(operator.is_, children, before))
    if not unchanged or node is parts.plan.root:
        value = _build_node(errors.place(parts.label, node.path), form, static, children, names)
    return shared.setdefault(node.first, value)


def _build_node(place: str, form: Form, static: Any, children: list[Any], names: set[str]) -> Any:
    if isinstance(form, FieldsForm):
        layout = form.layout._replace(frozen=())
        return marks.mark(form.flattener.build(layout, static, children), names)
    built = unmarked(form).build(static, children)
    if not _is_record(form) and _copy_drops_marks(built, children):
        errors.warn(
            f"{place} is a {form.cls.__name__}, which drops the "
            "frozen marks inside it when it is copied or pickled. Convert it to a dict first."
        )
    try:
        return with_frozen_names(built, tuple(sorted(names))) if names else built
    except TypeError as error:
        raise TypeError(
            f"{place} is a {form.cls.__name__}, which cannot hold a "
            "frozen mark, since it takes no subclass. Leave the buffer out with wrt=."
        ) from error


def _copy_drops_marks(node: Any, children: list[Any]) -> bool:
    """Flax's `FrozenDict` makes plain dicts of its children."""
    if all(marks.original_type(type(child)) is type(child) for child in children):
        return False
    itself, its_copy = (open_node(x)[2] for x in (node, copy.copy(node)))
    return list(map(type, itself)) != list(map(type, its_copy))
