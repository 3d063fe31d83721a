"""What can be told of a declaration from its class alone. The rest is checked on each instance."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Mapping

from . import errors
from .attributes import is_namedtuple, known_fields
from .roles import MARKER, Role, hidden_by_closing, resolve
from .specs import Spec, TangentSpace, refuse_two_roles


def check_declaration(
    cls: type,
    spec: Spec | TangentSpace,
    bases: Mapping[type, Spec | TangentSpace],
    flattens_itself: bool,
) -> None:
    options = {role.value: getattr(spec, role.value, ()) for role in Role}
    _check_fields(cls, {role: x for role, x in options.items() if isinstance(x, tuple)})
    if isinstance(spec, TangentSpace):
        return
    _check_markers(cls, spec)
    specs = {cls: spec} | {base: x for base, x in bases.items() if isinstance(x, Spec)}
    if spec.tangent is None:
        _check_open(cls, bases, specs)
        return
    hidden = hidden_by_closing(cls, specs)
    # A class's own flatten keeps its static fields, whatever is declared.
    hidden = {x: y for x, y in hidden.items() if y.role is not Role.STATIC or not flattens_itself}
    if hidden:
        listed = ", ".join(f"{name!r} ({y.role}, {y.why})" for name, y in hidden.items())
        errors.warn(
            f"{cls.__name__} is registered with tangent=, so each field that no keyword names is "
            f"constant, and so {listed} too. Drop tangent= to keep those roles, or name each such "
            "field in a keyword; constant= keeps it as it is."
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


def _check_markers(cls: type, spec: Spec) -> None:
    """A marker that is still a default value was never read by `@dataclass`."""
    defaults = {**vars(cls), **getattr(cls, "_field_defaults", {})}
    defaults |= {field.name: field.default for field in getattr(cls, "__attrs_attrs__", ())}
    for name, value in defaults.items():
        unread = isinstance(value, dataclasses.Field)
        if unread and (spec.tangent is None or MARKER in value.metadata):
            raise TypeError(
                f"{cls.__name__} has a dataclass field {name!r}, but is no dataclass. Put "
                "@jax_diffspec.register above @dataclasses.dataclass, or give the role by keyword."
            )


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
