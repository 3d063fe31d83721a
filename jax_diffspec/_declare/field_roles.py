"""Working out the role of each field, from keywords, markers and base classes."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from .attributes import known_fields
from .specs import NameOrNames, Spec, as_names, refuse_two_roles

MARKER = "jax_diffspec_role"  # its key in the metadata of a dataclass field
CONSTRAINT = "jax_diffspec_constraint"  # and that of the field's constraint
EVERY_FIELD = "*"  # for another library's class whose children have no fixed names


class Role(enum.StrEnum):
    TANGENT = "tangent"
    STRUCTURE = "structure"
    CONSTANT = "constant"
    STATIC = "static"


class Reason(NamedTuple):
    role: Role
    why: str
    inherited: bool = False


@dataclasses.dataclass(frozen=True)
class FieldRoles:
    """The roles of the attributes of one class."""

    named: Mapping[str, Reason]
    closed_by: type | None = None  # the closed form, its own or a base's, which holds all others
    reopened: frozenset[str] = frozenset()  # but for these, which an open subclass added
    choosers: tuple[Callable[[Any], NameOrNames], ...] = ()  # each `tangent=` that is a function

    def names(self, role: Role) -> tuple[str, ...]:
        return tuple(name for name, reason in self.named.items() if reason.role is role)

    def chosen(self, obj: Any) -> tuple[str, ...]:
        """The fields that a function makes tangent in this instance."""
        if not self.choosers:
            return ()
        cls = type(obj)
        names = tuple(x for choose in self.choosers for x in as_names(cls, "tangent", choose(obj)))
        if self.closed_by is cls:
            for name, reason in self.named.items():
                if name in names and not reason.inherited:
                    refuse_two_roles(cls, **{"tangent": (name,), reason.role.value: (name,)})
        return names

    def of(self, name: str, chosen: tuple[str, ...]) -> Reason | None:
        """`None` leaves the field to the rule outside a class."""
        if reason := self.named.get(name) or self.named.get(EVERY_FIELD):
            return reason
        if self.closed_by is None or name in self.reopened:
            return None
        why = f"declared by {self.closed_by.__name__}"
        return Reason(Role.TANGENT, why) if name in chosen else Reason(Role.CONSTANT, f"not {why}")


def resolve(cls: type, specs: Mapping[type, Spec]) -> FieldRoles:
    """`specs` has the options of `cls` and of each declared base, as they were given."""
    is_closed = specs[cls].tangent is not None
    named: dict[str, Reason] = {}
    closed: list[Spec] = []
    closed_by, held = None, set[str]()
    for owner in [cls] if is_closed else cls.__mro__:
        found = {} if is_closed else dict(_markers(owner))
        found |= _keywords(owner, specs[owner]) if owner in specs else {}
        for name, reason in found.items():
            if owner is not cls:
                reason = Reason(reason.role, f"inherited from {owner.__name__}", inherited=True)
            if name not in named and name not in held:
                named[name] = reason
        if owner in specs and specs[owner].tangent is not None:
            closed.append(specs[owner])
            closed_by = closed_by or owner
            held.update(known_fields(owner) or ())
    choosers = tuple(spec.tangent for spec in closed if callable(spec.tangent))
    return FieldRoles(named, closed_by, frozenset(known_fields(cls) or ()) - held, choosers)


def hidden_by_closing(cls: type, specs: Mapping[type, Spec]) -> dict[str, Reason]:
    """The fields that the closed form of `cls` makes constant, against a marker or a base."""
    own = resolve(cls, specs)
    roles = dict(resolve(cls, {**specs, cls: Spec(None)}).named)
    base = next((base for base in cls.__mro__[1:] if base in specs), None)
    if base is not None and specs[base].tangent is None:
        as_base = resolve(base, specs)
        for name in known_fields(base) or ():
            if as_base.of(name, ()) is None:
                roles.setdefault(name, Reason(Role.TANGENT, f"inherited from {base.__name__}"))
    harmless = {Role.CONSTANT, Role.TANGENT} if own.choosers else {Role.CONSTANT}
    return {x: y for x, y in roles.items() if x not in own.named and y.role not in harmless}


def has_markers(cls: type) -> bool:
    """A base counts too: a subclass that gives a field a new default makes a new, bare field."""
    owners = filter(dataclasses.is_dataclass, cls.__mro__)
    return any(MARKER in field.metadata for owner in owners for field in dataclasses.fields(owner))


def _keywords(owner: type, spec: Spec) -> dict[str, Reason]:
    reasons: dict[str, Reason] = {}
    for role in Role:
        names = getattr(spec, role.value)
        if isinstance(names, tuple):  # `tangent` may be a function, or `None`
            reasons |= dict.fromkeys(names, Reason(role, f"declared by {owner.__name__}"))
    return reasons


def _markers(owner: type) -> Iterator[tuple[str, Reason]]:
    """The markers on the fields that this very class defines."""
    if not dataclasses.is_dataclass(owner):
        return
    bases = [base for base in owner.__mro__[1:] if dataclasses.is_dataclass(base)]
    inherited = {id(field) for base in bases for field in dataclasses.fields(base)}
    for field in dataclasses.fields(owner):
        if id(field) in inherited:
            continue
        if MARKER in field.metadata:
            yield field.name, Reason(Role(field.metadata[MARKER]), f"field of {owner.__name__}")
        elif field.metadata.get("static") or not field.metadata.get("pytree_node", True):
            yield field.name, Reason(Role.STATIC, f"static marker in {owner.__name__}")
