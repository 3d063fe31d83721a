"""What kind of thing a leaf is, and why some cannot be differentiated."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from .._classes.attributes import stored
from .._classes.no_tangent import NoTangent
from .declarations import declared_base

_REF: Any = getattr(jax, "Ref", None) or vars(jax.experimental)["MutableArray"]
_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)
_SHARED_BY_ALL = (types.ModuleType, type, enum.Enum)


class Kind(enum.StrEnum):
    FLOAT = "float or complex"
    INTEGER = "integer or bool"
    KEY = "PRNG key"
    FLOAT0 = "float0"
    NO_TANGENT = "no tangent"
    OTHER_JAX_TYPE = "a JAX type but no array"
    NOT_JAX_TYPE = "not an array"
    CALLABLE_WITH_FLOATS = "a callable, with floats in it"
    REFUSED = "not an array, but in a tangent's place"


@functools.lru_cache(maxsize=256)
def is_array_type(cls: type) -> bool:
    """A quick answer for concrete arrays: `isinstance` on JAX's classes is slow."""
    return issubclass(cls, _ARRAYS) and not issubclass(cls, jax.core.Tracer)


def kind_of(leaf: Any) -> Kind:
    cls: type = type(leaf)
    if is_array_type(cls) or (isinstance(leaf, jax.Array) and not is_ref(leaf)):
        return kind_of_dtype(leaf.dtype)
    if isinstance(leaf, float | complex):
        return Kind.FLOAT
    if isinstance(leaf, int):
        return Kind.INTEGER
    if leaf is NoTangent:
        return Kind.NO_TANGENT
    try:
        aval = jax.typeof(leaf)
    except (TypeError, ValueError):
        return Kind.NOT_JAX_TYPE
    # Some releases of JAX hand NumPy arguments on in a wrapper of their own.
    is_array = hasattr(leaf, "__array__") and not is_ref(leaf)
    return kind_of_dtype(aval.dtype) if is_array else Kind.OTHER_JAX_TYPE


@functools.lru_cache(maxsize=256)
def kind_of_dtype(dtype: Any) -> Kind:
    if jnp.issubdtype(dtype, jnp.inexact):
        return Kind.FLOAT
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return Kind.KEY
    if dtype == jax.float0:
        return Kind.FLOAT0
    if dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer):
        return Kind.INTEGER
    return Kind.NOT_JAX_TYPE


def kind_of_object(leaf: Any) -> Kind:
    """The kind of a leaf that JAX does not know, where it stands in a tangent's place."""
    if refusal(leaf):
        return Kind.REFUSED
    return Kind.CALLABLE_WITH_FLOATS if callable(leaf) and holds_floats(leaf) else Kind.NOT_JAX_TYPE


def is_ref(leaf: Any) -> bool:
    if is_tracer(leaf) and not hasattr(jax, "Ref"):
        return hasattr(leaf.aval, "inner_aval")
    return isinstance(leaf, _REF)


def is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def is_array(leaf: Any) -> bool:
    """Whether the leaf is an array or a scalar, of JAX, NumPy or Python."""
    return kind_of(leaf) in (Kind.FLOAT, Kind.INTEGER, Kind.KEY, Kind.FLOAT0)


def is_complex(leaf: Any) -> bool:
    return is_array(leaf) and jnp.issubdtype(dtype_of(leaf), jnp.complexfloating)


def is_placeholder(slot: Any) -> bool:
    """Whether a slot of a derivative says "nothing here", in our way or in JAX's."""
    return slot is None or slot is NoTangent or getattr(slot, "dtype", None) == jax.float0


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def dtype_of(leaf: Any) -> np.dtype[Any]:
    """The dtype that the leaf has inside JAX."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    canonical: Any = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return canonical  # type: ignore[no-any-return]


def shape_and_dtype(leaf: Any) -> Any:
    """An array without its values; `None` for any other leaf."""
    return jax.ShapeDtypeStruct(shape_of(leaf), dtype_of(leaf)) if is_array(leaf) else None


def common_dtype(buffers: list[Any]) -> np.dtype[Any]:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*{dtype_of(buffer) for buffer in buffers}, float)


def same_values(a: Any, b: Any) -> bool | None:
    """Whether two buffers hold the same values; `None` where only running the program tells."""
    if a is b:
        return True
    if not (is_array(a) and is_array(b)):
        return not is_array(a) and not is_array(b) and bool(np.array_equal(a, b))
    if shape_of(a) != shape_of(b) or (kind_of(a) is Kind.KEY) != (kind_of(b) is Kind.KEY):
        return False
    if is_tracer(a) or is_tracer(b):
        return None
    if kind_of(a) is not Kind.KEY and all(getattr(x, "is_fully_addressable", 1) for x in (a, b)):
        return bool(np.array_equal(a, b, equal_nan=True))
    with jax.ensure_compile_time_eval():
        return bool(jnp.all(a == b))


def hides(obj: Any, test: Callable[[Any], bool], depth: float = math.inf) -> bool:
    """Whether an object that JAX takes for a leaf has an array inside that passes the test."""
    level, seen = [obj], set()
    while level and depth >= 0:
        inside: list[Any] = []
        for value in level:
            if isinstance(value, _ARRAYS):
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
    if isinstance(leaf, (type, *_ARRAYS)):
        return None
    if kind_of(leaf) is Kind.OTHER_JAX_TYPE or hasattr(leaf, "__array__"):
        return (
            f"holds a {name}, which is not a JAX or NumPy array. Convert it with jnp.asarray, or "
            "keep it in a constant field or an argument that is not differentiated."
        )
    has_fields = dataclasses.is_dataclass(leaf) or hasattr(leaf, "__attrs_attrs__")
    if has_fields or (not callable(leaf) and holds_floats(leaf)):
        what = "dataclass" if dataclasses.is_dataclass(leaf) else "class"
        return (
            f"holds an instance of the {what} {name}, which is not a pytree, so its fields would "
            f"get no derivative. Declare it with jax_diffspec.register({name})."
        )
    return None
