"""Running a solver on a model whose time grows with its parameters, as an adaptive ODE's does.

On noise, a rate may run off, and one evaluation at a rate of a billion never returns. So the solver
gets bounds of our own, which are widened only for as long as that is of use.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ._answer import ALLOWED_GAIN
from ._stack import Stack


def run_within_reach(
    run: Callable[[Stack, np.ndarray], np.ndarray], stack: Stack, vectors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The vector at which each fit ends, and whether it was running off and has been stopped."""
    if not stack.problem.model.may_loop:
        return run(stack, vectors), np.zeros(len(stack), bool)

    reach = stack.reach(vectors)
    narrow = stack.bounded(np.maximum(stack.low, -reach), np.minimum(stack.high, reach))
    ends = np.array(run(narrow, vectors))
    is_confined = np.where(ends > 0, reach < stack.high, -reach > stack.low)
    is_confined &= abs(ends) > 0.9 * reach  # SciPy stops short of a bound
    is_stopped = np.asarray(is_confined.any(axis=1))
    rows = np.flatnonzero(is_stopped)
    if len(rows):
        rows = rows[_deserves_more(stack[rows], vectors[rows], ends[rows], is_confined[rows])]
    if len(rows):
        ends[rows], is_stopped[rows] = run_within_reach(run, stack[rows], ends[rows])
    return ends, is_stopped


def _deserves_more(
    stack: Stack, starts: np.ndarray, ends: np.ndarray, is_confined: np.ndarray
) -> np.ndarray:
    """Whether such an entry matters and the fit still gains; or it matters more as it grows.

    The second holds for one that started far too small, and so has gained nothing yet.
    """
    before, after = (stack.point(vectors, is_trial=True) for vectors in (starts, ends))
    effects = abs(ends) * after.quadratic.norms
    noticeable = ALLOWED_GAIN * after.share
    gains = before.cost - after.cost > noticeable
    matters = gains[:, None] & (effects**2 > noticeable[:, None])
    grows = effects > 2 * abs(starts) * before.quadratic.norms
    return np.asarray(np.any(is_confined & (matters | grows), axis=1))
