"""The orthogonal factor of a square matrix, with derivatives that hold at equal singular values."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

_times = functools.partial(jnp.matmul, precision="highest")


def _signed_svd(matrix: jax.Array, determinant: jax.Array) -> tuple[jax.Array, ...]:
    """The least singular value changes sign where that gives `u @ vt` the determinant."""
    u, values, vt = jnp.linalg.svd(matrix)
    flip = jnp.linalg.slogdet(_times(u, vt))[0] * determinant
    signs = jnp.ones_like(values).at[..., -1].set(flip)
    return u * signs[..., None, :], values * signs, vt


@jax.custom_jvp
def nearest_orthogonal(matrix: jax.Array, determinant: jax.Array) -> jax.Array:
    u, _, vt = _signed_svd(matrix, determinant)
    return _times(u, vt)


@nearest_orthogonal.defjvp
def _(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    # With matrix = Q P, the change is Q X, where P X + X P = Q.T dM - dM.T Q.
    q = nearest_orthogonal(*primals)
    p, turn = _times(q.mT, primals[0]), _times(q.mT, tangents[0])
    _, values, vt = _signed_svd(*jax.lax.stop_gradient(primals))
    sums = values[..., :, None] + values[..., None, :]

    def solve(_: Any, right: jax.Array) -> jax.Array:
        rotated = _times(_times(vt, right), vt.mT)
        quotient = rotated * jnp.where(sums > 0, 1 / jnp.where(sums > 0, sums, 1), 0)
        return _times(_times(vt.mT, (quotient - quotient.mT) / 2), vt)

    x = jax.lax.custom_linear_solve(
        lambda x: _times(p, x) + _times(x, p), turn - turn.mT, solve, symmetric=True
    )
    return q, _times(q, x)
