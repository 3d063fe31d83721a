"""Matching the coordinates of one matrix's entries: with each other, and with other ones."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _sums as sums
from ._entries import Shape, is_stored, pad_where, plainly_padded
from ._layout import vary_together, zeros_varying
from ._product.tuning import hide_constant


def merge_plan(indices: jax.Array, shape: Shape) -> Any:
    """Each entry's place among the sorted distinct coordinates (`-1` for padding); their count."""
    indices = plainly_padded(indices, shape)
    known = checks.concrete(indices)
    if known is None or (shape[0] + 1) * (shape[1] + 1) >= 2**63:
        return _places(indices, _row_order(indices), shape)
    # On a CPU, NumPy sorts some ten times as fast as XLA.
    keys = known[:, 0].astype(np.int64) * (shape[1] + 1) + known[:, 1]
    order = np.argsort(keys, kind="stable").astype(jax.dtypes.canonicalize_dtype(int))
    return _places(indices, order, shape)


@jax.jit
def _row_order(indices: jax.Array) -> Any:
    """Most matrices are in that order already, and need no sort."""
    unmoved, _ = vary_together(jnp.arange(indices.shape[0]), indices)
    is_mixed = jnp.any(_is_after(indices[:-1], indices[1:]))
    return jax.lax.cond(is_mixed, lambda: jnp.lexsort(indices.T[::-1]), lambda: unmoved)


def is_strictly_ordered(indices: jax.Array, shape: Shape) -> jax.Array:
    """Whether the entries are in row order, with padding last, and no coordinate is repeated."""
    indices = plainly_padded(indices, shape)
    return jnp.all(_is_after(indices[1:], indices[:-1]) | ~is_stored(indices[1:], shape))


def _is_after(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a[:, 0] > b[:, 0]) | ((a[:, 0] == b[:, 0]) & (a[:, 1] > b[:, 1]))


@functools.partial(jax.jit, static_argnames="shape")
def _places(indices: jax.Array, order: jax.Array, shape: Shape) -> tuple[jax.Array, jax.Array]:
    ordered = indices[order]
    first = jnp.any(ordered != jnp.roll(ordered, 1, axis=0), axis=1).at[:1].set(True)
    places = jnp.zeros_like(order).at[order].set(jnp.cumsum(first, dtype=order.dtype) - 1)
    places = jnp.where(is_stored(indices, shape), places, -1)
    return places, places.max(initial=-1) + 1


@functools.partial(jax.jit, static_argnames="nse")
def merged_data(data: jax.Array, places: jax.Array, nse: int) -> jax.Array:
    places = hide_constant(places)
    return sums.at(data, (jnp.where(places < 0, nse, places),), (nse,))


@functools.partial(jax.jit, static_argnames=("shape", "nse"))
def merged_indices(indices: jax.Array, places: jax.Array, shape: Shape, nse: int) -> jax.Array:
    out = pad_where(True, jnp.zeros((nse, 2), indices.dtype), shape)
    return out.at[jnp.where(places < 0, nse, places)].set(indices, mode="drop") if nse else out


def common_plan(a: jax.Array, b: jax.Array, shape: Shape) -> Any:
    """For two patterns, each entry's place among the sorted coordinates that both have, or `-1`."""
    in_b, _ = merge_plan(b, shape)
    return _common_places(_find(b, in_b, a, shape), in_b)


@jax.jit
def _common_places(in_a: jax.Array, in_b: jax.Array) -> tuple[jax.Array, jax.Array]:
    # One more place, at the end, is where each `-1` leads.
    is_common = zeros_varying(in_a, (len(in_b) + 1,), bool).at[in_a].set(True).at[-1].set(False)
    renumbered = jnp.where(is_common, jnp.cumsum(is_common, dtype=in_b.dtype) - 1, -1)
    return renumbered[in_a], renumbered[in_b]


@functools.partial(jax.jit, static_argnames="shape")
def _find(own: jax.Array, places: jax.Array, other: jax.Array, shape: Shape) -> jax.Array:
    """For each coordinate of `other`, the place that it has in `merge_plan(own)`, or `-1`."""
    if not len(own):
        return jnp.full(len(other), -1)
    table, other = vary_together(merged_indices(own, places, shape, len(own)), other)
    steps = (len(own) - 1).bit_length()

    # A binary search. `searchsorted` would need a coordinate in one integer, which may overflow.
    def advance(step: jax.Array, found: jax.Array) -> jax.Array:
        further = jnp.minimum(found + (1 << (steps - 1 - step)), len(own) - 1)
        return jnp.where(_is_after(table[further], other), found, further)

    found = jax.lax.fori_loop(0, steps, advance, zeros_varying(other, (len(other),), places.dtype))
    is_there = is_stored(other, shape) & jnp.all(table[found] == other, axis=1)
    return jnp.where(is_there, found, -1)


@functools.partial(jax.jit, static_argnames="shape")
def values_at(
    data: jax.Array, indices: jax.Array, rows: jax.Array, cols: jax.Array, shape: Shape
) -> jax.Array:
    """`todense()[rows, cols]`. Only those are sorted, so a few cost one pass over the entries."""
    if not len(rows):
        return data[:0]
    wanted = jnp.stack([hide_constant(rows), hide_constant(cols)], axis=1)
    places, _ = merge_plan(wanted, shape)
    found = _find(wanted, places, hide_constant(indices), shape)
    return sums.pick(merged_data(data, found, len(rows)), (places,))
