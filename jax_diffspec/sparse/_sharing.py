"""Remembering that the matrices of a batch have one pattern, as the heads of an attention do.

The batch still holds a copy of the indices for each matrix. But an operation can read the pattern
that was copied, and so look at it once.
"""

from __future__ import annotations

import weakref

import jax
import jax.numpy as jnp

from ._layout import is_traced, keeping_concrete
from ._types import Shape

# What each repeated pattern was made from, by its `id`. An item goes when that pattern does.
_originals: dict[int, jax.Array] = {}


def repeated_for(indices: jax.Array, slots_shape: Shape) -> jax.Array:
    """The pattern, broadcast to a batch whose data has this shape."""
    if indices.shape[:-1] == slots_shape:
        return indices
    if not all(isinstance(size, int) for size in slots_shape):  # a symbol, under `jax.export`
        return jnp.broadcast_to(indices, (*slots_shape, 2))
    with keeping_concrete(indices):
        repeated = jnp.broadcast_to(indices, (*slots_shape, 2))
    if isinstance(indices, jax.Array):  # NumPy's, as in a restored checkpoint, could change
        _originals[id(repeated)] = original(indices)
        weakref.finalize(repeated, _originals.pop, id(repeated))
    return repeated


def original(indices: jax.Array) -> jax.Array:
    """The pattern that these indices repeat, if that is known; or else the indices themselves."""
    found = _originals.get(id(indices), indices)
    is_donated = found is not indices and not is_traced(found) and found.is_deleted()
    return indices if is_donated else found


def repeated_like(indices: jax.Array, *patterns: jax.Array) -> jax.Array:
    """A pattern that was made from the originals of these, for the batch that they make up."""
    batch_shape = jnp.broadcast_shapes(*(pattern.shape[:-2] for pattern in patterns))
    return repeated_for(indices, (*batch_shape, indices.shape[-2]))
