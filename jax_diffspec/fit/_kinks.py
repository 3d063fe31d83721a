"""Minima at which the slopes say nothing: on a kink, and where a parameter enters squared."""

from __future__ import annotations

import numpy as np

from ._candidate import SLIGHT, Candidate
from ._rows import dots, lengths
from ._stack import Stack

_SIGNS = np.array([[1], [-1]])
_LEAST_BEND = 1e-3
_MAX_VERTICES = 20  # how many entries with no slope are searched for a minimum of second order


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
    rows, entries = np.nonzero(is_inside)

    def bend_at(factor: float) -> np.ndarray:
        up, down = stuck.changes_along(rows, entries, factor * _SIGNS * distances[rows, entries])
        sizes = np.stack([lengths(up), lengths(down)]) / (factor * gap[rows])
        is_short = np.all((sizes > 1 / 4) & (sizes < 4), axis=0)
        return np.where(is_short, lengths(up + down) / lengths(up - down), np.nan)

    near = bend_at(1)
    is_bent = near >= _LEAST_BEND
    rows, entries, near = rows[is_bent], entries[is_bent], near[is_bent]
    # The bend of a smooth curve grows with the distance, and that of rounding shrinks with it.
    growth = bend_at(16) / near
    bends = np.zeros(vector.shape)
    bends[rows, entries] = np.where((growth > 1 / 2) & (growth < 4), near, 0)

    is_on_a_kink = np.asarray(bends.any(axis=1))
    is_entry = np.arange(vector.shape[1]) == bends.argmax(axis=1)[:, None]
    below = np.where(is_entry, stack.within_bounds(vector - distances), stack.high)
    above = np.where(is_entry, stack.within_bounds(vector + distances), stack.low)
    sides = stack.bounded(stack.low, below), stack.bounded(above, stack.high)
    return is_on_a_kink, [side[is_on_a_kink] for side in sides]


def steps_off_vertices(candidate: Candidate) -> np.ndarray:
    """For each entry at a vertex, a step that changes the residuals slightly. The others have 0.

    At a vertex an entry has no slope, but is at a minimum all the same, as `s` in `x**2 + s**2` can
    be. The residuals change as the square of a step, where a saturated entry does nothing for a
    long way and then much at once. And the change raises the cost, in a way that the other entries
    could not undo.
    """
    stack, vector = candidate.stack, candidate.point.vector
    is_flat = candidate.point.quadratic.norms == 0
    may_be_one = is_flat & (np.cumsum(is_flat, axis=1) <= _MAX_VERTICES)
    may_be_one &= candidate.point.cost[:, None] > 0
    found = np.zeros(vector.shape)
    for sign, bound in ((1, stack.high), (-1, stack.low)):
        asked = rows, entries = np.nonzero(may_be_one & (vector != bound))
        if len(rows):
            steps, acts, rises = _on_one_side(candidate, rows, entries, sign)
            may_be_one[asked] = rises | (~acts & np.isfinite(bound[asked]))
            found[asked] = np.where(rises, steps, found[asked])
    return np.where(may_be_one, found, 0)


def _on_one_side(
    candidate: Candidate, rows: np.ndarray, entries: np.ndarray, sign: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A step for each entry, whether it acts, and whether it raises the cost as a square."""
    # This finds the exponent of 2 at which a step changes the residuals slightly.
    exponents = np.full(len(rows), 100.0)
    for width in 100 / 2 ** np.arange(7):
        changes = candidate.changes_along(rows, entries, sign * 2 ** (exponents - width))
        exponents -= np.where(lengths(changes) < candidate.slight[rows], 0, width)
    steps = sign * 2**exponents
    changes, halves = candidate.changes_along(rows, entries, np.stack([steps, steps / 2]))
    ratios = lengths(changes) / lengths(halves)

    point = candidate.point
    pulls = point.root_weights[rows] ** 2 * point.residuals[rows]
    # Along a change that the others can make too, the pull is at most the root of their gain.
    pull_left = 2 * np.sqrt(abs(candidate.step.gain[rows]))
    rises = (ratios > 3) & (ratios < 5) & (dots(changes, pulls) > pull_left * lengths(changes))
    return steps, exponents < 100, rises
