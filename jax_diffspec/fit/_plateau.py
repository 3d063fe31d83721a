"""Telling a plateau from a parameter that the model cannot determine.

Both leave a blind direction, in which the residuals do not change. For one of two offsets that is
so wherever the parameters are. For a time constant that has run off, the direction comes back at
other values. So other values are tried, over many orders of size.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._kinks import is_at_a_vertex
from ._losses import Loss
from ._problem import SAFE_FACTOR, Point, Problem

# A trial multiplies each entry by a random power of 2, whose exponent is at most one of these.
_SPREADS = (1, 2, 3, 4, 8, 16, 32, 128)
# A trial costs a Jacobian, so a large fit gets fewer of them.
_MIN_TRIALS, _MAX_TRIALS = 16, 256
_JACOBIAN_ENTRIES_IN_ALL_TRIALS = 10**7
# Noise alone seldom lets a parameter gain this many shares of the cost: it is four sigma.
SIGNIFICANT = 16
# An error of this many times its value says nothing, not even the order of size.
_DWARFING = 100
_MAX_VERTICES = 20  # how many entries with no slope are searched for a minimum of second order


class Plateau(NamedTuple):
    """The entries that have no effect, and the most promising vector at which they have one."""

    entries: np.ndarray
    way_out: np.ndarray


def find_plateau(
    problem: Problem, point: Point, start: np.ndarray, slight: float
) -> Plateau | None:
    """`slight` is the length of a change in the residuals that does not matter."""
    axes = point.quadratic.axes
    sizes = problem.sizes(point.vector)
    is_blind = np.linalg.norm(axes.directions[~axes.is_seen], axis=0) > np.sqrt(problem.model.eps)
    is_flat = point.quadratic.norms == 0
    is_vertex = np.zeros(len(sizes), bool)
    for entry in np.flatnonzero(is_flat)[:_MAX_VERTICES]:
        is_vertex[entry] = is_at_a_vertex(problem, point, entry, slight)
    is_blind &= ~is_vertex
    is_flat &= ~is_vertex

    # A height that the data put at zero or at a bound is a good reason for a blind centre.
    is_at_bound = (point.vector == problem.low) | (point.vector == problem.high)
    is_held = (is_at_bound | (sizes * point.quadratic.norms <= slight)) & ~is_blind

    ways_out = []
    if is_blind.any():
        for trial in _trials(problem, point.vector, ~is_held, start):
            if _rank(problem, trial, is_held, is_vertex) > axes.is_seen.sum():
                ways_out.append((problem.loss.cost(trial.residuals), trial.vector))

    # The place of a step, as in `where(x > c, a, b)`, has an effect but no slope anywhere.
    if is_flat.any() and not ways_out:
        for trial in _trials(problem, point.vector, is_flat, start):
            if np.linalg.norm(trial.residuals - point.residuals) > np.sqrt(point.share) + slight:
                ways_out.append((problem.loss.cost(trial.residuals), trial.vector))

    # The centre of a peak of no height can move at no cost, perhaps to where there is a peak. So
    # can the parameters of a peak that lies far outside the data, whose errors dwarf them.
    is_loose = (_errors(point, is_held) > _DWARFING * sizes) & ~is_held
    if is_loose.any() or (is_blind.any() and is_held.any()):
        for trial in _trials(problem, point.vector, is_blind | is_loose, start):
            gain = _gain_at_no_cost(problem, point, trial)
            if gain > SIGNIFICANT * point.share + slight**2:
                ways_out.append((point.cost - gain, trial.vector))

    if not ways_out:
        return None
    _, best = min(ways_out, key=lambda way: way[0])
    return Plateau(np.flatnonzero(is_blind | is_loose), best)


def _errors(point: Point, is_held: np.ndarray) -> np.ndarray:
    """The standard error of each entry, if the held ones stay where they are."""
    axes = point.quadratic.without(is_held).axes if is_held.any() else point.quadratic.axes
    spans = axes.directions[axes.is_seen] / axes.strengths[axes.is_seen, None]
    errors: np.ndarray = np.sqrt(point.share) * axes.units * np.linalg.norm(spans, axis=0)
    return errors


def _trials(
    problem: Problem, vector: np.ndarray, is_varied: np.ndarray, start: np.ndarray
) -> Iterator[Point]:
    """Points that differ from the vector in the varied entries. They have no robust weights."""
    affordable = _JACOBIAN_ENTRIES_IN_ALL_TRIALS // (problem.model.size * len(vector))
    random = np.random.default_rng(0)
    others = [start]
    spreads = [1, np.log2(SAFE_FACTOR)] if problem.model.may_loop else _SPREADS
    for spread in np.resize(spreads, np.clip(affordable, _MIN_TRIALS, _MAX_TRIALS)):
        # An entry may have run off further than any spread reaches, or have no size at all.
        around = vector if random.random() < 0.3 else start
        around = np.where(around != 0, around, 1.0)
        other = around * 2.0 ** random.uniform(-spread, spread, len(vector))
        widths = problem.high - problem.low
        is_redrawn = ((other < problem.low) | (other > problem.high)) & np.isfinite(widths)
        others.append(
            np.where(is_redrawn, problem.low + widths * random.random(len(vector)), other)
        )

    for other in others:
        try:
            trial = problem.point(np.where(is_varied, problem.within_bounds(other), vector), Loss())
        except Exception:  # the user's model may refuse such values in any way
            continue
        if np.isfinite(trial.cost):
            yield trial


def _gain_at_no_cost(problem: Problem, point: Point, trial: Point) -> float:
    """What a step from a trial would gain, if the trial is as good as the point."""
    if problem.loss.cost(trial.residuals) > point.cost + point.share:
        return 0.0
    if problem.loss.is_robust:
        trial = problem.point(trial.vector)
    return trial.quadratic.step(trial.vector, problem.low, problem.high).gain


def _rank(problem: Problem, trial: Point, is_held: np.ndarray, is_vertex: np.ndarray) -> int:
    """How many directions change the residuals at a trial, beyond all doubt about rounding."""
    doubt = np.sqrt(problem.model.eps)
    effects = problem.sizes(trial.vector) * trial.quadratic.norms
    is_faint = ~(effects > doubt * effects.max()) & ~is_held
    return int(np.sum(trial.quadratic.without(is_faint | is_vertex).axes.strengths > doubt))
