"""Adding up many entries without losing precision, in a result and in a derivative.

XLA's scatter adds one number at a time, so its error grows with their count: 1% at a million in
single precision. Here, long sums are dealt out over partial sums, which XLA then adds as a tree.
The partial sums of one result are its lanes.
"""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ._types import DType, Shape

_RUN = 128  # how many numbers a partial sum takes, on average


def accumulator(dtype: DType) -> DType:
    """The dtype to add in: single precision for half, in which a long sum stalls.

    SciPy cannot work in half precision either.
    """
    if jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4:
        return np.float32
    return dtype


def at(
    values: jax.Array, places: tuple[jax.Array, ...], shape: Shape, start: ArrayLike = 0
) -> jax.Array:
    """An array of `shape` that holds `start`, with each value added at its place.

    `places` has an array of indices for each axis. A place past the end is dropped.
    """
    if 0 in shape:  # JAX cannot transpose a scatter into an empty array
        return jnp.zeros(shape, values.dtype)
    work_dtype = jnp.int32 if values.dtype == jnp.bool_ else accumulator(values.dtype)
    lane_count, lanes = _lanes(values.shape[0], math.prod(shape))
    total = jnp.broadcast_to(jnp.asarray(start, work_dtype), shape)
    if lane_count == 1:
        total = total.at[places].add(values.astype(work_dtype), mode="drop")
    else:
        partial_sums = jnp.zeros((lane_count, *shape), work_dtype)
        partial_sums = partial_sums.at[lanes, *places].add(values.astype(work_dtype), mode="drop")
        total = total + partial_sums.sum(0)
    return total.astype(values.dtype)


def pick(array: jax.Array, places: tuple[jax.Array, ...]) -> jax.Array:
    """The array at these places, clipped to its shape.

    The gradient of a gather is a scatter. So this reads from a copy of the array for each lane, in
    the dtype of `accumulator`, which makes its gradient a sum as precise as that of `at`.
    """
    length = places[0].shape[0]
    wide = array.astype(accumulator(array.dtype))
    if array.size == 1:
        return jnp.broadcast_to(wide.reshape(()), (length,)).astype(array.dtype)
    lane_count, lanes = _lanes(length, array.size)
    if lane_count == 1:
        return wide.at[places].get(mode="clip").astype(array.dtype)
    copies = jnp.broadcast_to(wide, (lane_count, *array.shape))
    return copies.at[lanes, *places].get(mode="clip").astype(array.dtype)


def _lanes(value_count: int, result_count: int) -> tuple[int, jax.Array | int]:
    """How many partial sums each result gets, and which one each value joins."""
    if not (isinstance(value_count, int) and isinstance(result_count, int)):
        return 1, 0  # under `jax.export`, a size may be a symbol
    lane_count = value_count // (result_count * _RUN)
    if lane_count <= 1:
        return 1, 0
    return lane_count, jnp.arange(value_count) % lane_count
