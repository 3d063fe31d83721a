"""Frozen marks. A node with frozen buffers is an instance of a subclass that names their fields.

A mark goes on the lowest node that can hold it, which as a rule holds the buffer itself. So it goes
wherever that node goes. As a part of the class, it is a part of the treedef. `marked_containers.py`
has the methods that keep the marks right when a list or a dict is edited.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping
from types import FrameType
from typing import Any, TypeAlias

from .._declare import exporting, subclasses
from .._declare.attributes import declared_fields, recast
from .._declare.libraries import flax_serialization
from .._declare.subclasses import FROZEN_NAMES, frozen_names
from .._declare.types import Names, PyTree
from . import class_calls
from .frozen_keys import frozen_key, plain_key, was_frozen

Methods: TypeAlias = dict[str, Callable[..., Any]]

# A mark is the name of a field. This ending follows it if the field is a subtree that is frozen as
# a whole, because nothing in it can hold a mark. Pickles hold the marks in this form.
WHOLE_FIELD = ".**"
# This ending follows it if the field held a Python float of an Equinox module. `jax.jit` makes an
# array of that, which must not start to train when its layer is unfrozen.
WAS_A_FLOAT = ".<float>"
# This ending makes the opposite kind of mark: the field is declared constant, but trains here.
THAWED = ".<trains>"
# A mark with this ending stands beside another. A method has put a new value into that field, by a
# call that may have meant a copy or a new instance. Such a node can be used, but not trained.
DOUBTED = ".<copy or new?>"

# What the marked subclasses of `dict`, `list` and `tuple` override. `__init__.py` fills it in.
CONTAINER_METHODS: dict[type, Methods] = {}

# Stored treedefs of releases up to 0.4.0 have no `WHOLE_FIELD`, but may mean it. These are the
# marked classes that such a treedef has brought.
CLASSES_OF_OLD_TREEDEFS: set[type] = set()

_marked_classes: dict[tuple[type, Names], type] = {}


def with_marks(node: PyTree, names: Names) -> PyTree:
    """A shallow copy of a plain node with these marks; with none, the node itself."""
    if not names:
        return node
    return copy_as(node, marked_class(type(node), names))


def unmarked(node: PyTree) -> PyTree:
    """Undoes `with_marks`."""
    cls = type(node)
    if FROZEN_NAMES not in vars(cls):
        return node
    return copy_as(node, cls.__bases__[-1])


def fields_named(names: Names) -> list[str]:
    """The fields that these marks freeze."""
    frozen = [name for name in names if not name.endswith((THAWED, DOUBTED))]
    return [name.removesuffix(WHOLE_FIELD).removesuffix(WAS_A_FLOAT) for name in frozen]


def fields_thawed(names: Names) -> list[str]:
    """The constant fields that these marks let train."""
    return [name.removesuffix(THAWED) for name in names if name.endswith(THAWED)]


def fields_doubted(names: Names) -> list[str]:
    """The fields whose marks may not be meant for them."""
    return [name.removesuffix(DOUBTED) for name in names if name.endswith(DOUBTED)]


def copy_as(node: PyTree, cls: type) -> PyTree:
    """A shallow copy as an instance of `cls`, which is its class with other marks or none."""
    if not isinstance(node, dict):
        return recast(node, cls)
    frozen_fields = set(fields_named(frozen_names(cls)))

    def convert_key(key: Hashable) -> Hashable:
        return frozen_key(key) if str(key) in frozen_fields else plain_key(key)

    return recast(node, cls, convert_key)


def with_plain_keys(node: PyTree) -> PyTree:
    """A mapping without the frozen keys that it got from a marked dict; any other node as it is."""
    if not isinstance(node, Mapping) or not any(map(was_frozen, node)):
        return node
    if isinstance(node, dict):
        return recast(node, type(node), plain_key)
    constructor: Callable[..., PyTree] = type(node)
    return constructor({plain_key(key): value for key, value in node.items()})


def marked_class(base: type, names: Names) -> type:
    """The one subclass of `base` with these marks, so that equal marks give equal treedefs."""
    with subclasses.LOCK:
        if (base, names) not in _marked_classes:
            _marked_classes[base, names] = _make_class(base, names)
        cls = _marked_classes[base, names]
        # This is tried each time, since Flax may have been imported after the class was made.
        flax_serialization.register_like(cls, base, unmarked, lambda node, _: copy_as(node, cls))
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
    return with_marks(plain, (*names, *doubts))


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
        FROZEN_NAMES: names,
    }


def _overrides(base: type) -> Methods:
    """The methods in which a marked class differs from its base."""
    if issubclass(base, dict):
        return CONTAINER_METHODS[dict]
    if base is list or base is tuple:
        return CONTAINER_METHODS[base]
    has_fields = subclasses.is_flattened_by_us(base) or declared_fields(base) is not None
    if has_fields and inspect.isfunction(base.__eq__):
        # The `__eq__` of a dataclass compares types too, so it would tell a frozen copy apart.
        return {"__eq__": _equals_when_unmarked, "__hash__": base.__hash__}
    return {}


def _equals_when_unmarked(node: PyTree, other: object) -> object:
    return unmarked(node) == unmarked(other)
