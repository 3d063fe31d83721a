"""The test that a point must pass to be a fit's answer. It does not ask how the point was found.

It takes a stack of points, and puts each check only to those that have passed the ones before.
The cost is counted in shares, so a step that gains `g` of them is `sqrt(g)` standard errors long.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ._candidate import SLIGHT, Candidate
from ._plateau import SIGNIFICANT, find_plateaus
from ._rows import dots, lengths, times

# The most shares that a step may still gain. A smooth minimum is found far more closely. The margin
# is for a kink, as of `abs` or `interp`, where no slope is zero.
ALLOWED_GAIN = 0.05
_MAX_RIDGE_ENTRIES = 12
_FAR = 100  # in units of an entry's own size
_LEAST_COST = np.finfo(float).tiny / np.finfo(float).eps
NOT_FINITE = (
    "the residuals or the parameters are NaN or infinite. Remove NaN from the data and the start, "
    "or give bounds that keep them finite."
)


class Faults(NamedTuple):
    """What the test says of each point.

    Attributes:
        message: why it is no answer, with the cure. For an answer it is empty.
        way_out: a vector that may be better to go on from; or else the point's own.
    """

    message: np.ndarray
    way_out: np.ndarray

    @classmethod
    def none(cls, candidate: Candidate) -> Faults:
        return cls(np.full(len(candidate), "", object), candidate.point.vector.copy())

    @property
    def is_answer(self) -> np.ndarray:
        return ~self.message.astype(bool)


def find_faults(candidate: Candidate, ftol: float, is_thorough: bool) -> Faults:
    """The test itself. `is_thorough` is for `find_plateaus`."""
    faults = _of_the_numbers(candidate)
    is_open = faults.is_answer & (candidate.point.cost > 0)  # no point is lower than an exact fit
    rows = np.arange(len(candidate))
    for check in (
        functools.partial(_of_the_step, ftol=ftol),
        _of_a_ridge,
        _of_the_precision,
        functools.partial(_of_a_plateau, is_thorough=is_thorough),
    ):
        candidate, rows = candidate[is_open], rows[is_open]
        if not len(rows):
            break
        found = check(candidate)
        faults.message[rows], faults.way_out[rows] = found
        is_open = found.is_answer
    return faults


def _of_the_numbers(candidate: Candidate) -> Faults:
    """The residuals and their slopes must exist, and their squares must be in range."""
    point = candidate.point
    faults = Faults.none(candidate)
    tiny = np.flatnonzero(point.cost < _LEAST_COST)
    faults.message[tiny[point.residuals[tiny].any(axis=1)]] = (
        "the residuals are too small to square. Divide them by the size of the data."
    )
    faults.message[~point.is_datum.any(axis=1)] = (
        "there are no data to fit: every residual is zero and has no slope, as under a mask. "
        "Unmask some points, or give another start."
    )
    for row in np.flatnonzero(point.flaw.entry >= 0).tolist():
        faults.message[row] = candidate.stack.describe_flaw(point, row)
    faults.message[~np.isfinite(point.cost + point.vector.sum(axis=1))] = NOT_FINITE
    return faults


def _of_the_step(candidate: Candidate, ftol: float) -> Faults:
    """A full step must gain little, and not far away, down a valley that has no end in sight."""
    stack, point, step = candidate.stack, candidate.point, candidate.step
    # A caller's `ftol`, which is a part of the whole cost, loosens the test up to one share.
    loosened = np.where(point.share > 0, np.minimum(ftol * point.cost / point.share, 1), 0)
    is_flat = ~candidate.could_gain(np.maximum(ALLOWED_GAIN, loosened))
    # Near a minimum the step is short, and changes the residuals about as the slopes say.
    rows = np.flatnonzero(is_flat)
    allowed = 2 * np.sqrt(np.maximum(step.gain, 0)) + candidate.slight
    distance = np.zeros(len(candidate))
    distance[rows] = candidate.distance_to(rows, step.end[rows])
    fails = ~(is_flat & (distance <= allowed))
    # A step that dwarfs several entries must do just that, as it does for offsets near zero. It
    # does not if they are running off together, as `a` and `k` in `a * x / (k + x)` can.
    moves = step.end - point.vector
    is_far = np.sum(abs(moves) > _FAR * stack.problem.sizes(point.vector), axis=1) > 1
    expected = lengths(times(point.quadratic.matrix, moves))
    fails |= is_far & (abs(distance - expected) > expected / 100 + 100 * candidate.rounding)

    faults = Faults.none(candidate)
    # A solver only creeps along a flat valley. If a bound ends it, the minimum is likely there.
    is_cut_short = fails & is_flat & stack.lands_on_a_bound(point.vector, step.end)
    faults.way_out[is_cut_short] = stack.within_bounds(step.end)[is_cut_short]
    rows = np.flatnonzero(fails)
    move = moves[rows]
    entries = np.argmax(abs(move) * point.quadratic.norms[rows], axis=1)
    costs = stack[rows].cost(point.vector[rows] + 1e-6 * move, point.vector[rows])
    is_short = (abs(1e-6 * move) <= abs(point.vector[rows])).all(axis=1)
    for row, entry, is_walled in zip(rows, entries, ~np.isfinite(costs) & is_short, strict=True):
        name = stack.problem.names[entry]
        faults.message[row] = (
            f"each step in {name!r} that would help gives NaN or infinity. Give bounds that keep "
            "the residuals finite."
            if is_walled
            else f"the cost still falls along {name!r}, but no step gains. A parameter may be "
            "running off, or two may have merged into one. Give a better start, narrower bounds, "
            "or a model with fewer parameters."
        )
    return faults


def _of_a_ridge(candidate: Candidate) -> Faults:
    """The slopes are zero at a maximum or a saddle too, so each entry is moved a little.

    It goes a third of its standard error, with the others following. At a minimum that costs a
    ninth of a share. A solver stays on a ridge only if it started there, so a fit with many entries
    tries just those that have moved least.
    """
    stack, point, root = candidate.stack, candidate.point, candidate.axes.root
    unit_errors = lengths(root)
    noise = 2 * np.sqrt(point.cost) * candidate.rounding + candidate.rounding**2
    # A smaller fall than this may be rounding, or what the last step would still have gained.
    lowest = point.cost - (point.share / 100 + 2 * candidate.step.gain + noise)
    order = np.argsort(abs(point.vector - stack.within_bounds(stack.start)) / unit_errors, axis=1)
    sizes = np.where(unit_errors > 0, np.sqrt(point.share)[:, None] / 3 / unit_errors, 0)
    moves = (root * sizes[:, :, None]) @ root.swapaxes(1, 2)

    faults = Faults.none(candidate)
    # The entry that has moved least comes last, so that its fault is the one that stays.
    for entries in order.T[:_MAX_RIDGE_ENTRIES][::-1]:
        move = moves[np.arange(len(stack)), entries]
        for end in (point.vector - move, point.vector + move):
            end = stack.within_bounds(end)
            for row in np.flatnonzero(stack.cost(end, point.vector) < lowest):
                name = stack.problem.names[entries[row]]
                faults.message[row] = f"it is at a maximum along {name!r}. Give another start."
                faults.way_out[row] = end[row]
    return faults


def _of_the_precision(candidate: Candidate) -> Faults:
    faults = Faults.none(candidate)
    faults.message[_hides_a_gain(candidate) | _cancels_its_digits(candidate)] = (
        f"the parameters act too nearly alike for {candidate.stack.problem.model.coarsest} to "
        "part them. Measure x from the middle of its range, or use a wider dtype."
    )
    return faults


def _hides_a_gain(candidate: Candidate) -> np.ndarray:
    """Whether a direction that is too weak to step along would gain more than noise can."""
    point = candidate.point
    is_blind = ~candidate.axes.is_seen
    # An entry with no slope is for the test of a plateau to judge.
    hides = np.asarray(is_blind.any(axis=1) & point.quadratic.norms.all(axis=1))
    rows = np.flatnonzero(hides)
    gain = dots(candidate.axes.pulls[rows] ** 2, is_blind[rows])
    # For a direction with no effect at all, the factorisation may pick out any one residual.
    squares = np.sort((point.root_weights[rows] * point.residuals[rows]) ** 2)[:, ::-1]
    is_picked = np.arange(squares.shape[1]) < is_blind[rows].sum(axis=1)[:, None]
    by_chance = dots(squares, is_picked) + SIGNIFICANT * point.share[rows]
    hides[rows] = gain > by_chance + candidate.rounding[rows] ** 2
    return hides


def _cancels_its_digits(candidate: Candidate) -> np.ndarray:
    """Whether huge terms cancel, so that their rounding would pass for an exact fit."""
    point, rounding = candidate.point, candidate.known_rounding
    cancels: np.ndarray = rounding > SLIGHT * lengths(times(point.quadratic.matrix, point.vector))
    rows = np.flatnonzero(cancels)
    # The terms of a ratio, or of a unit vector, cancel too, but are no larger than the model.
    signal = candidate.distance_to(
        rows, candidate.stack[rows].within_bounds(0 * point.vector[rows])
    )
    cancels[rows] = (rounding[rows] > SLIGHT * signal) & (signal > 0)
    return cancels


def _of_a_plateau(candidate: Candidate, is_thorough: bool) -> Faults:
    faults = Faults.none(candidate)
    for row, entries, way_out in find_plateaus(candidate, is_thorough):
        names = ", ".join(repr(candidate.stack.problem.names[entry]) for entry in entries[:5])
        faults.way_out[row] = way_out
        faults.message[row] = (
            f"it is on a plateau, where the residuals have stopped depending on {names}. Give a "
            "start of the size that the data show, narrow the bounds to what they can resolve, or "
            "freeze what they cannot tell."
        )
    return faults
