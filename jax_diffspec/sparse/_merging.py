"""Matching the coordinates of one matrix's entries: with each other, and with other ones.

The result of a match is an array of places. For each slot of the matrix, it has the slot of the
merged matrix to which the value goes, or `-1` if the value goes nowhere.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _sums as sums
from ._entries import is_stored, pad_where, plainly_padded
from ._layout import vary_together, zeros_varying
from ._product.tuning import hide_constant
from ._types import MatrixShape


def merge_plan(indices: jax.Array, shape: MatrixShape) -> tuple[jax.Array, jax.Array]:
    """Each entry's place among the sorted distinct coordinates (`-1` for padding); their count."""
    indices = plainly_padded(indices, shape)
    known = checks.concrete(indices)
    order: jax.Array | np.ndarray
    if known is None or (shape[0] + 1) * (shape[1] + 1) >= 2**63:
        order = _row_order(indices)
    else:
        # A coordinate fits in one integer. On a CPU, NumPy sorts some ten times as fast as XLA.
        keys = known[:, 0].astype(np.int64) * (shape[1] + 1) + known[:, 1]
        order = np.argsort(keys, kind="stable").astype(jax.dtypes.canonicalize_dtype(int))
    places, count = _places(indices, order, shape)
    return places, count


@jax.jit
def _row_order(indices: jax.Array) -> jax.Array:
    """The slots, sorted by row and then by column. Most matrices are so, and skip the sort."""
    unmoved, _ = vary_together(jnp.arange(indices.shape[0]), indices)
    needs_sort = jnp.any(_is_after(indices[:-1], indices[1:]))
    order: jax.Array = jax.lax.cond(
        needs_sort, lambda: jnp.lexsort(indices.T[::-1]), lambda: unmoved
    )
    return order


def _is_after(indices: jax.Array, others: jax.Array) -> jax.Array:
    """For each pair of coordinates, whether the first comes later in row order."""
    in_later_row = indices[:, 0] > others[:, 0]
    in_same_row = indices[:, 0] == others[:, 0]
    in_later_column = indices[:, 1] > others[:, 1]
    return in_later_row | (in_same_row & in_later_column)


@functools.partial(jax.jit, static_argnames="shape")
def _places(
    indices: jax.Array, order: jax.Array, shape: MatrixShape
) -> tuple[jax.Array, jax.Array]:
    """Finishes `merge_plan`, given the order that sorts the indices."""
    ordered = indices[order]
    differs_from_previous = jnp.any(ordered != jnp.roll(ordered, 1, axis=0), axis=1)
    is_new = differs_from_previous.at[:1].set(True)
    places = jnp.zeros_like(order)
    places = places.at[order].set(jnp.cumsum(is_new, dtype=order.dtype) - 1)
    places = jnp.where(is_stored(indices, shape), places, -1)
    return places, places.max(initial=-1) + 1


@functools.partial(jax.jit, static_argnames="nse")
def merged_data(data: jax.Array, places: jax.Array, nse: int) -> jax.Array:
    """`nse` totals, with each value added at its place."""
    places = hide_constant(places)
    places = jnp.where(places < 0, nse, places)  # a place past the end is dropped
    return sums.at(data, (places,), (nse,))


@functools.partial(jax.jit, static_argnames=("shape", "nse"))
def merged_indices(
    indices: jax.Array, places: jax.Array, shape: MatrixShape, nse: int
) -> jax.Array:
    """The indices that go with `merged_data`. A slot that no entry goes to is padding."""
    padding = pad_where(True, jnp.zeros((nse, 2), indices.dtype), shape)
    if not nse:
        return padding
    places = jnp.where(places < 0, nse, places)
    return padding.at[places].set(indices, mode="drop")


@functools.partial(jax.jit, static_argnames="shape")
def _find(
    indices: jax.Array, places: jax.Array, sought: jax.Array, shape: MatrixShape
) -> jax.Array:
    """The place of each sought coordinate, or `-1`. `places` comes from `merge_plan(indices)`."""
    nse = len(indices)
    if not nse:
        return jnp.full(len(sought), -1)
    table, sought = vary_together(merged_indices(indices, places, shape, nse), sought)
    step_count = (nse - 1).bit_length()

    # This is a binary search for the last coordinate of the table that is not after the sought one.
    # `searchsorted` would need a coordinate in one integer, which may overflow.
    def advance(step: jax.Array, position: jax.Array) -> jax.Array:
        stride = 1 << (step_count - 1 - step)
        further = jnp.minimum(position + stride, nse - 1)
        return jnp.where(_is_after(table[further], sought), position, further)

    start = zeros_varying(sought, (len(sought),), places.dtype)
    position: jax.Array = jax.lax.fori_loop(0, step_count, advance, start)
    is_there = is_stored(sought, shape) & jnp.all(table[position] == sought, axis=1)
    return jnp.where(is_there, position, -1)


@functools.partial(jax.jit, static_argnames="shape")
def values_at(
    data: jax.Array, indices: jax.Array, rows: jax.Array, cols: jax.Array, shape: MatrixShape
) -> jax.Array:
    """`todense()[rows, cols]`.

    Only the wanted coordinates are sorted, so a few of them cost one pass over the entries.
    """
    if not len(rows):
        return data[:0]
    wanted = jnp.stack([hide_constant(rows), hide_constant(cols)], axis=1)
    indices, wanted = vary_together(hide_constant(indices), wanted)
    entry_slots, wanted_slots = _matcher(shape)(indices, wanted)
    # The place past the last slot stays zero, for the coordinates that are not stored.
    totals = merged_data(data, entry_slots, len(data) + 1)
    return sums.pick(totals, (wanted_slots,))


def _matcher(shape: MatrixShape) -> Callable[[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """A function that names a slot for each entry, and one for each wanted coordinate.

    That is the first slot that has the coordinate. An entry that is not wanted gets `-1`, and a
    coordinate that is not stored gets `nse`.
    """

    def match(indices: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
        nse = len(indices)
        wanted_places, _ = merge_plan(wanted, shape)
        entry_places = _find(wanted, wanted_places, indices, shape)
        # There is one more place, at the end, to which each `-1` leads.
        slots = zeros_varying(entry_places, (len(wanted) + 1,)) + nse
        slots = slots.at[entry_places].min(jnp.arange(nse, dtype=slots.dtype))
        entry_slots = jnp.where(entry_places < 0, -1, slots[entry_places])
        return entry_slots, jnp.where(wanted_places < 0, nse, slots[wanted_places])

    matcher = jax.custom_batching.custom_vmap(match)

    @matcher.def_vmap
    def all_at_once(size: int, is_mapped: list[bool], indices: jax.Array, wanted: jax.Array) -> Any:
        """Under `vmap` over coordinates alone, one pass over the entries serves them all."""
        if is_mapped[0]:
            in_axes = (0, 0 if is_mapped[1] else None)
            return jax.vmap(match, in_axes)(indices, wanted), (True, True)
        entry_slots, wanted_slots = matcher(indices, wanted.reshape(-1, 2))
        return (entry_slots, wanted_slots.reshape(wanted.shape[:2])), (False, True)

    return matcher
