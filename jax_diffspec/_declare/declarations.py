"""The table of declarations: adding to it, and finding the one that holds for a class."""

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
from .class_checks import check_declaration
from .field_roles import FieldRoles, Role, has_markers, resolve
from .generated_flatten import Flattener
from .libraries import equinox, jax_sparse, nnx
from .specs import Spec, TangentSpace, reads_alike
from .subclasses import original_type


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """What is known of one class."""

    spec: Spec | TangentSpace
    roles: FieldRoles
    flattens_itself: bool
    inferred: bool  # from a base or from markers, with no call of `register`
    # Only another library's layer has declared anything, so it stays the pytree that it was.
    is_stock_layer: bool


_given: dict[type, Spec | TangentSpace] = {}  # the options of each registration
_flatteners: dict[type, Flattener] = {}
_in_use: weakref.WeakSet[type] = weakref.WeakSet()  # compiled code may depend on their roles
_lock = threading.RLock()
PLANS: dict[Any, Any] = {}  # what was worked out from the declarations, for each treedef


def _look_up(cls: type) -> Declaration | None:
    with _lock:
        _in_use.add(cls)
        if original_type(cls) is not cls:
            return declaration_of(original_type(cls))
        stated = _stated(cls)
        if stated is None and not _is_inferred(cls):
            return None
        spec, roles = _resolved(cls, stated or Spec(None))
        by_user = has_markers(cls) or any(base in _given for base in cls.__mro__)
        is_stock_layer = not by_user and isinstance(spec, Spec) and spec.tangent is None
        return Declaration(spec, roles, cls not in _flatteners, stated is None, is_stock_layer)


_cache = functools.lru_cache(maxsize=4096)(_look_up)
declaration_of: Callable[[type], Declaration | None] = _cache


def declared_base(cls: type) -> type | None:
    """The nearest base class that was registered, or comes declared."""
    return next((base for base in cls.__mro__[1:-1] if _stated(base)), None)


def declare(cls: type, spec: Spec | TangentSpace, replace: bool) -> None:
    cls = original_type(cls)
    with _lock:
        earlier = _given.get(cls)
        if earlier == spec:
            return
        if earlier is not None and not replace and not reads_alike(earlier, spec):
            raise ValueError(
                f"{cls.__name__} is already registered, as {earlier}. Pass replace=True to "
                "overwrite that declaration."
            )
        flattens_itself = cls not in _flatteners and is_pytree_class(cls)
        check_declaration(cls, spec, _lineage(cls, _given.get), flattens_itself)
        if cls not in _flatteners and not flattens_itself:
            with contextlib.suppress(ValueError):  # an abstract class can be a pytree too
                _flatteners[cls] = Flattener(cls, FieldRoles({}))
        _given[cls] = spec
        for heir in _flatteners.keys() & _family(cls):
            _flatteners[heir].declare(_resolved(heir, _given[heir])[1])
        _cache.cache_clear()
        PLANS.clear()
        stale = earlier is not None or any(heir in _in_use for heir in _family(cls))
    if stale:
        jax.clear_caches()  # roles are not in the treedef, so `jit` would keep using the old ones


def stock_spec(cls: type) -> Spec | None:
    """The declaration that a class of another library comes with."""
    return jax_sparse.spec(cls) or equinox.spec(cls) or nnx.spec(cls)


def _stated(cls: type) -> Spec | TangentSpace | None:
    return _given.get(cls) or stock_spec(cls)


def _is_inferred(cls: type) -> bool:
    base = declared_base(cls)
    if base is None:
        return has_markers(cls)
    spec = _stated(base)
    return isinstance(spec, Spec) and spec.tangent is None


def _lineage(cls: type, look_up: Callable[[type], Any]) -> dict[type, Any]:
    """The declarations of the bases. A class that comes declared takes nothing from its own."""
    replaced = {x for base in cls.__mro__ if stock_spec(base) for x in base.__mro__[1:]}
    bases = (base for base in cls.__mro__[1:] if base in _given or base not in replaced)
    return {base: spec for base in bases if (spec := look_up(base))}


def _family(cls: type) -> set[type]:
    return {cls}.union(*map(_family, type.__subclasses__(cls)))


def _resolved(cls: type, spec: Spec | TangentSpace) -> tuple[Spec | TangentSpace, FieldRoles]:
    """The declaration, with what an open one takes from markers and bases, and its roles."""
    if isinstance(spec, TangentSpace):
        return spec, resolve(cls, {cls: Spec((), static=spec.static)})
    bases = {base: x for base, x in _lineage(cls, _stated).items() if isinstance(x, Spec)}
    specs = {cls: spec} | bases
    roles = resolve(cls, specs)
    if spec.tangent is None:
        coordinates = next((x.coordinates for x in specs.values() if x.coordinates), None)
        structure, static = roles.names(Role.STRUCTURE), roles.names(Role.STATIC)
        spec = Spec(None, structure, static, coordinates, roles.names(Role.CONSTANT))
    return spec, roles
