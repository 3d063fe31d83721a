"""Choosing a shift at which to invert `A - shift * M`."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from . import inertia
from .inverse import Inverse, invert
from .outcome import Outcome, SearchError
from .pencil import Pencil

_NUDGE = 1e-12  # takes a shift off an eigenvalue; relative to the shift, or to a typical row
_ASIDE = 3.1e-8  # relative to `sigma`; one refinement mends pivots of this size
_BACK_OFF = 1e-7  # the first step away from a shift that gave poor vectors, in the same measure


def below_spectrum(pencil: Pencil) -> Inverse:
    """The inverse at a shift that its pivots prove to be below every eigenvalue."""
    for shift in _guesses_below(pencil):
        if pencil.is_multiplier.any():
            if inertia.count_below(pencil, shift) == 0:
                return near(pencil, shift, worst_condition=np.inf)
            continue
        found = inertia.definite_factors(pencil.shifted(shift))
        if found is not None:
            return Inverse(shift, found.solve)
    raise SearchError(Outcome.NOT_CONVERGED)


def near(pencil: Pencil, wanted: float, worst_condition: float = 1e14) -> Inverse:
    """The inverse at the wanted shift, or a little beside it if that is an eigenvalue."""
    nudge = _NUDGE * max(1, abs(wanted))
    for steps in (0, 1, -1e2, 1e4, -1e6, 1e8):
        # Once nudged, any factors will do: some matrices are ill-conditioned at every near shift.
        inverse = invert(pencil, wanted + steps * nudge, np.inf if steps else worst_condition)
        if inverse is not None:
            return inverse
    raise SearchError(Outcome.NOT_CONVERGED)


def beside(pencil: Pencil, sigma: float) -> Inverse:
    """The inverse for a search around `sigma`.

    At a round number, a grid has pivots that are exactly zero, and to avoid them fills its factors.
    """
    aside = invert(pencil, sigma * (1 + _ASIDE), 1 / _ASIDE) if sigma else None
    # Values that are nearer than this step could not be told apart from there.
    return aside or near(pencil, sigma)


def backed_off(pencil: Pencil, shift: float, tries: int) -> Inverse:
    """The inverse a little way from a shift that may be too near to a repeated value.

    There, rounding makes the solves disagree with each other, and ARPACK's vectors are poor.
    """
    step = min(_BACK_OFF * 100**tries, 0.01)
    return near(pencil, shift - step * max(1, abs(shift)))


def lower_bounds(pencil: Pencil) -> np.ndarray:
    """Gershgorin's bound for each row. Sorted, they lie below the values if `M` is diagonal."""
    diagonal = pencil.A.diagonal().real
    radii = pencil.row_sums - abs(diagonal)
    return np.asarray((diagonal - radii) / pencil.masses)


def _guesses_below(pencil: Pencil) -> Iterator[float]:
    """Ever lower shifts. The nearer one is to the lowest eigenvalue, the quicker is the search."""
    bound = float(lower_bounds(pencil).min())
    if bound < -_NUDGE:
        yield -_NUDGE  # a stiffness matrix is semidefinite, though the bound does not show it
    step = max(1, abs(bound))
    yield bound - _NUDGE * step
    for power in range(30):
        yield bound - step * 4.0**power
