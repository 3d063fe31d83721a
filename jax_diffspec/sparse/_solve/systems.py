"""One matrix of a direct solve, made ready, with the test of whether its solutions have meaning."""

from __future__ import annotations

from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse.linalg

from . import factors
from .outcome import Outcome
from .pattern import Pattern, nonzeros_of

# From this condition number on, a matrix counts as singular even in double precision.
_SINGULAR = 0.1 / np.finfo(np.float64).eps


class Prepared(Protocol):
    @property
    def nbytes(self) -> int: ...

    @property
    def suits_any_thread(self) -> bool:
        """Whether it does without SuperLU, which is bound to the worker."""

    def solve(self, b: np.ndarray, transpose: bool, check: bool) -> np.ndarray | Outcome:
        """Solves `A @ x = b`, or `A.T @ x = b`, for each column of `b`; or tells why it cannot."""


def prepare(data: np.ndarray, indices: np.ndarray, size: int) -> Prepared:
    pattern, values = nonzeros_of(data, indices, size)
    if not np.isfinite(values).all():
        return _Failed(Outcome.BROKE_DOWN)
    if pattern.is_singular:  # SuperLU would write out of bounds
        return _Failed(Outcome.STRUCTURALLY_SINGULAR)
    max_condition = min(_SINGULAR, 2 / float(np.finfo(data.dtype).eps))
    if pattern.is_triangular:
        return _Triangle(pattern, values, max_condition)

    # Scaling keeps a badly scaled matrix from passing for a singular one.
    sizes = abs(values)
    row_scales = _scales(sizes, pattern.rows, size)
    by_rows = row_scales.take(pattern.rows)
    sizes *= by_rows
    is_dominant = not factors.Band.suits(pattern) and _is_dominant(pattern, sizes)
    column_scales = _scales(sizes, pattern.cols, size)
    by_columns = column_scales.take(pattern.cols)
    sizes *= by_columns

    lu = factors.factorise(pattern, values * by_rows * by_columns, is_dominant)
    if lu is None:
        return _Failed(Outcome.SINGULAR)
    norm = np.add.reduceat(sizes, pattern.starts[:-1]).max()
    condition = norm * factors.norm_of_the_inverse(lu, pattern.trial.astype(values.dtype))
    nbytes = factors.bytes_of(lu, values, size)
    return _Factorised(lu, row_scales, column_scales, bool(condition < max_condition), nbytes)


class _Failed(NamedTuple):
    outcome: Outcome
    nbytes: int = 0
    suits_any_thread: bool = True

    def solve(self, b: np.ndarray, transpose: bool, check: bool) -> Outcome:
        return self.outcome


class _Factorised(NamedTuple):
    lu: factors.LU  # that of `diag(row_scales) @ A @ diag(column_scales)`
    row_scales: np.ndarray
    column_scales: np.ndarray
    is_well_conditioned: bool
    nbytes: int

    @property
    def suits_any_thread(self) -> bool:
        return isinstance(self.lu, factors.Band)

    def solve(self, b: np.ndarray, transpose: bool, check: bool) -> np.ndarray | Outcome:
        if check and not self.is_well_conditioned:
            return Outcome.SINGULAR
        rows, columns = self.row_scales[:, None], self.column_scales[:, None]
        if transpose:
            return np.asarray(rows * self.lu.solve(columns * b, "T"))
        return np.asarray(columns * self.lu.solve(rows * b, "N"))


class _Triangle:
    """It needs no factors. Each solution is judged by itself, since it may grow and be accurate."""

    suits_any_thread = False

    def __init__(self, pattern: Pattern, values: np.ndarray, max_condition: float) -> None:
        self._diagonal = values[pattern.diagonal, None]
        self._unit = pattern.matrix(values / self._diagonal.take(pattern.cols))
        self._sizes = pattern.matrix(abs(values))
        self._is_lower = pattern.above == 0
        self._trial = pattern.trial
        self._max_condition = max_condition
        self.nbytes = (values.itemsize + 12) * len(values) + 32 * pattern.size

    def solve(self, b: np.ndarray, transpose: bool, check: bool) -> np.ndarray | Outcome:
        x = self._substitute(b, transpose)
        if not check:
            return x
        # How `x` moves if each entry of the matrix changes by a random part of itself.
        sizes, x_sizes = self._sizes.T if transpose else self._sizes, abs(x)
        change = self._substitute(self._trial * (sizes @ x_sizes), transpose)
        is_lost = abs(change).max(axis=0) / self._max_condition > x_sizes.max(axis=0)
        return Outcome.SINGULAR if is_lost.any() else x

    def _substitute(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        """The matrix is `_unit @ diag(_diagonal)`."""
        solve = scipy.sparse.linalg.spsolve_triangular
        if transpose:
            return solve(self._unit.T, b / self._diagonal, not self._is_lower, unit_diagonal=True)
        return np.asarray(solve(self._unit, b, self._is_lower, unit_diagonal=True) / self._diagonal)


def _scales(sizes: np.ndarray, lines: np.ndarray, count: int) -> np.ndarray:
    """For each row or column, the power of two that takes its entries to at most 1."""
    largest = np.zeros(count)
    np.maximum.at(largest, lines, sizes)
    _, exponents = np.frexp(largest)
    return np.asarray(np.ldexp(1.0, -np.maximum(exponents, -1000)))  # so that no scale overflows


def _is_dominant(pattern: Pattern, sizes: np.ndarray) -> bool:
    """Whether each diagonal entry is as large as the rest of its row together, within rounding."""
    if not pattern.has_full_diagonal:
        return False
    row_sums = np.bincount(pattern.rows, sizes)
    return bool((row_sums <= (2 + 1e-14) * sizes[pattern.diagonal]).all())
