"""Arrays inside `shard_map`, whose types say over which mesh axes their values vary.

JAX sums the derivative by an array over each axis along which that array does not vary. So all that
this package makes for a buffer, such as its zero tangent, must vary as the buffer does.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import dtype_of, is_array, is_tracer, shape_and_dtype, shape_of
from .._declare.types import AnyLeaf, Buffer


class _VaryingShape(jax.ShapeDtypeStruct):
    """A shape and a dtype, with the axes over which the array varied."""

    axes: frozenset[Hashable]


def varying_like(array: Buffer, *likes: AnyLeaf) -> Buffer:
    """The array, made to vary over every axis over which one of the `likes` does."""
    wanted: set[Hashable] = set()
    for like in likes:
        wanted |= axes_of(like)
    missing = wanted and tuple(sorted(wanted - axes_of(array), key=str))
    if not missing:
        return array
    pcast = getattr(jax.lax, "pcast", None)
    if pcast is None:  # older releases of JAX have `pvary` in its place
        return vars(jax.lax)["pvary"](jnp.asarray(array), missing)
    return pcast(jnp.asarray(array), missing, to="varying")


def zeros_like(like: Buffer) -> Buffer:
    """Zeros for a buffer, or for what `without_value` left of one."""
    if isinstance(like, jax.ShapeDtypeStruct):
        return varying_like(jnp.zeros(like.shape, like.dtype), like)
    return varying_like(jnp.zeros_like(like), like)  # in JAX 0.6.2, these do not vary by themselves


def without_value(leaf: AnyLeaf) -> Any:
    """As `shape_and_dtype`, but `varying_like` can still tell how the array varied."""
    axes = axes_of(leaf)
    if not axes or not is_array(leaf):
        return shape_and_dtype(leaf)
    shape = _VaryingShape(shape_of(leaf), dtype_of(leaf))  # type: ignore[no-untyped-call]
    object.__setattr__(shape, "axes", axes)
    return shape


def axes_of(leaf: AnyLeaf) -> frozenset[Hashable]:
    """The mesh axes over which it varies."""
    if not is_tracer(leaf):
        return leaf.axes if type(leaf) is _VaryingShape else frozenset()
    array_type = jax.typeof(leaf)
    if hasattr(array_type, "manual_axis_type"):
        return frozenset(array_type.manual_axis_type.varying)
    return frozenset(getattr(array_type, "vma", ()))  # its name in older releases of JAX
