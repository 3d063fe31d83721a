"""Iterative solves, which say so when they do not converge.

JAX's own `cg` and `gmres` report no failure, and do not run under `shard_map`. Here each loop
state starts from the right-hand side, so that it varies over the same devices.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import entries, kernel
from .layout import zeros_varying

_RESTART = 40

_Operator = Callable[[jax.Array], jax.Array]


def solve(
    data: jax.Array,
    indices: jax.Array,
    b: jax.Array,
    transpose: bool,
    method: str,
    tol: float | None,
    maxiter: int | None,
) -> jax.Array:
    """Solves for each column of `b`. A column that did not converge is NaN."""
    if not b.size:
        return b
    size, eps = len(b), float(np.finfo(b.dtype).eps)
    tol = (1e-5 if eps > 1e-10 else 1e-10) if tol is None else tol
    # Both sides are brought to the order of one, so that their squares stay in range.
    data_scale = _largest(jnp.where(entries.is_stored(indices, (size, size)), data, 0))[0]
    b_scale = _largest(b)
    data, b = data / data_scale, b / b_scale

    def times(x: jax.Array, values: jax.Array = data) -> jax.Array:
        return kernel.product(values, indices, x, size, transpose)

    iterate: Callable[..., jax.Array] = _cg if method == "cg" else _gmres
    x = iterate(times, b, tol * _norm(b), 10 * size if maxiter is None else maxiter)
    # Rounding alone leaves a residual near eps * |A| |x|. That is allowed for, up to a point,
    # since a singular matrix makes `x` as large as it likes.
    rounding = 20 * eps * _norm(times(jnp.abs(x), jnp.abs(data)))
    allowed = 2 * tol * _norm(b) + jnp.minimum(rounding, eps ** (1 / 3) * _norm(b))
    return jnp.where(_norm(times(x) - b) <= allowed, x * (b_scale / data_scale), jnp.nan)


def _cg(times: _Operator, b: jax.Array, target: jax.Array, maxiter: int) -> jax.Array:
    def step(x: jax.Array, r: jax.Array, p: jax.Array) -> tuple[Any, ...]:
        q, before, active = times(p), _dot(r, r), _norm(r) > target
        length = jnp.where(active, before / _dot(p, q), 0)
        x, r = x + length * p, r - length * q
        return _norm(r) > target, x, r, r + jnp.where(active, _dot(r, r) / before, 0) * p

    return _iterate(step, maxiter, zeros_varying(b, b.shape), b, b)


def _gmres(times: _Operator, b: jax.Array, target: jax.Array, maxiter: int) -> jax.Array:
    def correction(r: jax.Array) -> jax.Array:
        return _least_residual(lambda v: times(v[:, None])[:, 0], r)

    def restart(x: jax.Array, r: jax.Array) -> tuple[Any, ...]:
        x = x + jax.vmap(correction, 1, 1)(r)
        left = b - times(x)
        return (_norm(left) > target) & (_norm(left) < 0.9999 * _norm(r)), x, left

    return _iterate(restart, maxiter, zeros_varying(b, b.shape), b)


def _least_residual(times: _Operator, r: jax.Array) -> jax.Array:
    """The vector of the Krylov space of `r` that leaves the least residual."""
    steps, eps = min(len(r), _RESTART), float(np.finfo(r.dtype).eps)

    def extend(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        basis, hessenberg = state
        w = times(basis[j])
        floor, column = 10 * eps * _norm(w), zeros_varying(r, (steps + 1,))
        for _ in range(2):  # the second pass removes what rounding left
            overlap = jnp.matmul(basis.conj(), w, precision="highest")
            w, column = w - jnp.matmul(overlap, basis, precision="highest"), column + overlap
        w = jnp.where(_norm(w) > floor, w, 0)
        column = column.at[j + 1].set(_norm(w)[0].astype(w.dtype))
        return basis.at[j + 1].set(_unit(w)), hessenberg.at[:, j].set(column)

    basis = zeros_varying(r, (steps + 1, len(r))).at[0].set(_unit(r))
    hessenberg = zeros_varying(r, (steps + 1, steps))
    basis, hessenberg = jax.lax.fori_loop(0, steps, extend, (basis, hessenberg))
    weights = jnp.linalg.pinv(hessenberg, rtol=eps)[:, 0] * _norm(r).astype(r.dtype)
    return jnp.matmul(weights, basis[:-1], precision="highest")


def _iterate(
    step: Callable[..., tuple[Any, ...]], most: int, x: jax.Array, *rest: Any
) -> jax.Array:
    """Repeats `step(x, *rest) -> (which columns go on, x, *rest)`, and gives the last `x`."""

    def body(state: Any) -> Any:
        going, *values = step(*state[1:])
        return jnp.where(going.any(), state[0] - 1, 0), *values

    left = zeros_varying(x, (), jnp.int32) + min(most, 2**31 - 1)
    last: jax.Array = jax.lax.while_loop(lambda state: state[0] > 0, body, (left, x, *rest))[1]
    return last


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.sum(a.conj() * b, axis=0, keepdims=True)


def _norm(x: jax.Array) -> jax.Array:
    return jnp.sqrt(_dot(x, x).real)


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.where(_norm(x) > 0, _norm(x), 1).astype(x.dtype)


def _largest(x: jax.Array) -> jax.Array:
    largest = jnp.abs(x).max(axis=0, initial=0, keepdims=True)
    return jnp.where(largest > 0, largest, 1).astype(x.dtype)
