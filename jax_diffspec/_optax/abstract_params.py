"""Parameters that are only shapes, as `jax.eval_shape` gives. An optimizer's `init` takes them."""

from __future__ import annotations

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import AnyLeaf, Buffer, Constraints
from .._free.coordinates import Coordinates
from .._tree.parts import Parts


def coordinates_at(parts: Parts, constraints: Constraints | Literal[False] | None) -> Coordinates:
    """As `Coordinates.at`, which reads some values. Zeros stand in for those that are missing."""
    if not any(map(_is_a_shape, parts.buffers)):
        return Coordinates.at(parts, constraints)
    found = Coordinates.at(parts.with_buffers(map(_with_values, parts.buffers)), constraints)
    return Coordinates(found.parts.with_leaves(parts.leaves), found.constrained, found.ties)


def start_of(coordinates: Coordinates) -> list[Buffer]:
    """The coordinates of each buffer as an array, or just their shape if values are missing."""
    has_values = not any(map(_is_a_shape, coordinates.parts.buffers))
    starts = coordinates.start() if has_values else coordinates.free_shapes
    return [start if _is_a_shape(start) else jnp.asarray(start) for start in starts]


def copy_of(leaf: Buffer) -> Buffer:
    return leaf if _is_a_shape(leaf) else jnp.copy(leaf)


def _is_a_shape(leaf: AnyLeaf) -> bool:
    return type(leaf) is jax.ShapeDtypeStruct


def _with_values(buffer: Buffer) -> Buffer:
    if not _is_a_shape(buffer):
        return buffer
    return np.broadcast_to(np.zeros((), buffer.dtype), buffer.shape)  # this takes no memory
