"""Differences in the place of the slopes that autodiff gives as NaN.

Autodiff gives `0 * inf` for `(t / s) ** b` at `t = 0`, though the slope there is 0. But it also
gives NaN where there is no slope, as at a repeated eigenvalue. There the two sides differ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# It gets some rows of the stack and a vector for each, and gives the results there.
Evaluate = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Flaw(NamedTuple):
    """For each point, a slope that is not known. Where all are known, its entry is -1.

    Attributes:
        row: the number of the result.
        slope: what autodiff gave.
    """

    entry: np.ndarray
    row: np.ndarray
    slope: np.ndarray


def fill_in_slopes(
    evaluate: Evaluate,
    vectors: np.ndarray,
    results: np.ndarray,
    slopes: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    eps: float,
) -> Flaw:
    """Mends `slopes` in place, at each point whose results are finite.

    On a kink it puts in the slope of one side. That is a flaw, since it can lead a solver but gives
    wrong errors. An infinite slope stays as it is.
    """
    count = len(vectors)
    flaw = Flaw(np.full(count, -1), np.zeros(count, int), np.zeros(count))
    if np.isfinite(slopes.sum()):
        return flaw
    is_missing = ~np.isfinite(slopes).all(axis=2) & np.isfinite(results).all(axis=1)[:, None]
    low, high = bounds

    def quotient(rows: np.ndarray, entry: int, step: np.ndarray) -> np.ndarray:
        moved = vectors[rows]
        moved[:, entry] += step
        return (evaluate(rows, moved) - results[rows]) / step[:, None]

    def step_within_bounds(rows: np.ndarray, entry: int, sizes: np.ndarray) -> np.ndarray:
        # A power of 2 is added to the entry with no rounding.
        step = 2 ** np.round(np.log2(np.sqrt(eps) * np.where(sizes > 0, sizes, 1)))
        return np.where(vectors[rows, entry] + 2 * step > high[entry], -step, step)

    for entry in np.flatnonzero(is_missing.any(axis=0)).tolist():
        rows = np.flatnonzero(is_missing[:, entry])
        # An entry's value may be far from the scale on which it acts. A factor of 0 stands for 1.
        for factor in (1, 1e3, 1e-3, 0):
            value = vectors[rows, entry]
            step = step_within_bounds(rows, entry, factor * abs(value))
            has_room = (low[entry] <= value - step) & (value - step <= high[entry])
            one = quotient(rows, entry, step)
            other = quotient(rows, entry, np.where(has_room, -step, 2 * step))

            known = slopes[rows, entry]
            is_known = np.isfinite(known)
            # The slopes that autodiff did give show whether the step suits.
            miss = np.where(
                is_known, np.fmin(abs(one - known), abs(other - known)), abs(one - other)
            )
            allowed = max(1e-3, 30 * np.sqrt(eps)) * _largest(one)
            is_settled = (miss.max(axis=1) <= allowed) & ((allowed > 0) | (factor == 0))
            mended = np.where(is_known, known, (one + other) / 2)
            slopes[rows[is_settled], entry] = mended[is_settled]
            rows = rows[~is_settled]
            if not len(rows):
                break
        else:
            known = slopes[rows, entry]
            step = step_within_bounds(rows, entry, abs(vectors[rows, entry]))
            short, long = quotient(rows, entry, step), quotient(rows, entry, 2 * step)
            is_straight = abs(long - short) <= _largest(short)[:, None] / 10
            slopes[rows, entry] = np.where(is_straight & ~np.isfinite(known), short, known)

            doubt = (~np.isfinite(known)).astype(int) + ~np.isfinite(slopes[rows, entry])
            worst = doubt.argmax(axis=1)
            flaw.entry[rows], flaw.row[rows] = entry, worst
            flaw.slope[rows] = known[np.arange(len(rows)), worst]
    return flaw


def slopes_or_nan(
    evaluate: Evaluate,
    vectors: np.ndarray,
    results: np.ndarray,
    slopes: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    eps: float,
) -> np.ndarray:
    """The slopes for the error of a function. At a point with a flaw, the NaN are left in."""
    mended = slopes.copy()
    flaw = fill_in_slopes(evaluate, vectors, results, mended, bounds, eps)
    return np.where((flaw.entry < 0)[:, None, None], mended, slopes)


def _largest(slopes: np.ndarray) -> np.ndarray:
    largest: np.ndarray = np.max(abs(slopes), axis=1, where=np.isfinite(slopes), initial=0)
    return largest
