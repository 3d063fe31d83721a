"""Making the subclasses that carry frozen marks, and making pytrees of them.

To freeze some children of a node, `freeze` gives the node a subclass of its class that holds their
names. There is one such subclass for each class and set of names, made on first use. It flattens as
its base does, so key paths and leaf order stay, and only the treedef differs.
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
from .types import Names, PyTree, PyTreeDef

FROZEN_NAMES = "__jds_frozen__"  # The attribute in which a marked subclass holds its frozen names.

# For each class whose flatten `register` wrote, the function that gives a subclass that flatten.
_registrars: dict[type, Callable[[type], None]] = {}
# For each class, the marked subclasses that have been made of it.
_subclasses: dict[type, list[type]] = {}
LOCK = threading.RLock()  # It guards both tables. Hold it to call `make_subclass`.


def frozen_names(cls: type) -> Names:
    """The names that a marked subclass freezes. Any other class has none."""
    names: Names = vars(cls).get(FROZEN_NAMES, ())
    return names


def original_type(cls: type) -> type:
    """The class itself, or the one whose marked subclass it is."""
    return cls.__mro__[1] if FROZEN_NAMES in vars(cls) else cls


def make_subclass(
    base: type,
    title: str,
    namespace: dict[str, Any],
    convert: Callable[[PyTree, type], PyTree],
    reduce: tuple[Any, ...],
) -> type:
    """Makes a subclass that flattens as its base does.

    Args:
        base: the class to derive from.
        title: the name of the subclass.
        namespace: its methods and attributes.
        convert: `convert(node, cls)` copies an instance of either class as one of the other.
        reduce: the function and the arguments with which a pickle makes the subclass again.
    """
    namespace = namespace | {
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__slots__": (),
        "__jds_reduce__": reduce,
    }
    metaclass = _picklable_metaclass(type(base))
    subclass: type = metaclass(title, (base,), namespace)
    _subclasses.setdefault(base, []).append(subclass)
    if base in _registrars:
        _registrars[base](subclass)
    elif is_namedtuple(base):
        pass  # JAX takes every namedtuple for a pytree.
    elif issubclass(base, dict | list | tuple) or is_pytree_class(base):
        _register_like_its_base(subclass, base, convert)
    return subclass


def is_flattened_by_us(base: type) -> bool:
    """Whether the class has its flatten from `register`."""
    return base in _registrars


def flatten_with(base: type, register: Callable[[type], None]) -> None:
    """Has `register` make a pytree of each marked subclass of `base`, now and in the future.

    Some may exist already, if a pickle was loaded before `base` was registered.
    """
    with LOCK:
        _registrars[base] = register
        for subclass in _subclasses.get(base, ()):
            register(subclass)


def _register_like_its_base(
    subclass: type, base: type, convert: Callable[[PyTree, type], PyTree]
) -> None:
    """Gives the subclass a flatten that converts a node to `base` and opens one level of that."""

    def flatten(node: PyTree) -> tuple[list[PyTree], PyTreeDef]:
        plain = convert(node, base)
        return jax.tree.flatten(plain, is_leaf=lambda child: child is not plain)

    def flatten_with_keys(node: PyTree) -> tuple[list[tuple[Any, PyTree]], PyTreeDef]:
        plain = convert(node, base)
        pairs, treedef = jax.tree.flatten_with_path(plain, is_leaf=lambda child: child is not plain)
        return [(path[0], child) for path, child in pairs], treedef

    def unflatten(treedef: PyTreeDef, children: Iterable[PyTree]) -> PyTree:
        return convert(treedef.unflatten(children), subclass)

    # Equinox and Flax register each subclass themselves, and JAX refuses a second registration.
    with contextlib.suppress(ValueError):
        jax.tree_util.register_pytree_with_keys(subclass, flatten_with_keys, unflatten, flatten)


@functools.cache
def _picklable_metaclass(base_metaclass: type) -> type:
    """A metaclass whose classes are pickled as their `__jds_reduce__` says.

    A pickled treedef holds the class of each node. `pickle` cannot find a marked subclass by its
    name, and only a metaclass can give it another way to store a class.
    """
    metaclass = type("FrozenType", (base_metaclass,), {})
    copyreg.pickle(metaclass, lambda cls: vars(cls)["__jds_reduce__"])
    return metaclass
