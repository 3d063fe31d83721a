"""The orthogonal factor of a square matrix, with derivatives that hold at equal singular values."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._jax_tools.kept_rules import with_jvp

_times = functools.partial(jnp.matmul, precision="highest")


def _signed_svd(
    matrix: jax.Array, determinant: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """An SVD in which `u @ vt` has this determinant. The least singular value may be negative."""
    u, values, vt = jnp.linalg.svd(matrix)
    sign, _ = jnp.linalg.slogdet(_times(u, vt))
    flip = sign * determinant
    signs = jnp.ones_like(values).at[..., -1].set(flip)
    return u * signs[..., None, :], values * signs, vt


def _nearest_orthogonal(matrix: jax.Array, determinant: jax.Array) -> jax.Array:
    """The orthogonal matrix with this determinant, 1 or -1, that is nearest to `matrix`."""
    u, _, vt = _signed_svd(matrix, determinant)
    return _times(u, vt)


def _nearest_orthogonal_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """The derivative of an SVD divides by differences of singular values, and this by their sums.

    Write the matrix as M = Q P, with P symmetric. A change dM then changes Q by Q X, where the
    antisymmetric X solves P X + X P = Q.T dM - dM.T Q.
    """
    matrix, _ = primals
    matrix_change, _ = tangents
    q = nearest_orthogonal(*primals)
    p = _times(q.mT, matrix)
    turn = _times(q.mT, matrix_change)
    # Higher derivatives go through `left_side`, so the SVD needs none.
    _, values, vt = _signed_svd(*jax.lax.stop_gradient(primals))

    def left_side(x: jax.Array) -> jax.Array:
        return _times(p, x) + _times(x, p)

    def solve(_: Callable[[jax.Array], jax.Array], right_side: jax.Array) -> jax.Array:
        return _solve_for_turn(values, vt, right_side)

    x = jax.lax.custom_linear_solve(left_side, turn - turn.mT, solve, symmetric=True)
    return q, _times(q, x)


def _solve_for_turn(values: jax.Array, vt: jax.Array, right_side: jax.Array) -> jax.Array:
    """The X of P X + X P. In the basis of P's eigenvectors, that is a division of each entry."""
    sums = values[..., :, None] + values[..., None, :]
    rotated = _times(_times(vt, right_side), vt.mT)
    quotient = rotated * jnp.where(sums > 0, 1 / jnp.where(sums > 0, sums, 1), 0)
    return _times(_times(vt.mT, (quotient - quotient.mT) / 2), vt)


nearest_orthogonal: Callable[[jax.Array, jax.Array], jax.Array] = with_jvp(
    _nearest_orthogonal, _nearest_orthogonal_jvp
)
