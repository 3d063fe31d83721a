"""Per-instance marks, which say what is frozen and what is guarded.

Marks sit beside the fields, so a marked field reads as its plain value. They follow the instance
through `copy`, `pickle` and `dataclasses.replace`: a lost mark would unfreeze a field or expose
a gradient's indices in silence.
"""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from .attributes import SlotProperty, slot_names

T = TypeVar("T")

MARKS = "__jds_marks__"

# The guarded fields. For one that JAX rebuilt: its plain value, and the form in which it came.
Guarded = Mapping[str, tuple[Any, Any] | None]


class Marks(NamedTuple):
    frozen: tuple[str, ...]
    guarded: Guarded


NO_MARKS = Marks((), {})


def marks_of(obj: Any) -> Marks:
    return getattr(obj, MARKS) or NO_MARKS


def new_marks(frozen: Iterable[str], guarded: Iterable[str]) -> Marks | None:
    return Marks(tuple(sorted(frozen)), dict.fromkeys(guarded)) if frozen or guarded else None


def mark(obj: T, frozen: Iterable[str], guarded: Iterable[str]) -> T:
    """Sets the marks of a new instance. Pickles name this function: it must not move."""
    if marks := new_marks(frozen, guarded):
        object.__setattr__(obj, MARKS, marks)
    return obj


def install(cls: type) -> None:
    """Gives the instances of a class a place for marks, and makes copies keep them."""
    if not hasattr(cls, MARKS):
        if not cls.__dictoffset__ and slot_names(cls):
            _share_slot(cls, slot_names(cls)[0])
        else:
            setattr(cls, MARKS, None)
    copyreg.pickle(cls, _reduce)
    if dataclasses.is_dataclass(cls):
        _pass_through_replace(cls)


def _reduce(obj: Any) -> Any:
    """Stores a marked instance as an unmarked one, in its class's own way, and its marks."""
    marks = marks_of(obj)
    if marks is NO_MARKS:
        return obj.__reduce_ex__(4)
    cls: type = type(obj)
    bare: Any = object.__new__(cls)
    for name in slot_names(cls):
        if hasattr(obj, name):
            object.__setattr__(bare, name, getattr(obj, name))
    if hasattr(obj, "__dict__"):
        vars(bare).update(item for item in vars(obj).items() if item[0] != MARKS)
    return mark, (copy.copy(bare), marks.frozen, tuple(marks.guarded))


class _Shared(NamedTuple):
    value: Any
    marks: Marks


def _share_slot(cls: type, name: str) -> None:
    """A class with only slots has no room for marks, so they share a slot with a field."""
    slot = getattr(cls, name)

    def get_value(obj: Any) -> Any:
        held = slot.__get__(obj)
        return held.value if type(held) is _Shared else held

    def get_marks(obj: Any) -> Marks | None:
        try:
            held = slot.__get__(obj)
        except AttributeError:
            return None
        return held.marks if type(held) is _Shared else None

    def set_value(obj: Any, value: Any) -> None:
        marks = get_marks(obj)
        slot.__set__(obj, _Shared(value, marks) if marks else value)

    def set_marks(obj: Any, marks: Marks) -> None:
        slot.__set__(obj, _Shared(get_value(obj), marks))

    setattr(cls, name, SlotProperty(get_value, set_value, slot.__delete__))
    setattr(cls, MARKS, property(get_marks, set_marks))


@dataclasses.dataclass
class _MarksField:
    __jds_marks__: dataclasses.InitVar[Any] = None


class _FieldsWithMarks:
    """`__dataclass_fields__`, with one more init-only entry on a marked instance."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields

    def __get__(self, obj: Any, owner: type | None = None) -> dict[str, Any]:
        if obj is None or marks_of(obj) is NO_MARKS:
            return self.fields
        return self.fields | _MarksField.__dataclass_fields__


def _pass_through_replace(cls: Any) -> None:
    """`dataclasses.replace` hands init-only entries to `__init__`; the marks ride as one."""
    init = cls.__init__

    @functools.wraps(init)
    def init_with_marks(self: Any, /, *args: Any, **kwargs: Any) -> None:
        marks = kwargs.pop(MARKS, NO_MARKS)
        init(self, *args, **kwargs)
        mark(self, *marks)

    cls.__init__ = init_with_marks
    cls.__dataclass_fields__ = _FieldsWithMarks(cls.__dataclass_fields__)
