"""Arrays with one slot for each lookup: merging them, and moving rows from and to a table.

A slot is an index and a row of values. Shapes are fixed under `jit`, so when repeated indices are
merged, some slots are left over. Such a *spare* slot has the index `len(table)`.

On a mesh each device has all the slots, so only they, and never the table, pass between devices.
The functions are jitted so that an eager call sends no constant to the device, which
`jax.transfer_guard` would refuse.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from .._jax_tools.devices import partitioned, replicated, spec_of

Slots = tuple[jax.Array, jax.Array]  # the indices, and a row for each


def as_int32(indices: jax.Array, size: int) -> jax.Array:
    """Integers as int32. One that is out of range for this size stays so."""
    limits = jnp.iinfo(indices.dtype)
    lowest = max(limits.min, -size - 1)
    highest = min(limits.max, size)
    return jnp.clip(indices, lowest, highest).astype(jnp.int32)


@functools.partial(jax.jit, static_argnums=2)
def merged(indices: jax.Array, values: jax.Array, size: int) -> Slots:
    """Each row once, summed and in increasing order. Spare slots follow."""
    result: Slots = partitioned(functools.partial(_merge, size=size), indices, values)
    return result


@functools.partial(jax.jit, static_argnums=(2, 3))
def joined(indices: jax.Array, values: jax.Array, size: int, axis: int) -> Slots:
    """Of a stack of slots, merges those that lie along one axis of the stack."""
    last = indices.ndim - 2  # the stack's last axis, which the axis of the slots follows

    def join(indices: jax.Array, values: jax.Array) -> Slots:
        indices = jnp.moveaxis(indices, axis, last)
        values = jnp.moveaxis(values, axis, last)
        merge = functools.partial(_merge, size=size)
        for _ in range(last):
            merge = jax.vmap(merge)
        indices = jax.lax.collapse(indices, last, last + 2)
        values = jax.lax.collapse(values, last, last + 2)
        return merge(indices, values)

    result: Slots = partitioned(join, indices, values)
    return result


def _merge(indices: jax.Array, values: jax.Array, size: int) -> Slots:
    indices = as_int32(replicated(indices), size)
    count = len(indices)
    if not count:
        return indices, values
    # A negative index counts from the end. One that is still out of range becomes a spare slot.
    from_the_start = jnp.where(indices < 0, indices + size, indices)
    indices = jnp.where(from_the_start < 0, size, from_the_start)
    # This is `jnp.unique` with its inverse, in fewer passes over the ids.
    ordered, order = jax.lax.sort_key_val(indices, jnp.arange(count, dtype=jnp.int32))
    is_new = jnp.pad(ordered[1:] != ordered[:-1], (1, 0))
    ordered_slots = jnp.cumsum(is_new, dtype=jnp.int32)
    distinct = jnp.full_like(indices, size).at[ordered_slots].set(ordered)
    slots = jnp.zeros_like(indices).at[order].set(ordered_slots)
    slots = jnp.where(indices < size, slots, count)
    sums = jnp.zeros_like(values).at[slots].add(replicated(values), mode="drop")
    return replicated(distinct), replicated(sums)


@jax.jit
def take(table: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows of a table, with zeros for the spare slots."""
    if not len(table):
        return jnp.zeros(indices.shape + table.shape[1:], table.dtype)

    def gather(table: jax.Array, indices: jax.Array) -> jax.Array:
        return replicated(table.at[replicated(indices)].get(mode="fill", fill_value=0))

    rows: jax.Array = partitioned(gather, table, indices)
    return rows


@jax.jit
def add_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """The table with the rows added at the indices. Spare slots are dropped."""

    def scatter(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[replicated(indices)].add(replicated(rows), mode="drop")

    result: jax.Array = partitioned(scatter, table, indices, rows, spec=spec_of(table))
    return result


@jax.jit
def set_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    """The table with the rows written at the indices. Spare slots are dropped."""

    def scatter(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
        return table.at[replicated(indices)].set(replicated(rows), mode="drop")

    result: jax.Array = partitioned(scatter, table, indices, rows, spec=spec_of(table))
    return result


@jax.jit
def rows_at(wanted: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
    """Of merged slots, the row for each wanted index, or zeros where they have none."""
    slots = jnp.searchsorted(indices, wanted)
    is_found = take(indices, slots) == wanted
    rows: jax.Array = take(values, jnp.where(is_found, slots, len(indices)))
    return rows
