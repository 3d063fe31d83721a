"""Keeping other code from computing with the indices of a `Rows`, and telling it what to do.

A tool that maps over every leaf of a gradient would scale or add the indices too, and give a wrong
result in silence. So the indices are *sealed*: stored as PRNG keys, which refuse all arithmetic.
"""

from __future__ import annotations

import functools
from typing import NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp

CURE = "use jax_diffspec.wrap_optimizer, jax_diffspec.tree or todense()"
JOIN = (
    "stack their gradients with scan or vmap, and call "
    "jax_diffspec.tree.map(lambda g: g.mean(0), stacked)"
)
_CURES = f"{CURE}; to join microbatches, {JOIN}"


def no_randomness(*_: object) -> NoReturn:
    raise TypeError(f"these are the indices of a Rows, and no PRNG keys: {CURE}.")


# No arithmetic takes a key, so no tool can mistake the indices for numbers. JAX prints the tag, as
# it does when a `Rows` grows in the carry of a loop.
_SEAL = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=no_randomness,
    split=no_randomness,
    random_bits=no_randomness,
    fold_in=no_randomness,
    name="jax_diffspec_rows",
    tag=f"indices of a Rows: {_CURES}",
)


class NamesTheCure(type):
    """A function such as `jnp.add` refuses a `Rows` by printing its class, and gives us no say."""

    def __repr__(cls) -> str:
        return f"<class 'jax_diffspec.{cls.__name__}', which is no array: {_CURES}>"


@functools.partial(jax.jit, static_argnums=1)
def sealed(indices: jax.Array, size: int) -> jax.Array:
    """The indices into a table of `size` rows, as keys."""
    # Counted from the end, so that `zeros_like` of each leaf gives spare slots.
    counted = (size - indices).astype(jnp.uint32)
    keys: jax.Array = jax.random.wrap_key_data(counted[..., None], impl=_SEAL)
    return keys


@functools.partial(jax.jit, static_argnums=1)
def unsealed(keys: jax.Array, size: int) -> jax.Array:
    """The indices that `sealed` was given."""
    # A callback, such as that of `jax.debug.print`, is handed a key's bare data.
    is_bare = not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
    counted = keys if is_bare else jax.random.key_data(keys)
    return size - counted[..., 0].astype(jnp.int32)
