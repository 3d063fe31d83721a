"""The two kinds of declaration, `Spec` and `TangentSpace`, and checks of the names in them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .types import Buffer, Names, PyTree

NameOrNames: TypeAlias = str | Iterable[str]

Instance: TypeAlias = Any
"""An instance of the class that is being declared."""


@dataclasses.dataclass(frozen=True)
class Spec:
    """A class's declaration, as `spec_of` gives it. Its attributes are the options of `register`.

    In the open form, `tangent` is `None`, and the others include what fields and bases declare.

    Examples:
        >>> jds.spec_of(SparseMatrix).structure
        ('indices',)
    """

    tangent: Names | Callable[[Instance], NameOrNames] | None
    structure: Names = ()
    static: Names = ()
    coordinates: Callable[[Instance], Buffer] | None = None
    constant: Names = ()


@dataclasses.dataclass(frozen=True)
class TangentSpace:
    """A declaration by `register_tangent_space`, as `spec_of` gives it, with those options.

    Examples:
        >>> class Angle: ...
        >>> _ = jds.register_tangent_space(Angle, zero=lambda x: 0.0, retract=lambda x, t: x)
        >>> jds.spec_of(Angle).zero(Angle())
        0.0
    """

    zero: Callable[[Instance], PyTree]
    retract: Callable[[Instance, PyTree], Instance]
    perturb: Callable[[Instance, PyTree], Instance]
    local: Callable[[Instance, Instance], PyTree] | None = None
    static: Names = ()
    batch_shape: Callable[[Instance], Sequence[int]] | None = None


def as_names(cls: type, option: str, names: NameOrNames) -> Names:
    """What the user gave for an option, one name or several, as a tuple without repeats."""
    if isinstance(names, Iterable) and not isinstance(names, str):
        listed = tuple(names)
    else:
        listed = (names,)
    if not all(isinstance(name, str) for name in listed):
        raise TypeError(
            f"{option}= of {cls.__name__} gives {names!r}, which is not made of field names. "
            "Give one name, or a sequence of names, as strings."
        )
    return tuple(dict.fromkeys(listed))


def refuse_two_roles(cls: type, names_by_role: Mapping[Any, Names]) -> None:
    """Raises an error if a field is listed under more than one role."""
    role_by_name: dict[str, str] = {}
    for role, names in names_by_role.items():
        for name in names:
            first_role = role_by_name.setdefault(name, role)
            if first_role != role:
                raise ValueError(
                    f"{cls.__name__} declares the field {name!r} as both {first_role} and {role}. "
                    "A field has one role: remove it from one of the two."
                )
