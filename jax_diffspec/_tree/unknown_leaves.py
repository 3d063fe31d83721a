"""Leaves that JAX does not know: what hides in them, and why some cannot pass as constants."""

from __future__ import annotations

import collections
import dataclasses
import enum
import math
import types
from collections.abc import Callable, Iterable
from typing import Any

from .._declare.attributes import stored
from .._declare.declarations import declared_base
from .._declare.leaf_kinds import ARRAYS, Kind, is_ref, kind_of

_SHARED_BY_ALL = (types.ModuleType, type, enum.Enum)
_UNTIES = (
    "A pytree is copied for each place where it stands, which unties shared weights: if one "
    "instance stands in several places, keep it in one, and pass it to the others."
)


def kind_with_refusals(leaf: Any) -> Kind:
    kind = kind_of(leaf)
    return Kind.REFUSED if kind is Kind.NOT_JAX_TYPE and refusal(leaf) else kind


def hides(obj: Any, test: Callable[[Any], bool], depth: float = math.inf) -> bool:
    """Whether an object that JAX takes for a leaf has an array inside that passes the test."""
    level, seen = [obj], set()
    while level and depth >= 0:
        inside: list[Any] = []
        for value in level:
            if isinstance(value, ARRAYS):
                if test(value):
                    return True
            elif id(value) not in seen and not isinstance(value, _SHARED_BY_ALL):
                seen.add(id(value))
                inside += _contents(value)
        level, depth = inside, depth - 1
    return False


def _contents(obj: Any) -> Iterable[Any]:
    if isinstance(obj, list | tuple | collections.deque) and obj:
        return obj
    return (obj if isinstance(obj, dict) else stored(obj)).values()


def holds_floats(obj: Any) -> bool:
    """Near the surface only: an object such as a logger leads on to the whole program."""
    return hides(obj, lambda array: kind_of(array) is Kind.FLOAT, depth=4)


def subclass_refusal(cls: type) -> str | None:
    base = declared_base(cls)
    if base is None:
        return None
    return (
        f"is a {cls.__name__}, an unregistered subclass of the registered class {base.__name__}. "
        f"Call jax_diffspec.register on {cls.__name__} too: with no options, it inherits the roles."
    )


def refusal(leaf: Any) -> str | None:
    """Why a leaf that is no array cannot pass as a constant, with the cure; else `None`."""
    name = type(leaf).__name__
    if reason := subclass_refusal(type(leaf)):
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
    if type(leaf).__module__.startswith("penzai.") and hasattr(leaf, "freeze"):
        return (
            f"holds penzai's mutable {name}, which is no pytree. Do not register it, since that "
            "would untie shared weights. Take the parameters out with pz.unbind_params(model, "
            "freeze=True), differentiate those, and call pz.bind_variables inside the function."
        )
    has_fields = dataclasses.is_dataclass(leaf) or hasattr(leaf, "__attrs_attrs__")
    if has_fields or (not callable(leaf) and holds_floats(leaf)):
        what = "dataclass" if dataclasses.is_dataclass(leaf) else "class"
        return (
            f"holds an instance of the {what} {name}, which is not a pytree, so its fields would "
            f"get no derivative. Declare it with jax_diffspec.register({name}). {_UNTIES}"
        )
    if callable(leaf) and holds_floats(leaf):
        return (
            f"is a {name}, a callable that is no pytree, so the floats in it would get no "
            f"derivative. Declare it with jax_diffspec.register({name}); or, if they are fixed, "
            f"keep it in a constant field or wrap it in a lambda. {_UNTIES}"
        )
    return None
