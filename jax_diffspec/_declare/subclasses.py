"""Making the subclasses that carry frozen marks, and making pytrees of them.

To freeze some children of a node, `freeze` gives the node a subclass of its class that holds their
names. There is one such subclass for each class and set of names, made on first use. It flattens as
its base does, so key paths and leaf order stay, and only the treedef differs.

A mark is about one instance, so the subclass stays out of the user's way. The user's own hooks for
new classes do not run for it, and calling it calls the base.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax

from .attributes import is_pytree_class
from .quick_flatten import with_shortcuts
from .types import Names, PyTree, PyTreeDef

FROZEN_NAMES = "__jds_frozen__"  # The attribute in which a marked subclass holds its frozen names.

# The modules whose metaclasses and `__init_subclass__` a class needs, and which keep no list of
# classes from which a user would make new instances.
_KNOWN_HOOKS = ("builtins.", "abc.", "typing.", "equinox.", "flax.nnx.")

Convert = Callable[[PyTree, type], PyTree]  # It copies a node as an instance of the given class.
Register = Callable[[type], None]  # It tells JAX how to flatten a marked subclass.

# For each class whose flatten `register` wrote, the function that gives a subclass that flatten.
_registrars: dict[type, Register] = {}
# For each class, the marked subclasses that have been made of it.
_subclasses: dict[type, list[type]] = {}
LOCK = threading.RLock()  # It guards both tables. Hold it to call `make_subclass`.


def frozen_names(cls: type) -> Names:
    """The names that a marked subclass freezes. Any other class has none."""
    names: Names = vars(cls).get(FROZEN_NAMES, ())
    return names


def original_type(cls: type) -> type:
    """The class itself, or the one whose marked subclass it is."""
    # The base comes last, since `_Unannounced` may come first.
    return cls.__bases__[-1] if FROZEN_NAMES in vars(cls) else cls


def make_subclass(base: type, title: str, namespace: dict[str, Any]) -> type:
    """Makes a subclass, without running the user's hooks. It is not yet a pytree.

    Args:
        base: the class to derive from.
        title: the name of the subclass.
        namespace: its methods and attributes. `__jds_reduce__` says how a pickle makes it again,
            and `__jds_called__(cls, instance, caller)` what a call of it gives.
    """
    bases = (_Unannounced, base) if _has_unknown_init_subclass(base) else (base,)
    # The class gets the user's metaclass, but the nearest known one builds it. So the user's
    # `__new__` and `__init__` do not run.
    maker: Any = next(filter(_is_known, type(base).__mro__))
    subclass: type = maker.__new__(_metaclass_for(type(base)), title, bases, namespace)
    maker.__init__(subclass, title, bases, namespace)
    return subclass


def _is_known(cls: type) -> bool:
    return f"{cls.__module__}.".startswith(_KNOWN_HOOKS)


def _with_init_subclass(classes: Iterable[type]) -> list[type]:
    return [cls for cls in classes if "__init_subclass__" in vars(cls)]


def _has_unknown_init_subclass(base: type) -> bool:
    return not all(map(_is_known, _with_init_subclass(base.__mro__)))


def has_unknown_hooks(base: type) -> bool:
    """Whether deriving from the class in the usual way would run code of the user's."""
    return _has_unknown_init_subclass(base) or not _is_known(type(base))


class _Unannounced:
    """As the first base of a class, it skips each `__init_subclass__` up to the first known one."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        _new_class, _this_class, *ancestors = cls.__mro__
        owner = next(filter(_is_known, _with_init_subclass(ancestors)))
        # It is a class method, and is called here on the new class.
        vars(owner)["__init_subclass__"].__get__(None, cls)()


def register_as_pytree(subclass: type, convert: Convert) -> bool:
    """Makes a marked subclass flatten as its base does, and tells whether that is by conversion.

    If so, its static data are the treedef of the base's top level. Otherwise they are the base's.
    """
    base = original_type(subclass)
    _subclasses.setdefault(base, []).append(subclass)
    if base in _registrars:
        _registrars[base](subclass)
    elif issubclass(base, dict | list | tuple) or is_pytree_class(base):
        # Equinox and Flax register each subclass themselves, and JAX refuses a second time.
        with contextlib.suppress(ValueError):
            _register_like_its_base(subclass, base, convert)
            return True
    return False


def is_flattened_by_us(base: type) -> bool:
    """Whether the class has its flatten from `register`."""
    return base in _registrars


def flatten_with(base: type, register: Register) -> None:
    """Has `register` make a pytree of each marked subclass of `base`, now and in the future.

    Some may exist already, if a pickle was loaded before `base` was registered.
    """
    with LOCK:
        _registrars[base] = register
        for subclass in _subclasses.get(base, ()):
            register(subclass)


def _register_like_its_base(subclass: type, base: type, convert: Convert) -> None:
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

    quick = with_shortcuts(subclass, base, flatten, unflatten)
    jax.tree_util.register_pytree_with_keys(
        subclass, flatten_with_keys, quick.unflatten, quick.flatten
    )


@functools.cache
def _metaclass_for(base_metaclass: type) -> type:
    """The metaclass of marked subclasses. It says how they are called, and how they are pickled."""
    return picklable_metaclass("FrozenType", base_metaclass, __call__=_new_instance)


def picklable_metaclass(name: str, base: type = type, **methods: Callable[..., Any]) -> type:
    """A metaclass whose classes are pickled as the function and arguments in `__jds_reduce__`.

    A pickled treedef holds the class of each node. `pickle` cannot find a class that was made on
    demand by its name, and only a metaclass can give it another way to store a class.
    """
    metaclass = type(name, (base,), methods)
    copyreg.pickle(metaclass, lambda cls: vars(cls)["__jds_reduce__"])
    return metaclass


def _new_instance(cls: Any, /, *args: Any, **kwargs: Any) -> PyTree:
    """What calling a marked class gives: an instance of the base, and perhaps marks for it."""
    instance = original_type(cls)(*args, **kwargs)
    return cls.__jds_called__(cls, instance, sys._getframe(1))
