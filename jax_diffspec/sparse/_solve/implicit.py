"""`solve`: linear systems, with derivatives from the implicit function theorem."""

from __future__ import annotations

import functools
from typing import Literal, TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_diffspec as jds

from .. import _checks as checks
from .. import _entries as entries
from .. import _promotion as promotion
from .. import _sums as sums
from .._layout import auto_sharded, over_batch, sharding_of, vary_together
from .._matrix import SparseMatrix, require_matrix, unchecked
from .._product.bands import Bands, dealt
from . import host, methods
from .krylov import Operator
from .methods import Options, Solution, Solver
from .outcome import CAUSES, Outcome

BothBands: TypeAlias = tuple[Bands | None, Bands | None]
"""Those of a matrix, and those of its transpose."""

_OPTIONS_OF = {
    "direct": (),
    "cg": ("tol", "maxiter", "x0", "preconditioner"),
    "gmres": ("tol", "maxiter", "x0", "preconditioner"),
}


def solve(
    A: SparseMatrix,
    b: ArrayLike,
    method: Literal["direct", "cg", "gmres"] | Solver = "direct",
    *,
    tol: float | None = None,
    maxiter: int | None = None,
    x0: ArrayLike | None = None,
    preconditioner: Literal["jacobi"] | Operator | None = None,
    check: bool = True,
) -> jax.Array:
    """Solves `A @ x = b`, with implicit derivatives in both modes and to any order.

    Args:
        A: a square matrix, or a batch of them.
        b: one right-hand side, `(n,)`, or one in each column of `(*batch, n, k)`.
        method: `"direct"` factorises with SciPy, on the host. `"cg"` needs a Hermitian, positive
            definite matrix, and `"gmres"` takes any. A function `(A, b) -> x` must be traceable
            but needs no derivative; it gets `A.T` for the transpose.
        tol: the relative residual that an iterative method or a function must reach, where
            rounding allows: by default `1e-5` in single precision, and `1e-10` in double.
        maxiter: the most steps of `"cg"`, or restarts of `"gmres"`; by default `10 * n`.
        x0: a first guess for an iterative method, in the shape of `b`. It has no derivative.
        preconditioner: `"jacobi"`, or a linear function of a vector that is near the inverse of A.
        check: if false, returns what the method found, with no test of conditioning or convergence.

    Returns:
        `x`, in the shape of `b` with the batch axes of both.

    Raises:
        numpy.linalg.LinAlgError: if the matrix is singular to the precision of its dtype, or the
            method does not converge. Where the result is traced, and in a derivative, it is NaN.

    Examples:
        >>> from jax_diffspec.sparse import solve
        >>> A = SparseMatrix.fromdense(jnp.array([[2.0, 0], [0, 4]]))
        >>> print(jds.grad(lambda A: solve(A, jnp.ones(2)).sum())(A).data)
        [-0.25   -0.0625]
    """
    _check_options(method, tol=tol, maxiter=maxiter, x0=x0, preconditioner=preconditioner)
    data, indices, rhs, guess = _checked_operands(A, b, x0)
    options = Options(method, tol, maxiter, preconditioner, check)
    operands = [data, indices, rhs]
    if guess is not None:
        operands.append(guess)

    # The sharding of `x`: as `b` on its batch axes and columns, and whole on all other axes.
    if rhs.ndim > 1:
        *of_batch, _, of_columns = sharding_of(rhs)
        spec = [*of_batch, None, of_columns]
    else:
        spec = [None]
    batch_axes_of_A_alone = A.indices.ndim - max(rhs.ndim, 2)
    spec = [None] * batch_axes_of_A_alone + spec

    # A function may close over tracers or change, so it cannot be a static argument of `jit`.
    has_a_function = callable(method) or callable(preconditioner)
    run = functools.partial(_solve if has_a_function else _solve_jitted, options)
    with host.keeping_interrupts():
        x, outcomes = auto_sharded(run, _bands_for(method, A), *operands, spec=spec, extras=1)
        if check:
            _raise_on_failure(options, *jds.stop_gradient((A, rhs, x, outcomes)))
    return cast(jax.Array, x)


def _bands_for(method: str | Solver, A: SparseMatrix) -> BothBands:
    """The bands of a concrete pattern, which make an iteration several times as quick on a CPU.

    They are arguments of the program, so that a new pattern of the same kind compiles nothing.
    """
    if method not in ("cg", "gmres") or A.batch_shape or jax.default_backend() != "cpu":
        return None, None
    indices = checks.concrete(A.indices)
    if indices is None:
        return None, None
    return dealt(indices, A.shape, transpose=False), dealt(indices, A.shape, transpose=True)


def _solve(
    options: Options, bands: BothBands, data: jax.Array, indices: jax.Array, *sides: jax.Array
) -> Solution:
    """Solves with each matrix of a batch. `sides` is `b`, and then `x0` if there is one."""
    dtype = data.dtype
    working_dtype = sums.accumulator(dtype)

    def solve_one(data: jax.Array, indices: jax.Array, *sides: jax.Array) -> Solution:
        wide_data = data.astype(working_dtype)
        wide_sides = [side.astype(working_dtype) for side in sides]
        data, indices, b, *guesses = vary_together(wide_data, indices, *wide_sides)
        A = unchecked(data, indices, (len(b), len(b)))
        if guesses:
            x, outcome = _from_guess(options, A, bands, b, guesses[0])
        else:
            x, outcome = _implicit(options, A, bands, b)
        return x.astype(dtype), outcome

    # How many axes each operand has, apart from its batch axes.
    side_ranks = [min(side.ndim, 2) for side in sides]
    solution: Solution = over_batch(solve_one, (data, indices, *sides), (1, 2, *side_ranks))
    return solution


_solve_jitted = jax.jit(_solve, static_argnums=0)


def _implicit(options: Options, A: SparseMatrix, bands: BothBands, b: jax.Array) -> Solution:
    """A solve whose derivatives are further solves, with the matrix or with its transpose."""
    solution: Solution = jax.lax.custom_linear_solve(
        lambda x: A @ x,
        b,
        solve=lambda _, rhs: methods.run(options, A, rhs, transpose=False, bands=bands[0]),
        transpose_solve=lambda _, rhs: methods.run(options, A, rhs, transpose=True, bands=bands[1]),
        has_aux=True,
    )
    return solution


def _from_guess(
    options: Options, A: SparseMatrix, bands: BothBands, b: jax.Array, x0: jax.Array
) -> Solution:
    """A guess at `x` is no guess at its derivatives, so those come from a solve of their own."""
    # The search is a jaxpr, so that what a preconditioner closes over loses its derivative too.
    search = jax.make_jaxpr(lambda: methods.run(options, A, b, False, bands[0], x0))()
    x, outcome = jax.core.eval_jaxpr(search.jaxpr, jds.stop_gradient(search.consts))
    residual = b - A @ x
    # This right-hand side is zero, which costs no step, but it has the residual's derivatives.
    zero = residual - jax.lax.stop_gradient(residual)
    correction, _ = _implicit(options, A, bands, zero)
    return x + correction, outcome


def _raise_on_failure(
    options: Options, A: SparseMatrix, b: jax.Array, x: jax.Array, outcomes: jax.Array
) -> None:
    """Explains an `x` that is not finite, which is how every failure shows. A traced one passes."""
    solution = checks.concrete(x)
    codes = checks.concrete(outcomes)
    if solution is None or codes is None or np.isfinite(solution).all():
        return
    stored = jnp.where(entries.is_stored(A.indices, A.shape), A.data, 0)
    is_double = jnp.finfo(solution.dtype).bits == 64
    wider = "" if is_double else "Float64 may suffice: set jax_enable_x64 before you build A. "
    if _is_known_not_finite(stored) or _is_known_not_finite(b):
        cause = "A or b holds NaN or inf. Remove those values."
    elif codes.any():
        cause = CAUSES[Outcome(codes.max())].format(
            method=options.name, dtype=solution.dtype, wider=wider
        )
    else:
        cause = f"the solution overflows {solution.dtype}. {wider}Scale A or b."
    raise np.linalg.LinAlgError(f"solve failed: {cause}")


def _is_known_not_finite(array: jax.Array) -> bool:
    values = checks.concrete(array)
    return values is not None and not np.isfinite(values).all()


def _check_options(method: str | Solver, **options: object) -> None:
    if not callable(method) and method not in list(_OPTIONS_OF):
        raise ValueError(
            f"solve has no method {method!r}. Choose one of {list(_OPTIONS_OF)}, or pass a "
            "function (A, b) -> x."
        )
    takes = ("tol",) if callable(method) else _OPTIONS_OF[method]
    passed = [name for name, value in options.items() if value is not None]
    unused = [name for name in passed if name not in takes]
    if unused:
        raise ValueError(
            f"the options {unused} do not apply to method={method!r}. Drop them, or use 'cg' or "
            "'gmres'."
        )
    preconditioner = options["preconditioner"]
    is_jacobi = isinstance(preconditioner, str) and preconditioner == "jacobi"
    if not (preconditioner is None or callable(preconditioner) or is_jacobi):
        raise ValueError(
            f"solve has no preconditioner {preconditioner!r}. Pass 'jacobi', or a function of a "
            "vector, such as lambda r: M @ r."
        )


def _checked_operands(
    A: SparseMatrix, b: ArrayLike, x0: ArrayLike | None
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """The matrix's data in the dtype of the result, its indices, and `b` and `x0` as arrays."""
    require_matrix(A, "solve")
    if checks.block_rank(A.data, A.indices):
        raise ValueError(
            f"solve got {A}, a Jacobian with trailing axes for its input. Solve with the matrix "
            "itself, inside the function that you differentiate."
        )
    if A.shape[0] != A.shape[1]:
        raise ValueError(f"solve got {A}, which is not square. Give a square matrix.")
    rhs = jnp.asarray(b)
    n = A.shape[0]
    row_axis = max(rhs.ndim - 2, 0)
    if rhs.ndim == 0 or rhs.shape[row_axis] != n:
        raise ValueError(f"b has shape {rhs.shape}, but A is {A.shape}. Give ({n},) or ({n}, k).")
    dtype = jnp.result_type(A.dtype, rhs)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = jnp.result_type(float)
    A = promotion.promoted(A, dtype)
    if x0 is None:
        return A.data, A.indices, rhs, None
    guess = jnp.asarray(x0)
    if guess.shape[-2:] != rhs.shape[-2:]:
        raise ValueError(f"x0 has shape {guess.shape}, but b has {rhs.shape}. Give it b's shape.")
    return A.data, A.indices, rhs, guess
