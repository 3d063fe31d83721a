"""Arithmetic that several constraints share."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def working_dtype(dtype: Any) -> Any:
    """That of free coordinates. Half precision would lose small steps."""
    return dtype if jnp.finfo(dtype).bits >= 32 else jnp.dtype("float32")


def rounded_to(value: jax.Array, dtype: Any) -> jax.Array:
    """`astype`, with a rounding that the compiler may not leave out."""
    if jnp.finfo(dtype).bits < 32:
        value = jax.lax.reduce_precision(value, 8, jnp.finfo(dtype).nmant)
    return value.astype(dtype)


@jax.custom_jvp
def with_slope_of(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, with the derivative of `source`, so that what is clipped can still come back."""
    return value


@with_slope_of.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return with_slope_of(*primals), tangents[1]


def smallest_gap(dtype: Any) -> float:
    """The least factor that leaves a gradient of ordinary size above the underflow."""
    info = jnp.finfo(dtype)
    return float(info.tiny) / float(info.eps)


def bounded_exp(x: jax.Array, least: float = 0.0) -> jax.Array:
    """`exp`, which stays finite and at or above `least`."""
    low = math.log(least) if least else None
    high = math.log(float(jnp.finfo(x.dtype).max) / 2)
    return jnp.exp(with_slope_of(jnp.clip(x, low, high), x))


def tolerance(value: jax.Array, terms: int) -> float:
    """How far rounding, of a value and of a sum of so many terms, may take that sum from 1."""
    of_the_sum = 8 * math.sqrt(terms) * float(jnp.finfo(working_dtype(value.dtype)).eps)
    return 2 * float(jnp.finfo(value.dtype).eps) + max(1e-5, of_the_sum)


def each_all(flags: jax.Array, batch_rank: int) -> jax.Array:
    """For each element of a batch, whether all its flags are set."""
    return jnp.all(flags, axis=tuple(range(batch_rank, flags.ndim)))


def each_where(flags: jax.Array, chosen: jax.Array, other: Any) -> jax.Array:
    """`where`, with one flag for each element of a batch."""
    return jnp.where(jnp.expand_dims(flags, tuple(range(flags.ndim, chosen.ndim))), chosen, other)


def log_volume(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """The logarithm of the factor by which a map stretches volume. Its image may be a surface."""
    jacobian = jax.jacfwd(lambda vector: function(vector.reshape(x.shape)).ravel())(x.ravel())
    _, triangle = jnp.linalg.qr(jacobian)
    return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(triangle))))
