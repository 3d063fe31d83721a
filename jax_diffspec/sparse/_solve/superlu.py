"""Direct solves on the host, with a cache of factorisations.

A factorisation has no fixed size, so JAX cannot carry it to the backward pass. That pass finds it
again by the matrix's content. Only the worker thread of `host.py` touches the cache.
"""

from __future__ import annotations

import dataclasses
import functools
import warnings
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from .. import _convert as convert
from .._layout import vary_together
from .._product import kernel
from .._recent import Recent
from . import host
from .outcome import Outcome

if TYPE_CHECKING:
    from .factors import Factors

# A fit makes a new matrix at each step, so old ones get little room. The latest few get more.
_MAX_BYTES = 64 << 20
_FEW = 8
_MAX_BYTES_OF_FEW = 512 << 20

# From this condition number on, a matrix counts as singular even in double precision.
_SINGULAR = 0.1 / np.finfo(np.float64).eps


@dataclasses.dataclass
class _Entry:
    """What the cache keeps for one matrix."""

    factors: Factors | Outcome  # the factors, or the reason why there are none
    warned: bool = False  # whether the user has been told of its condition number

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self.factors, Outcome) else self.factors.nbytes


def _is_too_much(count: int, nbytes: int) -> bool:
    """Whether the cache must drop an entry. It always keeps one, however large."""
    limit = _MAX_BYTES if count > _FEW else _MAX_BYTES_OF_FEW
    return count > 1 and nbytes > limit


_cache = Recent[_Entry](_is_too_much)


def _entry_for(data: np.ndarray, indices: np.ndarray, size: int) -> _Entry:
    return _cache.find((data, indices), size, lambda: _Entry(_factorise(data, indices, size)))


def solve(
    data: jax.Array, indices: jax.Array, b: jax.Array, transpose: bool, check: bool
) -> tuple[jax.Array, jax.Array]:
    """The solution for each column of `b`, all NaN if there is none, and the `Outcome`."""
    fill = functools.partial(_on_host, transpose=transpose, check=check)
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


def _on_host(
    results: list[np.ndarray],
    data: np.ndarray,
    indices: np.ndarray,
    b: np.ndarray,
    *,
    transpose: bool,
    check: bool,
) -> None:
    """The callback. The worker thread solves, and `x` and the outcomes go into `results`."""
    fill = functools.partial(_solve_each, transpose=transpose, check=check)
    conditions = host.fill_on_worker(fill, results, data, indices, b)
    if conditions:
        warnings.warn(
            f"solve: the matrix is singular to {data.dtype} precision (condition number about "
            f"{max(conditions):.1e}), so the result may mean nothing. Use float64, regularise it, "
            "or pass check=False.",
            _singular_warning(),
            stacklevel=1,
        )


@functools.cache
def _singular_warning() -> type[Warning]:
    """The class of the warning. It derives from SciPy's, so a filter for that catches it too.

    It is made on first use, since SciPy is slow to import.
    """
    import scipy.linalg

    return type("SingularWarning", (jds.DiffspecWarning, scipy.linalg.LinAlgWarning), {})


@np.errstate(all="ignore")
def _solve_each(
    results: list[np.ndarray],
    data: np.ndarray,
    indices: np.ndarray,
    b: np.ndarray,
    transpose: bool,
    check: bool,
) -> list[float]:
    """Fills in `x` and the outcomes, and gives the condition numbers that deserve a warning.

    Each array has one leading axis for each `vmap`, of size 1 where it is not mapped.
    """
    x, outcomes = results
    batch_shape = np.broadcast_shapes(data.shape[:-1], indices.shape[:-2])
    size = b.shape[-2]
    data = np.broadcast_to(data, batch_shape + data.shape[-1:])
    indices = np.broadcast_to(indices, batch_shape + indices.shape[-2:])
    b = np.broadcast_to(b, x.shape)

    conditions = []
    for matrix_index in np.ndindex(batch_shape):
        served = host.served_by(matrix_index, batch_shape)
        entry = _entry_for(data[matrix_index], indices[matrix_index], size)
        factors = entry.factors
        # `not <`, so that a condition number of NaN counts as singular.
        if check and not isinstance(factors, Outcome) and not factors.condition < _SINGULAR:
            factors = Outcome.SINGULAR
        if isinstance(factors, Outcome):
            x[served] = np.nan
            outcomes[served] = factors
            continue

        # All the right-hand sides of this matrix become the columns of one solve.
        sides = np.moveaxis(b[served], -2, 0)
        solutions = factors.solve(sides.reshape(size, -1), transpose)
        x[served] = np.moveaxis(solutions.reshape(sides.shape), 0, -2)
        outcomes[served] = Outcome.SOLVED
        if check and not entry.warned and factors.condition > 2 / np.finfo(data.dtype).eps:
            entry.warned = True
            conditions.append(factors.condition)
    return conditions


def _factorise(data: np.ndarray, indices: np.ndarray, size: int) -> Factors | Outcome:
    from .factors import factorise  # SciPy is slow to import

    wide = data.astype(np.promote_types(data.dtype, np.float64))
    return factorise(convert.to_scipy(wide, indices, (size, size)))
