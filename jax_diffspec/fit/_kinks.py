"""Minima at which the slopes say nothing: on a kink, and where a parameter enters squared."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ._problem import Point, Problem


def sides_of_a_kink(problem: Problem, point: Point, slight: float) -> list[Problem]:
    """If an entry is on a kink, the problem with that entry bounded to each side of it.

    The breakpoint of `max(x - c, 0)` often ends on a sample, where the cost has a slope on both
    sides. Each side by itself is smooth, so the usual test can judge it.
    """
    distances = slight / point.quadratic.norms
    bends = np.zeros(len(distances))
    for entry, distance in enumerate(distances):
        up, down = (_change(problem, point, entry, sign * distance) for sign in (1, -1))
        bend = np.linalg.norm(up + down) / np.linalg.norm(up - down)
        is_inside = problem.low[entry] < point.vector[entry] - distance
        is_inside &= point.vector[entry] + distance < problem.high[entry]
        is_short = all(slight / 4 < np.linalg.norm(change) < 4 * slight for change in (up, down))
        if is_inside and is_short and np.isfinite(bend):
            bends[entry] = bend
    entry = int(np.argmax(bends))
    if bends[entry] < 1e-3:
        return []
    is_entry = np.arange(len(bends)) == entry
    below = np.where(is_entry, problem.within_bounds(point.vector - distances), problem.high)
    above = np.where(is_entry, problem.within_bounds(point.vector + distances), problem.low)
    return [problem.bounded(problem.low, below), problem.bounded(above, problem.high)]


def is_at_a_vertex(problem: Problem, point: Point, entry: int, slight: float) -> bool:
    """Whether an entry with no slope is at a minimum all the same, as `s` in `x**2 + s**2` can be.

    The residuals then change as the square of a step, where a saturated entry does nothing for a
    long way and then much at once. And the change raises the cost.
    """
    sides = list(_changes_of_slight_size(problem, point, entry, slight))
    for change, for_half_the_step in sides:
        is_quadratic = 3 < np.linalg.norm(change) / np.linalg.norm(for_half_the_step) < 5
        if not is_quadratic or change @ (point.root_weights**2 * point.residuals) <= 0:
            return False
    return bool(sides)


def _changes_of_slight_size(
    problem: Problem, point: Point, entry: int, slight: float
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each way that the entry can go, the change that a short step makes, and half the step."""
    for sign in (1, -1):
        short, long = -100.0, 100.0  # exponents of 2
        while long - short > 0.5:
            middle = (short + long) / 2
            if np.linalg.norm(_change(problem, point, entry, sign * 2**middle)) < slight:
                short = middle
            else:
                long = middle
        if long < 100:
            step = sign * 2**long
            yield _change(problem, point, entry, step), _change(problem, point, entry, step / 2)


def _change(problem: Problem, point: Point, entry: int, step: float) -> np.ndarray:
    moved = point.vector.copy()
    moved[entry] += step if np.isfinite(step) else 0
    change: np.ndarray = problem.probe(problem.within_bounds(moved), point.vector)
    return change - point.residuals  # type: ignore[no-any-return]
