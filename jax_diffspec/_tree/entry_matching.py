"""Matching the entries of two sparse patterns by their coordinates."""

import jax
import jax.numpy as jnp


def groups(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry of two `(entries, axes)` arrays, a number that equal coordinates share.

    The numbers are less than the count of all entries, which is what padding gets.
    """
    both = jnp.concatenate([first.astype(int), second.astype(int)])
    count, axes = both.shape
    # Sorting brings equal coordinates together. A scalar has no axis to sort by.
    order = jnp.lexsort(both.T) if axes else jnp.arange(count)
    starts_a_group = jnp.any(both[order] != jnp.roll(both[order], 1, axis=0), axis=1)
    group = jnp.zeros_like(order)
    # The roll compared the first entry with the last, but the first is always in group 0.
    sorted_groups = jnp.cumsum(starts_a_group.at[:1].set(False))
    group = group.at[order].set(sorted_groups)
    is_entry = jnp.all(both >= 0, axis=1)  # Padding has a negative coordinate.
    group = jnp.where(is_entry, group, count)
    return group[: len(first)], group[len(first) :]


@jax.jit
def sources(old: jax.Array, new: jax.Array) -> jax.Array:
    """For each new entry, the slot of the old one at its coordinate, or -1."""
    old_groups, new_groups = groups(old, new)
    # The number of padding is out of bounds here, so it is dropped, and then reads as -1.
    slot_of_group = jnp.full(len(old) + len(new), -1)
    slot_of_group = slot_of_group.at[old_groups].max(jnp.arange(len(old)), mode="drop")
    slots = slot_of_group.at[new_groups].get(mode="fill", fill_value=-1)
    # Among duplicates, an entry that stayed in its slot is its own source.
    common = min(len(old), len(new))
    stayed = (old_groups[:common] == new_groups[:common]) & (slots[:common] >= 0)
    return slots.at[:common].set(jnp.where(stayed, jnp.arange(common), slots[:common]))
