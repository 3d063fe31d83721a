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
import uuid
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax

from . import exporting, frameworks
from .attributes import declared_fields, is_pytree_class
from .bytecode import reads_alike
from .class_checks import check_declaration
from .field_roles import FieldRoles, Role, has_markers, resolve, without_spaces
from .generated_flatten import Flattener
from .libraries import jax_sparse
from .specs import Spec, TangentSpace
from .subclasses import original_type
from .types import Names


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


_CARRIED = "__jds_declaration__"

_registered: dict[type, Spec | TangentSpace] = {}  # The options, as the user gave them.
_tokens: dict[type, str] = {}  # For each of those, the token of its `_Carried`.
_flatteners: dict[type, Flattener] = {}
# The classes that have been looked up, so that compiled code may depend on their roles.
_in_use: weakref.WeakSet[type] = weakref.WeakSet()
_lock = threading.RLock()
# The cache of `_tree/plan_cache.py`. It is kept here, since each new declaration must empty it.
PLANS: dict[Any, Any] = {}


def declaration_of(cls: type) -> Declaration | None:
    """The declaration that holds for a class, whether stated or inferred, or else `None`."""
    return _look_up(cls)[0]


@functools.lru_cache(maxsize=4096)
def _look_up(cls: type) -> tuple[Declaration | None, tuple[object, object]]:
    """The declaration of a class, and the `_sources` from which it was read."""
    return _find(cls), _sources(cls)


def _find(cls: type) -> Declaration | None:
    with _lock:
        frameworks.refuse_an_old_release(cls)
        _take_up_reloaded_declarations(cls)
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


def declared_base(cls: type) -> type | None:
    """The nearest base class that is registered or has a stock declaration."""
    for base in cls.__mro__[1:-1]:
        if _stated_spec(base) is not None:
            return base
    return None


def stock_spec(cls: type) -> Spec | None:
    """The declaration that a class of another library comes with."""
    return jax_sparse.spec(cls) or frameworks.spec(cls)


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
        fields = _flatteners[cls].fields if cls in _flatteners else declared_fields(cls) or ()
        _record(cls, _Carried(spec, flattens_itself, fields, uuid.uuid4().hex))


class _Carried(NamedTuple):
    """A declaration as an attribute of its class, so that it goes wherever the class's code goes.

    `cloudpickle` sends a class's attributes to a worker, and IPython's autoreload copies those of a
    new class onto the old one.
    """

    spec: Spec | TangentSpace
    flattens_itself: bool
    fields: Names  # Those that the class had when it was first declared. They set the leaf order.
    token: str  # It is another one for each call of `declare`.


class _Attribute:
    """What a class holds under `_CARRIED`. Unpickling it declares the class in that process."""

    def __init__(self, cls: type, carried: _Carried) -> None:
        self.cls = cls
        self.carried = carried

    def __reduce__(self) -> tuple[Any, ...]:
        return declare_on_arrival, (self.cls, *self.carried)


def declare_on_arrival(cls: type, *carried: Any) -> _Attribute:
    """Declares a class that a pickle is restoring. It was checked where it came from."""
    with _lock:
        arrived = _Carried(*carried)
        if _tokens.get(cls) != arrived.token:
            _record(cls, arrived)
        return _Attribute(cls, arrived)


def _record(cls: type, carried: _Carried) -> None:
    is_new = cls not in _registered
    if cls not in _flatteners and not carried.flattens_itself:
        # `is_pytree_class` cannot tell for an abstract class. If that is a pytree already, JAX
        # refuses to register it again, and it keeps its own flatten.
        with contextlib.suppress(ValueError):
            _flatteners[cls] = Flattener(cls, lambda: _resolve_spec(cls, _registered[cls])[1])
    if cls in _flatteners:
        _flatteners[cls].fields = carried.fields
    _registered[cls] = carried.spec
    _tokens[cls] = carried.token
    with contextlib.suppress(TypeError):  # A class that is written in C takes no attribute.
        type.__setattr__(cls, _CARRIED, _Attribute(cls, carried))
    exporting.allow(cls)
    _forget_roles(cls, was_declared=not is_new)


def _forget_roles(cls: type, was_declared: bool) -> None:
    """Drops all that was worked out from the roles of a class, which its subclasses inherit."""
    family = _with_all_subclasses(cls)
    for member in _flatteners.keys() & family:
        _flatteners[member].reset()
    _look_up.cache_clear()
    PLANS.clear()
    if was_declared or any(member in _in_use for member in family):
        jax.clear_caches()  # Roles are not in the treedef, so `jit` would keep using the old ones.


def notice_reloads(classes: Iterable[type]) -> None:
    """Forgets the roles of each class whose attributes a reload has replaced."""
    for cls in classes:
        _, (fields_before, attribute_before) = _look_up(cls)
        fields, attribute = _sources(cls)
        if fields is not fields_before or attribute is not attribute_before:
            with _lock:
                _forget_roles(original_type(cls), was_declared=True)


def _take_up_reloaded_declarations(cls: type) -> None:
    for base in reversed(cls.__mro__):
        own = vars(base).get(_CARRIED)
        if own is not None and own.carried.token != _tokens.get(base):
            _record(base, own.carried)


def _sources(cls: type) -> tuple[object, object]:
    """The objects from which the roles of a class are read."""
    return getattr(cls, "__dataclass_fields__", None), getattr(cls, _CARRIED, None)


def _stated_spec(cls: type) -> Spec | TangentSpace | None:
    registered = _registered.get(cls)
    if registered is None or registered == Spec(tangent=None):  # A bare `register` says nothing.
        return stock_spec(cls) or registered
    return registered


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
