"""`solve`: linear systems, with derivatives from the implicit function theorem."""

from __future__ import annotations

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_diffspec as jds

from . import checks, entries, kernel, krylov, superlu
from .layout import auto_sharded, over_batch, spec_of, vary_together
from .matrix import SparseMatrix

_FAILURES = {
    "direct": "the matrix is singular. Remove its null space, or add a small diagonal.",
    "cg": "cg did not converge. It needs a Hermitian, positive definite matrix. Raise maxiter or "
    "tol, or use float64 or method='direct'.",
    "gmres": "gmres did not converge: the matrix may be singular or ill-conditioned. Raise maxiter "
    "or tol, or use float64 or method='direct'.",
}


def solve(
    A: SparseMatrix,
    b: ArrayLike,
    method: Literal["direct", "cg", "gmres"] = "direct",
    *,
    tol: float | None = None,
    maxiter: int | None = None,
) -> jax.Array:
    """The `x` with `A @ x = b`, for `b` of shape `(n,)` or `(*batch, n, k)`.

    Args:
        A: a square matrix, or a batch of them.
        b: one right-hand side, or one in each column.
        method: `"direct"` is SciPy's SuperLU, on the host. `"cg"` needs a Hermitian, positive
            definite matrix, and `"gmres"` takes any.
        tol: the relative residual at which an iterative method stops: by default `1e-5` in
            single precision, and `1e-10` in double.
        maxiter: the most steps of `"cg"`, or restarts of `"gmres"`.

    Raises:
        numpy.linalg.LinAlgError: if the matrix is singular or the method does not converge. Where
            the result is traced, and in a derivative, it is NaN instead.
    """
    rhs = _checked(A, b, method, iterative_options=(tol, maxiter) != (None, None))
    spec = [*spec_of(rhs)[:-2], None, spec_of(rhs)[-1]] if rhs.ndim > 1 else [None]
    spec = [None] * (A.indices.ndim - max(rhs.ndim, 2)) + spec
    run = functools.partial(_solve, method=method, tol=tol, maxiter=maxiter)
    x: jax.Array = auto_sharded(run, A.data, A.indices, rhs, spec=spec)
    found, data, given = map(checks.concrete, jds.stop_gradient((x, A.data, rhs)))
    if found is not None and not np.isfinite(found).all():
        finite = all(value is None or np.isfinite(value).all() for value in (data, given))
        cause = _FAILURES[method] if finite else "A or b holds NaN or inf. Remove those values."
        raise np.linalg.LinAlgError(f"solve failed: {cause}")
    return x


def _checked(A: Any, b: Any, method: str, iterative_options: bool) -> jax.Array:
    if not isinstance(A, SparseMatrix):
        raise TypeError(
            f"solve takes a SparseMatrix, not a {type(A).__name__}. Convert it with "
            "SparseMatrix.from_scipy, from_bcoo or fromdense."
        )
    if method not in _FAILURES:
        raise ValueError(f"solve has no method {method!r}. Choose one of {list(_FAILURES)}.")
    if method == "direct" and iterative_options:
        raise ValueError("tol and maxiter do not apply to method='direct'. Drop them, or use 'cg'.")
    if A.shape[0] != A.shape[1] or A.data.shape != A.indices.shape[:-1]:
        raise ValueError(f"solve got {A}, which is not square. Give a square matrix.")
    rhs = jnp.asarray(b)
    if rhs.ndim == 0 or rhs.shape[max(rhs.ndim - 2, 0)] != A.shape[0]:
        n = A.shape[0]
        raise ValueError(f"b has shape {rhs.shape}, but A is {A.shape}. Give ({n},) or ({n}, k).")
    return rhs


@functools.partial(jax.jit, static_argnames=("method", "tol", "maxiter"))
def _solve(data: Any, indices: Any, b: Any, method: str, tol: Any, maxiter: Any) -> Any:
    dtype = jnp.result_type(data, b, float)
    work = entries.accumulator(dtype)

    def one(data: jax.Array, indices: jax.Array, b: jax.Array) -> jax.Array:
        columns = b[:, None] if b.ndim == 1 else b
        data, indices, columns = vary_together(data.astype(work), indices, columns.astype(work))

        def inverse(transpose: bool, _: Any, rhs: jax.Array) -> jax.Array:
            if method == "direct":
                return superlu.solve(data, indices, rhs, transpose)
            return krylov.solve(data, indices, rhs, transpose, method, tol, maxiter)

        x: jax.Array = jax.lax.custom_linear_solve(
            lambda x: kernel.product(data, indices, x, len(x), False),
            columns,
            functools.partial(inverse, False),
            functools.partial(inverse, True),
        )
        return x.reshape(b.shape).astype(dtype)

    return over_batch(one, (data, indices, b), (1, 2, min(b.ndim, 2)))
