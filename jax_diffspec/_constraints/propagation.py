"""Standard errors in natural units, from the covariance of free coordinates.

To first order, a map with the Jacobian J turns a covariance C into `J @ C @ J.T`. The standard
errors are the roots of its diagonal.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import DType
from .base import Constraint
from .numerics import ArrayModule, NumPyOrJaxArray


def standard_errors(
    constraint: Constraint, free: jax.Array, covariance: NumPyOrJaxArray
) -> NumPyOrJaxArray:
    """The standard error of each entry of the value at these coordinates.

    Where a constraint says that it maps each element of a batch by itself, its Jacobian is block
    diagonal, and only those blocks are built.
    """
    shape = jax.eval_shape(constraint.from_free, free).shape
    batch_rank = 0 if constraint._free_rank is None else free.ndim - constraint._free_rank
    batch_size = math.prod(free.shape[:batch_rank])
    element_size = free.size // max(batch_size, 1)
    if not element_size:
        return jnp.zeros(shape, free.dtype)

    def column_of_every_block(direction: jax.Array) -> jax.Array:
        tangent = jnp.broadcast_to(direction, (batch_size, element_size)).reshape(free.shape)
        _, change = jax.jvp(constraint.from_free, (free,), (tangent,))
        return jnp.reshape(change, (batch_size, -1))

    directions = jnp.eye(element_size, dtype=free.dtype)
    jacobians = jax.vmap(column_of_every_block, out_axes=2)(directions)
    indices = np.arange(free.size).reshape(batch_size, element_size)
    blocks = covariance[indices[:, :, None], indices[:, None, :]]
    return _propagated_in_numpy_if_known(jacobians, blocks).reshape(shape)


def errors_of(
    function: Callable[[list[jax.Array]], jax.Array],
    pieces: list[jax.Array],
    covariance: NumPyOrJaxArray,
) -> NumPyOrJaxArray:
    """The standard errors of the vector `function(pieces)`, which may mix all the coordinates."""
    is_tall = jax.eval_shape(function, pieces).size > len(covariance)
    differentiate = jax.jacfwd if is_tall else jax.jacrev
    jacobian = jnp.hstack(differentiate(function)(pieces))
    batch_of_one = _propagated_in_numpy_if_known(jacobian[None], covariance[None])
    return batch_of_one[0]


def deviations(covariance: NumPyOrJaxArray) -> NumPyOrJaxArray:
    """The standard errors of the coordinates themselves. A negative variance gives NaN."""
    with np.errstate(invalid="ignore"):
        return covariance.diagonal() ** 0.5


def linearize(constraint: Constraint, free: jax.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The value, its Jacobian, and a row for each direction in which it does not change."""
    spare_count = constraint._spare_count(free.shape)
    # A solver asks for the idle directions at each step, so they are worth compiling. `jit` cannot
    # serve every set, because a user's own constraint may not be hashable.
    evaluate = _compiled_value_and_slopes if spare_count else _value_and_slopes
    jax_value, jax_slopes = evaluate(constraint, free)
    value = np.asarray(jax_value, float)
    slopes = np.asarray(jax_slopes, float).reshape(value.size, free.size)
    if not spare_count:
        return value, slopes, np.zeros((0, free.size))

    _, _, directions = np.linalg.svd(slopes)  # in the order of how much they stretch
    return value, slopes, directions[-spare_count:]


def _value_and_slopes(constraint: Constraint, free: jax.Array) -> tuple[jax.Array, jax.Array]:
    return constraint.from_free(free), jax.jacfwd(constraint.from_free)(free)


_compiled_value_and_slopes = jax.jit(_value_and_slopes, static_argnums=0)


def _propagated_in_numpy_if_known(jacobians: jax.Array, blocks: NumPyOrJaxArray) -> NumPyOrJaxArray:
    """`_propagated`. NumPy is preferred, since it has double precision whatever JAX is set to."""
    dtype = jacobians.dtype
    if isinstance(jacobians, jax.core.Tracer) or isinstance(blocks, jax.core.Tracer):
        return _propagated(jnp, jacobians, blocks.astype(dtype), dtype)
    with np.errstate(invalid="ignore"):
        return _propagated(np, np.asarray(jacobians, float), np.asarray(blocks, float), dtype)


def _propagated(
    xp: ArrayModule, jacobians: NumPyOrJaxArray, blocks: NumPyOrJaxArray, dtype: DType
) -> NumPyOrJaxArray:
    """The roots of the diagonal of `J @ C @ J.T`, for each element of a batch.

    Args:
        xp: the module to compute with.
        jacobians: each J, in the shape (batch, entries, coordinates).
        blocks: each C, in the shape (batch, coordinates, coordinates).
        dtype: that in which the Jacobians were computed, which sets their rounding.
    """
    # A coordinate whose variance is infinite or NaN is left out until the end. It would otherwise
    # spoil the entries that do not depend on it, since zero times infinity is NaN.
    deviations = xp.sqrt(xp.diagonal(blocks, axis1=1, axis2=2))
    is_known = xp.isfinite(deviations)
    units = xp.where(is_known & (deviations > 0), deviations, 1)
    both_known = is_known[:, :, None] & is_known[:, None, :]
    correlations = xp.where(both_known, blocks / units[:, :, None] / units[:, None, :], 0)

    # Each row is scaled so that its largest entry is 1, and no square underflows.
    rows = jacobians * xp.where(is_known, units, 0)[:, None, :]
    scale = xp.max(xp.abs(rows), axis=2, keepdims=True)
    rows = rows / xp.where(scale > 0, scale, 1)
    variances = xp.sum(rows @ correlations * rows, axis=2)

    # Rounding can make the terms of a variance cancel to just below zero. A variance further below
    # shows that the matrix is no covariance, and gives NaN.
    terms = xp.sum(xp.abs(rows) @ xp.abs(correlations) * xp.abs(rows), axis=2)
    rounding = (rows.shape[2] + 2) * float(jnp.finfo(dtype).eps) * terms
    errors = scale[..., 0] * xp.sqrt(xp.where(variances >= -rounding, abs(variances), xp.nan))

    # An entry that depends on a coordinate which was left out gets its infinity or NaN.
    reads_unknown = (jacobians != 0) & ~is_known[:, None, :]
    unknown = xp.where(reads_unknown, deviations[:, None, :], 0)
    return errors + xp.sum(unknown, axis=2)
