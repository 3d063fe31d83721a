"""Keys that remember that they were frozen, and so show the loss of a mark in a rebuilt dict."""

from __future__ import annotations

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


_FROZEN_TYPES = {
    str: FrozenName,
    int: FrozenNumber,
    float: FrozenFloat,
    bytes: FrozenBytes,
    tuple: FrozenTuple,
}
_PLAIN_TYPES = {frozen: plain for plain, frozen in _FROZEN_TYPES.items()}


def frozen_key(key: Any) -> Any:
    """An equal key that remembers. One of another type, such as an enum, cannot."""
    frozen_type = _FROZEN_TYPES.get(type(key))
    return frozen_type(key) if frozen_type else key


def was_frozen(key: Any) -> bool:
    """Flax's `flatten_dict` puts the keys of a path into a tuple, so that counts too."""
    if type(key) is tuple:
        return any(map(was_frozen, key))
    return type(key) in _PLAIN_TYPES


def plain_key(key: Any) -> Any:
    if type(key) is tuple:
        return tuple(map(plain_key, key))
    plain_type = _PLAIN_TYPES.get(type(key))
    return plain_type(key) if plain_type else key
