"""Telling a plateau from a parameter that the model cannot determine.

Both leave a blind direction, in which the residuals do not change. For one of two offsets that is
so wherever the parameters are. For a time constant that has run off, the direction comes back at
other values. So other values are tried, over many orders of size.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ._candidate import Candidate
from ._kinks import steps_off_vertices
from ._losses import Loss
from ._model import Model
from ._rows import lengths, rows_of
from ._stack import SAFE_FACTOR, Point, Stack

# A trial multiplies each entry by a random power of 2, whose exponent is at most one of these.
_SPREADS = (1, 2, 3, 4, 8, 16, 32, 128)
_NEAR, _FAR = 2, 16  # the largest spread that counts as near, and the least that counts as far
# A trial costs a Jacobian, so a large fit gets fewer of them.
_MIN_TRIALS, _MAX_TRIALS = 16, 256
_ENDS_OF_ROUNDS = (8, 32, 64, 160)  # with all the trials, the last round has the far ones
_JACOBIAN_ENTRIES_IN_ALL_TRIALS = 2 * 10**6
_RESIDUALS_AT_ONCE = 2**19
# Noise alone seldom lets a parameter gain this many shares of the cost: it is four sigma.
SIGNIFICANT = 16
# An error of this many times its value says nothing, not even the order of size.
_DWARFING = 100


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


class _Draws(NamedTuple):
    """The random numbers, with a row for each trial after trial 0. They are the same for all fits.

    Attributes:
        is_around_the_point: whether `factors` multiply the point that is tested, or the start.
        fractions: where an entry goes between its bounds, if its factor takes it beyond them.
        priorities: if the trial scales only one entry, it is the varied one with the highest.
    """

    spreads: np.ndarray
    is_around_the_point: np.ndarray
    factors: np.ndarray
    signs: np.ndarray
    fractions: np.ndarray
    scales_one_entry: np.ndarray
    priorities: np.ndarray


# It judges a trial vector for each of some rows. It gives the cost that a way out promises, and
# infinity for any other trial.
_Judge = Callable[[Candidate, _Entries, np.ndarray, np.ndarray], np.ndarray]


def find_plateaus(
    candidate: Candidate, is_thorough: bool
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each point on a plateau: its row, the entries with no effect, and a way out.

    The trials come in rounds, from near to far. A far one is made only if no near one shows a way
    out, since it may be as good and yet of no use, as an alias of a frequency is. But if it
    `is_thorough`, all rounds compete to bring a direction back. That changes no verdict.
    """
    entries = _classify(candidate)
    is_blind = np.asarray(entries.is_blind.any(axis=1))
    is_emptied = is_blind & entries.is_held.any(axis=1)
    # One loose entry is only an offset near zero.
    may_move = is_emptied | (entries.is_loose.sum(axis=1) > 1)
    is_vague = entries.is_blind | entries.is_loose
    costs = np.full(len(candidate), np.inf)
    ways_out = candidate.point.vector.copy()
    model = candidate.stack.problem.model

    def look(
        judge: _Judge, is_asked: np.ndarray, is_varied: np.ndarray, trials: np.ndarray
    ) -> None:
        asked = np.flatnonzero(is_asked)
        at_once = max(_RESIDUALS_AT_ONCE // (len(trials) * model.size), 1)
        for first in range(0, len(asked), at_once):
            rows = asked[first : first + at_once]
            repeated = rows.repeat(len(trials))
            vectors = _trial_vectors(candidate, is_varied, repeated, np.tile(trials, len(rows)))
            promised = _leniently(functools.partial(judge, candidate, entries), repeated, vectors)
            best = promised.reshape(len(rows), -1).argmin(axis=1)
            best += np.arange(len(rows)) * len(trials)
            is_better = promised[best] < costs[rows]
            costs[rows[is_better]] = promised[best[is_better]]
            ways_out[rows[is_better]] = vectors[best[is_better]]

    # An entry may have run off while the others were still far out. It may do well from here.
    look(_a_direction_comes_back, is_blind, is_vague, np.zeros(1, int))
    is_well_started = np.zeros(len(candidate), bool)
    for number, (trials, spread) in enumerate(_rounds(model, ways_out.shape[1])):
        is_open = np.isinf(costs) | (number == 0)
        may_come_back = (is_open | is_thorough) & is_blind
        # Where the start shows every direction, its sizes are right. So for an empty pixel, whose
        # height is held at zero, one round tells whether one comes back, and far trials are idle.
        if number == 1 and len(rows := np.flatnonzero(may_come_back & is_emptied)):
            is_well_started[rows] = _start_shows_every_direction(candidate.stack[rows])
        may_come_back &= ~is_well_started

        look(_a_direction_comes_back, may_come_back, ~entries.is_held, trials)
        may_act = may_come_back & np.isinf(costs) & entries.is_flat.any(axis=1)
        look(_a_flat_entry_acts, may_act, entries.is_flat, trials)
        may_gain = may_move & (is_open | (spread <= _NEAR)) & ~(is_well_started & (spread >= _FAR))
        look(_a_free_move_gains, may_gain, is_vague, trials)
    for row in np.flatnonzero(costs < np.inf).tolist():
        yield row, np.flatnonzero(is_vague[row]), ways_out[row]


def _classify(candidate: Candidate) -> _Entries:
    stack, point, axes = candidate.stack, candidate.point, candidate.axes
    norms = point.quadratic.norms  # those of saturated entries are zero too
    sizes = stack.problem.sizes(point.vector)

    is_vertex = steps_off_vertices(candidate) != 0
    is_flat = (norms == 0) & ~is_vertex
    part_in_blind_directions = lengths(axes.directions * ~axes.is_seen[:, None])
    is_blind = (part_in_blind_directions > np.sqrt(stack.eps)) & ~is_vertex

    is_at_bound = (point.vector == stack.low) | (point.vector == stack.high)
    is_held = (is_at_bound | (sizes * norms <= candidate.slight[:, None])) & ~is_blind
    # These are the errors if the held entries stay where they are.
    unit_errors = lengths(axes.root)
    rows = np.flatnonzero(is_held.any(axis=1))
    if len(rows):
        others = rows_of(point.quadratic, rows).without(is_held[rows])
        unit_errors[rows] = lengths(others.axes(stack.eps).root)
    is_loose = (np.sqrt(point.share)[:, None] * unit_errors > _DWARFING * sizes) & ~is_held
    return _Entries(is_blind, is_flat, is_vertex, is_held, is_loose)


def _rank(stack: Stack, trial: Point, is_kept: np.ndarray, is_dropped: Any = False) -> np.ndarray:
    """The number of directions that are beyond all doubt about rounding.

    An entry whose whole value has next to no effect does not count, unless it `is_kept`.
    """
    doubt = np.sqrt(stack.eps)
    effects = stack.problem.sizes(trial.vector) * trial.quadratic.norms
    is_faint = ~(effects > doubt * effects.max(axis=1)[:, None]) & ~is_kept
    axes = trial.quadratic.without(is_faint | is_dropped).axes(stack.eps)
    return np.where(trial.is_usable, np.sum(axes.strengths > doubt, axis=1), 0)


def _start_shows_every_direction(stack: Stack) -> np.ndarray:
    start = stack.point(stack.within_bounds(stack.start), Loss(), is_trial=True)
    return np.asarray(_rank(stack, start, is_kept=start.vector == 0) == start.vector.shape[1])


def _a_direction_comes_back(
    candidate: Candidate, entries: _Entries, rows: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """The Jacobian has a higher rank, as when a time constant comes back from infinity."""
    stack = candidate.stack[rows]
    trial = stack.point(vectors, Loss(), is_trial=True)
    rank = _rank(stack, trial, entries.is_held[rows], entries.is_vertex[rows])
    is_back = rank > candidate.axes.is_seen[rows].sum(axis=1)
    return np.where(is_back, stack.problem.loss.cost(trial.residuals), np.inf)


def _a_flat_entry_acts(
    candidate: Candidate, entries: _Entries, rows: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """The place of a step, as in `where(x > c, a, b)`, has an effect but no slope anywhere."""
    point = candidate.point
    noticeable = np.sqrt(point.share[rows]) + candidate.slight[rows]

    def promise(piece: slice, residuals: np.ndarray) -> np.ndarray:
        cost = candidate.stack.problem.loss.cost(residuals)
        acts = lengths(residuals - point.residuals[rows[piece]]) > noticeable[piece]
        return np.where(acts & np.isfinite(cost), cost, np.inf)

    return candidate.stack[rows].probe(vectors, promise)


def _a_free_move_gains(
    candidate: Candidate, entries: _Entries, rows: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """The centre of a peak of no height can move at no cost, perhaps to where there is a peak.

    So can the parameters of a peak that lies far outside the data, which are all loose.
    """
    cost, share = candidate.point.cost[rows], candidate.point.share[rows]
    stack = candidate.stack[rows]
    # The noise is what would be left. A signal that was missed makes up most of the present cost.
    least = (SIGNIFICANT * share + candidate.slight[rows] ** 2) / (1 + SIGNIFICANT * share / cost)
    gain = np.zeros(len(rows))
    free = np.flatnonzero(stack.cost(vectors) <= cost + share)
    if len(free):
        quadratic = stack[free].point(vectors[free], is_trial=True).quadratic
        is_promising = lengths(quadratic.offsets) ** 2 > least[free]  # no step can gain more
        free, quadratic = free[is_promising], rows_of(quadratic, is_promising)
    if len(free):
        gain[free] = stack[free].step(quadratic, vectors[free]).gain
    return np.where(gain > least, cost - gain, np.inf)


def _leniently(
    judge: Callable[[np.ndarray, np.ndarray], np.ndarray], rows: np.ndarray, vectors: np.ndarray
) -> np.ndarray:
    """The user's model may refuse a trial in any way. The others are judged all the same."""
    try:
        return judge(rows, vectors)
    except Exception:
        if len(rows) == 1:
            return np.array([np.inf])
    halves = zip(np.array_split(rows, 2), np.array_split(vectors, 2), strict=True)
    return np.concatenate([_leniently(judge, *half) for half in halves])


def _rounds(model: Model, size: int) -> Iterator[tuple[np.ndarray, float]]:
    """The numbers of the trials in each round, and the least of their spreads."""
    affordable = _JACOBIAN_ENTRIES_IN_ALL_TRIALS // (model.size * size)
    most = _MIN_TRIALS if model.may_loop else _MAX_TRIALS  # its trials are dear, and stay close by
    spreads = _draws(size, model.may_loop).spreads[: np.clip(affordable, _MIN_TRIALS, most)]
    for some in filter(len, np.split(np.argsort(spreads, kind="stable"), _ENDS_OF_ROUNDS)):
        yield 1 + some, spreads[some].min()


def _trial_vectors(
    candidate: Candidate, is_varied: np.ndarray, rows: np.ndarray, trials: np.ndarray
) -> np.ndarray:
    """Vectors that differ from the points in the varied entries. Trial 0 has those of the start."""
    stack, vector = candidate.stack[rows], candidate.point.vector[rows]
    start = stack.within_bounds(stack.start)
    draws = rows_of(_draws(vector.shape[1], stack.problem.model.may_loop), trials - 1)

    # An entry may have run off further than any spread reaches, or have no size and no sign.
    around = np.where(draws.is_around_the_point[:, None], vector, start)
    other = np.where(around != 0, around, np.where(stack.low < 0, draws.signs, 1)) * draws.factors
    widths = stack.high - stack.low
    is_redrawn = ((other < stack.low) | (other > stack.high)) & np.isfinite(widths)
    other = np.where(is_redrawn, stack.low + widths * draws.fractions, other)

    # One entry may be wrong, as a phase, while another is right and must stay so, as a frequency.
    chosen = np.argmax(draws.priorities * is_varied[rows], axis=1)
    stays = draws.scales_one_entry[:, None] & (np.arange(vector.shape[1]) != chosen[:, None])
    other = np.where(trials[:, None] == 0, start, np.where(stays, around, other))
    return np.where(is_varied[rows], stack.within_bounds(other), vector)


@functools.lru_cache(maxsize=8)
def _draws(size: int, may_loop: bool) -> _Draws:
    random = np.random.default_rng(0)
    spreads = np.resize([1, np.log2(SAFE_FACTOR)] if may_loop else _SPREADS, _MAX_TRIALS)
    scales_one_entry = (np.arange(_MAX_TRIALS) // len(_SPREADS) % 2 == 1) & (spreads < _FAR)
    kinds = 2 * len(_SPREADS)

    def evenly() -> np.ndarray:
        """Numbers from 0 to 1. For each entry, those of one kind of trial leave no large gap."""
        count = _MAX_TRIALS // kinds
        strata = np.arange(count)[:, None, None] + random.random((count, kinds, size))
        return np.reshape(random.permuted(strata, axis=0) / count, (_MAX_TRIALS, size))

    return _Draws(
        spreads,
        is_around_the_point=~scales_one_entry & (random.random(_MAX_TRIALS) < 0.4),
        factors=2.0 ** (spreads[:, None] * (2 * evenly() - 1)),
        signs=np.sign(evenly() - 1 / 2),
        fractions=evenly(),
        scales_one_entry=scales_one_entry,
        priorities=evenly(),
    )
