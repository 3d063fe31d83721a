"""One run of ARPACK, for the pairs nearest to a shift among those that are not yet known."""

from __future__ import annotations

import inspect
import weakref
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse.linalg

from .complement import Complement
from .inverse import Inverse
from .pencil import Pairs, Pencil

_TOLERANCE = 1e-12  # of a residual, relative to the terms that cancel in it

# A run resolves a pair only to the rounding of the one nearest to the shift. Pairs that are this
# many times farther are left for the next run, in which the nearest is deflated.
_WIDEST_RANGE = 1e5


class Deflated:
    """The inverse of `A - shift * M`, on the complement of the known eigenvectors."""

    def __init__(self, pencil: Pencil, inverse: Inverse, known: np.ndarray) -> None:
        self.pencil = pencil
        self.inverse = inverse
        self.complement = Complement(pencil, known)
        # ARPACK's test of convergence turns absolute for an operator that is far below 1.
        self.gain: float = max(1, abs(inverse.shift))

    def solve(self, b: np.ndarray) -> np.ndarray:
        b = self.complement.project_forces(b.reshape(len(b), -1))
        return np.asarray(self.gain * self.complement.project(self.inverse.solve(b)))


class Run(NamedTuple):
    """What one run brought."""

    pairs: Pairs  # those whose residuals are small
    converged: bool  # whether ARPACK ended with as many as it was asked for


def more_pairs(operator: Deflated, count: int, restarts: int, rng: np.random.Generator) -> Run:
    """Seeks `count` new pairs."""
    pencil = operator.pencil
    _, vectors = _run(operator, count, _TOLERANCE / 100, restarts, rng)
    converged = vectors.shape[1] >= count
    if pencil.is_singular:
        # ARPACK cannot see the part of a vector that has no mass. A solve replaces that part.
        vectors = operator.solve(pencil.M @ vectors)
    # The vector of a penalty must be free of rounding in the other rows, though its residual does
    # not show that. Otherwise it would spoil the vectors that are made orthogonal to it.
    is_at_a_penalty = operator.gain > _WIDEST_RANGE
    for _ in range(3):
        pairs = operator.complement.ritz_pairs(vectors)
        distances = abs(pairs.values - operator.inverse.shift)
        pairs = pairs.take(distances <= _WIDEST_RANGE * distances.min(initial=np.inf))
        accurate = pairs.residuals <= _TOLERANCE * pairs.sizes
        if accurate.all() and not is_at_a_penalty:
            break
        # A step of inverse iteration clears the rounding from rows with a large penalty.
        vectors = operator.solve(pencil.M @ pairs.vectors)
    return Run(pairs.take(accurate), converged)


def nearer_shift(operator: Deflated, rng: np.random.Generator) -> float:
    """A shift just short of the nearest unknown eigenvalue, from a rough estimate of that."""
    values, _ = _run(operator, 1, 1e-2, 20, rng)
    if not values.size:
        return operator.inverse.shift
    return float(operator.inverse.shift + 0.97 * operator.gain * values[0].real)


def _run(
    operator: Deflated, count: int, tol: float, restarts: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The pairs that converged. Each value is a distance from the shift, divided by the gain."""
    pencil = operator.pencil
    # SciPy leaves its operator in a reference cycle, which any thread may collect. SuperLU's
    # factors must be freed on this one, so SciPy gets no strong reference to them.
    weak = weakref.proxy(operator)
    as_scipy: Any = scipy.sparse.linalg.LinearOperator
    inverse = as_scipy(pencil.A.shape, lambda b: weak.solve(b), dtype=pencil.A.dtype)
    return call(
        pencil.A,
        count,
        rng,
        M=None if pencil.is_standard else pencil.M,
        sigma=0.0,
        OPinv=inverse,
        v0=operator.complement.project(pencil.random_vector(rng)[:, None])[:, 0],
        ncv=min(operator.complement.dimension, max(2 * count + 1, 20)),
        tol=tol,
        maxiter=restarts,
    )


def call(
    matrix: Any, count: int, rng: np.random.Generator, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """SciPy's ARPACK on a Hermitian matrix or operator. It gives the pairs that converged."""
    # For a complex matrix, SciPy's `eigsh` only calls `eigs`, and drops `rng` on the way.
    is_complex = matrix.dtype.kind == "c"
    arpack: Any = scipy.sparse.linalg.eigs if is_complex else scipy.sparse.linalg.eigsh
    seeding = {"rng": rng} if "rng" in inspect.signature(arpack).parameters else {}
    try:
        values, vectors = arpack(matrix, count, **options, **seeding)
    except scipy.sparse.linalg.ArpackNoConvergence as error:
        values, vectors = error.eigenvalues, error.eigenvectors
    except scipy.sparse.linalg.ArpackError:
        values, vectors = np.zeros(0), np.zeros((matrix.shape[0], 0))
    finite = np.isfinite(values) & np.isfinite(vectors).all(axis=0)
    return values[finite], vectors[:, finite].astype(matrix.dtype)
