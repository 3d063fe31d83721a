"""Telling what a `functools.cached_property` computed from what was assigned in its place.

A computed value must not outlive the buffers that it came from. An assigned one is an attribute.
"""

import functools
import inspect
from typing import Any

from .attributes import stored


def _note(name: str | None) -> str:
    return f"__jds_assigned_{name}__"


class Assignable(functools.cached_property[Any]):
    """A `cached_property` that leaves a note on the instance when it is assigned."""

    def __set__(self, obj: Any, value: Any) -> None:
        vars(obj).update({self.attrname: value, _note(self.attrname): True})

    def __delete__(self, obj: Any) -> None:
        if self.attrname not in vars(obj):
            raise AttributeError(self.attrname)
        del vars(obj)[self.attrname]
        vars(obj).pop(_note(self.attrname), None)


def watch_assignments(cls: type) -> bool:
    """Makes each `cached_property` of the class `Assignable`; false if it has none."""
    members = dict(inspect.getmembers_static(cls))
    for name, member in members.items():
        if type(member) is functools.cached_property:
            watched = Assignable(member.func)
            watched.__set_name__(cls, name)
            setattr(cls, name, watched)
    return any(isinstance(member, functools.cached_property) for member in members.values())


def stored_without_caches(obj: Any) -> dict[str, Any]:
    def is_cache(name: str) -> bool:
        cached = isinstance(getattr(type(obj), name, None), functools.cached_property)
        return cached and _note(name) not in vars(obj)

    return {name: value for name, value in stored(obj).items() if not is_cache(name)}
