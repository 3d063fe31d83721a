"""The checks of a declaration that need only the class, and so run when it is registered.

What needs an instance is checked in `generated_flatten.py` and `own_flatten.py`.
"""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from . import errors
from .attributes import is_namedtuple, known_fields
from .bytecode import assigned_attributes
from .cached_properties import assignment_refusal, dropped_caches
from .field_roles import MARKER, Role, hidden_by_closing, names_by_role, resolve, without_spaces
from .own_flatten import gives_as_child
from .specs import Spec, TangentSpace, refuse_two_roles


def check_declaration(
    cls: type,
    spec: Spec | TangentSpace,
    bases: Mapping[type, Spec | TangentSpace],
    flattens_itself: bool,
) -> None:
    """Raises an error if `spec` does not fit the class, or the declarations of its `bases`."""
    _check_field_names(cls, spec)
    if not flattens_itself:
        _refuse_assigned_caches(cls)

    base_specs = without_spaces(bases)
    if isinstance(spec, TangentSpace):
        _refuse_roles_in_a_space(cls, spec, base_specs, flattens_itself)
        return

    _refuse_unread_markers(cls, spec)
    specs = {cls: spec} | base_specs
    if spec.tangent is None:
        _check_open_form(cls, bases, specs)
    else:
        _check_closed_form(cls, specs, flattens_itself)


def _check_field_names(cls: type, spec: Spec | TangentSpace) -> None:
    """Each name in the declaration must be a field of the class, and have one role."""
    declared = names_by_role(spec)
    refuse_two_roles(cls, declared)
    if is_namedtuple(cls):
        if declared[Role.STATIC]:
            raise errors.static_is_a_child(cls, declared[Role.STATIC][0])
    elif issubclass(cls, dict | list | tuple | set | str | int | float):
        raise TypeError(
            f"{cls.__name__} is a built-in container or scalar, whose contents are not fields. "
            "Register a class that holds it in a field."
        )

    fields = known_fields(cls)
    if fields is None:
        return
    for names in declared.values():
        for name in names:
            if name not in fields:
                raise errors.unknown_field(cls, name, fields)


def _refuse_assigned_caches(cls: type) -> None:
    """Raises an error if a method assigns to a `cached_property` of the class.

    The flatten would refuse each such instance. This says so as soon as the class is registered.
    """
    caches = dropped_caches(cls)
    if not caches:
        return
    for _, method in inspect.getmembers_static(cls, inspect.isfunction):
        for name in assigned_attributes(method):
            if name in caches:
                raise assignment_refusal(cls, name)


def _unread_markers(cls: type) -> dict[str, dataclasses.Field[Any]]:
    """The `field(...)` objects that still stand as default values, since no `@dataclass` ran."""
    defaults = dict(vars(cls))
    defaults.update(getattr(cls, "_field_defaults", {}))  # A namedtuple keeps its defaults here.
    for attribute in getattr(cls, "__attrs_attrs__", ()):
        defaults[attribute.name] = attribute.default

    markers = {}
    for name, default in defaults.items():
        if isinstance(default, dataclasses.Field):
            markers[name] = default
    return markers


def _refuse_unread_markers(cls: type, spec: Spec) -> None:
    """The open form reads any library's markers. In the closed form, only ours are a mistake."""
    for name, field in _unread_markers(cls).items():
        if spec.tangent is None or MARKER in field.metadata:
            raise TypeError(
                f"{cls.__name__} has a dataclass field {name!r}, but is no dataclass. Put "
                "@jax_diffspec.register above @dataclasses.dataclass, or give the role by keyword."
            )


def _refuse_roles_in_a_space(
    cls: type, space: TangentSpace, bases: Mapping[type, Spec], flattens_itself: bool
) -> None:
    """Raises an error if a marker or a base gives a role that the tangent space would ignore.

    A tangent space reads only its own `static=`. To honour a static marker too would change the
    leaves of the checkpoints that users have stored.
    """
    roles = {name: field.metadata.get(MARKER) for name, field in _unread_markers(cls).items()}
    roles_if_open = resolve(cls, {**bases, cls: Spec(tangent=None)})
    for name, reason in roles_if_open.named.items():
        if reason.role is Role.STATIC or not reason.inherited:
            roles[name] = reason.role

    for name, role in roles.items():
        if role is None or name in space.static:
            continue
        if role != Role.STATIC:
            cure = "Remove the marker: zero= and retract= alone say what moves."
        elif not flattens_itself:
            cure = f"Pass static={name!r} too. That takes the field out of a checkpoint's leaves."
        elif gives_as_child(cls, name):
            cure = "Move the field into the aux data of the class's own flatten."
        else:
            continue  # The class's own flatten already keeps the field static.
        raise TypeError(
            f"the field {name!r} of {cls.__name__} is marked {role}, which register_tangent_space "
            f"does not read. {cure}"
        )


def _check_open_form(
    cls: type, bases: Mapping[type, Spec | TangentSpace], specs: Mapping[type, Spec]
) -> None:
    """A declaration without `tangent=` must be able to inherit from each declared base."""
    for base, spec in bases.items():
        if isinstance(spec, TangentSpace):
            raise TypeError(
                f"{cls.__name__} derives from {base.__name__}, which has a tangent space, and that "
                "is not inherited. Use register_tangent_space, or name the fields with tangent=."
            )
    closed_by = resolve(cls, specs).closed_by
    if closed_by is not None and known_fields(cls) is None:
        raise TypeError(
            f"{cls.__name__} lists no fields, so its own attributes cannot be told from those that "
            f"tangent= makes constant in {closed_by.__name__}. Register that base with constant= "
            f"and no tangent=, or give {cls.__name__} tangent= too."
        )


def _check_closed_form(cls: type, specs: Mapping[type, Spec], flattens_itself: bool) -> None:
    """A declaration with `tangent=` must not silently override a role from a marker or a base."""
    overridden = []
    for name, reason in hidden_by_closing(cls, specs).items():
        if flattens_itself and reason.role is Role.STATIC:
            continue  # A class's own flatten keeps its static fields, whatever is declared.
        overridden.append(f"{name!r} ({reason.role}, {reason.why})")
    if overridden:
        listed = ", ".join(overridden)
        raise TypeError(
            f"{cls.__name__} is registered with tangent=, so each field that no keyword names "
            f"would be constant, and so {listed} too. Drop tangent= to keep those roles, or name "
            "each such field in a keyword, such as constant=."
        )
