"""The class of a node with given marks: its name, its methods, and what a call of it gives.

`marked_containers.py` has the methods that keep the marks right when a list or a dict is edited.
"""

from __future__ import annotations

import inspect
from types import FrameType
from typing import Any

from .._declare import exporting, frameworks, subclasses
from .._declare.attributes import declared_fields
from .._declare.subclasses import FROZEN_NAMES, frozen_names
from .._declare.types import Names, PyTree
from . import class_calls, marked_containers
from .marks import DOUBTED, THAWED, copy_as, fields_named, fields_thawed, unmarked

_marked_classes: dict[tuple[type, Names], type] = {}


def with_marks(node: PyTree, names: Names) -> PyTree:
    """A shallow copy of a plain node with these marks; with none, the node itself."""
    if not names:
        return node
    return copy_as(node, marked_class(type(node), names))


def marked_class(base: type, names: Names) -> type:
    """The one subclass of `base` with these marks, so that equal marks give equal treedefs."""
    with subclasses.LOCK:
        if (base, names) not in _marked_classes:
            _marked_classes[base, names] = _make_class(base, names)
        cls = _marked_classes[base, names]
        # This is tried each time, since Flax may have been imported after the class was made.
        frameworks.serialize_like(cls, base, unmarked, lambda node, _: copy_as(node, cls))
        return cls


def _make_class(base: type, names: Names) -> type:
    namespace = namespace_for(base, names) | {"__jds_reduce__": (marked_class, (base, names))}
    namespace["__jds_called__"] = staticmethod(_result_of_a_call)
    cls = subclasses.make_subclass(base, _title(base, names), namespace)
    if subclasses.register_as_pytree(cls, copy_as):
        exporting.allow_converted(cls, copy_as)
    else:
        exporting.allow(cls)
    return cls


def _result_of_a_call(cls: type, plain: PyTree, caller: FrameType) -> PyTree:
    """What calling a marked class gives, where the same call of its base has made `plain`."""
    if class_calls.is_known_to_copy(caller):
        return copy_as(plain, cls)
    original = class_calls.receiver_of(caller, cls)
    if original is None:
        return plain
    names = frozen_names(cls)
    fields = [*fields_named(names), *fields_thawed(names)]
    replaced = class_calls.replaced_fields(unmarked(original), plain, fields)
    doubts = [field + DOUBTED for field in replaced if field + DOUBTED not in names]
    return with_marks(plain, tuple(sorted((*names, *doubts))))


def _title(base: type, names: Names) -> str:
    """Such as `Linear[frozen bias, weight]` or `Spin[unfrozen gamma]`."""
    frozen = [name for name in names if not name.endswith(THAWED)]
    words = {"frozen": frozen, "unfrozen": fields_thawed(names)}
    parts = [f"{word} {', '.join(fields)}" for word, fields in words.items() if fields]
    return f"{base.__name__}[{'; '.join(parts)}]"


def namespace_for(base: type, names: Names) -> dict[str, Any]:
    """The attributes of a marked subclass."""

    def reduce_instance(node: PyTree, protocol: int) -> tuple[Any, ...]:
        return with_marks, (unmarked(node), names)

    return {
        **_overrides(base),
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__slots__": (),
        "__reduce_ex__": reduce_instance,
        "__jds_marked_class__": staticmethod(marked_class),  # for an edit that changes the marks
        FROZEN_NAMES: names,
    }


def _overrides(base: type) -> marked_containers.Methods:
    """The methods in which a marked class differs from its base."""
    if issubclass(base, dict):
        return marked_containers.METHODS[dict]
    if base is list or base is tuple:
        return marked_containers.METHODS[base]
    if issubclass(base, list):
        return marked_containers.OF_A_LIST_SUBCLASS
    has_fields = subclasses.is_flattened_by_us(base) or declared_fields(base) is not None
    if has_fields and inspect.isfunction(base.__eq__):
        # The `__eq__` of a dataclass compares types too, so it would tell a frozen copy apart.
        return {"__eq__": _equals_when_unmarked, "__hash__": base.__hash__}
    return {}


def _equals_when_unmarked(node: PyTree, other: object) -> object:
    return unmarked(node) == unmarked(other)
