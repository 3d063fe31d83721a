"""What can be told of a declaration from its class alone. The rest is checked on each instance."""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import functools
import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import jax

from . import errors
from .attributes import assemble, declared_fields, is_namedtuple, known_fields
from .field_roles import MARKER, Role, hidden_by_closing, resolve
from .specs import Spec, TangentSpace, refuse_two_roles


def check_declaration(
    cls: type,
    spec: Spec | TangentSpace,
    bases: Mapping[type, Spec | TangentSpace],
    flattens_itself: bool,
) -> None:
    options = {role.value: getattr(spec, role.value, ()) for role in Role}
    _check_fields(cls, {role: x for role, x in options.items() if isinstance(x, tuple)})
    if not flattens_itself:
        _refuse_assigned_caches(cls)
    specs = {base: x for base, x in bases.items() if isinstance(x, Spec)}
    if isinstance(spec, TangentSpace):
        _refuse_roles_in_a_space(cls, spec, specs, flattens_itself)
        return
    _check_markers(cls, spec)
    specs = {cls: spec} | specs
    if spec.tangent is None:
        _check_open(cls, bases, specs)
        return
    hidden = hidden_by_closing(cls, specs)
    # A class's own flatten keeps its static fields, whatever is declared.
    hidden = {x: y for x, y in hidden.items() if y.role is not Role.STATIC or not flattens_itself}
    if hidden:
        listed = ", ".join(f"{name!r} ({y.role}, {y.why})" for name, y in hidden.items())
        raise TypeError(
            f"{cls.__name__} is registered with tangent=, so each field that no keyword names "
            f"would be constant, and so {listed} too. Drop tangent= to keep those roles, or name "
            "each such field in a keyword, such as constant=."
        )


def _check_fields(cls: type, roles: dict[str, tuple[str, ...]]) -> None:
    refuse_two_roles(cls, **roles)
    if is_namedtuple(cls):
        if roles["static"]:
            raise errors.static_is_a_child(cls, roles["static"][0])
    elif issubclass(cls, dict | list | tuple | set | str | int | float):
        raise TypeError(
            f"{cls.__name__} is a built-in container or scalar, whose contents are not fields. "
            "Register a class that holds it in a field."
        )
    known = known_fields(cls)
    for name in itertools.chain(*roles.values()):
        if known is not None and name not in known:
            raise errors.unknown_field(cls, name, known)


def _refuse_assigned_caches(cls: type) -> None:
    """What a `cached_property` holds must not outlive the buffers, so the flatten drops it."""
    members = dict(inspect.getmembers_static(cls))
    cached = {name for name, x in members.items() if isinstance(x, functools.cached_property)}
    methods = filter(inspect.isfunction, members.values() if cached else ())
    for step in itertools.chain.from_iterable(map(dis.get_instructions, methods)):
        is_field = step.argval in (declared_fields(cls) or ())
        if step.opname == "STORE_ATTR" and step.argval in cached and not is_field:
            raise TypeError(
                f"{cls.__name__} assigns to its cached_property {step.argval!r}, which a transform "
                "would compute again. Store the given value under another name, and read that in "
                "the property."
            )


def _unread_markers(cls: type) -> dict[str, dataclasses.Field[Any]]:
    """A marker that is still a default value was never read by `@dataclass`."""
    defaults = {**vars(cls), **getattr(cls, "_field_defaults", {})}
    defaults |= {field.name: field.default for field in getattr(cls, "__attrs_attrs__", ())}
    return {name: x for name, x in defaults.items() if isinstance(x, dataclasses.Field)}


def _check_markers(cls: type, spec: Spec) -> None:
    for name, field in _unread_markers(cls).items():
        if spec.tangent is None or MARKER in field.metadata:
            raise TypeError(
                f"{cls.__name__} has a dataclass field {name!r}, but is no dataclass. Put "
                "@jax_diffspec.register above @dataclasses.dataclass, or give the role by keyword."
            )


def _refuse_roles_in_a_space(
    cls: type, space: TangentSpace, bases: Mapping[type, Spec], flattens_itself: bool
) -> None:
    """Only `static=` counts there. To honour a marker too would change the leaves users stored."""
    roles = {x: field.metadata.get(MARKER) for x, field in _unread_markers(cls).items()}
    for name, reason in resolve(cls, {**bases, cls: Spec(None)}).named.items():
        if reason.role is Role.STATIC or not reason.inherited:
            roles[name] = reason.role
    for name, role in roles.items():
        if role is None or name in space.static:
            continue
        if role != Role.STATIC:
            cure = "Remove the marker: zero= and retract= alone say what moves."
        elif not flattens_itself:
            cure = f"Pass static={name!r} too. That takes the field out of a checkpoint's leaves."
        elif _is_child(cls, name):
            cure = "Move the field into the aux data of the class's own flatten."
        else:
            continue
        raise TypeError(
            f"the field {name!r} of {cls.__name__} is marked {role}, which register_tangent_space "
            f"does not read. {cure}"
        )


def _is_child(cls: type, name: str) -> bool:
    """Whether the class's own flatten gives this field as a child."""
    with contextlib.suppress(Exception):  # a flatten may need real values
        blank: Any = assemble(cls, ((field, field) for field in known_fields(cls) or ()))
        return name in jax.tree.leaves(blank)
    return False


def _check_open(
    cls: type, bases: Mapping[type, Spec | TangentSpace], specs: Mapping[type, Spec]
) -> None:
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
