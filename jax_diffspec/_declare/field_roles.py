"""Working out the role of each field, from keywords, markers and base classes.

A *keyword* is an option of `register`, such as `constant="gain"`. A *marker* is in the metadata of
a dataclass field, where `field` or another library put it.

A declaration with `tangent=` is *closed*: only its keywords count, and each other field is
constant. One without is *open*: it also reads markers and bases, and a field that none of them
names has no role, so that the floats in it are differentiated as they would be in a list.
"""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .attributes import known_fields
from .specs import Instance, NameOrNames, Spec, TangentSpace, as_names, refuse_two_roles
from .types import Names

# The keys under which `field` puts a role and a constraint in the metadata of a dataclass field.
MARKER = "jax_diffspec_role"
CONSTRAINT = "jax_diffspec_constraint"
# This name stands for all the fields of another library's class whose children have no fixed names.
EVERY_FIELD = "*"


class Role(enum.StrEnum):
    """What a field is to autodiff. Each value is also a keyword of `register`."""

    TANGENT = "tangent"
    STRUCTURE = "structure"
    CONSTANT = "constant"
    STATIC = "static"


class Reason(NamedTuple):
    """A role, where it comes from in words for the user, and whether that is a base class."""

    role: Role
    why: str
    inherited: bool = False


@dataclasses.dataclass(frozen=True)
class FieldRoles:
    """The roles of the fields of one class.

    Attributes:
        named: the fields that a keyword or a marker names, in the class or in a base.
        closed_by: the class itself or its nearest base with a closed declaration, if there is one.
            It makes constant the fields that are not in `named`.
        reopened: the fields that an open subclass of `closed_by` adds, which are exempt from that.
        choosers: each `tangent=` that is a function from an instance to names.
    """

    named: Mapping[str, Reason]
    closed_by: type | None = None
    reopened: frozenset[str] = frozenset()
    choosers: tuple[Callable[[Instance], NameOrNames], ...] = ()

    def names(self, role: Role) -> Names:
        """The fields to which a keyword or a marker gives this role."""
        return tuple(name for name, reason in self.named.items() if reason.role is role)

    def chosen(self, obj: Instance) -> Names:
        """The fields that a `tangent=` function makes tangent in this instance."""
        if not self.choosers:
            return ()
        cls = type(obj)
        chosen: Names = ()
        for choose in self.choosers:
            chosen += as_names(cls, "tangent", choose(obj))
        # An open subclass may overrule the function, but the same declaration may not.
        if self.closed_by is cls:
            for name, reason in self.named.items():
                if name in chosen and not reason.inherited:
                    refuse_two_roles(cls, {Role.TANGENT: (name,), reason.role: (name,)})
        return chosen

    def of(self, name: str, chosen: Names) -> Reason | None:
        """The role of a field, or `None` if it has none. `chosen` is from the method above."""
        reason = self.named.get(name) or self.named.get(EVERY_FIELD)
        if reason is not None:
            return reason
        if self.closed_by is None or name in self.reopened:
            return None
        if name in chosen:
            return Reason(Role.TANGENT, f"declared by {self.closed_by.__name__}")
        return Reason(Role.CONSTANT, f"not declared by {self.closed_by.__name__}")


def resolve(cls: type, specs: Mapping[type, Spec]) -> FieldRoles:
    """The roles of a class, from the options that it and each declared base were given.

    The nearest class that names a field decides its role. Within a class, a keyword beats a marker.
    """
    is_closed = specs[cls].tangent is not None
    owners = (cls,) if is_closed else cls.__mro__

    named: dict[str, Reason] = {}
    closed_by = None
    closed_fields: set[str] = set()  # A closed class has decided on these, so its bases cannot.
    choosers = []
    for owner in owners:
        spec = specs.get(owner)
        reasons = {} if is_closed else _roles_from_markers(owner)
        if spec is not None:
            reasons |= _roles_from_keywords(owner, spec)

        for name, reason in reasons.items():
            if name in named or name in closed_fields:
                continue
            if owner is not cls:
                reason = Reason(reason.role, f"inherited from {owner.__name__}", inherited=True)
            named[name] = reason

        if spec is not None and spec.tangent is not None:
            if closed_by is None:
                closed_by = owner
            closed_fields.update(known_fields(owner) or ())
            if callable(spec.tangent):
                choosers.append(spec.tangent)

    reopened = frozenset(known_fields(cls) or ()) - closed_fields
    return FieldRoles(named, closed_by, reopened, tuple(choosers))


def hidden_by_closing(cls: type, specs: Mapping[type, Spec]) -> dict[str, Reason]:
    """The fields that `tangent=` makes constant in `cls`, though a marker or a base says otherwise.

    Each comes with the role that it would have had.
    """
    closed = resolve(cls, specs)
    roles_if_open = dict(resolve(cls, {**specs, cls: Spec(tangent=None)}).named)
    for name, reason in _tangent_by_default_in_base(cls, specs).items():
        roles_if_open.setdefault(name, reason)

    harmless = {Role.CONSTANT}
    if closed.choosers:
        harmless.add(Role.TANGENT)  # The function may still choose such a field.
    hidden = {}
    for name, reason in roles_if_open.items():
        if name not in closed.named and reason.role not in harmless:
            hidden[name] = reason
    return hidden


def _tangent_by_default_in_base(cls: type, specs: Mapping[type, Spec]) -> dict[str, Reason]:
    """The fields with no role in the nearest declared base, if that base is open."""
    declared_bases = [base for base in cls.__mro__[1:] if base in specs]
    if not declared_bases:
        return {}
    base = declared_bases[0]
    if specs[base].tangent is not None:
        return {}
    roles = resolve(base, specs)
    fields = known_fields(base) or ()
    reason = Reason(Role.TANGENT, f"inherited from {base.__name__}")
    return {name: reason for name in fields if roles.of(name, chosen=()) is None}


def has_markers(cls: type) -> bool:
    """Whether `field` gave a role to any field of the class or of a base.

    Bases count, because a subclass that gives a field a new default makes a new, unmarked field.
    """
    for owner in cls.__mro__:
        if not dataclasses.is_dataclass(owner):
            continue
        if any(MARKER in field.metadata for field in dataclasses.fields(owner)):
            return True
    return False


def has_static_marker(field: dataclasses.Field[Any]) -> bool:
    """JAX and Equinox mark a static field with the first key, and Flax with the second."""
    return bool(field.metadata.get("static") or not field.metadata.get("pytree_node", True))


def without_spaces(specs: Mapping[type, Spec | TangentSpace]) -> dict[type, Spec]:
    """The declarations that pass roles on to a subclass, which a tangent space does not."""
    return {cls: spec for cls, spec in specs.items() if isinstance(spec, Spec)}


def names_by_role(spec: Spec | TangentSpace) -> dict[Role, Names]:
    """The fields that the keywords of a declaration list."""
    if isinstance(spec, TangentSpace):
        return {Role.STATIC: spec.static}
    return {
        Role.TANGENT: spec.tangent if isinstance(spec.tangent, tuple) else (),
        Role.STRUCTURE: spec.structure,
        Role.CONSTANT: spec.constant,
        Role.STATIC: spec.static,
    }


def _roles_from_keywords(owner: type, spec: Spec) -> dict[str, Reason]:
    reasons = {}
    for role, names in names_by_role(spec).items():
        for name in names:
            reasons[name] = Reason(role, f"declared by {owner.__name__}")
    return reasons


def _roles_from_markers(owner: type) -> dict[str, Reason]:
    """The markers on the fields that this very class defines, and not on inherited ones."""
    if not dataclasses.is_dataclass(owner):
        return {}
    inherited_ids: set[int] = set()  # A dataclass shares the `Field` objects that it inherits.
    for base in owner.__mro__[1:]:
        if dataclasses.is_dataclass(base):
            inherited_ids.update(id(field) for field in dataclasses.fields(base))

    reasons = {}
    for field in dataclasses.fields(owner):
        if id(field) in inherited_ids:
            continue
        metadata = field.metadata
        if MARKER in metadata:
            reasons[field.name] = Reason(Role(metadata[MARKER]), f"field of {owner.__name__}")
        elif has_static_marker(field):
            reasons[field.name] = Reason(Role.STATIC, f"static marker in {owner.__name__}")
    return reasons
