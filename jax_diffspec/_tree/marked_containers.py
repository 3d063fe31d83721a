"""The methods of lists, tuples and dicts that have frozen marks.

A mark names a position or a key, which an edit could give to another buffer. So each edit keeps
every mark with its buffer, or is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, NoReturn, TypeAlias

from .._declare.subclasses import frozen_names, original_type
from .._declare.types import PyTree
from .frozen_keys import was_frozen
from .marks import WHOLE_FIELD, copy_as, fields_named, unmarked

Methods: TypeAlias = dict[str, Callable[..., Any]]


def _frozen_fields(container: PyTree) -> list[str]:
    return fields_named(frozen_names(type(container)))


def _with_marks(own: PyTree, plain: PyTree, marks: Iterable[str]) -> PyTree:
    """The result of a method of the marked container `own`: a plain one, with these marks."""
    names = tuple(sorted(marks))
    return copy_as(plain, own.__jds_marked_class__(type(plain), names)) if names else plain


def _text(container: PyTree) -> str:
    """As `dict[frozen a]({'a': 1.0, 'b': 2.0})`, where the base would print no class."""
    base: Any = original_type(type(container))
    if base not in (dict, list, tuple):
        return str(base.__repr__(container))
    return f"{type(container).__name__}({base.__repr__(container)})"


def _refuse_a_move(
    container: PyTree, place: Hashable, value: PyTree, items: Iterable[tuple[Hashable, PyTree]]
) -> None:
    """Refuses to assign a buffer that the container holds elsewhere, if just one place is frozen.

    Any other array is a new value for its place. This one may be on its way, as in a swap, and
    would leave its mark behind.
    """
    frozen = _frozen_fields(container)
    for other, held in items:
        if held is not value:
            continue
        if other == place:
            return
        # Python makes one object of equal literals, so only an array is known by its identity.
        is_buffer = hasattr(held, "dtype")
        just_one_is_frozen = (str(other) in frozen) != (str(place) in frozen)
        if is_buffer and just_one_is_frozen:
            raise TypeError(
                f"the buffer at {other!r} cannot move to {place!r}, since only one of the two is "
                "frozen. Call jax_diffspec.unfreeze, move it, and freeze again; to give that "
                "place its value, assign a copy."
            )


def _in_place(edit: Callable[[PyTree, PyTree], None]) -> Callable[[PyTree, PyTree], PyTree]:
    """An operator such as `+=`, from the method that makes the edit."""

    def operator(container: PyTree, other: PyTree) -> PyTree:
        edit(container, other)
        return container

    return operator


# Lists and tuples


class _Item(NamedTuple):
    """An item of a sequence with its mark, apart from its position."""

    value: PyTree
    mark_ending: str | None  # It is empty or `WHOLE_FIELD` if the item is frozen, and else `None`.


def _items_of(sequence: PyTree) -> list[_Item]:
    marks = frozen_names(type(sequence))
    endings: dict[str, str] = {}
    for field, mark in zip(fields_named(marks), marks, strict=True):
        endings[field] = mark.removeprefix(field)
    return [_Item(value, endings.get(str(position))) for position, value in enumerate(sequence)]


def _sequence_like(own: PyTree, items: list[_Item]) -> PyTree:
    """A list or tuple, as `own` is, of these items, with marks for their new positions."""
    marks = []
    for position, item in enumerate(items):
        if item.mark_ending is not None:
            marks.append(f"{position}{item.mark_ending}")
    plain = original_type(type(own))(item.value for item in items)
    return _with_marks(own, plain, marks)


def _get_item(sequence: PyTree, index: int | slice) -> PyTree:
    base: Any = original_type(type(sequence))
    if isinstance(index, slice):
        return _sequence_like(sequence, _items_of(sequence)[index])
    return base.__getitem__(sequence, index)


def _join(own: PyTree, first: PyTree, second: PyTree) -> PyTree:
    base = original_type(type(own))
    if not isinstance(first, base) or not isinstance(second, base):
        return NotImplemented
    return _sequence_like(own, _items_of(first) + _items_of(second))


def _repeat(sequence: PyTree, count: int) -> PyTree:
    return _sequence_like(sequence, _items_of(sequence) * count)


def _refuse_to_shift(sequence: PyTree, *args: object, **kwargs: object) -> NoReturn:
    cure = "Call jax_diffspec.unfreeze, edit it, and freeze again"
    if original_type(type(sequence)) is list:
        cure += "; or build a new list from slices and +, which keep the marks"
    raise TypeError(
        f"this list has frozen buffers at {_frozen_fields(sequence)}, and an edit in place could "
        f"part them from their marks. {cure}."
    )


def _set_item(sequence: list[PyTree], index: int | slice, value: PyTree) -> None:
    if isinstance(index, slice):
        _refuse_to_shift(sequence)
    position = range(len(sequence))[index]  # A negative index counts from the end.
    if sequence[position] is not value:
        _refuse_a_move(sequence, position, value, enumerate(sequence))
    base: Any = original_type(type(sequence))
    base.__setitem__(sequence, position, value)


def _extend(sequence: list[PyTree], values: Iterable[PyTree]) -> None:
    joined = _sequence_like(sequence, _items_of(sequence) + _items_of(values))
    list.__setitem__(sequence, slice(None), joined)
    sequence.__class__ = type(joined)  # The new values may have brought marks.


_SEQUENCE_METHODS: Methods = {
    "__repr__": _text,
    "__getitem__": _get_item,
    "__add__": lambda own, other: _join(own, own, other),
    "__radd__": lambda own, other: _join(own, other, own),
    "__mul__": _repeat,
    "__rmul__": _repeat,
}
_SHIFTING = ("insert", "pop", "remove", "reverse", "sort", "clear", "__delitem__", "__imul__")
# A subclass has a constructor of its own, so no method here can build a new one.
OF_A_LIST_SUBCLASS: Methods = {
    **dict.fromkeys(_SHIFTING, _refuse_to_shift),
    "__setitem__": _set_item,
}
_LIST_METHODS: Methods = {
    **_SEQUENCE_METHODS,
    **OF_A_LIST_SUBCLASS,
    "extend": _extend,
    "__iadd__": _in_place(_extend),
    "copy": lambda sequence: sequence[:],
}


# Dicts


def _check_entry(mapping: dict[Hashable, PyTree], key: Hashable, value: PyTree) -> None:
    if mapping.get(key) is not value:
        _refuse_a_move(mapping, key, value, mapping.items())


def _set_entry(mapping: PyTree, key: Hashable, value: PyTree) -> None:
    base: Any = original_type(type(mapping))
    _check_entry(mapping, key, value)
    base.__setitem__(mapping, key, value)
    # A frozen key comes from another marked dict, and brings its mark along.
    if was_frozen(key) and str(key) not in _frozen_fields(mapping):
        marks = {*frozen_names(type(mapping)), str(key)}
        mapping.__class__ = mapping.__jds_marked_class__(base, tuple(sorted(marks)))


def _set_default(mapping: PyTree, key: Hashable, default: PyTree = None, /) -> PyTree:
    if key not in mapping:
        _set_entry(mapping, key, default)
    return mapping[key]


def _update(mapping: dict[Hashable, PyTree], other: PyTree = (), /, **entries: PyTree) -> None:
    new_entries = dict(other, **entries)
    # All are checked before any is set, so that a refusal changes nothing.
    for key, value in new_entries.items():
        _check_entry(mapping, key, value)
    for key, value in new_entries.items():
        _set_entry(mapping, key, value)


def _union(own: PyTree, first: PyTree, second: PyTree) -> PyTree:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return NotImplemented
    marks = {*frozen_names(type(first)), *frozen_names(type(second))}
    marks.update(str(key) for key in (*first, *second) if was_frozen(key))
    joined = unmarked(first) | unmarked(second)
    for key, value in second.items():
        _check_entry(first, key, value)
    # A field that is frozen as a whole needs no second mark for its frozen key.
    needed = [mark for mark in marks if mark + WHOLE_FIELD not in marks]
    return _with_marks(own, joined, needed)


_DICT_METHODS: Methods = {
    "__repr__": _text,
    "__copy__": lambda mapping: copy_as(mapping, type(mapping)),
    "__setitem__": _set_entry,
    "setdefault": _set_default,
    "update": _update,
    "__ior__": _in_place(_update),
    "__or__": lambda own, other: _union(own, own, other),
    "__ror__": lambda own, other: _union(own, other, own),
    "copy": lambda mapping: copy_as(mapping, type(mapping)),
}

METHODS: dict[type, Methods] = {dict: _DICT_METHODS, list: _LIST_METHODS, tuple: _SEQUENCE_METHODS}
