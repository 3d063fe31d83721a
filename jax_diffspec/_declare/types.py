"""Names for the kinds of things that signatures take, so that an editor can show them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
"""Any tree of containers and leaves, as JAX flattens it."""

PyTreeDef: TypeAlias = Any
"""A `jax.tree_util.PyTreeDef`, whose stubs a type checker cannot read."""

AnyLeaf: TypeAlias = Any
"""What stands at the end of a path in a tree: an array, a number, a string, a function."""

Buffer: TypeAlias = Any
"""An array in a user's tree: of JAX or of NumPy, a tracer, or a Python number."""

DType: TypeAlias = jax.typing.DTypeLike
Shape: TypeAlias = tuple[int, ...]
KeyPath: TypeAlias = tuple[Any, ...]
"""JAX's keys on the way to a leaf."""

Names: TypeAlias = tuple[str, ...]
"""The names of some fields or children of one node."""

BoolTree: TypeAlias = Any
"""A prefix of a tree, with `True` or `False` at its leaves."""

Selector: TypeAlias = (
    str
    | type
    | Callable[[str, Any], object]
    | Collection[str | type | Callable[[str, Any], object]]
    | BoolTree
)
"""Chooses tangent buffers: a path pattern such as `"layers.*.weight"`, a function of a path and a
buffer, a class, a filter of Flax NNX, several of those, or a prefix tree of bools."""

Constraints: TypeAlias = Mapping[str, Any]
"""From path patterns to members of `jax_diffspec.constraints`, or to `None`, which lifts one."""
