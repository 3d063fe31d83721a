"""Adding up many entries without losing precision, in a result and in a derivative.

XLA's scatter adds one number at a time, so its error grows with their count: 1% at a million in
single precision. Here, long sums are dealt out over partial sums, which XLA then adds as a tree.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp

_RUN = 128  # how many numbers a partial sum takes, on average


def accumulator(dtype: Any) -> Any:
    """Single precision in place of half, in which a long sum stalls and SciPy cannot work."""
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def at(
    values: jax.Array, places: tuple[jax.Array, ...], shape: tuple[int, ...], start: Any = 0
) -> jax.Array:
    """An array of `shape`, with each value added at its place. A place past the end is dropped."""
    if 0 in shape:  # JAX cannot transpose a scatter into an empty array
        return jnp.zeros(shape, values.dtype)
    work = jnp.int32 if values.dtype == jnp.bool_ else accumulator(values.dtype)
    count, lane = _lanes(values.shape[0], math.prod(shape))
    total = jnp.broadcast_to(jnp.asarray(start, work), shape)
    if count == 1:
        return total.at[places].add(values.astype(work), mode="drop").astype(values.dtype)
    partial = jnp.zeros((count, *shape), work).at[lane, *places]
    return (total + partial.add(values.astype(work), mode="drop").sum(0)).astype(values.dtype)


def pick(array: jax.Array, places: tuple[jax.Array, ...]) -> jax.Array:
    """The array at these places, clipped to its shape. Its derivative is a sum as in `at`."""
    length = places[0].shape[0]
    wide = array.astype(accumulator(array.dtype))
    if array.size == 1:
        return jnp.broadcast_to(wide.reshape(()), (length,)).astype(array.dtype)
    count, lane = _lanes(length, array.size)
    if count == 1:
        return wide.at[places].get(mode="clip").astype(array.dtype)
    copies = jnp.broadcast_to(wide, (count, *array.shape))
    return copies.at[lane, *places].get(mode="clip").astype(array.dtype)


def _lanes(length: Any, size: Any) -> tuple[int, Any]:
    """How many partial sums each of `size` results gets, and which one each value joins."""
    known = isinstance(length, int) and isinstance(size, int)  # not the symbols of `jax.export`
    count = length // (size * _RUN) if known else 0
    return (count, jnp.arange(length) % count) if count > 1 else (1, 0)
