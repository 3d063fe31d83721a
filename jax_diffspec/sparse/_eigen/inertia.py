"""Counting eigenvalues by the signs of pivots.

By Sylvester's law of inertia, if `A - shift * M = L D L^H`, then as many entries of `D` are
negative as eigenvalues lie below `shift`. SuperLU's factors have that form if every pivot was on
the diagonal. Such pivots can be tiny, so the factors are tested before their signs are believed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.sparse

from .._solve import factors
from .._types import ScipyMatrix
from . import blas, multipliers
from .pencil import EPS, Pencil


class SymmetricFactors(NamedTuple):
    """The factors of a Hermitian matrix, with every pivot on the diagonal."""

    solve: Callable[[np.ndarray], np.ndarray]
    negatives: int  # how many of the pivots are negative


def count_below(pencil: Pencil, shift: float) -> int | None:
    """How many eigenvalues lie below `shift`, or `None` if this shift cannot tell."""
    return _negatives(pencil.shifted(shift), pencil.is_multiplier)


def has_redundant_constraints(pencil: Pencil) -> bool:
    """Whether a constraint follows from the others, so that every shift gives a singular matrix."""
    is_exact = multipliers.exact_among(pencil.A, pencil.has_mass)
    if not is_exact.any():
        return False
    return _negatives(multipliers.with_unit_stiffness(pencil.A, is_exact), is_exact) is None


def definite_factors(matrix: ScipyMatrix) -> SymmetricFactors | None:
    """The factors of a matrix if all its pivots are positive, which also makes them stable."""
    if not (matrix.diagonal().real > 0).all():
        return None
    found = _factorise(matrix)
    if found is None or found.negatives:
        return None
    return found


def is_positive_definite(matrix: ScipyMatrix) -> bool:
    """Whether a Hermitian matrix is positive definite by more than rounding."""
    if (2 * matrix.diagonal().real > (1 + 1e-8) * abs(matrix).sum(axis=1)).all():
        return True  # the diagonal dominates, as that of lumped masses does
    found = definite_factors(matrix)
    return found is not None and _has_inertia_of(matrix, found)


def is_semidefinite(matrix: ScipyMatrix, eps: float) -> bool:
    """Whether a Hermitian matrix is positive semidefinite but for rounding to `eps`, and not 0."""
    row_sums = abs(matrix).sum(axis=1)
    used = np.flatnonzero(row_sums)
    if not used.size or not (matrix.diagonal().real[used] > 0).all():
        return False
    slack = scipy.sparse.diags_array(max(eps, 256 * EPS) * row_sums[used])
    return is_positive_definite(matrix[used][:, used] + slack)


def _negatives(matrix: ScipyMatrix, is_multiplier: np.ndarray) -> int | None:
    """How many eigenvalues are negative, beside one for each multiplier, if the pivots can tell."""
    found = _factorise_saddle(matrix, is_multiplier) if is_multiplier.any() else _factorise(matrix)
    if found is None or not _has_inertia_of(matrix, found):
        return None
    return found.negatives - int(is_multiplier.sum())


def _factorise_saddle(matrix: ScipyMatrix, is_multiplier: np.ndarray) -> SymmetricFactors | None:
    basis = multipliers.basis_with_pivots(matrix, is_multiplier)
    adjoint = basis.T.conj()
    found = _factorise(adjoint @ matrix @ basis)
    if found is None:
        return None
    return SymmetricFactors(lambda b: basis @ found.solve(adjoint @ b), found.negatives)


def _factorise(matrix: ScipyMatrix) -> SymmetricFactors | None:
    # A full diagonal also rules out a structurally singular matrix, on which SuperLU is unsafe.
    if not matrix.diagonal().all() or not np.isfinite(matrix.data).all():
        return None
    lu = factors.lu_or_none(matrix.tocsc(), factors.ON_THE_DIAGONAL)
    if lu is None or not np.array_equal(lu.perm_r, lu.perm_c):
        return None
    pivots = lu.U.diagonal()
    # Exact pivots are real. This test fails for NaN too.
    if not (abs(pivots.imag) < 0.1 * abs(pivots.real)).all():
        return None
    return SymmetricFactors(lu.solve, int((pivots.real < 0).sum()))


def _has_inertia_of(matrix: ScipyMatrix, found: SymmetricFactors) -> bool:
    """Whether rounding has left the signs of the pivots as they should be.

    Let `F` be the product of the factors. If `I - inv(F) @ matrix` contracts, then no matrix
    between the two is singular, so no eigenvalue changes its sign on the way from one to the
    other. A few steps of the power method measure the contraction.
    """
    error = np.random.default_rng(0).standard_normal(matrix.shape[0]).astype(matrix.dtype)
    for _ in range(3):
        error /= blas.norm(error)
        error -= found.solve(matrix @ error)
        if not error.any():
            return True
    return bool(blas.norm(error) < 0.1)
