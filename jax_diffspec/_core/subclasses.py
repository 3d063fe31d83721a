"""Putting a few names into a treedef, by making a node an instance of a subclass that holds them.

The subclass flattens as its base does, so key paths and leaf order stay, and only the treedef
differs. There is one for each base and set of names, made on first use.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import jax

from .._interop import flax_serialization
from .attributes import is_namedtuple, is_pytree_class, recast

Names = tuple[str, ...]

_TAG = "__jds_tag__"  # the attribute of a subclass that holds its kind and its names

_registrars: dict[type, Callable[[type], None]] = {}  # for the classes that `register` flattens
_lock = threading.RLock()


class Tagging:
    """One kind of names that a node can carry, such as those of its frozen fields."""

    of_kind: ClassVar[dict[str, Tagging]] = {}

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._subclasses: dict[tuple[type, Names], type] = {}
        Tagging.of_kind[kind] = self

    def names_of(self, cls: type) -> Names:
        kind, names = vars(cls).get(_TAG, (None, ()))
        return names if kind == self.kind else ()

    def base_of(self, cls: type) -> type:
        """The class itself, or the one whose subclass of this kind it is."""
        return cls.__mro__[1] if self.names_of(cls) else cls

    def tagged(self, node: Any, names: Names) -> Any:
        """A shallow copy of a plain node that carries these names; with none, the node itself."""
        return self.convert(node, self.subclass(type(node), names)) if names else node

    def plain(self, node: Any) -> Any:
        """Undoes `tagged`."""
        cls = type(node)
        return self.convert(node, cls.__mro__[1]) if self.names_of(cls) else node

    def subclass(self, base: type, names: Names) -> type:
        with _lock:
            if (base, names) not in self._subclasses:
                self._subclasses[base, names] = self._make(base, names)
            subclass = self._subclasses[base, names]
            # Flax may have been imported since the subclass was made.
            flax_serialization.register_like(subclass, base, self.plain, self.convert)
            return subclass

    def convert(self, node: Any, cls: type) -> Any:
        """A shallow copy as an instance of `cls`, which is its class with other names or none."""
        return recast(node, cls)

    def methods(self, base: type) -> dict[str, Any]:
        """What a subclass overrides."""
        return {}

    def _make(self, base: type, names: Names) -> type:
        namespace = self.methods(base) | {
            "__module__": base.__module__,
            "__doc__": base.__doc__,
            "__slots__": (),
            "__reduce_ex__": lambda obj, _: (tagged_node, (self.kind, self.plain(obj), names)),
            _TAG: (self.kind, names),
        }
        title = f"{base.__name__}[{self.kind} {', '.join(names)}]"
        subclass: type = _metaclass(type(base))(title, (base,), namespace)
        if base in _registrars:
            _registrars[base](subclass)
        elif is_namedtuple(base):
            pass  # JAX takes each one for a pytree
        elif issubclass(base, dict | list | tuple) or is_pytree_class(base):
            self._register_like_its_base(subclass)
        return subclass

    def _register_like_its_base(self, subclass: type) -> None:
        def flatten(obj: Any) -> tuple[list[Any], Any]:
            plain = self.plain(obj)
            return jax.tree.flatten(plain, is_leaf=lambda x: x is not plain)

        def flatten_with_keys(obj: Any) -> tuple[list[tuple[Any, Any]], Any]:
            plain = self.plain(obj)
            pairs, treedef = jax.tree_util.tree_flatten_with_path(plain, lambda x: x is not plain)
            return [(path[0], child) for path, child in pairs], treedef

        def unflatten(treedef: Any, children: Iterable[Any]) -> Any:
            return self.convert(treedef.unflatten(children), subclass)

        # Equinox and Flax register each subclass themselves.
        with contextlib.suppress(ValueError):
            jax.tree_util.register_pytree_with_keys(subclass, flatten_with_keys, unflatten, flatten)


def is_flattened_by_us(base: type) -> bool:
    return base in _registrars


def flatten_with(base: type, register: Callable[[type], None]) -> None:
    """Says how to make a pytree of each subclass. A pickle may have brought some already."""
    with _lock:
        _registrars[base] = register
        subclasses: list[type] = type.__subclasses__(base)
        for subclass in subclasses:
            if _TAG in vars(subclass):
                register(subclass)


def tagged_node(kind: str, node: Any, names: Names) -> Any:
    """Pickles name this function."""
    return Tagging.of_kind[kind].tagged(node, names)


def tagged_class(kind: str, base: type, names: Names) -> type:
    """Pickles name this function."""
    return Tagging.of_kind[kind].subclass(base, names)


@functools.cache
def _metaclass(base: type) -> Any:
    """A treedef pickles the class itself, and only its metaclass can say how."""
    metaclass = type("TaggedType", (base,), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


def _reduce_class(cls: Any) -> Any:
    kind, names = vars(cls)[_TAG]
    return tagged_class, (kind, cls.__mro__[1], names)
