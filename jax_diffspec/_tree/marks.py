"""Frozen marks. A node with frozen buffers is an instance of a subclass that names their fields.

A mark goes on the node that holds the buffer itself, so it goes wherever that node goes, and no
other node has one. An edit of a marked list or dict keeps each mark with its buffer, or is refused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

from .._declare import subclasses
from .._declare.attributes import declared_fields, recast
from .._declare.libraries import flax_serialization
from .._declare.subclasses import _NAMES, frozen_names, original_type
from .._declare.types import Names
from .frozen_keys import frozen_key, plain_key, was_frozen

# It follows the name of a field that is frozen as a whole, since nothing in it can hold a mark.
WHOLE_FIELD = ".**"


_classes: dict[tuple[type, Names], type] = {}

# Stored treedefs of releases up to 0.4.0 have no `WHOLE_FIELD`, but may mean it. These are the
# marked classes that such a treedef has brought.
CLASSES_OF_OLD_TREEDEFS: set[type] = set()


def with_marks(node: Any, names: Names) -> Any:
    """A shallow copy of a plain node with these fields frozen; with none, the node itself."""
    return _convert(node, class_with_marks(type(node), names)) if names else node


def unmarked(node: Any) -> Any:
    """Undoes `with_marks`."""
    cls = type(node)
    return _convert(node, cls.__mro__[1]) if _NAMES in vars(cls) else node


def class_with_marks(base: type, names: Names) -> type:
    with subclasses.LOCK:
        if (base, names) not in _classes:
            _classes[base, names] = _make_class(base, names)
        cls = _classes[base, names]
        # Flax may have been imported since the class was made.
        flax_serialization.register_like(cls, base, unmarked, lambda x, _: _convert(x, cls))
        return cls


def _make_class(base: type, names: Names) -> type:
    namespace = _methods(base) | {
        "__reduce_ex__": lambda node, _: (with_marks, (unmarked(node), names)),
        _NAMES: names,
    }
    title = f"{base.__name__}[frozen {', '.join(names)}]"
    reduce = class_with_marks, (base, names)
    return subclasses.make_subclass(base, title, namespace, _convert, reduce)


def _methods(base: type) -> dict[str, Any]:
    """What a marked class overrides."""
    if issubclass(base, dict):
        return _DICT_METHODS
    if base is list:
        return _SEQUENCE_METHODS | _LIST_METHODS
    if base is tuple:
        return _SEQUENCE_METHODS
    has_fields = subclasses.is_flattened_by_us(base) or declared_fields(base) is not None
    if has_fields and inspect.isfunction(base.__eq__):  # a dataclass compares types too
        return {"__eq__": _equals_when_unmarked, "__hash__": base.__hash__}
    return {}


def _convert(node: Any, cls: type) -> Any:
    """A shallow copy as an instance of `cls`, which is its class with other marks or none."""
    if not isinstance(node, dict):
        return recast(node, cls)
    names = set(fields_named(frozen_names(cls)))
    return recast(node, cls, lambda key: frozen_key(key) if str(key) in names else plain_key(key))


def fields_named(names: Names) -> list[str]:
    return [name.removesuffix(WHOLE_FIELD) for name in names]


def with_plain_keys(node: Any) -> Any:
    """A mapping that was built from a marked dict, as if it had not been."""
    if not isinstance(node, Mapping) or not any(map(was_frozen, node)):
        return node
    if isinstance(node, dict):
        return recast(node, type(node), plain_key)
    return type(node)({plain_key(key): value for key, value in node.items()})  # type: ignore[call-arg]


def _equals_when_unmarked(node: Any, other: Any) -> Any:
    return unmarked(node) == unmarked(other)


def _refuse_a_move(node: Any, place: Any, value: Any, items: Iterable[tuple[Any, Any]]) -> None:
    """An array that is assigned is a new value for its place, unless it comes from another."""
    frozen = fields_named(frozen_names(type(node)))
    for other, held in items:
        if held is value and other == place:
            return
        is_buffer = hasattr(held, "dtype") or isinstance(held, float | complex)
        if held is value and is_buffer and (str(other) in frozen) != (str(place) in frozen):
            raise TypeError(
                f"the buffer at {other!r} cannot move to {place!r}, since only one of the two is "
                "frozen. Call jax_diffspec.unfreeze, move it, and freeze again; to give that "
                "place its value, assign a copy."
            )


# Lists and tuples


def _items_with_marks(sequence: Any) -> list[tuple[Any, str | None]]:
    """Each item, and what follows the position in its mark: nothing, or `WHOLE_FIELD`."""
    names = frozen_names(type(sequence))
    endings = {
        field: name.removeprefix(field)
        for field, name in zip(fields_named(names), names, strict=True)
    }
    return [(item, endings.get(str(position))) for position, item in enumerate(sequence)]


def _sequence_of(base: type, pairs: list[tuple[Any, str | None]]) -> Any:
    names = [f"{n}{ending}" for n, (_, ending) in enumerate(pairs) if ending is not None]
    return with_marks(base(item for item, _ in pairs), tuple(sorted(names)))


def _get_item(sequence: Any, index: Any) -> Any:
    base: Any = original_type(type(sequence))
    if isinstance(index, slice):
        return _sequence_of(base, _items_with_marks(sequence)[index])
    return base.__getitem__(sequence, index)


def _join(first: Any, second: Any) -> Any:
    base = list if isinstance(first, list) else tuple
    if not isinstance(first, base) or not isinstance(second, base):
        return NotImplemented
    return _sequence_of(base, _items_with_marks(first) + _items_with_marks(second))


def _repeat(sequence: Any, count: int) -> Any:
    return _sequence_of(original_type(type(sequence)), _items_with_marks(sequence) * count)


def _refuse_to_shift(sequence: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError(
        f"this list has frozen buffers at {fields_named(frozen_names(type(sequence)))}, and an "
        "edit in place could part them from their marks. Build a new list from slices and +, "
        "which keep them; or call jax_diffspec.unfreeze, edit it, and freeze again."
    )


def _set_item(sequence: Any, index: Any, value: Any) -> None:
    if isinstance(index, slice):
        _refuse_to_shift(sequence)
    place = range(len(sequence))[index]
    if sequence[place] is not value:
        _refuse_a_move(sequence, place, value, enumerate(sequence))
    list.__setitem__(sequence, place, value)


def _extend(sequence: Any, items: Any) -> None:
    joined = _join(sequence, _sequence_of(list, _items_with_marks(items)))
    list.__setitem__(sequence, slice(None), joined)
    sequence.__class__ = type(joined)


def _in_place(edit: Callable[[Any, Any], None]) -> Callable[[Any, Any], Any]:
    def operator(node: Any, other: Any) -> Any:
        edit(node, other)
        return node

    return operator


_SEQUENCE_METHODS: dict[str, Any] = {
    "__getitem__": _get_item,
    "__add__": _join,
    "__radd__": lambda second, first: _join(first, second),
    "__mul__": _repeat,
    "__rmul__": _repeat,
}
_SHIFTING = ("insert", "pop", "remove", "reverse", "sort", "clear", "__delitem__", "__imul__")
_LIST_METHODS: dict[str, Any] = dict.fromkeys(_SHIFTING, _refuse_to_shift) | {
    "__setitem__": _set_item,
    "extend": _extend,
    "__iadd__": _in_place(_extend),
    "copy": lambda sequence: sequence[:],
}


# Dicts


def _set_entry(mapping: Any, key: Any, value: Any) -> None:
    base: Any = original_type(type(mapping))
    if mapping.get(key) is not value:
        _refuse_a_move(mapping, key, value, mapping.items())
    base.__setitem__(mapping, key, value)
    if was_frozen(key):  # it comes from another marked dict
        names = frozen_names(type(mapping))
        if str(key) not in fields_named(names):
            mapping.__class__ = class_with_marks(base, tuple(sorted({*names, str(key)})))


def _update(mapping: Any, other: Any = (), /, **entries: Any) -> None:
    given = dict(other, **entries)
    for key, value in given.items():  # so that a refusal changes nothing
        if mapping.get(key) is not value:
            _refuse_a_move(mapping, key, value, mapping.items())
    for key, value in given.items():
        _set_entry(mapping, key, value)


def _union(first: Any, second: Any) -> Any:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return NotImplemented
    names = {*frozen_names(type(first)), *frozen_names(type(second))}
    names.update(str(key) for key in (*first, *second) if was_frozen(key))
    joined = unmarked(first) | unmarked(second)
    for key, value in second.items():
        if first.get(key) is not value:
            _refuse_a_move(first, key, value, first.items())
    return with_marks(joined, tuple(sorted(x for x in names if x + WHOLE_FIELD not in names)))


_DICT_METHODS: dict[str, Any] = {
    "__setitem__": _set_entry,
    "update": _update,
    "__ior__": _in_place(_update),
    "__or__": _union,
    "__ror__": lambda second, first: _union(first, second),
    "copy": lambda mapping: _convert(mapping, type(mapping)),
}
