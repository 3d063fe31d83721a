"""Frozen marks. A node with some frozen children is an instance of a subclass that names them.

The subclass flattens as its base does, so key paths and leaf order stay, and only the treedef
differs. There is one for each base and set of names, made on first use.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from .._interop import flax_serialization
from .attributes import is_namedtuple, is_pytree_class, recast

_NAMES = "__jds_frozen__"

_types: dict[tuple[type, tuple[str, ...]], type] = {}
_registrars: dict[type, Callable[[type], None]] = {}  # for the classes that `register` flattens
_lock = threading.RLock()


class FrozenName(str):
    """A frozen key of a dict. It shows the loss of the mark when code builds a new dict."""


class FrozenNumber(int):
    """The same, for an integer key."""


FROZEN_KEYS = {FrozenName: str, FrozenNumber: int}
_AS_FROZEN = {plain: frozen for frozen, plain in FROZEN_KEYS.items()}


def frozen_names(cls: type) -> tuple[str, ...]:
    return vars(cls).get(_NAMES, ())  # type: ignore[no-any-return]


def original_type(cls: type) -> type:
    """The class itself, or the one whose marked subclass it is."""
    return cls.__mro__[1] if _NAMES in vars(cls) else cls


def marked(node: Any, names: tuple[str, ...]) -> Any:
    """A plain node, with these children frozen. Pickles name this function, and `marked_type`."""
    return _as_instance_of(marked_type(type(node), names), node) if names else node


def _as_instance_of(subclass: type, node: Any) -> Any:
    names = set(frozen_names(subclass)) if isinstance(node, dict) else set()

    def remembering(key: Any) -> Any:
        return _AS_FROZEN[type(key)](key) if type(key) in _AS_FROZEN and str(key) in names else key

    return recast(node, subclass, remembering)


def unmarked(node: Any) -> Any:
    return recast(node, original_type(type(node)), _plain) if _NAMES in vars(type(node)) else node


def with_plain_keys(node: Any) -> Any:
    """A mapping that was built from a marked dict, as if it had not been."""
    if not isinstance(node, Mapping) or FROZEN_KEYS.keys().isdisjoint(map(type, node)):
        return node
    if isinstance(node, dict):
        return recast(node, type(node), _plain)
    return type(node)({_plain(key): value for key, value in node.items()})  # type: ignore[call-arg]


def _plain(key: Any) -> Any:
    return FROZEN_KEYS[type(key)](key) if type(key) in FROZEN_KEYS else key


def marked_type(base: type, names: tuple[str, ...]) -> type:
    with _lock:
        if (base, names) not in _types:
            _types[base, names] = _make(base, names)
        flax_serialization.register_like(_types[base, names], base, unmarked, _as_instance_of)
        return _types[base, names]


def flatten_with(base: type, register: Callable[[type], None]) -> None:
    """Says how to make a pytree of each marked subclass. A pickle may have brought some already."""
    with _lock:
        _registrars[base] = register
        for (its_base, _), subclass in _types.items():
            if its_base is base:
                register(subclass)


def _make(base: type, names: tuple[str, ...]) -> type:
    namespace: dict[str, Any] = {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__slots__": (),
        "__reduce_ex__": lambda obj, _: (marked, (unmarked(obj), names)),
        _NAMES: names,
    }
    if base in (dict, list):  # their own copies are plain, and would lose the mark
        namespace["copy"] = _keeping_type(base, "copy")
    if base is dict:
        namespace["__or__"] = _keeping_type(dict, "__or__")
    if base in _registrars and inspect.isfunction(base.__eq__):  # a dataclass compares types
        namespace["__eq__"] = lambda obj, other: unmarked(obj) == unmarked(other)
        namespace["__hash__"] = base.__hash__
    name = f"{base.__name__}[frozen {', '.join(names)}]"
    subclass: type = _metaclass(type(base))(name, (base,), namespace)
    if base in _registrars:
        _registrars[base](subclass)
    elif not is_namedtuple(base) and (
        issubclass(base, dict | list | tuple) or is_pytree_class(base)
    ):
        _register_like_its_base(subclass)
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
    return marked_type, (original_type(cls), frozen_names(cls))


def _register_like_its_base(subclass: type) -> None:
    def flatten(obj: Any) -> tuple[list[Any], Any]:
        plain = unmarked(obj)
        return jax.tree.flatten(plain, is_leaf=lambda x: x is not plain)

    def flatten_with_keys(obj: Any) -> tuple[list[tuple[Any, Any]], Any]:
        plain = unmarked(obj)
        pairs, treedef = jax.tree_util.tree_flatten_with_path(plain, lambda x: x is not plain)
        return [(path[0], child) for path, child in pairs], treedef

    def unflatten(treedef: Any, children: Iterable[Any]) -> Any:
        return _as_instance_of(subclass, treedef.unflatten(children))

    # Equinox and Flax register each subclass themselves.
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_with_keys(subclass, flatten_with_keys, unflatten, flatten)
