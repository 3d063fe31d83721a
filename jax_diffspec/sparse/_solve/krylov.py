"""Conjugate gradients and GMRES, for one vector.

They differ from JAX's own in that they:

- say how they ended, by the true residual;
- stop when the residual stagnates;
- run under `shard_map`.

`solve` runs a method in cycles. Each cycle finds a correction for the true residual of the last.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._layout import vary_together
from .outcome import Outcome
from .residual import System, dot, norm

Operator = Callable[[jax.Array], jax.Array]
State = TypeVar("State")

_RESTART = 40  # the most steps in one cycle of GMRES
_MAX_INT32 = 2**31 - 1


class _Cycle(NamedTuple):
    """One run of a method on a residual."""

    correction: jax.Array
    cost: jax.Array | int  # in the units of `maxiter`
    converged: jax.Array  # by its own recurrence, which rounding takes away from the true residual
    fault: jax.Array | int = Outcome.SOLVED.value  # an `Outcome` that would explain a failure


class _Progress(NamedTuple):
    """The state between two cycles."""

    x: jax.Array
    residual: jax.Array
    budget: jax.Array  # what is left of `maxiter`
    going: jax.Array  # whether to run another cycle
    outcome: jax.Array  # the `Outcome`, if the solve ends here


def solve(
    system: System, method: str, x0: jax.Array | None, precondition: Operator, maxiter: int | None
) -> tuple[jax.Array, jax.Array]:
    """The last iterate and the `Outcome`. It restarts from the true residual while that helps."""
    is_cg = method == "cg"
    run_cycle = _cg if is_cg else _gmres

    def restart(last: _Progress) -> _Progress:
        cycle = run_cycle(system, precondition, last.residual, last.budget)
        x = last.x + cycle.correction
        budget = last.budget - cycle.cost
        residual = system.b - system.times(x)
        solved, singular = system.judge(x, residual, cycle.converged, definite=is_cg)

        residual_norm = norm(residual)
        done = solved & (cycle.converged | (residual_norm <= system.target))
        falling = residual_norm < 0.9999 * norm(last.residual)
        if is_cg:  # a cycle that did not converge has already gone on for as long as that helped
            falling &= cycle.converged

        meets_tol = residual_norm <= system.tol * norm(system.b)
        has_budget = budget > 0
        outcome = _first_that_holds(
            (solved, Outcome.SOLVED),
            (meets_tol & has_budget, Outcome.UNEVEN),  # small as a whole, but not in each row
            (cycle.fault != Outcome.SOLVED.value, cycle.fault),
            (~jnp.isfinite(residual_norm), Outcome.BROKE_DOWN),
            (singular, Outcome.SINGULAR),
            ((budget <= 0) & (falling | is_cg), Outcome.OUT_OF_STEPS),
            otherwise=Outcome.STAGNATED,
        )
        return _Progress(x, residual, budget, ~done & falling & has_budget, outcome)

    start = _start(system, x0, maxiter)
    end = _while(lambda progress: progress.going, restart, start, system.b)
    return end.x * system.x_scale, end.outcome


def _start(system: System, x0: jax.Array | None, maxiter: int | None) -> _Progress:
    """The state before the first cycle, in the units of the scaled system."""
    b = system.b
    if x0 is None:
        x = jnp.zeros_like(b)
        residual = b
    else:
        x = jnp.where(norm(b) > 0, x0 / system.x_scale, 0)  # zero solves `b = 0` exactly
        residual = b - system.times(x)

    if maxiter is None:
        maxiter = 10 * len(b)
    budget = min(maxiter, _MAX_INT32)
    # A negation, and not `>`, so that a residual of NaN counts as unsolved.
    unsolved = ~(norm(residual) <= system.target) | system.has_unsolved_rows(x, residual)
    going = unsolved & (budget > 0)
    outcome = _first_that_holds((unsolved, Outcome.OUT_OF_STEPS), otherwise=Outcome.SOLVED)
    return _Progress(x, residual, jnp.int32(budget), going, outcome)


class _Descent(NamedTuple):
    """The state between two steps of conjugate gradients."""

    x: jax.Array
    residual: jax.Array
    direction: jax.Array
    rho: jax.Array  # the product of the residual with the preconditioned residual
    least: jax.Array  # the least norm of a residual so far
    least_at: jax.Array  # the step that reached it
    steps: jax.Array
    first_length: jax.Array  # of the first step; on a definite matrix, all have the same sign
    indefinite: jax.Array | bool


def _cg(system: System, precondition: Operator, rhs: jax.Array, budget: jax.Array) -> _Cycle:
    """Conjugate gradients for `A @ x = rhs`, from zero, for as long as there is hope."""
    hermitian = _is_hermitian(system)
    target = system.target
    # How many steps may pass with no new least residual. On a Hermitian matrix the residual may
    # rightly stay high until the Krylov space is spanned.
    hermitian_patience = min(max(2 * len(rhs), 1000), _MAX_INT32)
    patience = jnp.where(hermitian, hermitian_patience, 100)

    is_on_diagonal = system.indices[:, 0] == system.indices[:, 1]
    diagonal_part = system._replace(data=jnp.where(is_on_diagonal, system.data, 0))
    diagonal_sizes = abs(diagonal_part.times(jnp.ones_like(rhs)))
    # Once `x` times the diagonal is past this size, its rounding swamps `b`: `A` is singular.
    runaway = 10 * jnp.maximum(norm(system.b), norm(rhs)) / system.eps

    def going(state: _Descent) -> jax.Array:
        improved_lately = state.steps - state.least_at < patience
        is_bounded = norm(diagonal_sizes * abs(state.x)) < runaway
        hopeful = improved_lately & is_bounded
        return jnp.asarray((norm(state.residual) > target) & (state.steps < budget) & hopeful)

    def step(state: _Descent) -> _Descent:
        image = system.times(state.direction)
        length = state.rho / dot(state.direction, image)
        x = state.x + length * state.direction
        residual = state.residual - length * image
        preconditioned = precondition(residual)
        steps = state.steps + 1
        rho = dot(residual, preconditioned)

        residual_norm = norm(residual)
        is_better = residual_norm < 0.99 * state.least
        first_length = jnp.where(steps == 1, length.real, state.first_length)
        has_turned = (length.real * first_length <= 0) | jnp.isinf(length)
        return _Descent(
            x=x,
            residual=residual,
            direction=preconditioned + rho / state.rho * state.direction,
            rho=rho,
            least=jnp.where(is_better, residual_norm, state.least),
            least_at=jnp.where(is_better, steps, state.least_at),
            steps=steps,
            first_length=first_length,
            indefinite=state.indefinite | has_turned | (state.rho == 0),
        )

    preconditioned = precondition(rhs)
    zero = jnp.int32(0)
    start = _Descent(
        x=jnp.zeros_like(rhs),
        residual=rhs,
        direction=preconditioned,
        rho=dot(rhs, preconditioned),
        least=norm(rhs),
        least_at=zero,
        steps=zero,
        first_length=norm(rhs),  # only its dtype counts, since the first step replaces it
        indefinite=False,
    )
    end = _while(going, step, start, rhs)
    fault = _first_that_holds(
        (~hermitian, Outcome.NOT_HERMITIAN),
        (end.indefinite, Outcome.INDEFINITE),
        otherwise=Outcome.SOLVED,
    )
    return _Cycle(end.x, end.steps, norm(end.residual) <= target, fault)


def _is_hermitian(system: System) -> jax.Array:
    """Whether the matrix and its conjugate transpose act alike on one irregular vector.

    Comparing their entries would need a sort. The answer only sets how long `_cg` persists and how
    a failure is explained, so a wrong one cannot make a wrong solution pass.
    """
    positions = jnp.arange(len(system.b), dtype=system.b.real.dtype)
    probe = jnp.sin(positions**1.5 + 1).astype(system.b.dtype)
    difference = system.times(probe) - system.times(probe, transpose=True).conj()
    return norm(difference) <= 100 * norm(system.rounding(probe))


class _Arnoldi(NamedTuple):
    """The state between two steps of GMRES."""

    steps: jax.Array
    basis: jax.Array  # orthonormal rows that span the Krylov space, and then rows of zeros
    hessenberg: jax.Array  # the preconditioned matrix in that basis
    null: jax.Array  # the left null vector of `hessenberg`, scaled to start with 1


def _gmres(system: System, precondition: Operator, rhs: jax.Array, _: jax.Array) -> _Cycle:
    """Finds the vector of the Krylov space that leaves the least residual in `A @ x = rhs`."""
    max_steps = min(len(rhs), _RESTART)
    rhs_norm = norm(rhs)
    target = system.target

    def converged(state: _Arnoldi) -> jax.Array:
        # The least residual has the norm `rhs_norm / norm(null)`. NaN ends the cycle too.
        return ~(rhs_norm > target * norm(state.null))

    def going(state: _Arnoldi) -> jax.Array:
        return (state.steps < max_steps) & ~converged(state)

    def extend(state: _Arnoldi) -> _Arnoldi:
        last, basis, hessenberg, null = state
        vector = system.times(precondition(basis[last]))
        noise = 10 * system.eps * norm(vector)

        # Gram-Schmidt against the basis. The second pass removes what rounding left.
        column = jnp.zeros_like(null)
        for _ in range(2):
            overlap = jnp.matmul(basis.conj(), vector, precision="highest")
            vector = vector - jnp.matmul(overlap, basis, precision="highest")
            column = column + overlap
        vector = jnp.where(norm(vector) <= noise, 0, vector)

        length = norm(vector).astype(vector.dtype)
        new = last + 1
        null = null.at[new].set(-jnp.sum(null * column) / length)
        column = column.at[new].set(length)
        basis = basis.at[new].set(_unit(vector))
        hessenberg = hessenberg.at[:, last].set(column)
        return _Arnoldi(new, basis, hessenberg, null)

    start = _Arnoldi(
        steps=jnp.int32(0),
        basis=jnp.zeros((max_steps + 1, len(rhs)), rhs.dtype).at[0].set(_unit(rhs)),
        hessenberg=jnp.zeros((max_steps + 1, max_steps), rhs.dtype),
        null=jnp.zeros(max_steps + 1, rhs.dtype).at[0].set(1),
    )
    end = _while(going, extend, start, rhs)

    # In the basis, `rhs` is its norm times the first unit vector. This solves by least squares.
    weights = jnp.linalg.pinv(end.hessenberg, rtol=system.eps)[:, 0] * rhs_norm.astype(rhs.dtype)
    correction = precondition(jnp.matmul(weights, end.basis[:-1], precision="highest"))
    return _Cycle(correction, cost=1, converged=converged(end))


def _while(
    going: Callable[[State], jax.Array],
    step: Callable[[State], State],
    start: State,
    like: jax.Array,
) -> State:
    """`while_loop`, with a state that varies over the devices of a `shard_map` as `like` does."""

    def varied_leaf(leaf: ArrayLike) -> jax.Array:
        return vary_together(jnp.asarray(leaf), like)[0]

    def varied(state: State) -> State:
        varied_state: State = jax.tree.map(varied_leaf, state)
        return varied_state

    end: State = jax.lax.while_loop(going, lambda state: varied(step(state)), varied(start))
    return end


def _first_that_holds(*cases: tuple[ArrayLike, ArrayLike], otherwise: Outcome) -> jax.Array:
    """Of several pairs of a condition and an outcome, the outcome of the first that holds."""
    outcome = jnp.int32(otherwise)
    for condition, value in reversed(cases):
        outcome = jnp.where(condition, jnp.int32(value), outcome)
    return jnp.asarray(outcome)


def _unit(vector: jax.Array) -> jax.Array:
    """The vector scaled to length one. Zero stays zero."""
    length = norm(vector)
    return vector / jnp.where(length > 0, length, 1).astype(vector.dtype)
