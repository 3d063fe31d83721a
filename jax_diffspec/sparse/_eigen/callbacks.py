"""The two calls from a compiled program to the host: for eigenpairs, and for a bordered solve.

On the host, each array has one leading axis for each `vmap`, of size 1 where it is not mapped.
The modules that need SciPy are imported on first use, since it is slow to import.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _convert as convert
from .._layout import vary_together
from .._product import kernel
from .._solve import host
from .._types import ScipyMatrix, Shape
from .outcome import Outcome, SearchError
from .rounding import Rounding


@dataclasses.dataclass(frozen=True)
class Request:
    """The arguments of `eigsh` that are no arrays. They are a static argument of `jit`."""

    size: int
    k: int
    which: str | None
    rounding: Rounding


class Entries(NamedTuple):
    """The buffers of one square matrix."""

    data: jax.Array
    indices: jax.Array


class Matrices(NamedTuple):
    """The two matrices of a problem, in one dtype. An `M` of `None` is the identity."""

    A: Entries
    M: Entries | None


class Found(NamedTuple):
    """The eigenpairs as the host gives them, with no derivative. They are NaN after a failure."""

    values: jax.Array
    vectors: jax.Array
    repeated: jax.Array  # for each value, 1 if another eigenvalue equals it, returned or not


def find(request: Request, matrices: Matrices, sigma: jax.Array) -> tuple[Found, jax.Array]:
    """The pairs, and the `Outcome`. `sigma` is read only if the request has no `which`."""
    dtype = matrices.A.data.dtype
    results = [
        jax.ShapeDtypeStruct((request.k,), jnp.finfo(dtype).dtype),
        jax.ShapeDtypeStruct((request.size, request.k), dtype),
        jax.ShapeDtypeStruct((request.k,), np.int32),
        jax.ShapeDtypeStruct((), np.int32),
    ]
    operands = jax.lax.stop_gradient([sigma, *_buffers(matrices)])
    outputs = host.call_on_worker(functools.partial(_find_each, request), results, *operands)
    values, vectors, repeated, outcome, _ = vary_together(*outputs, matrices.A.data)
    return Found(values, vectors, repeated), outcome


def solve_bordered(matrices: Matrices, found: Found, sides: jax.Array) -> jax.Array:
    """Solves the system of `bordered.py` for each pair, with the matching column of `sides`.

    The column of a repeated value, whose system is singular, is zero.
    """
    results = [jax.ShapeDtypeStruct(sides.shape, sides.dtype)]
    (solutions,) = host.call_on_worker(_solve_each, results, sides, *found, *_buffers(matrices))
    solutions, _ = vary_together(solutions, sides)
    return solutions


def _buffers(matrices: Matrices) -> list[jax.Array]:
    """The data and indices of `A`, and then those of `M` if there is one."""
    buffers = []
    for matrix in matrices:
        if matrix is not None:
            indices = kernel.while_lowering(_refuse_export, matrix.indices.astype(jnp.int32))
            buffers += [matrix.data, indices]
    return buffers


def _refuse_export(_: jax.Array, exported: bool) -> None:
    if exported:
        raise NotImplementedError(
            "eigsh calls SciPy on the host, which jax.export cannot store. Compute the pairs "
            "outside the exported function, or use jnp.linalg.eigh(A.todense())."
        )


@np.errstate(all="ignore")
def _find_each(
    request: Request, results: list[np.ndarray], sigma: np.ndarray, *buffers: np.ndarray
) -> None:
    from .search import search

    values, vectors, repeated, outcomes = results
    for index in np.ndindex(outcomes.shape):
        A, M = _scipy_matrices(buffers, index, request.size)
        try:
            result = search(
                A, M, request.k, request.which, float(_at(sigma, index)), request.rounding
            )
            values[index], vectors[index], repeated[index] = result
            if not (np.isfinite(values[index]).all() and np.isfinite(vectors[index]).all()):
                raise SearchError(Outcome.OVERFLOW)
            outcomes[index] = Outcome.FOUND
        except (SearchError, np.linalg.LinAlgError) as error:
            values[index] = np.nan
            vectors[index] = np.nan
            repeated[index] = False
            # A `LinAlgError` means that one of LAPACK's dense methods failed.
            outcome = error.outcome if isinstance(error, SearchError) else Outcome.NOT_CONVERGED
            outcomes[index] = outcome


@np.errstate(all="ignore")
def _solve_each(
    results: list[np.ndarray],
    sides: np.ndarray,
    values: np.ndarray,
    vectors: np.ndarray,
    repeated: np.ndarray,
    *buffers: np.ndarray,
) -> None:
    from . import bordered
    from .pencil import Pencil, hermitian_part

    (solutions,) = results
    solutions[...] = 0
    sides = np.broadcast_to(sides, solutions.shape)
    size, k = vectors.shape[-2:]
    rank = solutions.ndim - 2
    batch_shapes = [array.shape[:rank] for array in (values, vectors, *buffers)]
    batch_shape = np.broadcast_shapes(*batch_shapes)
    wide = np.promote_types(sides.dtype, np.float64)

    for index in np.ndindex(batch_shape):
        served = host.served_by(index, batch_shape)
        if np.isnan(_at(values, index)).any():
            solutions[served] = np.nan
            continue
        systems = None
        is_repeated = _at(repeated, index) != 0
        for pair in range(k):
            # All the right-hand sides of this pair become the columns of one solve.
            own_sides = sides[served][..., pair]
            if is_repeated[pair] or not own_sides.any():
                continue
            if systems is None:
                A, M = _scipy_matrices(buffers, index, size)
                pencil = Pencil.scaled(hermitian_part(A), None if M is None else hermitian_part(M))
                systems = bordered.Systems(pencil, _at(vectors, index).astype(wide))
            columns = own_sides.reshape(-1, size + 1).T.astype(wide)
            solved = systems.solve(pair, columns)
            solutions[served][..., pair] = solved.T.reshape(own_sides.shape)


def _at(array: np.ndarray, index: Shape) -> np.ndarray:
    """One member of a batch. An axis of size 1 serves every position."""
    lengths = array.shape[: len(index)]
    own = tuple(min(position, length - 1) for position, length in zip(index, lengths, strict=True))
    return np.asarray(array[own])


def _scipy_matrices(
    buffers: Sequence[np.ndarray], index: Shape, size: int
) -> tuple[ScipyMatrix, ScipyMatrix | None]:
    """`A` and `M` of one member of a batch, in double precision."""

    import scipy.sparse

    def matrix(data: np.ndarray, indices: np.ndarray) -> ScipyMatrix:
        wide = _at(data, index).astype(np.promote_types(data.dtype, np.float64))
        coordinates = _at(indices, index)
        if coordinates.min(initial=0) >= 0 and coordinates.max(initial=0) < size:
            summed = scipy.sparse.csr_array((wide, tuple(coordinates.T)), (size, size))
        else:  # to drop the padding takes several times as long
            summed = convert.to_scipy(wide, coordinates, (size, size))
        summed.eliminate_zeros()  # a stored zero must not decide the method
        return summed

    of_A = buffers[:2]
    of_M = buffers[2:]
    return matrix(*of_A), matrix(*of_M) if of_M else None
