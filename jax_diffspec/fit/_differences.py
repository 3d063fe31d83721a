"""Differences in the place of the slopes that autodiff gives as NaN.

Autodiff gives `0 * inf` for `(t / s) ** b` at `t = 0`, though the slope there is 0. But it also
gives NaN where there is no slope, as at a repeated eigenvalue. There the two sides differ.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ._model import Model
from ._problem import Source

# It gets some rows of the stack and a vector for each, and gives the results there.
Evaluate = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Flaw(NamedTuple):
    """For each point, a slope that is not known. Where all are known, its entry is -1.

    Attributes:
        result: the number of the result whose slope it is.
        slope: what autodiff gave.
    """

    entry: np.ndarray
    result: np.ndarray
    slope: np.ndarray


def fill_in_slopes(
    evaluate: Evaluate,
    vectors: np.ndarray,
    results: np.ndarray,
    slopes: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    eps: float,
    checks_both_sides: bool = True,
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

    def quotients(rows: np.ndarray, entries: np.ndarray, factor: float, turns: bool) -> np.ndarray:
        """Those for a step; and for the step back, if it `turns` and can, or else for twice it."""
        value, low, high = vectors[rows, entries], bounds[0][entries], bounds[1][entries]
        # A power of 2 is added to the entry with no rounding.
        sizes = np.where(factor * value != 0, factor * abs(value), 1)
        step = 2 ** np.round(np.log2(np.sqrt(eps) * sizes))
        step = np.where(value + 2 * step > high, -step, step)
        goes_back = turns & (low <= value - step) & (value - step <= high)
        steps = np.concatenate([step, np.where(goes_back, -step, 2 * step)])
        rows = np.tile(rows, 2)
        moved = vectors[rows]
        moved[np.arange(len(rows)), np.tile(entries, 2)] += steps
        found: np.ndarray = (evaluate(rows, moved) - results[rows]) / steps[:, None]
        return found.reshape(2, len(entries), -1)

    # An entry's value may be far from the scale on which it acts. With a factor of 0, that is 1.
    for factor in (1, 1e3, 1e-3, 0) if checks_both_sides else ():
        rows, entries = np.nonzero(is_missing)
        if not len(rows):
            return flaw
        one, other = quotients(rows, entries, factor, turns=True)
        known = slopes[rows, entries]
        is_known = np.isfinite(known)
        # The slopes that autodiff did give show whether the step suits.
        miss = np.where(is_known, np.fmin(abs(one - known), abs(other - known)), abs(one - other))
        allowed = max(1e-3, 30 * np.sqrt(eps)) * _largest(one)
        is_settled = (miss.max(axis=1) <= allowed) & ((allowed > 0) | (factor == 0))
        slopes[rows, entries] = np.where(is_known | ~is_settled[:, None], known, (one + other) / 2)
        is_missing[rows, entries] = ~is_settled

    rows, entries = np.nonzero(is_missing)
    if len(rows):
        short, long = quotients(rows, entries, 1, turns=False)
        known = slopes[rows, entries]
        is_straight = abs(long - short) <= _largest(short)[:, None] / 10
        slopes[rows, entries] = np.where(is_straight & ~np.isfinite(known), short, known)
        worst = np.argmax(~np.isfinite(known) * (2 - is_straight), axis=1)
        flaw.entry[rows], flaw.result[rows] = entries, worst
        flaw.slope[rows] = known[np.arange(len(rows)), worst]
    return flaw


def jacobians_or_nan(
    source: Source, model: Model, numbers: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """Those for the error of a function. At a point with a flaw, the NaN are left in.

    `model` is the function for any one of the source's fits.
    """
    bounds, eps = model.unravel.bounds, model.eps
    results, slopes = source.results_and_slopes(numbers, vectors)

    def mend(slopes: np.ndarray, some: slice) -> np.ndarray:
        def of_some(rows: np.ndarray, moved: np.ndarray) -> np.ndarray:
            return source.results(numbers[rows], moved)[:, some]

        mended = slopes[:, :, some].copy()
        flaw = fill_in_slopes(of_some, vectors, results[:, some], mended, bounds, eps)
        return np.where((flaw.entry < 0)[:, None, None], mended, slopes[:, :, some])

    slopes = mend(slopes, slice(None))
    # Few results are differentiated in reverse mode, where one that is infinite spoils the others.
    if 1 < slopes.shape[2] <= slopes.shape[1]:
        for result in np.flatnonzero(~np.isfinite(slopes).all(axis=(0, 1))).tolist():
            slopes[:, :, result : result + 1] = mend(slopes, slice(result, result + 1))
    return slopes.swapaxes(1, 2)


def _largest(slopes: np.ndarray) -> np.ndarray:
    largest: np.ndarray = np.max(abs(slopes), axis=1, where=np.isfinite(slopes), initial=0)
    return largest
