"""Matching the entries of two sparse patterns by their coordinates."""

import jax
import jax.numpy as jnp


def groups(first: jax.Array, second: jax.Array) -> tuple[jax.Array, jax.Array]:
    """For each entry of two `(entries, axes)` arrays, a number that equal coordinates share.

    The numbers are less than the count of all entries, which is what padding gets.
    """
    both = jnp.concatenate([first.astype(int), second.astype(int)])
    order = jnp.lexsort(both.T) if both.shape[1] else jnp.arange(len(both))
    starts = jnp.any(both[order] != jnp.roll(both[order], 1, axis=0), axis=1)
    group = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts.at[:1].set(False)))
    group = jnp.where(jnp.all(both >= 0, axis=1), group, len(both))
    return group[: len(first)], group[len(first) :]


@jax.jit
def sources(old: jax.Array, new: jax.Array) -> jax.Array:
    """For each new entry, the slot of the old one at its coordinate, or -1."""
    was, now = groups(old, new)
    slots = jnp.full(len(old) + len(new), -1).at[was].max(jnp.arange(len(old)), mode="drop")
    found = slots.at[now].get(mode="fill", fill_value=-1)
    # Among duplicates, an entry that stayed in its slot is itself.
    count = min(len(old), len(new))
    stayed = (was[:count] == now[:count]) & (found[:count] >= 0)
    return found.at[:count].set(jnp.where(stayed, jnp.arange(count), found[:count]))
