"""Per-instance marks, which say what is frozen.

Marks sit beside the fields, so a marked field reads as its plain value. They follow the instance
through `copy`, `pickle` and `dataclasses.replace`: a lost mark would unfreeze a field
in silence.
"""

from __future__ import annotations

import copy
import copyreg
import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from .attributes import SlotProperty, recast, slot_names

T = TypeVar("T")

MARKS = "__jds_marks__"
# A class with its own flatten keeps its frozen names in a subclass, under this attribute.
FROZEN_NAMES = "__jds_frozen__"
# It starts a name that `freeze` marked on behalf of an enclosing instance, which can undo it.
FROM_ABOVE = "."


class Marks(NamedTuple):
    frozen: tuple[str, ...]
    unused: Any = None  # released pickles have a second entry


NO_MARKS = Marks(())


def marks_of(obj: Any) -> Marks:
    return getattr(obj, MARKS) or NO_MARKS


def original_type(cls: type) -> type:
    """The class itself, or the one whose frozen subclass it is."""
    return cls.__mro__[1] if FROZEN_NAMES in vars(cls) else cls


def mark(obj: T, frozen: Iterable[str], unused: Any = None) -> T:
    """Sets the marks of a new instance. Pickles name this function: it must not move."""
    if frozen:
        keep_in_copies(type(obj))
        object.__setattr__(obj, MARKS, Marks(tuple(sorted(frozen))))
    return obj


def make_room(cls: type) -> None:
    """Gives the instances of a class a place for marks."""
    if isinstance(getattr(cls, MARKS, None), property):
        return  # a base shares a slot already
    if not cls.__dictoffset__ and slot_names(cls):
        _share_slot(cls, slot_names(cls)[0])
    else:
        setattr(cls, MARKS, None)


def keep_in_copies(cls: type) -> None:
    """Makes `copy`, `pickle` and `dataclasses.replace` keep marks.

    It is called again before marks are set, since `@dataclass` or the user's own reducer may have
    come after `register`.
    """
    reducer = copyreg.dispatch_table.get(cls)
    if getattr(reducer, "func", None) is not _reduce:
        copyreg.pickle(cls, functools.partial(_reduce, own_reducer=reducer))
    if dataclasses.is_dataclass(cls) and not _passes_through_replace(cls):
        _pass_through_replace(cls)


def _reduce(obj: Any, own_reducer: Callable[[Any], Any] | None = None) -> Any:
    """Stores a marked instance as an unmarked one, in its class's own way, and its marks."""
    marks = marks_of(obj)
    if marks is NO_MARKS:
        return own_reducer(obj) if own_reducer else obj.__reduce_ex__(4)
    unmarked = recast(obj, type(obj))
    getattr(unmarked, "__dict__", {}).pop(MARKS, None)
    return mark, (copy.copy(unmarked), marks.frozen)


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


def _passes_through_replace(cls: type) -> bool:
    return isinstance(vars(cls).get("__dataclass_fields__"), _FieldsWithMarks)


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
