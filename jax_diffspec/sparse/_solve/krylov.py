"""Conjugate gradients and GMRES, for one vector.

They differ from JAX's own in that they:

- say how they ended, by the true residual;
- stop when the residual stagnates;
- run under `shard_map`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from .._layout import vary_together
from .outcome import Outcome
from .residual import System, dot, norm

Operator = Callable[[jax.Array], jax.Array]
State = TypeVar("State")

_RESTART = 40


class _Cycle(NamedTuple):
    """One run of a method on a residual."""

    correction: jax.Array
    cost: Any  # in the units of `maxiter`
    converged: jax.Array  # by its own recurrence, which rounding takes away from the true residual
    fault: Any = Outcome.SOLVED.value  # what it learnt that would explain a failure


class _Progress(NamedTuple):
    x: jax.Array
    residual: jax.Array
    budget: Any
    going: Any
    outcome: Any = Outcome.SOLVED.value


def solve(
    system: System, method: str, x0: jax.Array | None, precondition: Operator, maxiter: int | None
) -> tuple[jax.Array, jax.Array]:
    """The last iterate and the `Outcome`. It restarts from the true residual while that helps."""
    run = _cg if method == "cg" else _gmres

    def restart(last: _Progress) -> _Progress:
        cycle = run(system, precondition, last.residual, last.budget)
        x, budget = last.x + cycle.correction, last.budget - cycle.cost
        residual = system.b - system.times(x)
        solved, singular = system.judge(x, residual, cycle.converged, definite=method == "cg")
        done = solved & (cycle.converged | (norm(residual) <= system.target))
        falling = norm(residual) < 0.9999 * norm(last.residual)
        if method == "cg":  # it has already gone on for as long as that helped
            falling &= cycle.converged
        outcome = _first(
            (solved, Outcome.SOLVED),
            ((norm(residual) <= system.tol * norm(system.b)) & (budget > 0), Outcome.UNEVEN),
            (cycle.fault != Outcome.SOLVED.value, cycle.fault),
            (~jnp.isfinite(norm(residual)), Outcome.BROKE_DOWN),
            (singular, Outcome.SINGULAR),
            ((budget <= 0) & (falling | (method == "cg")), Outcome.OUT_OF_STEPS),
            otherwise=Outcome.STAGNATED,
        )
        return _Progress(x, residual, budget, ~done & falling & (budget > 0), outcome)

    b = system.b
    x = jnp.zeros_like(b) if x0 is None else jnp.where(norm(b) > 0, x0 / system.x_scale, 0)
    residual = b if x0 is None else b - system.times(x)
    budget = min(10 * len(b) if maxiter is None else maxiter, 2**31 - 1)
    going = ~(norm(residual) <= system.target) | system.has_unsolved_rows(x, residual)
    start = _Progress(x, residual, jnp.int32(budget), going & (budget > 0))
    start = start._replace(outcome=_first((going, Outcome.OUT_OF_STEPS), otherwise=Outcome.SOLVED))
    end = _while(lambda progress: progress.going, restart, start, b)
    return end.x * system.x_scale, end.outcome


class _Descent(NamedTuple):
    x: jax.Array
    r: jax.Array
    direction: jax.Array
    rho: jax.Array
    least: jax.Array  # the least residual so far
    least_at: Any
    steps: Any
    first_length: jax.Array
    indefinite: Any


def _cg(system: System, precondition: Operator, r: jax.Array, budget: jax.Array) -> _Cycle:
    hermitian, target = _is_hermitian(system), system.target
    # On a Hermitian matrix the residual may rightly stay high until the Krylov space is spanned.
    patience = jnp.where(hermitian, min(max(2 * len(r), 1000), 2**31 - 1), 100)
    diagonal = jnp.where(system.indices[:, 0] == system.indices[:, 1], system.data, 0)
    # Past this size, the rounding of `x` swamps `b`: the matrix is singular.
    weights = abs(system._replace(data=diagonal).times(jnp.ones_like(r)))
    runaway = 10 * jnp.maximum(norm(system.b), norm(r)) / system.eps

    def going(state: _Descent) -> jax.Array:
        hopeful = (state.steps - state.least_at < patience) & (
            norm(weights * abs(state.x)) < runaway
        )
        return jnp.asarray((norm(state.r) > target) & (state.steps < budget) & hopeful)

    def step(state: _Descent) -> _Descent:
        image = system.times(state.direction)
        length = state.rho / dot(state.direction, image)
        x, r = state.x + length * state.direction, state.r - length * image
        z, steps = precondition(r), state.steps + 1
        rho, better = dot(r, z), norm(r) < 0.99 * state.least
        first_length = jnp.where(steps == 1, length.real, state.first_length)
        turned = (length.real * first_length <= 0) | jnp.isinf(length)
        return _Descent(
            x=x,
            r=r,
            direction=z + rho / state.rho * state.direction,
            rho=rho,
            least=jnp.where(better, norm(r), state.least),
            least_at=jnp.where(better, steps, state.least_at),
            steps=steps,
            first_length=first_length,
            indefinite=state.indefinite | turned | (state.rho == 0),
        )

    z, zero = precondition(r), jnp.int32(0)
    start = _Descent(jnp.zeros_like(r), r, z, dot(r, z), norm(r), zero, zero, norm(r), False)
    end = _while(going, step, start, r)
    fault = _first(
        (~hermitian, Outcome.NOT_HERMITIAN),
        (end.indefinite, Outcome.INDEFINITE),
        otherwise=Outcome.SOLVED,
    )
    return _Cycle(end.x, end.steps, norm(end.r) <= target, fault)


def _is_hermitian(system: System) -> jax.Array:
    real = system.b.real.dtype
    probe = jnp.sin(jnp.arange(len(system.b), dtype=real) ** 1.5 + 1).astype(system.b.dtype)
    difference = system.times(probe) - system.times(probe, transpose=True).conj()
    return norm(difference) <= 100 * norm(system.rounding(probe))


def _gmres(system: System, precondition: Operator, r: jax.Array, _: jax.Array) -> _Cycle:
    """Finds the vector of the Krylov space that leaves the least residual."""
    most, size, target = min(len(r), _RESTART), norm(r), system.target

    def converged(null: jax.Array) -> jax.Array:
        """`null` is the left null vector of the Hessenberg matrix, scaled to start with 1."""
        return ~(size > target * norm(null))

    def extend(state: tuple[Any, ...]) -> tuple[Any, ...]:
        j, basis, hessenberg, null = state
        w = system.times(precondition(basis[j]))
        noise, column = 10 * system.eps * norm(w), jnp.zeros_like(null)
        for _ in range(2):  # the second pass removes what rounding left
            overlap = jnp.matmul(basis.conj(), w, precision="highest")
            w, column = w - jnp.matmul(overlap, basis, precision="highest"), column + overlap
        w = jnp.where(norm(w) <= noise, 0, w)
        length = norm(w).astype(w.dtype)
        null = null.at[j + 1].set(-jnp.sum(null * column) / length)
        column = column.at[j + 1].set(length)
        return j + 1, basis.at[j + 1].set(_unit(w)), hessenberg.at[:, j].set(column), null

    basis = jnp.zeros((most + 1, len(r)), r.dtype).at[0].set(_unit(r))
    hessenberg = jnp.zeros((most + 1, most), r.dtype)
    start = jnp.int32(0), basis, hessenberg, jnp.zeros(most + 1, r.dtype).at[0].set(1)
    end = _while(lambda state: (state[0] < most) & ~converged(state[3]), extend, start, r)
    _, basis, hessenberg, null = end
    weights = jnp.linalg.pinv(hessenberg, rtol=system.eps)[:, 0] * size.astype(r.dtype)
    correction = precondition(jnp.matmul(weights, basis[:-1], precision="highest"))
    return _Cycle(correction, 1, converged(null))


def _while(
    going: Callable[[State], Any], step: Callable[[State], State], start: State, like: jax.Array
) -> State:
    """`while_loop`, with a state that varies over the devices of a `shard_map` as `like` does."""

    def varied(state: State) -> Any:
        return jax.tree.map(lambda leaf: vary_together(jnp.asarray(leaf), like)[0], state)

    end: State = jax.lax.while_loop(going, lambda state: varied(step(state)), varied(start))
    return end


def _first(*cases: tuple[Any, Any], otherwise: Outcome) -> jax.Array:
    """The outcome of the first case whose condition holds."""
    outcome = jnp.int32(otherwise)
    for condition, value in reversed(cases):
        outcome = jnp.where(condition, jnp.int32(value), outcome)
    return jnp.asarray(outcome)


def _unit(x: jax.Array) -> jax.Array:
    return x / jnp.where(norm(x) > 0, norm(x), 1).astype(x.dtype)
