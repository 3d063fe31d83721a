"""`eigsh`: its arguments, batches and errors."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jax_diffspec as jds

from .. import _checks as checks
from .. import _promotion as promotion
from .. import _sums as sums
from .._layout import auto_sharded, batch_of, over_batch, vary_together
from .._matrix import SparseMatrix
from .._solve import host
from .._types import DType
from . import callbacks, derivatives
from .callbacks import Entries, Found, Matrices, Request
from .outcome import CAUSES, Outcome
from .rounding import Rounding


def eigsh(
    A: SparseMatrix,
    k: int,
    M: SparseMatrix | None = None,
    *,
    which: Literal["SA", "LA"] | None = None,
    sigma: ArrayLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Finds `k` solutions of `A @ v = value * M @ v`, with derivatives, and misses none.

    SciPy's ARPACK does the work on the host, in double precision, with SuperLU's factors unless
    those would fill in. The derivatives, by `A` and `M`, in both modes and to second order, are
    those of `jnp.linalg.eigh` at the stored entries. At a repeated value, the vector's derivative
    and the value's second one are NaN.

    Args:
        A: a symmetric or Hermitian matrix with both triangles stored, or a batch of them.
        k: how many pairs, from 1 to the size `n` of `A`. It is static under `jit`.
        M: a Hermitian, positive semidefinite matrix; by default the identity. For `"LA"`, it
            must be definite.
        which: `"SA"` for the lowest values, or `"LA"` for the highest.
        sigma: a real number, for the values nearest to it. Give either this or `which`.

    Returns:
        The values, `(*batch, k)`, in ascending order, and the vectors, in the columns of
        `(*batch, n, k)`. These are orthonormal under `M`, with the same sign or phase on each call.

    Raises:
        numpy.linalg.LinAlgError: if a matrix is not finite or not Hermitian, `M` is indefinite,
            rounding the entries to their dtype could move a value by a tenth, or the search
            fails. Where the result is traced, it is NaN instead.

    Examples:
        >>> from jax_diffspec.sparse import eigsh
        >>> A = SparseMatrix.fromdense(jnp.array([[2.0, -1], [-1, 2]]))
        >>> values, vectors = eigsh(A, 1, which="SA")
        >>> print(values)
        [1.]
        >>> print(jds.grad(lambda A: eigsh(A, 1, which="SA")[0][0])(A).data.round(3))
        [0.5 0.5 0.5 0.5]
    """
    given = [A] if M is None else [A, M]
    _check_matrices(given)
    count = _checked_count(k, A.shape[0])
    _check_choice(which, sigma)
    dtype = _result_dtype(given)
    request = Request(A.shape[0], count, which, Rounding.of(*(matrix.dtype for matrix in given)))

    working_dtype = sums.accumulator(dtype)
    real_dtype = jnp.finfo(working_dtype).dtype
    shift = jnp.asarray(0 if sigma is None else sigma, real_dtype)
    buffers = []
    for matrix in given:
        wide = promotion.promoted(matrix, working_dtype)
        buffers += [wide.data, wide.indices]

    with host.keeping_interrupts():
        found, outcomes = auto_sharded(functools.partial(_find, request), shift, *buffers)
        _raise_on_failure(jds.stop_gradient(outcomes))
        # These are two programs, so that a gradient of the values holds nothing of the vectors'.
        values = auto_sharded(functools.partial(_attach, derivatives.values_of), found, *buffers)
        vectors = auto_sharded(functools.partial(_attach, derivatives.vectors_of), found, *buffers)
    return values.astype(jnp.finfo(dtype).dtype), vectors.astype(dtype)


@functools.partial(jax.jit, static_argnums=0)
def _find(request: Request, sigma: jax.Array, *buffers: jax.Array) -> Any:
    """The pairs and the outcome of each problem of a batch."""

    def find_one(sigma: jax.Array, *buffers: jax.Array) -> tuple[Found, jax.Array]:
        sigma, *varied = vary_together(sigma, *buffers)
        return callbacks.find(request, _matrices(*varied), sigma)

    return over_batch(find_one, (sigma, *buffers), (0, *_ranks(buffers)))


@functools.partial(jax.jit, static_argnums=0)
def _attach(part: Callable[[Matrices, Found], jax.Array], found: Found, *buffers: jax.Array) -> Any:
    """The values or the vectors of each problem of a batch, as functions of its matrices."""

    def attach_one(*arrays: jax.Array) -> jax.Array:
        values, vectors, repeated, *varied = vary_together(*arrays)
        return part(_matrices(*varied), Found(values, vectors, repeated))

    return over_batch(attach_one, (*found, *buffers), (1, 2, 1, *_ranks(buffers)))


def _matrices(data: jax.Array, indices: jax.Array, *of_M: jax.Array) -> Matrices:
    return Matrices(Entries(data, indices), Entries(*of_M) if of_M else None)


def _ranks(buffers: tuple[jax.Array, ...]) -> list[int]:
    """How many axes the data and the indices of each matrix have, apart from batch axes."""
    return [1, 2] * (len(buffers) // 2)


def _raise_on_failure(outcomes: jax.Array) -> None:
    codes = checks.concrete(outcomes)
    if codes is not None and codes.any():
        raise np.linalg.LinAlgError(f"eigsh failed: {CAUSES[Outcome(codes.max())]}")


def _check_matrices(given: list[SparseMatrix]) -> None:
    for name, matrix in zip("AM", given, strict=False):
        if not isinstance(matrix, SparseMatrix):
            raise TypeError(
                f"eigsh takes a SparseMatrix as {name}, not a {type(matrix).__name__}. Convert it "
                "with SparseMatrix.from_scipy, from_bcoo or fromdense."
            )
        checks.refuse_jacobians("eigsh", matrix)
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError(
                f"eigsh got {matrix} as {name}, which is not square. Give a square matrix; for "
                "singular values, take A.T.conj() @ A."
            )
        if matrix.shape != given[0].shape:
            raise ValueError(f"M is {matrix.shape}, but A is {given[0].shape}. Give them one size.")
    batch_of(*(matrix.batch_shape for matrix in given))


def _checked_count(k: int, size: int) -> int:
    if isinstance(k, bool | jax.core.Tracer) or not hasattr(k, "__index__"):
        raise TypeError(
            f"eigsh got k={k!r}. Give the number of pairs as a Python integer; under jit, make it "
            "a static argument."
        )
    count = operator.index(k)
    if not 1 <= count <= size:
        raise ValueError(f"eigsh got k={k} for a matrix of size {size}. Give k from 1 to {size}.")
    return count


def _check_choice(which: str | None, sigma: ArrayLike | None) -> None:
    cure = (
        "Give which='SA' for the lowest values, which='LA' for the highest, or sigma alone for "
        "those nearest to it."
    )
    if which is None and sigma is None:
        raise ValueError(f"eigsh got neither which nor sigma. {cure}")
    if which is not None and sigma is not None:
        raise ValueError(f"eigsh got both which and sigma. {cure}")
    if which not in (None, "SA", "LA"):
        raise ValueError(f"eigsh has no which={which!r}. {cure}")
    if sigma is not None and (jnp.ndim(sigma) or jnp.iscomplexobj(sigma)):
        raise ValueError(f"eigsh got sigma={sigma}. Give one real number; for several, use vmap.")


def _result_dtype(given: list[SparseMatrix]) -> DType:
    dtype = jnp.result_type(*(matrix.dtype for matrix in given))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.result_type(float)
