"""Declarations: `register`, `register_tangent_space`, `field` and `spec_of`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

from ._declare import declarations
from ._declare.attributes import is_pytree_class
from ._declare.field_roles import CONSTRAINT, MARKER, Role
from ._declare.libraries import nnx
from ._declare.specs import Instance, NameOrNames, Spec, TangentSpace, as_names
from ._declare.types import Buffer, Names, PyTree

T = TypeVar("T")


def field(
    role: Literal["tangent", "structure", "constant", "static"] = "tangent",
    *,
    constraint: object = None,
    **options: Any,
) -> Any:
    """`dataclasses.field` with a role, for a dataclass, an `equinox.Module` or a `flax.struct`.

    A class that is a pytree by itself needs no decorator to go with it.

    Args:
        role: `"tangent"`, `"structure"`, `"constant"` or `"static"`.
        constraint: where the floats in the field may move, from `jax_diffspec.constraints`.
        options: passed on to `dataclasses.field`.

    Returns:
        The field.

    Examples:
        >>> @jds.register
        ... @dataclasses.dataclass
        ... class Scale:
        ...     weight: float
        ...     gain: float = jds.field("constant", default=2.0)
        >>> print(jds.grad(lambda s: s.weight * s.gain)(Scale(1.0)).gain)
        NoTangent
    """
    if role not in list(Role):
        raise ValueError(
            f"field got the role {role!r}. Give 'tangent', 'structure', 'constant' or 'static'; "
            "a constraint goes by keyword, as in field(constraint=positive)."
        )
    if constraint is not None and role in ("structure", "static"):
        raise ValueError(
            f"field got the constraint {constraint!r} with the role {role!r}, which never moves. "
            "Drop one of the two."
        )
    metadata = dict(options.pop("metadata", None) or {})
    metadata[MARKER] = role
    if constraint is not None:
        metadata[CONSTRAINT] = constraint
    if role == "static":
        metadata["static"] = True  # JAX and Equinox read this key.
        metadata["pytree_node"] = False  # Flax reads this one.
    new_field = dataclasses.field(metadata=metadata, **options)
    if constraint is not None:
        new_field.__class__ = _ConstrainedField
    return new_field


class _ConstrainedField(dataclasses.Field[Any]):
    """A field with a constraint. It raises an error as soon as an NNX class is defined with it."""

    __slots__ = ()

    def __set_name__(self, owner: type, name: str) -> None:
        nnx.refuse_a_constraint(owner, name)
        super().__set_name__(owner, name)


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
    declaration = declarations.declaration_of(cls)
    if declaration is None:
        return None
    if declaration.inferred and not is_pytree_class(cls):
        return None  # Markers and bases have no effect on a class that JAX takes for a leaf.
    return declaration.spec


@overload
def register(
    cls: type[T],
    *,
    tangent: NameOrNames | Callable[[Instance], NameOrNames] | None = None,
    structure: NameOrNames = (),
    constant: NameOrNames = (),
    static: NameOrNames = (),
    coordinates: Callable[[Instance], Buffer] | None = None,
    replace: bool = False,
) -> type[T]: ...
@overload
def register(
    cls: None = None,
    *,
    tangent: NameOrNames | Callable[[Instance], NameOrNames] | None = None,
    structure: NameOrNames = (),
    constant: NameOrNames = (),
    static: NameOrNames = (),
    coordinates: Callable[[Instance], Buffer] | None = None,
    replace: bool = False,
) -> Callable[[type[T]], type[T]]: ...
def register(
    cls: type | None = None,
    *,
    tangent: NameOrNames | Callable[[Instance], NameOrNames] | None = None,
    structure: NameOrNames = (),
    constant: NameOrNames = (),
    static: NameOrNames = (),
    coordinates: Callable[[Instance], Buffer] | None = None,
    replace: bool = False,
) -> type | Callable[[Any], type]:
    """Declares which fields of a class carry tangents. A decorator, or a plain call.

    A class that is not yet a pytree becomes one. In the *open* form, with no `tangent=`, a field's
    role comes from the first of: a keyword; `field`; a static marker of JAX, Equinox or Flax; the
    nearest registered base; the rule outside a class, by which floats are tangent. In the *closed*
    form, only the keywords count, and every other field is constant.

    Args:
        cls: the class.
        tangent: the fields that are differentiated, or a function from an instance to their
            names that reads only static data.
        structure: the fields that say where the tangents' entries are, such as sparse indices.
            With `keep_structure=True`, a derivative shares them with its primal.
        constant: the fields that have no derivative.
        static: the fields that live in the treedef.
        coordinates: for a sparse class, a function from an instance to the integer coordinates
            of its entries, `(*batch, entries, axes)`, negative for padding. A `custom_vjp` rule
            may then return a cotangent on another pattern.
        replace: whether to overwrite a different declaration that was registered for this class.
            One that comes with the library, such as that of `BCSR`, gives way without it.

    Returns:
        The class, or with no `cls` a decorator.

    Examples:
        >>> @jds.register(constant="gain")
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
        tangent_fields: Names | Callable[[Instance], NameOrNames] | None
        if tangent is None or callable(tangent):
            tangent_fields = tangent
        else:
            tangent_fields = as_names(cls, "tangent", tangent)
        spec = Spec(
            tangent=tangent_fields,
            structure=as_names(cls, "structure", structure),
            static=as_names(cls, "static", static),
            coordinates=coordinates,
            constant=as_names(cls, "constant", constant),
        )
        if coordinates is not None:
            _require_function(cls, "coordinates", coordinates)
        declarations.declare(cls, spec, replace)
        return cls

    return declare if cls is None else declare(cls)


@overload
def register_tangent_space(
    cls: type[T],
    *,
    zero: Callable[[Instance], PyTree],
    retract: Callable[[Instance, PyTree], Instance],
    perturb: Callable[[Instance, PyTree], Instance] | None = None,
    local: Callable[[Instance, Instance], PyTree] | None = None,
    batch_shape: Callable[[Instance], Sequence[int]] | None = None,
    static: NameOrNames = (),
    replace: bool = False,
) -> type[T]: ...
@overload
def register_tangent_space(
    cls: None = None,
    *,
    zero: Callable[[Instance], PyTree],
    retract: Callable[[Instance, PyTree], Instance],
    perturb: Callable[[Instance, PyTree], Instance] | None = None,
    local: Callable[[Instance, Instance], PyTree] | None = None,
    batch_shape: Callable[[Instance], Sequence[int]] | None = None,
    static: NameOrNames = (),
    replace: bool = False,
) -> Callable[[type[T]], type[T]]: ...
def register_tangent_space(
    cls: type | None = None,
    *,
    zero: Callable[[Instance], PyTree],
    retract: Callable[[Instance, PyTree], Instance],
    perturb: Callable[[Instance, PyTree], Instance] | None = None,
    local: Callable[[Instance, Instance], PyTree] | None = None,
    batch_shape: Callable[[Instance], Sequence[int]] | None = None,
    static: NameOrNames = (),
    replace: bool = False,
) -> type | Callable[[Any], type]:
    """Declares a class whose tangent is not its buffers. A decorator, or a plain call.

    Args:
        cls: the class.
        zero: `zero(x)` is the zero tangent at `x`, any pytree of float or complex arrays.
        retract: `retract(x, t)` is `x` moved by `t`. Updates call it.
        perturb: transforms differentiate `f(perturb(x, t))` at `t = zero(x)`. It defaults to
            `retract`; give it where `retract` rounds.
        local: `local(x, y)` is the tangent that moves `x` to `y`. It is needed where the class
            is an output, or passes through a custom rule.
        batch_shape: `batch_shape(x)` is the leading axes of a batch, and `()` for one element. The
            other functions are then written for one element, and mapped over those axes.
        static: the fields that live in the treedef.
        replace: whether to overwrite a different declaration of the same class.

    Returns:
        The class, or with no `cls` a decorator.

    Examples:
        >>> @jds.register_tangent_space(
        ...     zero=lambda x: jnp.zeros(()), retract=lambda x, t: Phase(x.z * jnp.exp(1j * t))
        ... )
        ... @dataclasses.dataclass
        ... class Phase:
        ...     z: complex
        >>> print(jds.grad(lambda x: x.z.imag)(Phase(1 + 0j)))  # the slope in the angle
        1.0
    """

    def declare(cls: type) -> type:
        _require_class(cls)
        _require_function(cls, "zero", zero)
        _require_function(cls, "retract", retract)
        optional = {"perturb": perturb, "local": local, "batch_shape": batch_shape}
        for option, function in optional.items():
            if function is not None:
                _require_function(cls, option, function)
        space = TangentSpace(
            zero=zero,
            retract=retract,
            perturb=retract if perturb is None else perturb,
            local=local,
            static=as_names(cls, "static", static),
            batch_shape=batch_shape,
        )
        declarations.declare(cls, space, replace)
        return cls

    return declare if cls is None else declare(cls)


def _require_class(cls: object) -> None:
    if not isinstance(cls, type):
        raise TypeError(
            f"only a class can be registered, not {cls!r}. Pass the class, and name its fields "
            'by keyword, as in @register(tangent="data").'
        )


def _require_function(cls: type, option: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{option}= of {cls.__name__} is {value!r}. Pass a function.")
