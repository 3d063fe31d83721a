"""Standard errors in natural units, from the covariance of free coordinates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Map = Callable[[jax.Array], jax.Array]


def standard_errors(function: Map, free: jax.Array, covariance: Any) -> Any:
    """Those of each entry of `function(free)`, to first order."""
    shape = jax.eval_shape(function, free).shape
    batch = math.prod(free.shape[: _batch_rank(function, free, shape)])
    size = free.size // max(batch, 1)
    if not size:
        return jnp.zeros(shape, free.dtype)

    def column(direction: jax.Array) -> jax.Array:  # of the Jacobian of every element at once
        tangent = jnp.broadcast_to(direction, (batch, size)).reshape(free.shape)
        return jnp.reshape(jax.jvp(function, (free,), (tangent,))[1], (batch, -1))

    jacobians = jax.vmap(column, out_axes=2)(jnp.eye(size, dtype=free.dtype))
    numbers = np.arange(free.size).reshape(batch, size)
    blocks = covariance[numbers[:, :, None], numbers[:, None, :]]
    if isinstance(jacobians, jax.core.Tracer) or isinstance(blocks, jax.core.Tracer):
        return _propagated(jnp, jacobians, blocks.astype(free.dtype), free.dtype).reshape(shape)
    with np.errstate(invalid="ignore"):
        arrays = np.asarray(jacobians, float), np.asarray(blocks, float)
        return _propagated(np, *arrays, free.dtype).reshape(shape)


def _batch_rank(function: Map, free: jax.Array, shape: tuple[int, ...]) -> int:
    """How many leading axes the function treats element by element, as a random trial shows."""
    random = np.random.default_rng(0)
    with jax.ensure_compile_time_eval():
        point, direction = (jnp.asarray(random.normal(size=free.shape), free.dtype) for _ in "ab")
        change = jax.jvp(function, (point,), (direction,))[1]
        for rank in range(free.ndim, 0, -1):
            if free.shape[:rank] != shape[:rank] or isinstance(change, jax.core.Tracer):
                continue
            factors = jnp.asarray(random.uniform(1, 2, free.shape[:rank]), free.dtype)
            scaled = jax.jvp(function, (point,), (_each_times(direction, factors),))[1]
            if np.allclose(scaled, _each_times(change, factors), rtol=1e-3, atol=1e-5):
                return rank
    return 0


def _each_times(array: jax.Array, factors: jax.Array) -> jax.Array:
    return array * jnp.expand_dims(factors, tuple(range(factors.ndim, array.ndim)))


def _propagated(xp: Any, jacobians: Any, blocks: Any, dtype: Any) -> Any:
    """The roots of the diagonal of `J @ C @ J.T`, for each element of a batch."""
    deviations = xp.sqrt(xp.diagonal(blocks, axis1=1, axis2=2))
    is_known = xp.isfinite(deviations)
    units = xp.where(is_known & (deviations > 0), deviations, 1)
    both_known = is_known[:, :, None] & is_known[:, None, :]
    correlations = xp.where(both_known, blocks / units[:, :, None] / units[:, None, :], 0)

    # Each row is scaled to 1, so that no square underflows.
    rows = jacobians * xp.where(is_known, units, 0)[:, None, :]
    scale = xp.max(xp.abs(rows), axis=2, keepdims=True)
    rows = rows / xp.where(scale > 0, scale, 1)
    variances = xp.sum(rows @ correlations * rows, axis=2)

    # Terms can cancel to just below zero. Further below, the covariance is none, and NaN says so.
    terms = xp.sum(xp.abs(rows) @ xp.abs(correlations) * xp.abs(rows), axis=2)
    rounding = (rows.shape[2] + 2) * float(jnp.finfo(dtype).eps) * terms
    errors = scale[..., 0] * xp.sqrt(xp.where(variances >= -rounding, abs(variances), xp.nan))
    unknown = xp.where((jacobians != 0) & ~is_known[:, None, :], deviations[:, None, :], 0)
    return errors + xp.sum(unknown, axis=2)
