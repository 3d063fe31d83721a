"""Static data as JSON, for `jax.export`.

Unlike a pickle, reading it back imports nothing and runs none of the user's code. A class or a
function is stored by its name, and must have been imported already. Each value that JSON lacks is a
list that starts with its kind.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import sys
from typing import Any

import numpy as np

from .attributes import assemble, is_namedtuple, stored

Json = Any

_COLLECTIONS: dict[str, Any] = {cls.__name__: cls for cls in (tuple, list, set, frozenset)}


class UnstorableError(TypeError):
    """A value has no form here. The caller adds where it stands."""


@dataclasses.dataclass(frozen=True)
class Child:
    """Stands for one child of a node, among its items or attributes."""

    number: int


def encoded(value: Any) -> Json:
    cls = type(value)
    if value is None or cls in (bool, int, float, str):
        return value
    if cls in _COLLECTIONS.values():
        return [cls.__name__, list(map(encoded, value))]
    if cls is dict:
        return ["dict", encoded(list(value.items()))]
    if cls is Child:
        return ["child", value.number]
    if cls is complex:
        return ["complex", value.real, value.imag]
    if cls is bytes:
        return ["bytes", value.hex()]
    if cls is slice:
        return ["slice", encoded((value.start, value.stop, value.step))]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, np.number | np.bool_):
        return ["scalar", value.dtype.name, encoded(value.item())]
    if isinstance(value, enum.Enum):
        return ["member", _name_of(cls), value.name]
    if is_namedtuple(cls):
        return ["namedtuple", _name_of(cls), encoded(tuple(value))]
    if dataclasses.is_dataclass(cls):
        return ["dataclass", _name_of(cls), encoded(stored(value))]
    return ["named", _name_of(value)]


def decoded(data: Json) -> Any:
    match data:
        case ["dict", items]:
            return dict(decoded(items))
        case ["child", number]:
            return Child(number)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["slice", ends]:
            return slice(*decoded(ends))
        case ["dtype", name]:
            return np.dtype(name)
        case ["scalar", dtype, number]:
            return np.dtype(dtype).type(decoded(number))
        case ["member", cls, name]:
            return _named(cls).__members__[name]
        case ["namedtuple", cls, items]:
            return tuple.__new__(_named(cls), decoded(items))
        case ["dataclass", cls, attributes]:
            return assemble(_named(cls), decoded(attributes).items())
        case ["named", name]:
            return _named(name)
        case [kind, items]:
            return _COLLECTIONS[kind](map(decoded, items))
    return data


def _name_of(thing: Any) -> str:
    """The name by which `_named` finds a class, a function, or a module's own sentinel."""
    module = str(getattr(thing, "__module__", None))
    candidates = [str(getattr(thing, "__qualname__", getattr(thing, "__name__", "")))]
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    candidates += [name for name, value in namespace.items() if value is thing]
    for candidate in candidates:
        if _find(module, candidate) is thing:
            return f"{module}:{candidate}"
    raise UnstorableError(repr(thing))


def _named(name: str) -> Any:
    thing = _find(*name.split(":"))
    if thing is None:
        raise ValueError(f"the exported function needs {name}. Import it, and deserialize again.")
    return thing


def _find(module: str, qualified_name: str) -> Any:
    def attribute(owner: Any, name: str) -> Any:
        return getattr(owner, name, None)

    return functools.reduce(attribute, qualified_name.split("."), sys.modules.get(module))
