"""What kind of thing a leaf is."""

from __future__ import annotations

import enum
import functools
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from .no_tangent import NoTangent

_REF: Any = getattr(jax, "Ref", None) or vars(jax.experimental)["MutableArray"]
ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Kind(enum.StrEnum):
    FLOAT = "float or complex"
    INTEGER = "integer or bool"
    KEY = "PRNG key"
    FLOAT0 = "float0"
    NO_TANGENT = "no tangent"
    OTHER_JAX_TYPE = "a JAX type but no array"
    NOT_JAX_TYPE = "not an array"
    REFUSED = "not an array, and no sure constant"


class ArrayStandIn:
    """A pytree that stands for one array of floats, as a `Rows` does. It is one of our leaves."""

    def _paired(self, other: Any) -> tuple[jax.Array, jax.Array]:
        """Its entries that may not be zero, and the other's in the same places."""
        raise NotImplementedError


def is_stand_in(node: Any) -> bool:
    return isinstance(node, ArrayStandIn)


@functools.lru_cache(maxsize=256)
def is_array_type(cls: type) -> bool:
    """A quick answer for concrete arrays: `isinstance` on JAX's classes is slow."""
    return issubclass(cls, ARRAYS) and not issubclass(cls, jax.core.Tracer)


def kind_of(leaf: Any) -> Kind:
    cls: type = type(leaf)
    if is_array_type(cls) or (isinstance(leaf, jax.Array) and not is_ref(leaf)):
        return kind_of_dtype(leaf.dtype)
    if isinstance(leaf, float | complex | ArrayStandIn):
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
    return isinstance(leaf, complex) or getattr(getattr(leaf, "dtype", None), "kind", "") == "c"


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
