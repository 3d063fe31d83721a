"""The two steps of attention on a graph: a score for each edge, and weights from the scores."""

from __future__ import annotations

import functools
import operator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from . import _checks as checks
from . import _duplicates as duplicates
from . import _entries as entries
from . import _memory as memory
from . import _sharing as sharing
from . import _sums as sums
from ._layout import keeping_concrete, over_sharded_batch, sharding_of, zeros_varying
from ._matrix import SparseMatrix, require_matrix, unchecked
from ._product import kernel
from ._product.tuning import hide_constant
from ._types import MatrixShape


@memory.own_transfers()
def sampled_product(left: ArrayLike, right: ArrayLike, A: SparseMatrix) -> SparseMatrix:
    """`left @ right.T` at the coordinates of `A`, and zero elsewhere.

    Neither it nor any of its derivatives keeps a row of features for each entry.

    Args:
        left: a row of features for each row of `A`, as `(*batch, rows, k)`.
        right: a row of features for each column of `A`, as `(*batch, columns, k)`.
        A: the pattern. Its values are not read, so a stored zero counts.

    Returns:
        A matrix with each entry in the slot that it has in `A`. A slot that repeats a coordinate
        becomes padding. The batch axes of the three arguments broadcast.

    Examples:
        >>> from jax_diffspec.sparse import eye, sampled_product
        >>> features = jnp.array([[1.0, 2], [3, 4]])
        >>> sampled_product(features, features, eye(2)).todense().tolist()
        [[5.0, 0.0], [0.0, 25.0]]
    """
    require_matrix(A, "sampled_product")
    lefts, rights = jnp.asarray(left), jnp.asarray(right)
    _check_features(lefts, rights, A.shape)
    with keeping_concrete(A.indices):  # Only the pattern is needed, so flags stand for the values.
        stored = entries.stored_slots(checks.pattern(A.indices), A.shape)
        indices = duplicates.added_up(unchecked(stored, A.indices, A.shape)).indices

    batch_rank = max(lefts.ndim, rights.ndim, indices.ndim) - 2
    batch_spec = sharding_of(lefts)[:-2]
    spec = (None,) * (batch_rank - len(batch_spec)) + batch_spec
    data = over_sharded_batch(_sampled, [lefts, rights, indices], [2, 2, 2], spec)
    indices = sharing.repeated_for(indices, data.shape)
    return unchecked(data, duplicates.known_distinct(indices, A.shape), A.shape)


def _check_features(left: jax.Array, right: jax.Array, shape: MatrixShape) -> None:
    have_rows = min(left.ndim, right.ndim) >= 2 and (left.shape[-2], right.shape[-2]) == shape
    if not have_rows or left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"sampled_product got the shapes {left.shape} and {right.shape} for a matrix of shape "
            f"{shape}. Give ({shape[0]}, k) and ({shape[1]}, k), with no transpose; heads and "
            "other batch axes go in front."
        )


@functools.partial(jax.jit, inline=True)
def _sampled(left: jax.Array, right: jax.Array, indices: jax.Array) -> jax.Array:
    dtype = jnp.result_type(left, right)
    work_dtype = jnp.int32 if dtype == jnp.bool_ else dtype
    return kernel.sampled(left.astype(work_dtype), right.astype(work_dtype), indices).astype(dtype)


@memory.own_transfers()
def softmax(A: SparseMatrix, axis: int = -1) -> SparseMatrix:
    """The softmax over the stored entries of each row, or of each column.

    What is not stored gets no weight, and an empty row stays empty. A stored zero counts.

    Args:
        A: the scores.
        axis: the last, so that each row adds up to one; or the one before, for the columns.

    Returns:
        A matrix with each entry in the slot that it has in `A`. Duplicates add up first, in their
        first slot, and the others become padding.

    Examples:
        >>> from jax_diffspec.sparse import softmax
        >>> scores = SparseMatrix([0.0, 0.0], [[0, 0], [0, 2]], shape=(2, 3))
        >>> softmax(scores).todense().tolist()
        [[0.5, 0.0, 0.5], [0.0, 0.0, 0.0]]
    """
    require_matrix(A, "softmax")
    checks.refuse_jacobians("softmax", A)
    if not hasattr(axis, "__index__") or axis not in (-2, -1, A.ndim - 2, A.ndim - 1):
        raise ValueError(
            f"softmax got axis={axis} for {A}. Give -1, so that each row adds up to one, or -2 "
            "for the columns."
        )
    along_rows = operator.index(axis) % A.ndim == A.ndim - 1
    A = duplicates.added_up(A)
    of_one_matrix = functools.partial(_softmax, shape=A.shape, keep=0 if along_rows else 1)
    return unchecked(A._each(of_one_matrix, spec=sharding_of(A.data)), A.indices, A.shape)


@functools.partial(jax.jit, static_argnames=("shape", "keep"))
def _softmax(data: jax.Array, indices: jax.Array, shape: MatrixShape, keep: int) -> jax.Array:
    """The weights within each line, which is a row if `keep` is 0 and a column if it is 1."""
    dtype = entries.result_dtype(jnp.divide, data.dtype, data)
    indices = hide_constant(indices)
    stored = entries.is_stored(indices, shape)
    # Padding makes up one more line. Its scores are zero, so that nothing there is NaN.
    line_count = shape[keep] + 1
    lines = jnp.where(stored, indices[:, keep], shape[keep])
    scores = jnp.where(stored, data.astype(sums.accumulator(dtype)), 0)

    # A shift within a line changes no weight, and this one keeps `exp` from overflowing.
    sizes = jax.lax.stop_gradient(scores.real)
    lowest = zeros_varying(sizes, (line_count,)) - jnp.inf
    shifts = lowest.at[lines].max(sizes)[lines]
    terms = jnp.exp(scores - shifts.astype(scores.dtype))
    totals = sums.at(terms, (lines,), (line_count,))
    return jnp.where(stored, terms / sums.pick(totals, (lines,)), 0).astype(dtype)
