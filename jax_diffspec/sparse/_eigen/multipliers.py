"""Lagrange multipliers: unknowns with no mass, whose rows are constraints on the others.

    A = [ K   C^H ]     M = [ M  0 ]
        [ C   0   ]         [ 0  0 ]

The finite values are those of `K` and `M` on the null space of `C`. Each multiplier adds one
negative pivot to `A - shift * M` at every shift. So does one with a negative diagonal entry, which
softens its constraint.
"""

from __future__ import annotations

import numpy as np
import scipy.sparse

from .._types import ScipyMatrix

_HUB = 32  # an unknown in more constraints than this would join them all in one dense block


def among(A: ScipyMatrix, has_mass: np.ndarray) -> np.ndarray:
    """For each unknown, whether it is a multiplier. No entry joins two of them."""
    if has_mass.all():
        return ~has_mass
    diagonal = A.diagonal().real
    could_be = ~has_mass & (diagonal <= 0)
    return np.asarray(could_be & (A.astype(bool) @ could_be.astype(int) == (diagonal != 0)))


def exact_among(A: ScipyMatrix, has_mass: np.ndarray) -> np.ndarray:
    """For each unknown, whether it is a multiplier with a zero on the diagonal."""
    is_multiplier = among(A, has_mass)
    return is_multiplier & (A.diagonal() == 0) if is_multiplier.any() else is_multiplier


def scales(A: ScipyMatrix, is_exact: np.ndarray) -> np.ndarray:
    """Powers of 2 that take each exact constraint near a norm of 1, and leave the other rows."""
    exact = np.flatnonzero(is_exact)
    sizes = abs(A[exact])
    # This is within a small factor of the norm, and squares nothing.
    norms = np.sqrt(sizes.sum(axis=1)) * np.sqrt(sizes.max(axis=1).toarray().ravel())
    exponents = np.zeros(len(is_exact), int)
    exponents[exact] = np.frexp(norms)[1]
    return np.asarray(np.ldexp(1.0, -exponents))


def basis_with_pivots(matrix: ScipyMatrix, is_multiplier: np.ndarray) -> ScipyMatrix:
    """A triangular `T` for which `T^H @ matrix @ T` has the same inertia, and no zero block.

    Each multiplier also moves the unknowns that it constrains, by `-C^H / D`. Since the row sums
    `D` outweigh `K`, that leaves a negative definite block in the place of the zeros.
    """
    entries = scipy.sparse.coo_array(matrix)
    is_coupling = is_multiplier[entries.col] & ~is_multiplier[entries.row]
    rows, cols = entries.row[is_coupling], entries.col[is_coupling]
    moves = -entries.data[is_coupling] / abs(matrix).sum(axis=1)[rows]

    size = len(is_multiplier)
    is_at_a_hub = np.bincount(rows, minlength=size)[rows] > _HUB
    has_another = np.bincount(cols[~is_at_a_hub], minlength=size)[cols] > 0
    kept = ~(is_at_a_hub & has_another)
    moved = scipy.sparse.csr_array((moves[kept], (rows[kept], cols[kept])), matrix.shape)
    return scipy.sparse.eye_array(size, format="csr") + moved


def with_unit_stiffness(A: ScipyMatrix, is_multiplier: np.ndarray) -> ScipyMatrix:
    """`A` with the identity for `K`. It is singular just if the constraints are redundant."""
    others = scipy.sparse.diags_array(1.0 * ~is_multiplier)
    return (A - others @ A @ others + others).tocsr()
