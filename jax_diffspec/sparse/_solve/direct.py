"""Direct solves on the host, with a cache of factorisations.

A factorisation has no fixed size, so JAX cannot carry it to the backward pass. That pass finds it
again by the matrix's content. Only the worker thread of `host.py` touches the cache.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from .._layout import vary_together
from .._product import kernel
from .._recent import Recent
from . import at_hand, host
from .outcome import Outcome

if TYPE_CHECKING:
    from .systems import Prepared

# A fit makes a new matrix at each step, so old ones get little room. The latest few get more.
_MAX_BYTES = 64 << 20
_FEW = 8
_MAX_BYTES_OF_FEW = 512 << 20


def _is_too_much(count: int, nbytes: int) -> bool:
    """Whether the cache must drop an entry. It always keeps one, however large."""
    limit = _MAX_BYTES if count > _FEW else _MAX_BYTES_OF_FEW
    return count > 1 and nbytes > limit


_cache: Recent[Prepared] = Recent(_is_too_much)


def solve(
    data: jax.Array, indices: jax.Array, b: jax.Array, transpose: bool, check: bool
) -> tuple[jax.Array, jax.Array]:
    """The solution for each column of `b`, all NaN if there is none, and the `Outcome`."""
    fill = functools.partial(_fill, transpose=transpose, check=check)
    results = jax.ShapeDtypeStruct(b.shape, b.dtype), jax.ShapeDtypeStruct((), np.int32)
    indices = kernel.while_lowering(_refuse_export, indices.astype(jnp.int32))
    x, outcome = host.call(fill, results, data, indices, b)
    x, outcome, _ = vary_together(x, outcome, b)
    return x, outcome


def _refuse_export(_: jax.Array, exported: bool) -> None:
    if exported:
        raise NotImplementedError(
            "solve(method='direct') calls SciPy on the host, which jax.export cannot store. Use "
            "method='cg' or 'gmres', or a function that runs in JAX."
        )


def _fill(
    results: list[np.ndarray],
    data: np.ndarray,
    indices: np.ndarray,
    b: np.ndarray,
    transpose: bool,
    check: bool,
) -> None:
    """Fills in `x` and the outcomes, on the worker unless the system is at hand."""
    system = at_hand.find(data, indices, b)
    if system is None:
        on_worker = functools.partial(_solve_each, transpose=transpose, check=check)
        host.fill_on_worker(on_worker, results, data, indices, b)
        return
    x, outcome = results
    with np.errstate(all="ignore"):
        x[...], outcome[...] = _solve_with(system, b, transpose, check)


@np.errstate(all="ignore")
def _solve_each(
    results: list[np.ndarray],
    data: np.ndarray,
    indices: np.ndarray,
    b: np.ndarray,
    transpose: bool,
    check: bool,
) -> None:
    """Each array has one leading axis for each `vmap`, of size 1 where it is not mapped."""
    x, outcomes = results
    size = b.shape[-2]
    if x.ndim == 2:  # The bookkeeping of a batch would take longer than a small solve.
        system = _prepared(data, indices, size)
        at_hand.offer(data, indices, b, system)
        x[...], outcomes[...] = _solve_with(system, b, transpose, check)
        return
    batch_shape = np.broadcast_shapes(data.shape[:-1], indices.shape[:-2])
    data = np.broadcast_to(data, batch_shape + data.shape[-1:])
    indices = np.broadcast_to(indices, batch_shape + indices.shape[-2:])
    b = np.broadcast_to(b, x.shape)

    for matrix in np.ndindex(batch_shape):
        # All the right-hand sides of this matrix become the columns of one solve.
        served = host.served_by(matrix, batch_shape)
        sides = b[served].swapaxes(0, -2)
        columns = sides.reshape(size, -1)
        system = _prepared(data[matrix], indices[matrix], size)
        solutions, outcomes[served] = _solve_with(system, columns, transpose, check)
        x[served] = solutions.reshape(sides.shape).swapaxes(0, -2)


def _prepared(data: np.ndarray, indices: np.ndarray, size: int) -> Prepared:
    from .systems import prepare  # SciPy is slow to import

    return _cache.find((data, indices), size, lambda: prepare(data, indices, size))


def _solve_with(
    system: Prepared, b: np.ndarray, transpose: bool, check: bool
) -> tuple[np.ndarray, Outcome]:
    x = system.solve(b, transpose, check)
    if isinstance(x, Outcome):
        return np.full(b.shape, np.nan), x
    return x, Outcome.SOLVED
