"""Reading and writing the attributes of an instance without running its class's code."""

import dataclasses
import functools
import inspect
from collections.abc import Iterable
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

T = TypeVar("T")


class SlotProperty(property):
    """A property that stands in front of a slot, and still counts as storage."""


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def declared_fields(cls: type) -> tuple[str, ...] | None:
    """The stored fields of a dataclass, attrs class or namedtuple, in order; else `None`."""
    if is_namedtuple(cls):
        return tuple(cls._fields)  # type: ignore[attr-defined]
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else None
    fields = getattr(cls, "__attrs_attrs__", fields)
    if fields is None:
        return None
    return tuple(field.name for field in fields if not _is_computed(cls, field.name))


def _is_computed(cls: type, name: str) -> bool:
    member = inspect.getattr_static(cls, name, None)
    return inspect.isdatadescriptor(member) and name not in slot_names(cls)


@functools.lru_cache(maxsize=1024)
def slot_names(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__[::-1] for item in vars(base).items())
    slots = (name for name, kind in members if type(kind) in (MemberDescriptorType, SlotProperty))
    return tuple(name for name in dict.fromkeys(slots) if not name.startswith("__"))


def stored(obj: Any) -> dict[str, Any]:
    """Every attribute that the instance holds, less dunders and what `cached_property` left."""
    cls: type = type(obj)
    found = {name: getattr(obj, name) for name in slot_names(cls) if hasattr(obj, name)}
    for name, value in getattr(obj, "__dict__", {}).items():
        cached = isinstance(getattr(cls, name, None), functools.cached_property)
        if not cached and not name.startswith("__"):
            found[name] = value
    return found


def assemble(cls: type[T], attributes: Iterable[tuple[str, Any]]) -> T:
    """An instance with these attributes; neither `__init__` nor `__setattr__` runs."""
    obj = cls.__new__(cls) if cls is SimpleNamespace else object.__new__(cls)
    for name, value in attributes:
        object.__setattr__(obj, name, value)
    return obj
