"""What a class can declare about its autodiff."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

Names = str | Iterable[str]


@dataclasses.dataclass(frozen=True)
class Spec:
    """A class's declaration, as `spec_of` gives it. Its attributes are the options of `register`.

    Examples:
        >>> jds.spec_of(SparseMatrix).structure
        ('indices',)
    """

    tangent: tuple[str, ...] | Callable[[Any], Names]
    structure: tuple[str, ...] = ()
    static: tuple[str, ...] = ()
    coordinates: Callable[[Any], Any] | None = None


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


def tangent_names(spec: Spec | TangentSpace, obj: Any) -> tuple[str, ...]:
    """The tangent fields of this instance, frozen ones included."""
    if not isinstance(spec, Spec):
        return ()
    if not callable(spec.tangent):
        return spec.tangent
    names = as_names(type(obj), "tangent", spec.tangent(obj))
    refuse_two_roles(type(obj), tangent=names, structure=spec.structure, static=spec.static)
    return names


def same_declaration(a: Spec | TangentSpace, b: Spec | TangentSpace) -> bool:
    return type(a) is type(b) and all(map(_same_option, vars(a).values(), vars(b).values()))


def _same_option(a: Any, b: Any) -> bool:
    if isinstance(a, tuple) and isinstance(b, tuple):
        return set(a) == set(b)
    if hasattr(a, "__code__") and hasattr(b, "__code__"):
        # Re-running a notebook cell makes a new function from the same text.
        (code_a, held_a), (code_b, held_b) = _recipe(a), _recipe(b)
        return code_a == code_b and [*map(id, held_a)] == [*map(id, held_b)]
    return bool(a == b)


def _recipe(function: Any) -> tuple[Any, list[Any]]:
    held = [cell.cell_contents for cell in function.__closure__ or ()]
    held += [*(function.__defaults__ or ()), getattr(function, "__self__", None)]
    return _code_text(function.__code__), held


def _code_text(code: Any) -> Any:
    if not hasattr(code, "co_code"):
        return code
    return code.co_code, code.co_names, tuple(map(_code_text, code.co_consts))
