"""Reading and writing the attributes of an instance without running its class's code."""

import collections
import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import jax

T = TypeVar("T")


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


def known_fields(cls: type) -> tuple[str, ...] | None:
    """The declared fields, or the slots of a class that has nothing else; otherwise `None`."""
    fields = declared_fields(cls)
    return slot_names(cls) if fields is None and not cls.__dictoffset__ else fields


def _is_computed(cls: type, name: str) -> bool:
    member = inspect.getattr_static(cls, name, None)
    is_storage = name in slot_names(cls) or isinstance(member, functools.cached_property)
    return inspect.isdatadescriptor(member) and not is_storage


@functools.lru_cache(maxsize=1024)
def slot_names(cls: type) -> tuple[str, ...]:
    members = (item for base in cls.__mro__[::-1] for item in vars(base).items())
    slots = (name for name, kind in members if type(kind) is MemberDescriptorType)
    return tuple(name for name in dict.fromkeys(slots) if not name.startswith("__"))


def stored(obj: Any) -> dict[str, Any]:
    """Every attribute that the instance holds, less dunders and what is cached."""
    cls: type = type(obj)
    found = {name: getattr(obj, name) for name in slot_names(cls) if hasattr(obj, name)}
    for name, value in getattr(obj, "__dict__", {}).items():
        is_cache = isinstance(getattr(cls, name, None), functools.cached_property)
        if not name.startswith("__") and not is_cache:
            found[name] = value
    return found


def assemble(cls: type[T], attributes: Iterable[tuple[str, Any]]) -> T:
    """An instance with these attributes; neither `__init__` nor `__setattr__` runs."""
    obj = cls.__new__(cls) if cls is SimpleNamespace else object.__new__(cls)
    for name, value in attributes:
        object.__setattr__(obj, name, value)
    return obj


def recast(obj: Any, cls: type, key: Callable[[Any], Any] = lambda key: key) -> Any:
    """A shallow copy as an instance of `cls`, a subclass or a base with the same storage.

    `key` converts the keys of a dict.
    """
    if isinstance(obj, tuple):
        new: Any = tuple.__new__(cls, obj)
    elif isinstance(obj, dict):
        builtin: Any = collections.OrderedDict if isinstance(obj, collections.OrderedDict) else dict
        new = builtin.__new__(cls)
        for name, value in obj.items():
            builtin.__setitem__(new, key(name), value)
    elif isinstance(obj, list):
        new = list.__new__(cls)
        list.extend(new, obj)
    else:
        new = object.__new__(cls)
    for name in slot_names(cls):
        with contextlib.suppress(AttributeError):  # an empty slot
            object.__setattr__(new, name, object.__getattribute__(obj, name))
    if cls.__dictoffset__:
        vars(new).update(vars(obj))
    return new


def is_pytree_class(cls: type) -> bool:
    if is_namedtuple(cls):
        return True
    try:
        blank: Any = object.__new__(cls)
    except TypeError:  # abstract or built in, so that no field of ours is stored in it
        return False
    return not jax.tree_util.all_leaves([blank])
