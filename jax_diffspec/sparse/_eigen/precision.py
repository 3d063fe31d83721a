"""Refusing values that the rounding of the entries could make meaningless.

To first order, rounding moves a value by at most `eps / 2` times the sum of the sizes of the terms
in `v^H (A - value * M) v`. That must be less than a tenth of the value.

A zero mode could never pass, so it is judged against the lowest value that is not zero. It is a
value within rounding of zero, with a wide ring around it that holds no eigenvalue.

Rounding can also move a wanted value so far that it is not returned, as where a huge penalty ties
two unknowns. Where the entries are large enough for that, counts on a softened matrix rule it out.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.sparse

from . import census, inertia
from .census import Target
from .outcome import Outcome, SearchError
from .pencil import Pairs, Pencil
from .rounding import Rounding

_LEAST_RATIO = 10  # of a value to the distance by which rounding could move it
# Rounding can also swallow the lowest value of a stiff structure. But a beam's next one is at most
# 40 times as large, so a zero mode must be far smaller than that beside the next.
_ZERO_RATIO = 1e3
_NEGLIGIBLE = 1e-9  # of the smallest row: the search need not resolve a value below this


class Ring(NamedTuple):
    """Values up to `inner` in size are zero. No other may be smaller in size than `outer`."""

    inner: float
    outer: float


def ring_around_zero(pencil: Pencil, wanted: Pairs, rounding: Rounding) -> Ring | None:
    """What must be empty, if the wanted values that rounding could spoil are to be zero modes."""
    lengths = abs(wanted.vectors)
    sizes = abs(wanted.values)
    terms = rounding.of_A * (pencil.abs_A @ lengths)
    terms += rounding.of_M * (abs(pencil.M) @ lengths) * sizes
    moves = (lengths * terms).sum(axis=0) / 2
    doubtful = _LEAST_RATIO * moves > sizes
    if not doubtful.any():
        return None
    noise = (moves + wanted.errors)[doubtful]
    inner = float(noise.max())
    outer = max(_LEAST_RATIO * inner, _ZERO_RATIO * float(sizes[doubtful].max()))
    # A row that is smaller than the ring has a small value of its own, which is not zero.
    if (sizes[doubtful] > noise).any() or pencil.smallest_row < outer:
        raise _too_coarse(rounding)
    return Ring(inner, outer)


def check_ring(ring: Ring | None, values: np.ndarray, rounding: Rounding) -> None:
    """Raises `SearchError` if one of these values lies in the ring."""
    if ring is not None and ((ring.inner < abs(values)) & (abs(values) < ring.outer)).any():
        raise _too_coarse(rounding)


def check(
    pencil: Pencil, target: Target, pairs: Pairs, k: int, radius: float, rounding: Rounding
) -> None:
    """Raises `SearchError` unless the first `k` ordered pairs are meaningful. It may factorise.

    The pairs hold every eigenvalue whose distance is below `radius`.
    """
    wanted = pairs.take(np.arange(k))
    ring = ring_around_zero(pencil, wanted, rounding)
    check_ring(ring, pairs.values, rounding)
    if ring is not None:
        is_known = (target.distances(np.array([-ring.outer, ring.outer])) <= radius).all()
        if not is_known and not _is_empty(pencil, ring):
            raise _too_coarse(rounding)

    # The search rounds too. Beside such entries, only a count beyond a value can vouch for it.
    doubts = wanted.errors if radius == np.inf else target.distances(wanted.values) - radius
    if not are_resolved(pencil, wanted.values, doubts, ring):
        raise _too_coarse(rounding)

    nonzero = wanted.values[~_are_zero(pencil, wanted.values, ring)]
    scale = float(abs(nonzero).min()) if nonzero.size else pencil.smallest_row
    if _could_another_enter(pencil, target, float(wanted.values.min()), scale, rounding):
        raise _too_coarse(rounding)


def are_resolved(pencil: Pencil, values: np.ndarray, doubts: np.ndarray, ring: Ring | None) -> bool:
    """Whether each value is zero, or far larger than the doubt that the search left about it."""
    return bool((_are_zero(pencil, values, ring) | (_LEAST_RATIO * doubts <= abs(values))).all())


def _are_zero(pencil: Pencil, values: np.ndarray, ring: Ring | None) -> np.ndarray:
    # The vector of an empty row has no terms that rounding could move, and so no ring.
    noise = max(_NEGLIGIBLE * pencil.smallest_row, ring.inner if ring else 0)
    return np.asarray(abs(values) <= noise)


def _could_another_enter(
    pencil: Pencil, target: Target, lowest: float, scale: float, rounding: Rounding
) -> bool:
    """Whether rounding could carry a value past the lowest wanted one, by half of `scale`."""
    diagonal = abs(pencil.A.diagonal())
    # A large diagonal alone cancels nothing. In the pencil's units, a typical mass is 1.
    couplings = (pencil.abs_A - scipy.sparse.diags_array(diagonal)) @ np.ones(pencil.size)
    moves = rounding.of_A / 2 * couplings / np.where(pencil.has_mass, pencil.masses, 1)
    if _LEAST_RATIO * moves.max() <= scale:
        return False
    change = scipy.sparse.diags_array(2 * rounding.of_A * diagonal)
    softened = dataclasses.replace(pencil, A=pencil.A - change)
    stiffened = dataclasses.replace(pencil, A=pencil.A + change)
    step = max(scale, abs(lowest))
    after = inertia.count_below(softened, lowest - 0.53 * step)
    before = 0 if target.sigma is None else inertia.count_below(stiffened, lowest - 0.013 * step)
    return after is None or before is None or after > before


def _is_empty(pencil: Pencil, ring: Ring) -> bool:
    """Whether counts show the ring to be empty. It grows where the pivots cannot tell."""
    for margin in census.MARGINS:
        zeros = census.count_between(pencil, -margin * ring.inner, margin * ring.inner)
        if zeros is None:
            continue
        total = census.count_between(pencil, -margin * ring.outer, margin * ring.outer)
        if total is not None:
            return total == zeros
    raise SearchError(Outcome.NOT_COUNTED)


def _too_coarse(rounding: Rounding) -> SearchError:
    return SearchError(Outcome.ILL_CONDITIONED if rounding.is_double else Outcome.NEEDS_DOUBLE)
