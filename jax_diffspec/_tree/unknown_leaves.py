"""Leaves that JAX does not know: what hides in them, and why some cannot pass as constants."""

from __future__ import annotations

import collections
import dataclasses
import enum
import logging
import types
from collections.abc import Callable, Iterable

from .._declare import frameworks
from .._declare.attributes import stored
from .._declare.declarations import declared_base
from .._declare.leaf_kinds import ARRAYS, Kind, is_ref, kind_of
from .._declare.types import AnyLeaf, Buffer

# What these hold belongs to the whole program, and not to the object that refers to them.
_SHARED_BY_ALL = (types.ModuleType, type, enum.Enum, logging.Logger)
_NUMBERS = (*ARRAYS, float, complex)
_WARNING_OF_UNTIED_WEIGHTS = (
    "A pytree is copied for each place where it stands, which unties shared weights: if one "
    "instance stands in several places, keep it in one, and pass it to the others."
)


def kind_with_refusals(leaf: AnyLeaf) -> Kind:
    """As `kind_of`, but `Kind.REFUSED` for an object that cannot pass as a constant."""
    kind = kind_of(leaf)
    if kind is Kind.NOT_JAX_TYPE and refusal(leaf):
        return Kind.REFUSED
    return kind


def hides(obj: object, test: Callable[[Buffer], bool]) -> bool:
    """Whether an object that JAX takes for a leaf holds an array or float that passes the test.

    It follows items and attributes, to any depth.
    """
    pending = [obj]
    seen: set[int] = set()
    while pending:
        value = pending.pop()
        if isinstance(value, _NUMBERS):
            if test(value):
                return True
        elif id(value) not in seen and not isinstance(value, _SHARED_BY_ALL):
            seen.add(id(value))
            pending += _contents(value)
    return False


def _contents(obj: object) -> Iterable[object]:
    if isinstance(obj, list | tuple | collections.deque) and obj:
        return obj
    if isinstance(obj, dict):
        return obj.values()
    return stored(obj).values()


def _is_float(value: AnyLeaf) -> bool:
    return kind_of(value) is Kind.FLOAT


def _holds_float_arrays(obj: object) -> bool:
    return hides(obj, lambda value: isinstance(value, ARRAYS) and _is_float(value))


def subclass_refusal(cls: type) -> str | None:
    """The cause and the cure, if an unregistered class has a registered base; else `None`."""
    base = declared_base(cls)
    if base is None:
        return None
    return (
        f"is a {cls.__name__}, an unregistered subclass of the registered class {base.__name__}. "
        f"Call jax_diffspec.register on {cls.__name__} too: with no options, it inherits the roles."
    )


def refusal(leaf: AnyLeaf) -> str | None:
    """Why a leaf that is no array cannot pass as a constant, with the cure; else `None`."""
    name = type(leaf).__name__
    reason = subclass_refusal(type(leaf))
    if reason:
        return reason
    if is_ref(leaf):
        return (
            "holds a jax.Ref, whose gradient must go to another Ref. Pass its value, ref[...], "
            "or keep the Ref in a constant field or an argument that is not differentiated."
        )
    if type(leaf).__module__.startswith("scipy.sparse") and hasattr(leaf, "tocoo"):
        return (
            f"holds a SciPy sparse matrix ({name}), which JAX cannot differentiate. Convert it "
            "with jax_diffspec.sparse.SparseMatrix.from_scipy."
        )
    if isinstance(leaf, (type, *ARRAYS)):
        return None
    if kind_of(leaf) is Kind.OTHER_JAX_TYPE or hasattr(leaf, "__array__"):
        return (
            f"holds a {name}, which is not a JAX or NumPy array. Convert it with jnp.asarray, or "
            "keep it in a constant field or an argument that is not differentiated."
        )
    if frameworks.traits_of(type(leaf)).is_mutable_module and frameworks.paths_of_parameters(leaf):
        return f"is a {name}, {frameworks.NO_PYTREE}"
    if type(leaf).__module__.startswith("penzai.") and hasattr(leaf, "freeze"):
        return (
            f"holds penzai's mutable {name}, which is no pytree. Do not register it, since that "
            "would untie shared weights. Take the parameters out with pz.unbind_params(model, "
            "freeze=True), differentiate those, and call pz.bind_variables inside the function."
        )
    return _refusal_of_hidden_fields(leaf)


def _refusal_of_hidden_fields(leaf: AnyLeaf) -> str | None:
    """The cause and the cure, if an object looks like a model that was never made a pytree."""
    name = type(leaf).__name__
    has_fields = dataclasses.is_dataclass(leaf) or hasattr(leaf, "__attrs_attrs__")
    is_a_record_of_floats = has_fields and hides(leaf, _is_float)
    if is_a_record_of_floats or (not callable(leaf) and _holds_float_arrays(leaf)):
        what = "dataclass" if dataclasses.is_dataclass(leaf) else "class"
        return (
            f"holds an instance of the {what} {name}, which is not a pytree, so its fields would "
            f"get no derivative. Declare it with jax_diffspec.register({name}). "
            f"{_WARNING_OF_UNTIED_WEIGHTS}"
        )
    if callable(leaf) and _holds_float_arrays(leaf):
        return (
            f"is a {name}, a callable that is no pytree, so the floats in it would get no "
            f"derivative. Declare it with jax_diffspec.register({name}); or, if they are fixed, "
            f"keep it in a constant field or wrap it in a lambda. {_WARNING_OF_UNTIED_WEIGHTS}"
        )
    return None
