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
    """Pickles of the leaves of a `Rows` from earlier releases name this function."""
    raise TypeError(f"these are the indices of a Rows, and no PRNG keys: {CURE}.")


class _Tag(str):
    """The tag of a dtype of keys. It compares and pickles as JAX's own, but prints with the cure.

    JAX prints it when it refuses arithmetic, and when a `Rows` grows in the carry of a loop.
    """

    __slots__ = ()

    def __format__(self, _: str) -> str:
        return f"{self!s}; if these are the indices of a Rows, {_CURES}"

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


# `jax.export` stores only JAX's own kinds of key, so the seal equals one of those. JAX's caches may
# then print one in the place of the other, which is why it is the kind that is least used.
_STOCK = jax.extend.random.unsafe_rbg_prng_impl
_SEAL = _STOCK._replace(tag=_Tag(_STOCK.tag))
KEY_SHAPE: tuple[int, ...] = _STOCK.key_shape


class NamesTheCure(type):
    """A function such as `jnp.add` refuses a `Rows` by printing its class, and gives us no say."""

    def __repr__(cls) -> str:
        return f"<class 'jax_diffspec.{cls.__name__}', which is no array: {_CURES}>"


@functools.partial(jax.jit, static_argnums=1)
def sealed(indices: jax.Array, size: int) -> jax.Array:
    """The indices into a table of `size` rows, as keys."""
    # Counted from the end, so that `zeros_like` of each leaf gives spare slots.
    counted = (size - indices).astype(jnp.uint32)
    words = jnp.broadcast_to(counted[..., None], counted.shape + KEY_SHAPE)
    keys: jax.Array = jax.random.wrap_key_data(words, impl=_SEAL)
    return keys


@functools.partial(jax.jit, static_argnums=1)
def unsealed(keys: jax.Array, size: int) -> jax.Array:
    """The indices that `sealed` was given."""
    # A callback, such as that of `jax.debug.print`, is handed a key's bare data.
    is_bare = not jnp.issubdtype(keys.dtype, jax.dtypes.prng_key)
    counted = keys if is_bare else jax.random.key_data(keys)
    return size - counted[..., 0].astype(jnp.int32)
