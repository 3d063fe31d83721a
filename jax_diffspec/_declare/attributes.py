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

from .specs import Instance
from .types import Names

T = TypeVar("T")


def is_namedtuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def declared_fields(cls: type) -> Names | None:
    """The stored fields of a dataclass, attrs class or namedtuple, in order; else `None`."""
    if is_namedtuple(cls):
        return tuple(cls._fields)  # type: ignore[attr-defined]
    if hasattr(cls, "__attrs_attrs__"):
        fields = cls.__attrs_attrs__
    elif dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
    else:
        return None
    return tuple(field.name for field in fields if not _is_computed(cls, field.name))


def known_fields(cls: type) -> Names | None:
    """The fields that the class lists, or `None` if only an instance can tell what it stores.

    A class lists its fields by declaring them, or by having slots and no `__dict__`.
    """
    fields = declared_fields(cls)
    if fields is not None:
        return fields
    has_dict = bool(cls.__dictoffset__)
    return None if has_dict else slot_names(cls)


def _is_computed(cls: type, name: str) -> bool:
    """Whether a property or the like takes the field's place, so that no instance stores it."""
    member = inspect.getattr_static(cls, name, None)
    if name in slot_names(cls) or isinstance(member, functools.cached_property):
        return False
    return inspect.isdatadescriptor(member)


@functools.lru_cache(maxsize=1024)
def slot_names(cls: type) -> Names:
    """The slots of the class and of its bases, with those of the bases first."""
    names = []
    for base in reversed(cls.__mro__):
        for name, member in vars(base).items():
            is_slot = type(member) is MemberDescriptorType and not name.startswith("__")
            if is_slot and name not in names:
                names.append(name)
    return tuple(names)


def stored(obj: Instance) -> dict[str, Any]:
    """Every attribute that the instance holds, except dunders and cached properties."""
    cls: type = type(obj)
    attributes = {name: getattr(obj, name) for name in slot_names(cls) if hasattr(obj, name)}
    for name, value in getattr(obj, "__dict__", {}).items():
        is_cache = isinstance(getattr(cls, name, None), functools.cached_property)
        if not name.startswith("__") and not is_cache:
            attributes[name] = value
    return attributes


def assemble(cls: type[T], attributes: Iterable[tuple[str, Any]]) -> T:
    """An instance with these attributes; neither `__init__` nor `__setattr__` runs."""
    # `object.__new__` refuses to make a `SimpleNamespace`.
    obj = cls.__new__(cls) if cls is SimpleNamespace else object.__new__(cls)
    for name, value in attributes:
        object.__setattr__(obj, name, value)
    return obj


def recast(obj: Instance, cls: type, key: Callable[[Any], Any] = lambda key: key) -> Instance:
    """A shallow copy as an instance of `cls`, a subclass or a base with the same storage.

    If `obj` is a dict, then `key` converts each of its keys.
    """
    copy: Instance
    if isinstance(obj, tuple):
        copy = tuple.__new__(cls, obj)
    elif isinstance(obj, dict):
        # An `OrderedDict` tracks its order apart, so only its own methods may fill it.
        builtin: Any = collections.OrderedDict if isinstance(obj, collections.OrderedDict) else dict
        copy = builtin.__new__(cls)
        for name, value in obj.items():
            builtin.__setitem__(copy, key(name), value)
    elif isinstance(obj, list):
        copy = list.__new__(cls)
        list.extend(copy, obj)
    else:
        copy = object.__new__(cls)

    for name in slot_names(cls):
        with contextlib.suppress(AttributeError):  # An empty slot stays empty.
            object.__setattr__(copy, name, object.__getattribute__(obj, name))
    if cls.__dictoffset__:
        copy.__dict__.update(vars(obj))
    return copy


def is_pytree_class(cls: type) -> bool:
    """Whether JAX takes instances of the class for nodes.

    JAX answers that only for an instance, so it is shown a blank one, which it does not flatten.
    """
    if is_namedtuple(cls):
        return True
    try:
        blank: Instance = object.__new__(cls)
    except TypeError:  # The class is abstract or built in, so no instance stores declared fields.
        return False
    return not jax.tree_util.all_leaves([blank])
