"""What a class can declare about its autodiff."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from types import CodeType
from typing import Any

NameOrNames = str | Iterable[str]


@dataclasses.dataclass(frozen=True)
class Spec:
    """A class's declaration, as `spec_of` gives it. Its attributes are the options of `register`.

    In the open form, `tangent` is `None`, and the others include what fields and bases declare.

    Examples:
        >>> jds.spec_of(SparseMatrix).structure
        ('indices',)
    """

    tangent: tuple[str, ...] | Callable[[Any], NameOrNames] | None
    structure: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    coordinates: Callable[[Any], Any] | None = None
    constant: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class TangentSpace:
    """A declaration by `register_tangent_space`, as `spec_of` gives it, with those options.

    Examples:
        >>> class Angle: ...
        >>> _ = jds.register_tangent_space(Angle, zero=lambda x: 0.0, retract=lambda x, t: x)
        >>> jds.spec_of(Angle).zero(Angle())
        0.0
    """

    zero: Callable[[Any], Any]
    retract: Callable[[Any, Any], Any]
    perturb: Callable[[Any, Any], Any]
    local: Callable[[Any, Any], Any] | None = None
    static: tuple[str, ...] = ()
    batch_shape: Callable[[Any], Sequence[int]] | None = None


def as_names(cls: type, option: str, names: Any) -> tuple[str, ...]:
    given = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in given):
        raise TypeError(
            f"{option}= of {cls.__name__} gives {names!r}, which is not made of field names. "
            "Give one name, or a sequence of names, as strings."
        )
    return tuple(dict.fromkeys(given))


def refuse_two_roles(cls: type, **roles: tuple[str, ...]) -> None:
    seen: dict[str, str] = {}
    for role, names in roles.items():
        for name in names:
            if seen.setdefault(name, role) != role:
                raise ValueError(
                    f"{cls.__name__} declares the field {name!r} as both {seen[name]} and {role}. "
                    "A field has one role: remove it from one of the two."
                )


def reads_alike(a: Spec | TangentSpace, b: Spec | TangentSpace) -> bool:
    """Whether `b` looks like `a` run again, as in a notebook, so that it needs no `replace=True`.

    No result depends on this guess: a declaration that is accepted always takes the place of `a`.
    """
    names = [field.name for field in dataclasses.fields(a)]
    return type(a) is type(b) and all(_look(getattr(a, x)) == _look(getattr(b, x)) for x in names)


def _look(option: Any) -> Any:
    if isinstance(option, tuple):
        return set(option)
    code = getattr(option, "__code__", option)
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_look(value) for value in code.co_consts]
    return option
