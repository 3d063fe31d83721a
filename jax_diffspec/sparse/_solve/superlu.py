"""Direct solves on the host, with a cache of factorisations.

A factorisation has no fixed size, so it cannot be a residual. The backward pass finds it again by
the matrix's content. Only the worker thread touches the cache.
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
_FEW, _MAX_BYTES_OF_FEW = 8, 512 << 20

_SINGULAR = 0.1 / np.finfo(np.float64).eps


@dataclasses.dataclass
class _Entry:
    factors: Factors | Outcome
    warned: bool = False

    @property
    def nbytes(self) -> int:
        return 0 if isinstance(self.factors, Outcome) else self.factors.nbytes


def _is_too_much(count: int, nbytes: int) -> bool:
    return count > 1 and nbytes > (_MAX_BYTES if count > _FEW else _MAX_BYTES_OF_FEW)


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
    x, outcome, _ = vary_together(*host.call(fill, results, data, indices, b), b)
    return x, outcome


def _refuse_export(_: jax.Array, exported: bool) -> None:
    if exported:
        raise NotImplementedError(
            "solve(method='direct') calls SciPy on the host, which jax.export cannot store. Use "
            "method='cg' or 'gmres', or a function that runs in JAX."
        )


def _on_host(results: list[np.ndarray], *args: np.ndarray, transpose: bool, check: bool) -> None:
    # The worker gets copies: after an interrupt it runs on, while XLA frees these buffers.
    own = [*map(np.empty_like, results), *map(np.copy, args)]
    doubts = host.on_worker(lambda: _solve_each(*own, transpose=transpose, check=check))
    for result, found in zip(results, own, strict=False):
        result[...] = found
    if doubts:
        warnings.warn(
            f"solve: the matrix is singular to {args[0].dtype} precision (condition number about "
            f"{max(doubts):.1e}), so the result may mean nothing. Use float64, regularise it, or "
            "pass check=False.",
            _singular_warning(),
            stacklevel=1,
        )


@functools.cache
def _singular_warning() -> type[Warning]:
    """A filter for SciPy's warning catches it too. SciPy is imported only when it is needed."""
    import scipy.linalg

    return type("SingularWarning", (jds.DiffspecWarning, scipy.linalg.LinAlgWarning), {})


@np.errstate(all="ignore")
def _solve_each(*arrays: np.ndarray, transpose: bool, check: bool) -> list[float]:
    """Fills `x` and `outcomes`, and gives the condition numbers that deserve a warning."""
    x, outcomes, data, indices, b = arrays
    matrices, size = np.broadcast_shapes(data.shape[:-1], indices.shape[:-2]), b.shape[-2]
    data = np.broadcast_to(data, matrices + data.shape[-1:])
    indices = np.broadcast_to(indices, matrices + indices.shape[-2:])
    b, doubts = np.broadcast_to(b, x.shape), []
    for at in np.ndindex(matrices):
        served = tuple(i if n > 1 else slice(None) for i, n in zip(at, matrices, strict=True))
        entry = _entry_for(data[at], indices[at], size)
        factors = entry.factors
        if check and not isinstance(factors, Outcome) and not factors.condition < _SINGULAR:
            factors = Outcome.SINGULAR
        if isinstance(factors, Outcome):
            x[served], outcomes[served] = np.nan, factors
            continue
        sides = np.moveaxis(b[served], -2, 0)
        found = factors.solve(sides.reshape(size, -1), transpose)
        x[served] = np.moveaxis(found.reshape(sides.shape), 0, -2)
        outcomes[served] = Outcome.SOLVED
        if check and not entry.warned and factors.condition > 2 / np.finfo(data.dtype).eps:
            entry.warned = True
            doubts.append(factors.condition)
    return doubts


def _factorise(data: np.ndarray, indices: np.ndarray, size: int) -> Factors | Outcome:
    from .factors import factorise  # SciPy is slow to import

    wide = data.astype(np.promote_types(data.dtype, np.float64))
    return factorise(convert.to_scipy(wide, indices, (size, size)))
