"""Telling a plateau from a parameter that the model cannot determine.

Both leave a blind direction, in which the residuals do not change. For one of two offsets that is
so wherever the parameters are. For a time constant that has run off, the direction comes back at
other values. So other values are tried, over many orders of size.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import _criteria as criteria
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
_MAX_VERTICES = 20  # how many entries with no slope are searched for a minimum of second order


class Plateau(NamedTuple):
    """The entries that have no effect, and the most promising vector at which they have one."""

    entries: np.ndarray
    way_out: np.ndarray


class _Entries(NamedTuple):
    """What is known of each entry of the vector at the point that is tested.

    Attributes:
        is_blind: it takes part in a direction that does not change the residuals.
        is_flat: it has no slope by itself.
        is_vertex: it has no slope, but is at a minimum all the same. It then counts as neither.
        is_held: the data put it at zero or at a bound, as they may the height of an absent peak.
            That is a good reason for others, such as the centre, to be blind.
        is_loose: its error dwarfs its value.
    """

    is_blind: np.ndarray
    is_flat: np.ndarray
    is_vertex: np.ndarray
    is_held: np.ndarray
    is_loose: np.ndarray


class _WayOut(NamedTuple):
    """A vector at which an entry has an effect again, and the cost that it promises."""

    cost: float
    vector: np.ndarray


def find_plateau(
    problem: Problem, point: Point, start: np.ndarray, slight: float
) -> Plateau | None:
    """`slight` is the length of a change in the residuals that does not matter."""
    entries = _classify(problem, point, slight)
    ways_out = list(_where_a_direction_comes_back(problem, point, start, entries))
    if not ways_out:
        ways_out += _where_a_flat_entry_acts(problem, point, start, entries, slight)
    ways_out += _where_a_free_move_gains(problem, point, start, entries, slight)
    if not ways_out:
        return None
    best = min(ways_out, key=lambda way: way.cost)
    return Plateau(np.flatnonzero(entries.is_blind | entries.is_loose), best.vector)


def _classify(problem: Problem, point: Point, slight: float) -> _Entries:
    axes = point.quadratic.axes
    norms = point.quadratic.norms
    sizes = problem.sizes(point.vector)

    is_vertex = np.zeros(len(sizes), bool)
    for entry in np.flatnonzero(norms == 0)[:_MAX_VERTICES]:
        is_vertex[entry] = is_at_a_vertex(problem, point, entry, slight)
    is_flat = (norms == 0) & ~is_vertex
    part_in_blind_directions = np.linalg.norm(axes.directions[~axes.is_seen], axis=0)
    is_blind = (part_in_blind_directions > np.sqrt(problem.model.eps)) & ~is_vertex

    is_at_bound = (point.vector == problem.low) | (point.vector == problem.high)
    is_held = (is_at_bound | (sizes * norms <= slight)) & ~is_blind
    is_loose = criteria.is_loose(_errors(point, is_held), sizes) & ~is_held
    return _Entries(is_blind, is_flat, is_vertex, is_held, is_loose)


def _where_a_direction_comes_back(
    problem: Problem, point: Point, start: np.ndarray, entries: _Entries
) -> Iterator[_WayOut]:
    """Trials with a Jacobian of higher rank, as when a time constant comes back from infinity."""
    if not entries.is_blind.any():
        return
    rank_here = point.quadratic.axes.is_seen.sum()
    for trial in _trials(problem, point.vector, ~entries.is_held, start):
        if _rank(problem, trial, entries.is_held, entries.is_vertex) > rank_here:
            yield _WayOut(problem.loss.cost(trial.residuals), trial.vector)


def _where_a_flat_entry_acts(
    problem: Problem, point: Point, start: np.ndarray, entries: _Entries, slight: float
) -> Iterator[_WayOut]:
    """The place of a step, as in `where(x > c, a, b)`, has an effect but no slope anywhere."""
    if not entries.is_flat.any():
        return
    for trial in _trials(problem, point.vector, entries.is_flat, start):
        if np.linalg.norm(trial.residuals - point.residuals) > np.sqrt(point.share) + slight:
            yield _WayOut(problem.loss.cost(trial.residuals), trial.vector)


def _where_a_free_move_gains(
    problem: Problem, point: Point, start: np.ndarray, entries: _Entries, slight: float
) -> Iterator[_WayOut]:
    """The centre of a peak of no height can move at no cost, perhaps to where there is a peak.

    So can the parameters of a peak that lies far outside the data, which are all loose.
    """
    may_move = entries.is_blind.any() and entries.is_held.any()
    if not may_move and not criteria.are_several(entries.is_loose):
        return
    for trial in _trials(problem, point.vector, entries.is_blind | entries.is_loose, start):
        gain = _gain_at_no_cost(problem, point, trial)
        if gain > SIGNIFICANT * point.share + slight**2:
            yield _WayOut(point.cost - gain, trial.vector)


def _errors(point: Point, is_held: np.ndarray) -> np.ndarray:
    """The standard error of each entry, if the held ones stay where they are."""
    quadratic = point.quadratic.without(is_held) if is_held.any() else point.quadratic
    errors: np.ndarray = np.sqrt(point.share) * np.linalg.norm(quadratic.axes.root, axis=1)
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
