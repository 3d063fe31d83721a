"""LU factors of a scaled matrix in double precision, by the method that suits its pattern."""

from __future__ import annotations

import functools
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

from .pattern import Pattern

_EPS = float(np.finfo(np.float64).eps)
_SMALLEST_PIVOT = 1e-3  # of the largest entry in its column
_MAX_REFINEMENTS = 3
# A band is stored whole if it has at most so many numbers for each entry, or so many in all.
_BAND_PER_ENTRY = 20
_SMALL_BAND = 1 << 15

# On a symmetric pattern, pivots on the diagonal halve the fill. Narrow panels and no padding of
# supernodes take off another quarter of the time.
ON_THE_DIAGONAL: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": 0.0,  # one pivot off the diagonal spoils the order, and many fill it in
    "relax": 1,
    "panel_size": 4,
    "options": {"SymmetricMode": True},
}
_NARROW = ON_THE_DIAGONAL | {"panel_size": 2}
# The minimum degree order takes quadratic time on a dense row, which COLAMD sets aside.
_AROUND_A_HUB = _NARROW | {"permc_spec": "COLAMD"}

Mode = Literal["N", "T"]  # whether to solve with the matrix, or with its transpose


class LU(Protocol):
    @property
    def nnz(self) -> int:
        """How many numbers the factors hold."""

    def solve(self, b: np.ndarray, mode: Mode, /) -> np.ndarray: ...


def factorise(pattern: Pattern, values: np.ndarray, is_dominant: bool) -> LU | None:
    """The factors of a matrix, or `None` if it has a pivot of zero.

    Its rows and columns must be scaled to entries of at most 1. `is_dominant` says that each
    diagonal entry outweighed the rest of its row before that, so that it is a stable pivot.
    """
    if Band.suits(pattern):
        band = Band(pattern, values)
        return None if band.is_singular else band

    matrix = pattern.matrix(values)
    has_pivots = (
        pattern.has_full_diagonal and abs(values[pattern.diagonal]).min() >= _SMALLEST_PIVOT
    )
    if has_pivots and pattern.is_nearly_symmetric:
        lu = lu_or_none(matrix, _AROUND_A_HUB if pattern.has_a_hub else _NARROW)
        if lu is not None:
            return lu if is_dominant else Refined(matrix, lu, is_last_resort=False)
    return _with_row_exchanges(matrix)


def bytes_of(lu: LU, values: np.ndarray, size: int) -> int:
    """About how much memory the factors of a matrix with these values take."""
    if isinstance(lu, Band):
        return values.itemsize * lu.nnz + 32 * size
    # SuperLU's arrays have room to grow, and the process keeps about as much again for them.
    return 2 * (values.itemsize + 4) * (lu.nnz + len(values)) + 64 * size


def for_many_solves(matrix: scipy.sparse.csc_array, trial: np.ndarray) -> LU | None:
    """The factors of a scaled Hermitian matrix. One trial tells whether solves need a check."""
    lu = lu_or_none(matrix, ON_THE_DIAGONAL) if matrix.diagonal().all() else None
    if lu is not None:
        suitable = Refined(matrix, lu, is_last_resort=True).suited_to(trial)
        if suitable is not None:
            return suitable
    stable = _with_row_exchanges(matrix)
    return None if stable is None else stable.suited_to(trial) or stable


def norm_of_the_inverse(lu: LU, trial: np.ndarray) -> float:
    """An estimate, from one step of the power method."""
    # SciPy's `onenormest` would draw from the user's global random generator.
    x = lu.solve(trial, "N")
    # Unlike NumPy's norm, this one does not overflow, which would turn `x` into zeros.
    norm: Any = scipy.linalg.get_blas_funcs("nrm2", (x,))
    return float(norm(lu.solve(x.conj() / norm(x), "T")))


def _with_row_exchanges(matrix: scipy.sparse.csc_array) -> Refined | None:
    lu = lu_or_none(matrix, {"relax": 1, "panel_size": 4})
    return None if lu is None else Refined(matrix, lu, is_last_resort=True)


def lu_or_none(matrix: scipy.sparse.csc_array, options: dict[str, Any]) -> Any:
    """SuperLU's factors, or `None` if it meets a pivot of zero."""
    try:
        return scipy.sparse.linalg.splu(matrix, **options)
    except RuntimeError as error:
        # SciPy has no class for this error, so only its text tells. Any other is raised.
        if "singular" not in str(error):
            raise
        return None


class Band:
    """LAPACK's factors of a band matrix. Any small matrix passes for one."""

    def __init__(self, pattern: Pattern, values: np.ndarray) -> None:
        self._widths = pattern.below, pattern.above
        self.nnz = self.size(pattern)
        # Each column holds room for the fill, and then its part of the band.
        height = self.nnz // pattern.size
        band = np.zeros(self.nnz, values.dtype)
        band[pattern.cols * np.intp(height - 1) + (pattern.rows + sum(self._widths))] = values
        factor: Any = scipy.linalg.get_lapack_funcs("gbtrf", (values,))
        self._solve: Any = scipy.linalg.get_lapack_funcs("gbtrs", (values,))
        columns = band.reshape(pattern.size, height).T
        self._lu, self._pivots, zero_pivot = factor(columns, *self._widths, overwrite_ab=True)
        self.is_singular = zero_pivot != 0

    @staticmethod
    def size(pattern: Pattern) -> int:
        return pattern.size * (2 * pattern.below + pattern.above + 1)

    @staticmethod
    def suits(pattern: Pattern) -> bool:
        return Band.size(pattern) <= max(_BAND_PER_ENTRY * len(pattern.rows), _SMALL_BAND)

    def solve(self, b: np.ndarray, mode: Mode, /) -> np.ndarray:
        pivots = self._pivots.copy()  # SciPy renumbers them in place, and threads share them
        x, _ = self._solve(self._lu, *self._widths, b, pivots, trans=int(mode == "T"))
        return np.asarray(x)


class _RefinedOnce(NamedTuple):
    """Factors that always take one step of refinement, which is quicker than to check for it."""

    matrices: dict[Mode, Any]
    lu: LU
    nnz: int

    def solve(self, b: np.ndarray, mode: Mode, /) -> np.ndarray:
        x = self.lu.solve(b, mode)
        return np.asarray(x + self.lu.solve(b - self.matrices[mode] @ x, mode))


class Refined:
    """Factors whose pivots may cost digits. Each solve checks its residual, and wins them back.

    Where that fails, factors with row exchanges take over, unless these are such factors.
    """

    def __init__(self, matrix: scipy.sparse.csc_array, lu: LU, is_last_resort: bool) -> None:
        self._matrices: dict[Mode, Any] = {"N": matrix, "T": matrix.T}
        sizes = abs(matrix)
        self._sizes: dict[Mode, Any] = {"N": sizes, "T": sizes.T}
        self._lu = lu
        self._is_last_resort = is_last_resort

    @property
    def nnz(self) -> int:
        return int(self._lu.nnz + 2 * self._matrices["N"].nnz)

    @functools.cached_property
    def _stable(self) -> LU | None:
        return _with_row_exchanges(self._matrices["N"])

    def solve(self, b: np.ndarray, mode: Mode, /) -> np.ndarray:
        x = self._lu.solve(b, mode)
        for refinements in range(_MAX_REFINEMENTS + 1):
            residual, is_exact = self._check(b, x, mode)
            # Nothing can mend a column that was not finite to begin with.
            if is_exact.all() or (is_exact | ~np.isfinite(b).all(axis=0)).all():
                return x
            if refinements < _MAX_REFINEMENTS:
                x[:, ~is_exact] += self._lu.solve(residual[:, ~is_exact], mode)
        if not self._is_last_resort:
            stable = self._stable
            x[:, ~is_exact] = np.nan if stable is None else stable.solve(b[:, ~is_exact], mode)
        return x

    def suited_to(self, trial: np.ndarray) -> LU | None:
        """The quickest way to solve this exactly with no check, if there is one."""
        for lu in (self._lu, _RefinedOnce(self._matrices, self._lu, self.nnz)):
            _, is_exact = self._check(trial, lu.solve(trial, "N"), "N")
            if is_exact.all():
                return lu
        return None

    def _check(self, b: np.ndarray, x: np.ndarray, mode: Mode) -> tuple[np.ndarray, np.ndarray]:
        """The residual, and for each column whether rounding explains it."""
        residual = b - self._matrices[mode] @ x
        rounding = _EPS * (self._sizes[mode] @ abs(x)).max(axis=0)
        return residual, (abs(residual).max(axis=0) <= 50 * rounding) & (rounding < np.inf)
