"""Declarations: `register`, `register_tangent_space` and `spec_of`."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

import jax

from ._classes import errors
from ._classes.attributes import declared_fields, is_namedtuple, slot_names
from ._classes.flatten import Flattener
from ._classes.specs import Names, Spec, TangentSpace, as_names, refuse_two_roles, same_declaration
from ._integrations import jax_sparse

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Declaration:
    """What is known of one class. A new registration makes a new one, so caches can key on it."""

    spec: Spec | TangentSpace
    flattener: Flattener | None = None  # `None` if the class brought its own flatten


_registered: dict[type, Declaration] = {}
_lock = threading.RLock()


def declaration_of(cls: type) -> Declaration | None:
    return _registered.get(cls) or _builtin_declaration(cls)


@functools.lru_cache(maxsize=1024)
def _builtin_declaration(cls: type) -> Declaration | None:
    spec = jax_sparse.builtin_spec(cls)
    return Declaration(spec) if spec else None


def declared_base(cls: type) -> type | None:
    """The nearest base class that has a declaration."""
    return next((base for base in cls.__mro__[1:-1] if declaration_of(base)), None)


def spec_of(cls: type) -> Spec | TangentSpace | None:
    """Looks up a class's declaration.

    Args:
        cls: the class.

    Returns:
        Its `Spec` or `TangentSpace`, or `None` if it has no declaration.

    Examples:
        >>> from jax.experimental.sparse import BCOO
        >>> jds.spec_of(BCOO).tangent
        ('data',)
    """
    if not isinstance(cls, type):
        raise TypeError(f"spec_of takes a class, not a {type(cls).__name__}. Pass type(obj).")
    declaration = declaration_of(cls)
    return declaration.spec if declaration else None


@overload
def register(
    cls: type[T],
    *,
    tangent: Names | Callable[[Any], Names],
    structure: Names = (),
    static: Names = (),
    coordinates: Callable[[Any], Any] | None = None,
    replace: bool = False,
) -> type[T]: ...
@overload
def register(
    cls: None = None,
    *,
    tangent: Names | Callable[[Any], Names],
    structure: Names = (),
    static: Names = (),
    coordinates: Callable[[Any], Any] | None = None,
    replace: bool = False,
) -> Callable[[type[T]], type[T]]: ...
def register(
    cls: type | None = None,
    *,
    tangent: Names | Callable[[Any], Names],
    structure: Names = (),
    static: Names = (),
    coordinates: Callable[[Any], Any] | None = None,
    replace: bool = False,
) -> Any:
    """Declares which fields of a class carry tangents. A decorator, or a plain call.

    A class that is not yet a pytree becomes one. A field that no option names is constant.

    Args:
        cls: the class.
        tangent: the fields that are differentiated, or a function from an instance to their
            names that reads only static data.
        structure: the fields that a derivative shares with its primal, such as sparse indices.
        static: the fields that live in the treedef.
        coordinates: for a sparse class, a function from an instance to the integer coordinates
            of its entries, `(*batch, entries, axes)`, negative for padding. A `custom_vjp` rule
            may then return a cotangent on another pattern.
        replace: whether to overwrite a different declaration of the same class.

    Returns:
        The class, or with no `cls` a decorator.

    Examples:
        >>> @jds.register(tangent="weight")
        ... @dataclasses.dataclass
        ... class Scale:
        ...     weight: float
        ...     gain: float
        >>> g = jds.grad(lambda s: s.weight * s.gain)(Scale(1.0, 2.0))
        >>> print(g.weight, g.gain)
        2.0 NoTangent
    """

    def declare(cls: type) -> type:
        _require_class(cls)
        spec = Spec(
            tangent if callable(tangent) else as_names(cls, "tangent", tangent),
            as_names(cls, "structure", structure),
            as_names(cls, "static", static),
            coordinates,
        )
        if coordinates is not None:
            _require_functions(cls, coordinates=coordinates)
        known = () if callable(spec.tangent) else spec.tangent
        return _declare(cls, spec, replace, tangent=known, structure=spec.structure)

    return declare if cls is None else declare(cls)


@overload
def register_tangent_space(
    cls: type[T],
    *,
    zero: Callable[[Any], Any],
    retract: Callable[[Any, Any], Any],
    perturb: Callable[[Any, Any], Any] | None = None,
    local: Callable[[Any, Any], Any] | None = None,
    static: Names = (),
    replace: bool = False,
) -> type[T]: ...
@overload
def register_tangent_space(
    cls: None = None,
    *,
    zero: Callable[[Any], Any],
    retract: Callable[[Any, Any], Any],
    perturb: Callable[[Any, Any], Any] | None = None,
    local: Callable[[Any, Any], Any] | None = None,
    static: Names = (),
    replace: bool = False,
) -> Callable[[type[T]], type[T]]: ...
def register_tangent_space(
    cls: type | None = None,
    *,
    zero: Callable[[Any], Any],
    retract: Callable[[Any, Any], Any],
    perturb: Callable[[Any, Any], Any] | None = None,
    local: Callable[[Any, Any], Any] | None = None,
    static: Names = (),
    replace: bool = False,
) -> Any:
    """Declares a class whose tangent is not its buffers. A decorator, or a plain call.

    Args:
        cls: the class.
        zero: `zero(x)` is the zero tangent at `x`, any pytree of float or complex arrays.
        retract: `retract(x, t)` is `x` moved by `t`. Updates call it.
        perturb: transforms differentiate `f(perturb(x, t))` at `t = zero(x)`. It defaults to
            `retract`; give it where `retract` rounds.
        local: `local(x, y)` is the tangent that moves `x` to `y`. It is needed where the class
            is an output, or passes through a custom rule.
        static: the fields that live in the treedef.
        replace: whether to overwrite a different declaration of the same class.

    Returns:
        The class, or with no `cls` a decorator.

    Examples:
        >>> @jds.register_tangent_space(
        ...     zero=lambda x: jnp.zeros(()), retract=lambda x, t: Positive(x.value * jnp.exp(t))
        ... )
        ... @dataclasses.dataclass
        ... class Positive:
        ...     value: float
        >>> print(jds.grad(lambda x: x.value)(Positive(3.0)))  # the slope in the logarithm
        3.0
    """

    def declare(cls: type) -> type:
        _require_class(cls)
        move = retract if perturb is None else perturb
        _require_functions(cls, zero=zero, retract=retract, perturb=move)
        if local is not None:
            _require_functions(cls, local=local)
        space = TangentSpace(zero, retract, move, local, as_names(cls, "static", static))
        return _declare(cls, space, replace)

    return declare if cls is None else declare(cls)


def _require_class(cls: Any) -> None:
    if not isinstance(cls, type):
        raise TypeError(
            f"only a class can be registered, not {cls!r}. Pass the class, and name its fields "
            'by keyword, as in @register(tangent="data").'
        )


def _require_functions(cls: type, **options: Any) -> None:
    for option, value in options.items():
        if not callable(value):
            raise TypeError(f"{option}= of {cls.__name__} is {value!r}. Pass a function.")


def _declare(cls: type, spec: Spec | TangentSpace, replace: bool, **roles: tuple[str, ...]) -> type:
    _check_fields(cls, **roles, static=spec.static)
    structure = roles.get("structure", ())
    with _lock:
        earlier = spec_of(cls)
        changed = earlier is not None and not same_declaration(earlier, spec)
        if changed and not replace:
            if earlier is jax_sparse.builtin_spec(cls) and _adds_nothing(spec, earlier):
                return cls
            raise ValueError(
                f"{cls.__name__} is already registered, as {earlier}. Pass replace=True to "
                "overwrite that declaration."
            )
        flattener = _registered[cls].flattener if cls in _registered else None
        if flattener:
            flattener.declare(structure, spec.static)
        elif earlier is None and not is_namedtuple(cls):
            flattener = Flattener(cls, structure, spec.static)
            flattener = flattener if flattener.register() else None
        _registered[cls] = Declaration(spec, flattener)
    if changed:
        jax.clear_caches()  # roles are not in the treedef, so `jit` would keep using the old ones
    return cls


def _adds_nothing(spec: Spec | TangentSpace, builtin: Any) -> bool:
    return isinstance(spec, Spec) and same_declaration(
        Spec(spec.tangent, spec.structure), Spec(builtin.tangent, builtin.structure)
    )


def _check_fields(cls: type, **roles: tuple[str, ...]) -> None:
    """Checks what the class alone can tell; the rest is checked on each instance."""
    refuse_two_roles(cls, **roles)
    if is_namedtuple(cls):
        if roles["static"]:
            raise errors.static_is_a_child(cls, roles["static"][0])
    elif issubclass(cls, dict | list | tuple | set | str | int | float):
        raise TypeError(
            f"{cls.__name__} is a built-in container or scalar, whose contents are not fields. "
            "Register a class that holds it in a field."
        )
    known = declared_fields(cls)
    if known is None and not cls.__dictoffset__:
        known = slot_names(cls)
    for name in itertools.chain(*roles.values()):
        if known is not None and name not in known:
            raise errors.unknown_field(cls, name, known)
