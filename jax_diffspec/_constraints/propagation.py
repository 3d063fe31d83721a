"""Standard errors in natural units, from the covariance of free coordinates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .base import Constraint
from .closed import ClosedSimplex
from .matrices import Orthogonal
from .vectors import UnitNorm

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
    return _in_numpy_if_known(jacobians, blocks).reshape(shape)


def errors_of(function: Callable[[Any], jax.Array], pieces: list[Any], covariance: Any) -> Any:
    """Those of the vector `function(pieces)`, whose every entry may read every coordinate."""
    is_tall = jax.eval_shape(function, pieces).size > len(covariance)
    columns = (jax.jacfwd if is_tall else jax.jacrev)(function)(pieces)
    return _in_numpy_if_known(jnp.hstack(columns)[None], covariance[None])[0]


def deviations(covariance: Any) -> Any:
    with np.errstate(invalid="ignore"):
        return covariance.diagonal() ** 0.5


def linearize(constraint: Constraint, free: jax.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The value, its Jacobian, and a row for each direction in which it does not change."""
    has_spare_coordinates = isinstance(constraint, UnitNorm | Orthogonal | ClosedSimplex)
    # A solver asks for these at each step. A user's own constraint may not be hashable.
    evaluate = _compiled_value_and_slopes if has_spare_coordinates else _value_and_slopes
    value, slopes = (np.asarray(x, float) for x in evaluate(constraint, free))
    slopes = slopes.reshape(value.size, free.size)
    idle = np.zeros((0, free.size))
    if has_spare_coordinates and free.size:
        _, stretches, directions = np.linalg.svd(slopes)
        idle = directions[stretches * np.abs(free).max() < 1e-4]
    return value, slopes, idle


def _value_and_slopes(constraint: Constraint, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    return constraint.from_free(free), jax.jacfwd(constraint.from_free)(free)


_compiled_value_and_slopes = jax.jit(_value_and_slopes, static_argnums=0)


def _in_numpy_if_known(jacobians: jax.Array, blocks: Any) -> Any:
    """NumPy has double precision, whatever JAX is set to."""
    if isinstance(jacobians, jax.core.Tracer) or isinstance(blocks, jax.core.Tracer):
        return _propagated(jnp, jacobians, blocks.astype(jacobians.dtype), jacobians.dtype)
    with np.errstate(invalid="ignore"):
        arrays = np.asarray(jacobians, float), np.asarray(blocks, float)
        return _propagated(np, *arrays, jacobians.dtype)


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
