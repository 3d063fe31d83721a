"""Dict keys that remember that they were frozen.

A dict that is built anew from a marked one, as by `dict(params)` or a comprehension, has no mark.
It does keep the key objects. So the key of a frozen buffer is an instance of a subclass, which is
equal to the plain key and shows that a mark was lost.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any


class FrozenName(str):
    __slots__ = ()


class FrozenNumber(int):
    __slots__ = ()


class FrozenFloat(float):
    __slots__ = ()


class FrozenBytes(bytes):
    __slots__ = ()


class FrozenTuple(tuple[Any, ...]):
    __slots__ = ()


_FROZEN_TYPES: dict[type, type] = {
    str: FrozenName,
    int: FrozenNumber,
    float: FrozenFloat,
    bytes: FrozenBytes,
    tuple: FrozenTuple,
}
_PLAIN_TYPES: dict[type, type] = {frozen: plain for plain, frozen in _FROZEN_TYPES.items()}


def frozen_key(key: Hashable) -> Hashable:
    """An equal key that remembers. A key of any other type, such as an enum, stays as it is."""
    frozen_type = _FROZEN_TYPES.get(type(key))
    return frozen_type(key) if frozen_type else key


def was_frozen(key: Hashable) -> bool:
    """Whether a key is frozen, or is a tuple with a frozen key, as Flax's `flatten_dict` makes."""
    if type(key) is tuple:
        return any(map(was_frozen, key))
    return type(key) in _PLAIN_TYPES


def plain_key(key: Hashable) -> Hashable:
    """Undoes `frozen_key`, inside a tuple too."""
    if type(key) is tuple:
        return tuple(map(plain_key, key))
    plain_type = _PLAIN_TYPES.get(type(key))
    return plain_type(key) if plain_type else key
