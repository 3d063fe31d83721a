"""What kind of thing a leaf is, and its shape and dtype, for arrays and Python numbers alike."""

from __future__ import annotations

import enum
import functools
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np

from .no_tangent import NoTangent
from .types import AnyLeaf, Buffer, DType, Shape

# The class of mutable arrays. Older releases of JAX call it `MutableArray`.
_REF: type = getattr(jax, "Ref", None) or vars(jax.experimental)["MutableArray"]
ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Kind(enum.StrEnum):
    """What a leaf is, as far as differentiation cares. Each value is its wording in messages."""

    FLOAT = "float or complex"
    INTEGER = "integer or bool"
    KEY = "PRNG key"
    FLOAT0 = "float0"
    NO_TANGENT = "no tangent"
    OTHER_JAX_TYPE = "a JAX type but no array"
    NOT_JAX_TYPE = "not an array"
    # `kind_of` never gives this one. It is for a `NOT_JAX_TYPE` that is not safe to hold constant,
    # such as an object with float arrays hidden inside.
    REFUSED = "not an array, and no sure constant"


class ArrayStandIn:
    """A pytree that stands for one array of floats, as a `Rows` does.

    This library treats it as a single leaf.
    """

    def paired_with(self, other: Any) -> tuple[jax.Array, jax.Array]:
        """The entries of this array that may not be zero, and those of `other` in their places."""
        raise NotImplementedError


def is_stand_in(node: object) -> bool:
    return isinstance(node, ArrayStandIn)


@functools.lru_cache(maxsize=256)
def is_array_type(cls: type) -> bool:
    """Whether it is a class of concrete arrays. It is cached, as `isinstance` is slow on JAX's."""
    return issubclass(cls, ARRAYS) and not issubclass(cls, jax.core.Tracer)


def kind_of(leaf: AnyLeaf) -> Kind:
    cls: type = type(leaf)
    if is_array_type(cls):
        return kind_of_dtype(leaf.dtype)
    if isinstance(leaf, jax.Array) and not is_ref(leaf):  # It is the tracer of an array.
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
    if hasattr(leaf, "__array__") and not is_ref(leaf):
        return kind_of_dtype(aval.dtype)
    return Kind.OTHER_JAX_TYPE


@functools.lru_cache(maxsize=256)
def kind_of_dtype(dtype: DType) -> Kind:
    if jnp.issubdtype(dtype, jnp.inexact):
        return Kind.FLOAT
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return Kind.KEY
    if dtype == jax.float0:
        return Kind.FLOAT0
    if dtype == np.bool_ or jnp.issubdtype(dtype, jnp.integer):
        return Kind.INTEGER
    return Kind.NOT_JAX_TYPE


def is_ref(leaf: AnyLeaf) -> bool:
    """Whether the leaf is one of JAX's mutable arrays, traced or not."""
    if is_tracer(leaf) and not hasattr(jax, "Ref"):
        # In a release without `jax.Ref`, only its abstract value shows that a tracer is mutable.
        return hasattr(leaf.aval, "inner_aval")
    return isinstance(leaf, _REF)


def is_tracer(leaf: AnyLeaf) -> bool:
    return isinstance(leaf, jax.core.Tracer)


def is_array(leaf: AnyLeaf) -> bool:
    """Whether the leaf is an array or a scalar, of JAX, NumPy or Python."""
    return kind_of(leaf) in (Kind.FLOAT, Kind.INTEGER, Kind.KEY, Kind.FLOAT0)


def is_complex(leaf: AnyLeaf) -> bool:
    if isinstance(leaf, complex):
        return True
    dtype = getattr(leaf, "dtype", None)
    return getattr(dtype, "kind", "") == "c"


def is_placeholder(slot: AnyLeaf) -> bool:
    """Whether a leaf of a derivative stands for no derivative: `None`, `NoTangent` or `float0`."""
    return slot is None or slot is NoTangent or getattr(slot, "dtype", None) == jax.float0


def shape_of(leaf: AnyLeaf) -> Shape:
    return tuple(getattr(leaf, "shape", ()))


def dtype_of(leaf: Buffer) -> np.dtype[Any]:
    """The dtype that the leaf has inside JAX, where 64 bits become 32 unless x64 is enabled."""
    dtype = leaf.dtype if hasattr(leaf, "dtype") else jnp.result_type(leaf)
    canonical: Any = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    return canonical  # type: ignore[no-any-return]


def shape_and_dtype(leaf: AnyLeaf) -> Any:
    """The `jax.ShapeDtypeStruct` of an array, or `None` for any other leaf."""
    if not is_array(leaf):
        return None
    return jax.ShapeDtypeStruct(shape_of(leaf), dtype_of(leaf))


def common_dtype(buffers: list[Buffer]) -> np.dtype[Any]:
    """The float or complex dtype that all the buffers promote to, even under strict promotion."""
    dtypes = {dtype_of(buffer) for buffer in buffers}
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes, float)


def same_values(a: AnyLeaf, b: AnyLeaf) -> bool | None:
    """Whether two leaves hold the same values, or `None` if that depends on a tracer."""
    if a is b:
        return True
    if is_array(a) != is_array(b):
        return False
    if not is_array(a):
        return bool(np.array_equal(a, b))

    if shape_of(a) != shape_of(b):
        return False
    a_is_key = kind_of(a) is Kind.KEY
    b_is_key = kind_of(b) is Kind.KEY
    if a_is_key != b_is_key:
        return False
    if is_tracer(a) or is_tracer(b):
        return None

    # NumPy can read neither a PRNG key nor an array that is spread over several processes.
    if not a_is_key and _is_on_this_host(a) and _is_on_this_host(b):
        return bool(np.array_equal(a, b, equal_nan=True))
    with jax.ensure_compile_time_eval():
        return bool(jnp.all(a == b))


def _is_on_this_host(buffer: Buffer) -> bool:
    return getattr(buffer, "is_fully_addressable", True)
