"""Minima at which the slopes say nothing: on a kink, and where a parameter enters squared."""

from __future__ import annotations

import numpy as np

from ._candidate import SLIGHT, Candidate
from ._rows import dots, lengths
from ._stack import Stack


def sides_of_kinks(stuck: Candidate) -> tuple[np.ndarray, list[Stack]]:
    """Which fits have an entry on a kink; and those fits, with that entry bounded to each side.

    The breakpoint of `max(x - c, 0)` often ends on a sample, where the cost has a slope on both
    sides. Each side by itself is smooth, so the usual test can judge it.
    """
    stack, vector = stuck.stack, stuck.point.vector
    # The gap between the sides adds to the error, so it clears rounding by less than `slight` does.
    gap = np.maximum(SLIGHT * np.sqrt(stuck.point.share), 4 * stuck.rounding)
    distances = gap[:, None] / stuck.point.quadratic.norms
    is_inside = (stack.low < vector - distances) & (vector + distances < stack.high)
    bends = np.zeros(vector.shape)
    for entry in range(vector.shape[1]):
        rows = np.flatnonzero(is_inside[:, entry])
        up, down = (stuck.change_along(rows, entry, s * distances[rows, entry]) for s in (1, -1))
        bend = lengths(up + down) / lengths(up - down)
        sizes = np.stack([lengths(up), lengths(down)]) / gap[rows]
        is_short = np.all((sizes > 1 / 4) & (sizes < 4), axis=0)
        bends[rows, entry] = np.where(is_short & np.isfinite(bend), bend, 0)

    is_on_a_kink = bends.max(axis=1) >= 1e-3
    is_entry = np.arange(vector.shape[1]) == bends.argmax(axis=1)[:, None]
    below = np.where(is_entry, stack.within_bounds(vector - distances), stack.high)
    above = np.where(is_entry, stack.within_bounds(vector + distances), stack.low)
    sides = stack.bounded(stack.low, below), stack.bounded(above, stack.high)
    return is_on_a_kink, [side[is_on_a_kink] for side in sides]


def is_at_a_vertex(candidate: Candidate, rows: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Whether an entry with no slope is at a minimum all the same, as `s` in `x**2 + s**2` can be.

    The residuals then change as the square of a step, where a saturated entry does nothing for a
    long way and then much at once. And the change raises the cost.
    """
    point = candidate.point
    pulls = point.root_weights[rows] ** 2 * point.residuals[rows]
    has_a_side = np.zeros(len(rows), bool)
    rises_on_each = np.ones(len(rows), bool)
    for sign in (1, -1):
        # This finds the exponent of 2 at which a step begins to change the residuals slightly.
        exponent = np.full(len(rows), 100.0)
        for width in 100 / 2 ** np.arange(9):
            change = candidate.change_along(rows, entries, sign * 2 ** (exponent - width))
            exponent -= np.where(lengths(change) < candidate.slight[rows], 0, width)
        change = candidate.change_along(rows, entries, sign * 2**exponent)
        ratio = lengths(change) / lengths(
            candidate.change_along(rows, entries, sign * 2**exponent / 2)
        )
        has_a_side |= exponent < 100
        rises_on_each &= (exponent == 100) | ((ratio > 3) & (ratio < 5) & (dots(change, pulls) > 0))
    return has_a_side & rises_on_each
