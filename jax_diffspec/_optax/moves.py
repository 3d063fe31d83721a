"""Carrying the state of one buffer to where its entries now are.

An old array is spread over the whole old buffer. If the sparse pattern has changed, each entry then
goes to its new slot. Last, the entries that now train are picked from it.
"""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from .._constraints.only import Only
from .._declare.leaf_kinds import dtype_of, shape_of
from .._declare.types import Buffer, Shape


@dataclasses.dataclass(frozen=True, eq=False)
class Move:
    """How the entries that train in one buffer have changed.

    Attributes:
        old_only, new_only: the entries that trained, and those that train now, with their set.
        old_buffer, new_buffer: the whole buffer, before and now.
        slots: for each slot of a new sparse pattern, the old slot or -1; `None` if it stays.
    """

    old_only: Only
    new_only: Only
    old_buffer: Buffer
    new_buffer: Buffer
    slots: jax.Array | None

    @property
    def old_shape(self) -> Shape:
        return self.old_only.shape(shape_of(self.old_buffer))

    @property
    def new_shape(self) -> Shape:
        return self.new_only.shape(shape_of(self.new_buffer))

    @functools.cached_property
    def element_rank(self) -> int:
        """How many trailing axes the set treats as one element, such as one for a simplex."""
        constraint = self.new_only.constraint
        if constraint is None:
            return 0
        like = jax.ShapeDtypeStruct(self.new_shape, dtype_of(self.new_buffer))
        return len(self.new_shape) - len(jax.eval_shape(constraint.contains, like).shape)

    def carried(self, array: jax.Array, fill: float) -> jax.Array:
        """From a number for each old entry, one for each new entry. A newcomer gets `fill`."""
        if self.old_only.picks_entries:
            array = self.old_only.put(array, jnp.full_like(self.old_buffer, fill, array.dtype))
        if self.slots is not None:
            array = _in_new_slots(array, self.slots, fill)
        return self.new_only.of(array)

    @functools.cached_property
    def trained_before(self) -> jax.Array:
        """For each entry that trains now, whether it did so before."""
        return self.carried(jnp.ones(self.old_shape, bool), False)

    def leaf(self, old: Buffer, fresh: jax.Array) -> jax.Array | None:
        """A leaf of the new state; `None` unless it has numbers for each entry or each element."""
        if self.element_rank:
            return self._leaf_by_elements(old, fresh)
        if shape_of(old) != self.old_shape or fresh.shape != self.new_shape:
            return None
        carried = self.carried(jnp.asarray(old, fresh.dtype), 0)
        return jnp.where(self.trained_before, carried, fresh)

    def _leaf_by_elements(self, old: Buffer, fresh: jax.Array) -> jax.Array | None:
        """A coordinate of a vector or a matrix belongs to no one entry, so they all go together."""
        old_batch, old_element = _split(self.old_shape, self.element_rank)
        new_batch, new_element = _split(self.new_shape, self.element_rank)
        if old_element != new_element or not math.prod(self.old_shape) or not fresh.size:
            return fresh
        free_element = fresh.shape[len(new_batch) :]
        if shape_of(old) != old_batch + free_element or fresh.shape[: len(new_batch)] != new_batch:
            return None

        # An element is an old one if it has the same entries in the same order.
        size = math.prod(new_element)
        old_numbers = jnp.arange(math.prod(self.old_shape)).reshape(self.old_shape)
        numbers = self.carried(old_numbers, -1).reshape(-1, size)
        sources = numbers[:, :1] // size
        expected = sources * size + jnp.arange(size)[None]
        is_old = jnp.all((numbers == expected) & (numbers >= 0), axis=1, keepdims=True)

        old_rows = jnp.asarray(old, fresh.dtype).reshape(math.prod(old_batch), -1)
        rows = jnp.where(is_old, old_rows[sources[:, 0]], fresh.reshape(len(numbers), -1))
        return rows.reshape(fresh.shape)


def _split(shape: Shape, rank: int) -> tuple[Shape, Shape]:
    return shape[:-rank], shape[-rank:]


def _in_new_slots(array: jax.Array, slots: jax.Array, fill: float) -> jax.Array:
    """The array has the axes of `slots` first, and then those of a block, if entries are blocks."""
    entry_axis = slots.ndim - 1
    if not array.size:
        return jnp.full(slots.shape + array.shape[slots.ndim :], fill, array.dtype)
    slots = slots.reshape(slots.shape + (1,) * (array.ndim - slots.ndim))
    gathered = jnp.take_along_axis(array, slots, entry_axis, mode="clip")
    return jnp.where(slots >= 0, gathered, jnp.asarray(fill, array.dtype))
