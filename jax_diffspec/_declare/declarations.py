"""The table of declarations: adding to it, and finding the one that holds for a class.

A class gets a declaration in one of three ways. The user *registers* it. Or it belongs to another
library, and has a *stock* declaration in `libraries/`. Or one is *inferred*, from the markers on
its fields or from a base. The first two are called *stated*.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import jax

from .attributes import is_pytree_class
from .bytecode import reads_alike
from .class_checks import check_declaration
from .field_roles import FieldRoles, Role, has_markers, resolve, without_spaces
from .generated_flatten import Flattener
from .libraries import equinox, jax_sparse, nnx
from .specs import Spec, TangentSpace
from .subclasses import original_type


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """What is known of one class.

    Attributes:
        spec: the options, with what an open declaration takes from markers and bases.
        roles: the role of each field, and the reason for it.
        flattens_itself: whether the class has no flatten from `register`.
        inferred: whether all of this comes from markers or bases.
        is_stock_layer: whether the only declaration is an open stock one, as for Equinox's
            `Dropout` and its subclasses. Such a class is read as the pytree that it already is.
    """

    spec: Spec | TangentSpace
    roles: FieldRoles
    flattens_itself: bool
    inferred: bool
    is_stock_layer: bool


_registered: dict[type, Spec | TangentSpace] = {}  # The options, as the user gave them.
_flatteners: dict[type, Flattener] = {}
# The classes that have been looked up, so that compiled code may depend on their roles.
_in_use: weakref.WeakSet[type] = weakref.WeakSet()
_lock = threading.RLock()
# The cache of `_tree/plan_cache.py`. It is kept here, since each new declaration must empty it.
PLANS: dict[Any, Any] = {}


@functools.lru_cache(maxsize=4096)
def _look_up(cls: type) -> Declaration | None:
    """The declaration that holds for a class, whether stated or inferred, or else `None`."""
    with _lock:
        _in_use.add(cls)
        if original_type(cls) is not cls:
            return declaration_of(original_type(cls))
        stated = _stated_spec(cls)
        if stated is None and not _can_be_inferred(cls):
            return None
        spec, roles = _resolve_spec(cls, stated or Spec(tangent=None))
        is_by_user = has_markers(cls) or any(base in _registered for base in cls.__mro__)
        return Declaration(
            spec=spec,
            roles=roles,
            flattens_itself=cls not in _flatteners,
            inferred=stated is None,
            is_stock_layer=not is_by_user and _is_open(spec),
        )


# The annotation gives type checkers the signature that `lru_cache` hides.
declaration_of: Callable[[type], Declaration | None] = _look_up


def declared_base(cls: type) -> type | None:
    """The nearest base class that is registered or has a stock declaration."""
    for base in cls.__mro__[1:-1]:
        if _stated_spec(base) is not None:
            return base
    return None


def stock_spec(cls: type) -> Spec | None:
    """The declaration that a class of another library comes with."""
    return jax_sparse.spec(cls) or equinox.spec(cls) or nnx.spec(cls)


def declare(cls: type, spec: Spec | TangentSpace, replace: bool) -> None:
    """Checks and records a declaration, and makes the class a pytree if it is not yet one."""
    cls = original_type(cls)
    with _lock:
        earlier = _registered.get(cls)
        if earlier == spec:
            return
        if earlier is not None and not replace and not reads_alike(earlier, spec):
            raise ValueError(
                f"{cls.__name__} is already registered, as {earlier}. Pass replace=True to "
                "overwrite that declaration."
            )
        flattens_itself = cls not in _flatteners and is_pytree_class(cls)
        check_declaration(cls, spec, _specs_of_bases(cls, _registered.get), flattens_itself)

        if cls not in _flatteners and not flattens_itself:
            # `is_pytree_class` cannot tell for an abstract class. If that is a pytree already,
            # JAX refuses to register it again, and it keeps its own flatten.
            with contextlib.suppress(ValueError):
                _flatteners[cls] = Flattener(cls, FieldRoles({}))
        _registered[cls] = spec

        # Subclasses inherit roles, so theirs change too.
        family = _with_all_subclasses(cls)
        for member in _flatteners.keys() & family:
            _, roles = _resolve_spec(member, _registered[member])
            _flatteners[member].set_roles(roles)
        _look_up.cache_clear()
        PLANS.clear()
        was_in_use = earlier is not None or any(member in _in_use for member in family)
    if was_in_use:
        jax.clear_caches()  # Roles are not in the treedef, so `jit` would keep using the old ones.


def _stated_spec(cls: type) -> Spec | TangentSpace | None:
    return _registered.get(cls) or stock_spec(cls)


def _is_open(spec: Spec | TangentSpace | None) -> bool:
    return isinstance(spec, Spec) and spec.tangent is None


def _can_be_inferred(cls: type) -> bool:
    """Whether the nearest declared base is open or, with no such base, the class has markers."""
    base = declared_base(cls)
    if base is None:
        return has_markers(cls)
    return _is_open(_stated_spec(base))


def _specs_of_bases(
    cls: type, spec_of: Callable[[type], Spec | TangentSpace | None]
) -> dict[type, Spec | TangentSpace]:
    """The declarations that `spec_of` finds for the bases of a class, nearest first.

    A stock declaration overrides the stock ones of its own bases. NNX's `Perturbation`, for one,
    is differentiated although it derives from the constant `Intermediate`.
    """
    overridden: set[type] = set()
    for base in cls.__mro__:
        if stock_spec(base) is not None:
            overridden.update(base.__mro__[1:])

    specs = {}
    for base in cls.__mro__[1:]:
        if base in overridden and base not in _registered:
            continue
        spec = spec_of(base)
        if spec is not None:
            specs[base] = spec
    return specs


def _with_all_subclasses(cls: type) -> set[type]:
    family = {cls}
    subclasses: list[type] = type.__subclasses__(cls)
    for subclass in subclasses:
        family |= _with_all_subclasses(subclass)
    return family


def _resolve_spec(cls: type, spec: Spec | TangentSpace) -> tuple[Spec | TangentSpace, FieldRoles]:
    """The declaration, with what an open one takes from markers and bases, and its roles."""
    if isinstance(spec, TangentSpace):
        only_static = Spec(tangent=(), static=spec.static)
        return spec, resolve(cls, {cls: only_static})

    specs = {cls: spec} | without_spaces(_specs_of_bases(cls, _stated_spec))
    roles = resolve(cls, specs)
    if spec.tangent is not None:
        return spec, roles
    completed = Spec(
        tangent=None,
        structure=roles.names(Role.STRUCTURE),
        static=roles.names(Role.STATIC),
        coordinates=_nearest_coordinates(specs),
        constant=roles.names(Role.CONSTANT),
    )
    return completed, roles


def _nearest_coordinates(specs: dict[type, Spec]) -> Callable[[Any], Any] | None:
    for spec in specs.values():
        if spec.coordinates:
            return spec.coordinates
    return None
