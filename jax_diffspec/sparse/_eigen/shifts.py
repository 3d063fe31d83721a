"""Choosing a shift, and inverting `A - shift * M` there."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from .._solve import factors
from . import inertia
from .outcome import Outcome, SearchError
from .pencil import Pencil

_NUDGE = 1e-12  # takes a shift off an eigenvalue; relative to the shift, or to a typical row
_BACK_OFF = 1e-7  # the first step away from a shift that gave poor vectors, in the same measure


@dataclasses.dataclass
class Inverse:
    """The inverse of `A - shift * M`. Its `solve` takes a right-hand side in each column."""

    shift: float
    solve: Callable[[np.ndarray], np.ndarray]


def below_spectrum(pencil: Pencil) -> Inverse:
    """The inverse at a shift that its pivots prove to be below every eigenvalue."""
    for shift in _guesses_below(pencil):
        found = inertia.definite_factors(pencil.shifted(shift))
        if found is not None:
            return Inverse(shift, found.lu.solve)
    raise SearchError(Outcome.NOT_CONVERGED)


def near(pencil: Pencil, wanted: float, worst_condition: float = 1e14) -> Inverse:
    """The inverse at the wanted shift, or a little beside it if that is an eigenvalue."""
    nudge = _NUDGE * max(1, abs(wanted))
    for steps in (0, 1, -1e2, 1e4, -1e6, 1e8):
        shift = wanted + steps * nudge
        found = factors.factorise(pencil.shifted(shift))
        # Once nudged, any factors will do: some matrices are ill-conditioned at every near shift.
        if isinstance(found, factors.Factors) and (steps or found.condition < worst_condition):
            return Inverse(shift, functools.partial(found.solve, transpose=False))
    raise SearchError(Outcome.NOT_CONVERGED)


def backed_off(pencil: Pencil, shift: float, tries: int) -> Inverse:
    """The inverse a little way from a shift that may be too near to a repeated value.

    There, rounding makes the solves disagree with each other, and ARPACK's vectors are poor.
    """
    step = min(_BACK_OFF * 100**tries, 0.01)
    return near(pencil, shift - step * max(1, abs(shift)))


def _guesses_below(pencil: Pencil) -> Iterator[float]:
    """Ever lower shifts. The nearer one is to the lowest eigenvalue, the quicker is the search."""
    diagonal = pencil.A.diagonal().real
    radii = abs(pencil.A).sum(axis=1) - abs(diagonal)
    # Gershgorin's bound holds for a diagonal `M`, and is a guess for any other.
    bound = float(((diagonal - radii) / pencil.masses).min())
    if bound < -_NUDGE:
        yield -_NUDGE  # a stiffness matrix is semidefinite, though the bound does not show it
    step = max(1, abs(bound))
    yield bound - _NUDGE * step
    for power in range(30):
        yield bound - step * 4.0**power
