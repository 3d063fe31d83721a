"""The subclasses that carry frozen marks: one for each class and set of names, made on first use.

Such a subclass flattens as its base does, so key paths and leaf order stay, and only the treedef
differs.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from .attributes import is_namedtuple, is_pytree_class

_registrars: dict[type, Callable[[type], None]] = {}  # for the classes that `register` flattens
_subclasses: dict[type, list[type]] = {}
LOCK = threading.RLock()


def make_subclass(
    base: type,
    title: str,
    namespace: dict[str, Any],
    convert: Callable[[Any, type], Any],
    reduce: tuple[Any, ...],
) -> type:
    """A pytree class. `convert(node, cls)` copies between the two; `reduce` pickles the class."""
    namespace = namespace | {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__slots__": (),
        "__jds_reduce__": reduce,
    }
    subclass: type = _metaclass(type(base))(title, (base,), namespace)
    _subclasses.setdefault(base, []).append(subclass)
    if base in _registrars:
        _registrars[base](subclass)
    elif is_namedtuple(base):
        pass  # JAX takes each one for a pytree
    elif issubclass(base, dict | list | tuple) or is_pytree_class(base):
        _register_like_its_base(subclass, base, convert)
    return subclass


def is_flattened_by_us(base: type) -> bool:
    return base in _registrars


def flatten_with(base: type, register: Callable[[type], None]) -> None:
    """Says how to make a pytree of each subclass. A pickle may have brought some already."""
    with LOCK:
        _registrars[base] = register
        for subclass in _subclasses.get(base, ()):
            register(subclass)


def _register_like_its_base(
    subclass: type, base: type, convert: Callable[[Any, type], Any]
) -> None:
    def flatten(node: Any) -> tuple[list[Any], Any]:
        plain = convert(node, base)
        return jax.tree.flatten(plain, is_leaf=lambda x: x is not plain)

    def flatten_with_keys(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
        plain = convert(node, base)
        pairs, treedef = jax.tree.flatten_with_path(plain, lambda x: x is not plain)
        return [(path[0], child) for path, child in pairs], treedef

    def unflatten(treedef: Any, children: Iterable[Any]) -> Any:
        return convert(treedef.unflatten(children), subclass)

    # Equinox and Flax register each subclass themselves.
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_with_keys(subclass, flatten_with_keys, unflatten, flatten)


@functools.cache
def _metaclass(base: type) -> Any:
    """A treedef pickles the class itself, and only its metaclass can say how."""
    metaclass = type("FrozenType", (base,), {})
    copyreg.pickle(metaclass, lambda cls: vars(cls)["__jds_reduce__"])
    return metaclass


_NAMES = "__jds_frozen__"  # the attribute of a marked class that holds its names


def frozen_names(cls: type) -> tuple[str, ...]:
    names: tuple[str, ...] = vars(cls).get(_NAMES, ())
    return names


def original_type(cls: type) -> type:
    """The class itself, or the one whose marked subclass it is."""
    return cls.__mro__[1] if _NAMES in vars(cls) else cls
