"""Arithmetic that several constraints share."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._declare.leaf_kinds import is_tracer
from .._declare.types import DType, PyTree
from .._jax_tools.kept_rules import with_jvp
from .._jax_tools.varying import varying_like

NumPyOrJaxArray: TypeAlias = Any
"""An array that is NumPy's while its values are known, and JAX's where they are traced."""

ArrayModule: TypeAlias = Any
"""Either `numpy` or `jax.numpy`. A variable that holds one is called `xp`."""


def numpy_or_jax(array: NumPyOrJaxArray) -> ArrayModule:
    """The module that keeps a NumPy array in NumPy, where its values stay known under `jit`."""
    return np if isinstance(array, np.ndarray) else jnp


def evaluating_now_if_known(*trees: PyTree) -> contextlib.AbstractContextManager[None]:
    """Inside it, what is computed from these trees is concrete if they are, even under `jit`.

    With a tracer among them it does nothing, since `shard_map` cannot mix one with such values.
    """
    if any(map(is_tracer, jax.tree.leaves(trees))):
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[None] = jax.ensure_compile_time_eval()
    return context


def working_dtype(dtype: DType) -> DType:
    """The dtype of a buffer's free coordinates. Half precision would lose small steps."""
    return dtype if jnp.finfo(dtype).bits >= 32 else jnp.dtype("float32")


def rounded_to(value: jax.Array, dtype: DType) -> jax.Array:
    """`astype`, with a rounding that the compiler may not leave out."""
    info = jnp.finfo(dtype)
    if info.bits < 32:
        value = jax.lax.reduce_precision(value, exponent_bits=8, mantissa_bits=info.nmant)
    return value.astype(dtype)


def with_slope_of(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, with the derivative of `source`, so that what is clipped can still come back."""
    if not is_tracer(source) and not is_tracer(value):
        return value
    result: jax.Array = _with_slope_of(varying_like(value, source), varying_like(source, value))
    return result


def _slope_of_the_source(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    _, source_tangent = tangents
    return with_slope_of(*primals), source_tangent


_with_slope_of = with_jvp(lambda value, source: value, _slope_of_the_source)


def smallest_gap(dtype: DType) -> float:
    """How close a value may come to the edge of its set.

    The gradient of a logarithmic coordinate is multiplied by the distance to the edge. This is the
    least factor that leaves a gradient of ordinary size above the underflow.
    """
    info = jnp.finfo(dtype)
    return float(info.tiny) / float(info.eps)


def bounded_exp(exponent: jax.Array, least: float = 0.0) -> jax.Array:
    """`exp`, which stays finite and at or above `least`."""
    low = math.log(least) if least else None
    high = math.log(float(jnp.finfo(exponent.dtype).max) / 2)
    clipped = jnp.clip(exponent, low, high)
    return jnp.exp(with_slope_of(clipped, exponent))


def tolerance(value: jax.Array, terms: int) -> float:
    """How far from 1 rounding may take a sum of so many terms, which are made from `value`."""
    of_the_value = 2 * float(jnp.finfo(value.dtype).eps)
    of_the_sum = 8 * math.sqrt(terms) * float(jnp.finfo(working_dtype(value.dtype)).eps)
    return of_the_value + max(1e-5, of_the_sum)


def each_all(flags: jax.Array, batch_rank: int) -> jax.Array:
    """For each element of a batch, whether all its flags are set. The batch's axes come first."""
    return jnp.all(flags, axis=tuple(range(batch_rank, flags.ndim)))


def each_where(flags: jax.Array, chosen: jax.Array, other: ArrayLike) -> jax.Array:
    """`where`, with one flag for each element of a batch. The batch's axes come first."""
    element_axes = tuple(range(flags.ndim, chosen.ndim))
    return jnp.where(jnp.expand_dims(flags, element_axes), chosen, other)


def each_or_nan(flags: jax.Array, array: jax.Array) -> jax.Array:
    """The array, with NaN in each element whose flag is false, and in its derivatives too."""
    ones = jnp.ones((1,) * array.ndim, array.dtype)
    return array * each_where(flags, ones, jnp.nan)


def log_volume(function: Callable[[jax.Array], jax.Array], point: jax.Array) -> jax.Array:
    """The logarithm of the factor by which a map stretches volume. Its image may be a surface."""

    def of_vector(vector: jax.Array) -> jax.Array:
        return function(vector.reshape(point.shape)).ravel()

    jacobian = jax.jacfwd(of_vector)(point.ravel())
    # A tall Jacobian has no determinant, but its square factor R stretches volume just as much.
    _, triangle = jnp.linalg.qr(jacobian)
    return jnp.sum(jnp.log(jnp.abs(jnp.diagonal(triangle))))
