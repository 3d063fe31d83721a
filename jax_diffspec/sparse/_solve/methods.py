"""Running the method of a solve on one matrix. Nothing here is differentiated."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .. import _entries as entries
from .._layout import vary_together
from .._matrix import SparseMatrix
from . import krylov, superlu
from .krylov import Operator
from .outcome import Outcome
from .residual import System

Solver = Callable[[SparseMatrix, jax.Array], Any]
Solution = tuple[jax.Array, jax.Array]  # `x`, and the `Outcome` of its worst column


@dataclasses.dataclass(frozen=True)
class Options:
    method: str | Solver
    tol: float | None
    maxiter: int | None
    preconditioner: str | Operator | None
    check: bool

    @property
    def name(self) -> str:
        return self.method if isinstance(self.method, str) else "the method's function"


def run(
    options: Options, A: SparseMatrix, b: jax.Array, transpose: bool, x0: jax.Array | None = None
) -> Solution:
    """Solves `A @ x = b`, or `A.T @ x = b`, for `b` of shape `(n,)` or `(n, k)`."""
    if not b.size:
        return b, vary_together(jnp.int32(Outcome.SOLVED), b)[0]
    if options.method == "direct":
        columns = b.reshape(len(b), -1)
        x, outcome = superlu.solve(A.data, A.indices, columns, transpose, options.check)
        return x.reshape(b.shape), outcome
    A = A.T if transpose else A
    # XLA would evaluate each operation on a closed-over matrix while it compiles, and slowly.
    data, indices = jax.lax.optimization_barrier((A.data, A.indices))

    def iterate(b: jax.Array, x0: jax.Array | None) -> Solution:
        system = System.scaled(data, indices, b, options.tol)
        precondition = _preconditioner(options, system, transpose)
        return krylov.solve(system, options.name, x0, precondition, options.maxiter)

    def test(b: jax.Array, x: jax.Array) -> Solution:
        system = System.scaled(data, indices, b, options.tol)
        scaled = x / system.x_scale
        solved, singular = system.judge(scaled, system.b - system.times(scaled), converged=True)
        failure = jnp.where(singular, Outcome.SINGULAR.value, Outcome.INACCURATE.value)
        return x, jnp.where(solved, Outcome.SOLVED.value, failure).astype(jnp.int32)

    one: Callable[..., Solution] = iterate
    if callable(options.method):
        one, x0 = test, _like(b, options.method(A, b), "the method's function")
    x, outcomes = one(b, x0) if b.ndim == 1 else jax.vmap(one, 1, (1, 0))(b, x0)
    if options.check:
        x = jnp.where(outcomes[None] == Outcome.SOLVED.value, x, jnp.nan)
    return x, outcomes.max()


def _preconditioner(options: Options, system: System, transpose: bool) -> Operator:
    """An approximate inverse of the system's matrix, which is already transposed."""
    given = options.preconditioner
    if given is None:
        return lambda r: r
    if isinstance(given, str):
        diagonal = entries.diagonal(system.data, system.indices, (len(system.b),) * 2, 0)
        return lambda r: r / jnp.where(diagonal == 0, 1, diagonal)

    def apply(r: jax.Array) -> jax.Array:
        return _like(r, given(r), "the preconditioner") * system.data_scale

    def as_if_hermitian(r: jax.Array) -> jax.Array:
        return apply(r.conj()).conj()

    def transposed(r: jax.Array) -> jax.Array:
        return jnp.asarray(jax.linear_transpose(apply, r)(r)[0])

    if not transpose:
        return apply
    if options.method == "gmres" and _traces(transposed, system.b):
        return transposed
    return as_if_hermitian


def _traces(function: Operator, argument: jax.Array) -> bool:
    try:
        jax.eval_shape(function, argument)
    except Exception:  # JAX has many ways to say that it cannot transpose a callback or a loop
        return False
    return True


def _like(given: jax.Array, result: Any, source: str) -> jax.Array:
    if getattr(result, "shape", None) != given.shape:
        what = f"shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise ValueError(
            f"{source} returned {what} for an argument of shape {given.shape}. Return one array "
            "of that shape."
        )
    return vary_together(jnp.asarray(result, given.dtype), given)[0]
