"""A place for a frozen mark in a class that brings its own flatten: a subclass of it.

The subclass flattens as its base does, so key paths and leaf order stay, and only the treedef
differs. There is one for each base and set of names, made on first use.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from .._interop import flax_serialization
from .attributes import is_namedtuple, recast
from .instance_marks import FROZEN_NAMES, original_type

_types: dict[tuple[type, tuple[str, ...]], type] = {}
_lock = threading.RLock()


def with_frozen_names(obj: Any, names: tuple[str, ...]) -> Any:
    """Pickles name this function and the next: they must not move."""
    return recast(obj, frozen_type(type(obj), names))


def frozen_type(base: type, names: tuple[str, ...]) -> type:
    with _lock:
        if (base, names) not in _types:
            _types[base, names] = _make(base, names)
        flax_serialization.register_like(_types[base, names], base)
        return _types[base, names]


def _make(base: type, names: tuple[str, ...]) -> type:
    namespace = {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__slots__": (),
        "__reduce_ex__": lambda obj, _: (with_frozen_names, (recast(obj, base), names)),
        FROZEN_NAMES: names,
    }
    if base in (dict, list):  # their own copies are plain, and would lose the mark
        namespace["copy"] = _keeping_type(base, "copy")
    if base is dict:
        namespace["__or__"] = _keeping_type(dict, "__or__")
    name = f"{base.__name__}[frozen {', '.join(names)}]"
    subclass: type = _metaclass(type(base))(name, (base,), namespace)
    if not is_namedtuple(base):
        _register(subclass, base)
    return subclass


def _keeping_type(base: type, method: str) -> Callable[..., Any]:
    def keeping(obj: Any, *args: Any) -> Any:
        result = getattr(base, method)(obj, *args)
        return result if result is NotImplemented else recast(result, type(obj))

    return keeping


@functools.cache
def _metaclass(base: type) -> Any:
    """A treedef pickles the class itself, and only its metaclass can say how."""
    metaclass = type("FrozenType", (base,), {})
    copyreg.pickle(metaclass, _reduce_type)
    return metaclass


def _reduce_type(cls: Any) -> Any:
    return frozen_type, (original_type(cls), getattr(cls, FROZEN_NAMES))


def _register(subclass: type, base: type) -> None:
    def flatten(obj: Any) -> tuple[list[Any], Any]:
        plain = recast(obj, base)
        return jax.tree.flatten(plain, is_leaf=lambda x: x is not plain)

    def flatten_with_keys(obj: Any) -> tuple[list[tuple[Any, Any]], Any]:
        plain = recast(obj, base)
        pairs, treedef = jax.tree_util.tree_flatten_with_path(plain, lambda x: x is not plain)
        return [(path[0], child) for path, child in pairs], treedef

    def unflatten(treedef: Any, children: Iterable[Any]) -> Any:
        return recast(treedef.unflatten(children), subclass)

    # Equinox and Flax register each subclass themselves.
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_with_keys(subclass, flatten_with_keys, unflatten, flatten)
