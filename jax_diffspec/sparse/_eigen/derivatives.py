"""Giving derivatives to the pairs that the host found.

With `r = (dA - value * dM) v`, a pair changes by

    d value = v^H r,    (A - value * M) dv - M v d value = -r,    v^H M dv = -v^H dM v / 2.

Each pair has equations of its own, so a repeated value beside it does no harm. The rules call the
functions that they belong to, which gives every higher order.

`_finite_pairs` follows these equations, and holds the vector of a repeated value still. NaN comes
in only at the last step, in `_marked`, so that it never meets the arithmetic of other pairs.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

import jax_diffspec as jds

from .._product import kernel
from . import callbacks, zero_wins
from .callbacks import Entries, Found, Matrices

# The entry that fixes a vector's sign is the first with this share of the largest. The largest
# itself will not do, since on a symmetric structure rounding decides between several.
_ANCHOR_SHARE = 0.73


@jds.custom_jvp
def values_of(matrices: Matrices, found: Found) -> jax.Array:
    """The values. Their first derivative takes no solve; at a repeated one, the second is NaN."""
    return found.values


@values_of.defjvp
def _values_jvp(
    primals: tuple[Matrices, Found], tangents: tuple[Matrices, Any]
) -> tuple[jax.Array, jax.Array]:
    matrices, found = primals
    pairs = _finite_pairs(matrices, found)
    change = _residual_change(matrices, tangents[0], pairs)
    terms = zero_wins.times(_marked(matrices, pairs).conj(), change)
    return values_of(matrices, found), terms.sum(axis=0).real


def vectors_of(matrices: Matrices, found: Found) -> jax.Array:
    """The vectors, each turned so that one of its large entries is real and positive."""
    pairs = _finite_pairs(matrices, found)
    lengths = abs(found.vectors)
    is_large = lengths >= _ANCHOR_SHARE * lengths.max(axis=0, keepdims=True)
    anchors = jnp.take_along_axis(pairs.vectors, is_large.argmax(axis=0)[None], axis=0)
    phases = anchors.conj() / abs(anchors) if jnp.iscomplexobj(anchors) else jnp.sign(anchors)
    return _marked(matrices, pairs._replace(vectors=pairs.vectors * phases))


@jds.custom_jvp
def _finite_pairs(matrices: Matrices, found: Found) -> Found:
    """The pairs, with derivatives that are right for simple values and finite for all."""
    return found


@_finite_pairs.defjvp
def _finite_pairs_jvp(
    primals: tuple[Matrices, Found], tangents: tuple[Matrices, Found]
) -> tuple[Found, Found]:
    matrices, found = primals
    d_matrices, d_found = tangents
    pairs = _finite_pairs(matrices, found)
    change = _residual_change(matrices, d_matrices, pairs)
    d_values = _column_products(pairs.vectors, change)[0].real

    d_norms = jnp.zeros_like(change[:1])
    if matrices.M is not None and d_matrices.M is not None:
        d_M = matrices.M._replace(data=d_matrices.M.data)
        d_norms = _column_products(pairs.vectors, _hermitian_times(d_M, pairs.vectors))
    solutions = _solve_bordered(matrices, pairs, -jnp.concatenate([change, d_norms / 2]))
    return pairs, d_found._replace(values=d_values, vectors=solutions[:-1])


@jds.custom_jvp
def _marked(matrices: Matrices, pairs: Found) -> jax.Array:
    """The vectors, with a derivative of NaN for those of repeated values."""
    return pairs.vectors


@_marked.defjvp
def _marked_jvp(
    primals: tuple[Matrices, Found], tangents: tuple[Matrices, Found]
) -> tuple[jax.Array, jax.Array]:
    matrices, pairs = primals
    d_matrices, d_pairs = tangents
    change = _residual_change(matrices, d_matrices, pairs)
    marks = jnp.where(pairs.repeated != 0, jnp.nan, 0).astype(change.dtype)
    marks = jnp.broadcast_to(marks, change.shape)
    # A marked column is all NaN if any of its entries changes. The second product does the same
    # for the transpose, so a cotangent cannot escape by adding up to zero.
    disturbed = zero_wins.times(marks, change).sum(axis=0)
    undefined = zero_wins.times(marks, jnp.broadcast_to(disturbed, change.shape))
    return _marked(matrices, pairs), d_pairs.vectors + undefined


def _solve_bordered(matrices: Matrices, pairs: Found, sides: jax.Array) -> jax.Array:
    """The systems of `bordered.py`, as a solve that JAX can differentiate and transpose."""
    borders = _times_M(matrices, pairs.vectors)

    def apply(unknowns: jax.Array) -> jax.Array:
        x = unknowns[:-1]
        multipliers = unknowns[-1:]
        top = _hermitian_times(matrices.A, x) - _times_M(matrices, x) * _as_row(pairs)
        return jnp.concatenate([top + borders * multipliers, _column_products(borders, x)])

    def solve(_: object, b: jax.Array) -> jax.Array:
        return callbacks.solve_bordered(matrices, pairs, b)

    def transpose_solve(_: object, b: jax.Array) -> jax.Array:
        return callbacks.solve_bordered(matrices, pairs, b.conj()).conj()  # it is Hermitian

    solutions: jax.Array = jax.lax.custom_linear_solve(apply, sides, solve, transpose_solve)
    return solutions


def _residual_change(matrices: Matrices, d_matrices: Matrices, pairs: Found) -> jax.Array:
    """`(dA - value * dM) v` for each pair."""
    change = _hermitian_times(matrices.A._replace(data=d_matrices.A.data), pairs.vectors)
    if matrices.M is None or d_matrices.M is None:
        return change
    d_M = matrices.M._replace(data=d_matrices.M.data)
    return change - _hermitian_times(d_M, pairs.vectors) * _as_row(pairs)


def _hermitian_times(matrix: Entries, x: jax.Array) -> jax.Array:
    """The product with the matrix's Hermitian part, which is all that `jnp.linalg.eigh` reads."""
    plain = kernel.product(matrix.data, matrix.indices, x, len(x), transpose=False)
    adjoint = kernel.product(matrix.data.conj(), matrix.indices, x, len(x), transpose=True)
    return (plain + adjoint) / 2


def _times_M(matrices: Matrices, x: jax.Array) -> jax.Array:
    return x if matrices.M is None else _hermitian_times(matrices.M, x)


def _column_products(left: jax.Array, right: jax.Array) -> jax.Array:
    """The inner product of each column of `left` with the same column of `right`, as a row."""
    return (left.conj() * right).sum(axis=0, keepdims=True)


def _as_row(pairs: Found) -> jax.Array:
    """The values, ready to multiply the columns of an array like the vectors."""
    return pairs.values[None].astype(pairs.vectors.dtype)
