"""Running the method of a solve on one matrix. Nothing here is differentiated."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .. import _entries as entries
from .._layout import vary_together
from .._matrix import SparseMatrix
from .._product.bands import Bands
from . import direct, krylov
from .krylov import Operator
from .outcome import Outcome
from .residual import System

Solver = Callable[[SparseMatrix, jax.Array], ArrayLike]
Solution = tuple[jax.Array, jax.Array]  # `x`, and the `Outcome` of its worst column


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of `solve` that are no arrays. They are a static argument of `jit`."""

    method: str | Solver
    tol: float | None
    maxiter: int | None
    preconditioner: str | Operator | None
    check: bool

    @property
    def name(self) -> str:
        """What an error calls the method."""
        return self.method if isinstance(self.method, str) else "the method's function"


def run(
    options: Options,
    A: SparseMatrix,
    b: jax.Array,
    transpose: bool,
    bands: Bands | None,
    x0: jax.Array | None = None,
) -> Solution:
    """Solves `A @ x = b`, or `A.T @ x = b`, for `b` of shape `(n,)` or `(n, k)`.

    `bands` are those of the matrix that is solved with, if they are known.
    """
    if not b.size:
        outcome, _ = vary_together(jnp.int32(Outcome.SOLVED), b)
        return b, outcome
    if options.method == "direct":
        columns = b.reshape(len(b), -1)
        x, outcome = direct.solve(A.data, A.indices, columns, transpose, options.check)
        return x.reshape(b.shape), outcome

    if transpose:
        A = A.T
    # XLA would evaluate each operation on a closed-over matrix while it compiles, and slowly.
    data, indices, bands = jax.lax.optimization_barrier((A.data, A.indices, bands))

    def iterate(b: jax.Array, x0: jax.Array | None) -> Solution:
        system = System.scaled(data, indices, b, options.tol, bands)
        precondition = _preconditioner(options, system, transpose)
        return krylov.solve(system, options.name, x0, precondition, options.maxiter)

    def verify(b: jax.Array, x: jax.Array) -> Solution:
        system = System.scaled(data, indices, b, options.tol)
        scaled_x = x / system.x_scale
        residual = system.b - system.times(scaled_x)
        solved, singular = system.judge(scaled_x, residual, converged=True)
        failure = jnp.where(singular, Outcome.SINGULAR.value, Outcome.INACCURATE.value)
        return x, jnp.where(solved, Outcome.SOLVED.value, failure).astype(jnp.int32)

    if callable(options.method):
        result = _checked_like(b, options.method(A, b), "the method's function")
        x, outcomes = _for_each_column(verify, b, result)
    else:
        x, outcomes = _for_each_column(iterate, b, x0)
    if options.check:
        x = jnp.where(outcomes[None] == Outcome.SOLVED.value, x, jnp.nan)
    return x, outcomes.max()


def _for_each_column(
    solve_vector: Callable[..., Solution], b: jax.Array, x: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """`solve_vector(b, x)` for a vector, or for each column. Each has an `Outcome` of its own."""
    if b.ndim == 1:
        return solve_vector(b, x)
    return jax.vmap(solve_vector, in_axes=1, out_axes=(1, 0))(b, x)


def _preconditioner(options: Options, system: System, transpose: bool) -> Operator:
    """An approximate inverse of the system's matrix, which is already transposed."""
    preconditioner = options.preconditioner
    if preconditioner is None:
        return lambda r: r
    if isinstance(preconditioner, str):  # "jacobi"
        size = len(system.b)
        diagonal = entries.diagonal(system.data, system.indices, (size, size), 0)
        return lambda r: r / jnp.where(diagonal == 0, 1, diagonal)

    # The user's function is for the matrix as it was given: not scaled, and not transposed.
    def apply(r: jax.Array) -> jax.Array:
        return _checked_like(r, preconditioner(r), "the preconditioner") * system.data_scale

    def as_if_hermitian(r: jax.Array) -> jax.Array:
        return apply(r.conj()).conj()

    def transposed(r: jax.Array) -> jax.Array:
        (image,) = jax.linear_transpose(apply, r)(r)
        return jnp.asarray(image)

    if not transpose:
        return apply
    if options.method == "gmres" and _traces(transposed, system.b):
        return transposed
    # For "cg" this is the transpose. For "gmres" it may be a poor one, which can cost steps or
    # convergence, but the solution is still judged by its true residual.
    return as_if_hermitian


def _traces(function: Operator, argument: jax.Array) -> bool:
    """Whether JAX can trace the function, which only an attempt can tell."""
    try:
        jax.eval_shape(function, argument)
    except Exception:  # JAX has many ways to say that it cannot transpose a callback or a loop
        return False
    return True


def _checked_like(argument: jax.Array, result: object, source: str) -> jax.Array:
    """What a user's function returned, as an array with the shape and dtype of its argument."""
    if getattr(result, "shape", None) != argument.shape:
        what = f"shape {result.shape}" if hasattr(result, "shape") else f"a {type(result).__name__}"
        raise ValueError(
            f"{source} returned {what} for an argument of shape {argument.shape}. Return one array "
            "of that shape."
        )
    array, _ = vary_together(jnp.asarray(result, argument.dtype), argument)
    return array
