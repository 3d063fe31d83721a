"""Telling a value that was assigned to a `cached_property` from one that it computed.

The flatten that `register` writes drops cached values, which would go stale. An assigned value
would be lost in the same way, and an instance stores both alike. So `register` has each such
property leave a note on an instance when it is assigned, and the flatten refuses that instance.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

from .attributes import declared_fields
from .specs import Instance
from .types import Names

_ASSIGNED = "__jds_assigned__"  # The attribute in which an instance holds those names.


class NotingProperty(functools.cached_property[Any]):
    """A `cached_property` that notes each assignment, and is otherwise the same."""

    def __set__(self, obj: Instance, value: Any) -> None:
        obj.__dict__[self.attrname] = value
        obj.__dict__[_ASSIGNED] = _assigned(obj) | {self.attrname}

    def __delete__(self, obj: Instance) -> None:
        if self.attrname not in obj.__dict__:
            raise AttributeError(self.attrname)
        del obj.__dict__[self.attrname]
        others = obj.__dict__.pop(_ASSIGNED, frozenset()) - {self.attrname}
        if others:
            obj.__dict__[_ASSIGNED] = others


def _assigned(obj: Instance) -> frozenset[Any]:
    names: frozenset[Any] = getattr(obj, "__dict__", {}).get(_ASSIGNED, frozenset())
    return names


def dropped_caches(cls: type) -> Names:
    """The cached properties whose values the flatten drops. It keeps those that are fields."""
    fields = declared_fields(cls) or ()
    names = []
    for name, member in inspect.getmembers_static(cls):
        if isinstance(member, functools.cached_property) and name not in fields:
            names.append(name)
    return tuple(names)


def note_assignments(cls: type) -> None:
    for name in dropped_caches(cls):
        cached = inspect.getattr_static(cls, name)
        if type(cached) is functools.cached_property:  # A subclass may compute in its own way.
            cached.__class__ = NotingProperty


def refuse_assigned_values(obj: Instance) -> None:
    if _assigned(obj):
        raise assignment_refusal(type(obj), min(_assigned(obj)))


def assignment_refusal(cls: type, name: str) -> TypeError:
    return TypeError(
        f"{cls.__name__} assigns to its cached_property {name!r}, which a transform would compute "
        "again. Store the given value under another name, and read that in the property."
    )
