"""All the pairs at once, where few rows have mass, or where many pairs are wanted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import scipy.linalg

from . import census, shifts
from .census import Target
from .complement import Complement
from .outcome import Outcome, SearchError
from .pencil import Pairs, Pencil

_SMALL = 64  # up to this size, or 4 * k, the dense matrix is no larger than ARPACK's workspace
_TOLERANCE = 1e-11  # of a residual, relative to the terms that cancel in it
_NO_MASS = 1e-13  # an eigenvalue of `M` below this, relative to its diagonal, is zero
_SHIFTS = (-0.73, -0.73e-3, -0.73e3)  # near a typical row, and unlikely to be eigenvalues


def suits(pencil: Pencil, k: int) -> bool:
    return pencil.freedoms <= max(_SMALL, 4 * k)


def search(pencil: Pencil, target: Target, k: int) -> tuple[Pairs, float] | None:
    """Ordered pairs, and a radius within which none is missing. `None` if they are inaccurate."""
    if pencil.is_singular:
        return _search_finite(pencil, target, k)
    for vectors in _attempts(pencil):
        pairs = target.ordered(pencil.measured(vectors))
        if _are_accurate(pairs, target, k):
            return pairs, np.inf
    return None


def _are_accurate(pairs: Pairs, target: Target, k: int) -> bool:
    accurate = pairs.residuals <= _TOLERANCE * pairs.sizes
    # An inaccurate pair does no harm if its value is surely farther than the wanted ones.
    distances = target.distances(pairs.values)
    unwanted = distances - pairs.errors > distances[k - 1]
    return bool((accurate | unwanted).all())


def _attempts(pencil: Pencil) -> Iterator[np.ndarray]:
    """All the eigenvectors, by one method and then by another."""
    A, M = pencil.A.toarray(), pencil.M.toarray()
    yield scipy.linalg.eigh(A, M)[1]

    # The QR method keeps the digits of small rows beside a penalty, if the large rows come first.
    # The reduction by Cholesky's factor needs them last, or it would add them to the small ones.
    order = np.argsort(abs(A.diagonal()) / pencil.masses, kind="stable")
    root = np.linalg.cholesky(M[order][:, order])
    inverse = scipy.linalg.solve_triangular(root, np.eye(pencil.size), lower=True)
    reduced = inverse @ A[order][:, order] @ inverse.conj().T
    _, vectors = scipy.linalg.eigh(reduced[::-1, ::-1], driver="ev", check_finite=False)
    yield (inverse.conj().T @ vectors[::-1])[np.argsort(order)]


def _search_finite(pencil: Pencil, target: Target, k: int) -> tuple[Pairs, float] | None:
    """For a singular `M`. The responses to its columns span the vectors of the finite values."""
    rows = np.flatnonzero(pencil.has_mass)
    roots = np.sqrt(pencil.masses[rows])
    block = pencil.M[rows][:, rows].toarray() / np.outer(roots, roots)
    weights, directions = np.linalg.eigh(block)
    directions = directions[:, weights > _NO_MASS]
    most = min(directions.shape[1], pencil.freedoms)
    if most < k:
        raise SearchError(Outcome.M_SINGULAR)
    if pencil.binds_masses.any():
        # Only the inertial forces of allowed motions give the multipliers of an eigenvector.
        constraints = pencil.A[np.flatnonzero(pencil.binds_masses)][:, rows].toarray() / roots
        directions = block @ directions @ scipy.linalg.null_space(constraints @ directions)
    loads = np.zeros((pencil.size, directions.shape[1]), pencil.A.dtype)
    loads[rows] = roots[:, None] * directions

    everything = Complement(pencil, loads[:, :0])
    for shift in _SHIFTS:
        pairs = target.ordered(everything.ritz_pairs(shifts.near(pencil, shift).solve(loads)))
        if len(pairs.values) < k or not _are_accurate(pairs, target, k):
            continue
        if len(pairs.values) == most:
            return pairs, np.inf
        # Constraints leave fewer values than masses, but rounding may have lost some as well.
        count = census.take_census(pencil, target, pairs, k)
        if count is not None and count.missing(target, pairs) == 0:
            return pairs, count.radius
    return None
