"""The linear system behind the derivative of one eigenvector, solved on the host.

`A - value * M` is singular, but for a simple value it is regular on the complement of the vector
`v`. A border says so, with one more row and column:

    [ A - value * M    M v ] [ x          ]   [ b      ]
    [ (M v)^H          0   ] [ multiplier ] = [ b_last ]

The part of `x` along another returned vector `u` is `u^H b` over the gap between their values. Near
a repeated value such terms are huge, and in a loss on the span they cancel between the two pairs.
They do so only if both come from the same vectors and the same gap, so no solve may give them.

What is left is a system on the complement of all the returned vectors. At an end of the spectrum
it is definite, so conjugate gradients can solve it where that is quicker than factors.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from . import blas, effort, scout, shifts
from .complement import Complement
from .inverse import Inverse
from .outcome import SearchError
from .pencil import EPS, Pencil
from .products import Products

_Solver = Callable[[np.ndarray], np.ndarray]  # approximate, for the columns of its argument

_MAX_REFINEMENTS = 20
_TOLERANCE = 1e-12  # of the residual, relative to the terms that cancel in it
# How far beside the value the matrix is inverted, relative to the pair's size. At the value itself,
# a matrix with a zero diagonal can be singular far beyond rounding. A gap to the next value that
# is narrower than the offset stalls the refinement, so the least is tried first.
_OFFSETS = (4 * EPS, 1e-12, 1e-9)
_NEAR = 1e-6  # the inverse blows up the vectors of values this near, in the same measure
_REDUCTION = 1e-8  # of the residual, by one run of conjugate gradients


class Systems:
    """The systems of the pairs that were returned for one pencil."""

    def __init__(self, pencil: Pencil, vectors: np.ndarray) -> None:
        self.pencil = pencil
        vectors = vectors / pencil.vector_unit
        # They may have been rounded to single precision. One of Newton's steps makes them
        # orthonormal again, and their Rayleigh quotients then give the gaps in double.
        gram = blas.inner(vectors, pencil.M @ vectors)
        self.vectors = vectors + blas.times(vectors, np.eye(len(gram)) - gram) / 2
        self.values = (self.vectors.conj() * (pencil.A @ self.vectors)).sum(axis=0).real
        self.sizes = pencil.smallest_row + pencil.rows_under(self.vectors) + abs(self.values)
        self.complement = Complement(pencil, self.vectors)

    def solve(self, pair: int, sides: np.ndarray) -> np.ndarray:
        """The solution for each column of `sides`, or NaN. Each has `b_last` after `b`.

        The sides and the result are those of the matrices as given, before the pencil's scaling.
        """
        pencil = self.pencil
        b = sides[:-1] * (pencil.vector_unit / pencil.value_unit)
        along = blas.inner(self.vectors, b)
        parts = along / (self.values - self.values[pair])[:, None]
        parts[pair] = sides[-1]
        x = blas.times(self.vectors, parts) + self._on_complement(pair, b)
        solutions = np.vstack([x * pencil.vector_unit, along[pair] * pencil.value_unit])
        return np.where(np.isfinite(solutions).all(axis=0), solutions, np.nan)

    def _on_complement(self, pair: int, b: np.ndarray) -> np.ndarray:
        x = np.full_like(b, np.nan)
        is_open = np.isfinite(b).all(axis=0)
        if not is_open.any():
            return x
        for solver in self._solvers(pair):
            with contextlib.suppress(effort.ExhaustedError, np.linalg.LinAlgError):
                x[:, is_open] = self._refined(pair, solver, b[:, is_open])
            is_open &= np.isnan(x[0])
            if not is_open.any():
                break
        return x

    def _solvers(self, pair: int) -> Iterator[_Solver]:
        """The methods to try, the quickest first."""
        value = self.values[pair]
        budget = self._budgets[pair]
        if budget is not None:
            # Each pair would need its own factors, so each gets a whole budget.
            self._products.budget = dataclasses.replace(budget)
            yield functools.partial(_conjugate_gradients, self._products, value)
        is_near = abs(self.values - value) <= _NEAR * self.sizes[pair]
        border = self.complement.weighted[:, is_near]
        for offset in _OFFSETS:
            with contextlib.suppress(SearchError):
                shift = value + offset * self.sizes[pair]
                yield _eliminator(shifts.near(self.pencil, shift, worst_condition=np.inf), border)

    @functools.cached_property
    def _budgets(self) -> Sequence[effort.Budget | None]:
        budget = effort.budget(self.pencil, float(abs(self.values).max()))
        if budget is None:
            return scout.budgets_of_solves(self.pencil, self.values, self.vectors)
        return [budget] * len(self.values)

    @functools.cached_property
    def _products(self) -> Products:
        products = Products(self.pencil, effort.Budget(0))
        products.deflate(self.vectors)
        return products

    def _refined(self, pair: int, solver: _Solver, b: np.ndarray) -> np.ndarray:
        """Corrects the solution until its residual is that of rounding. NaN if it never is."""
        pencil, complement = self.pencil, self.complement
        value = self.values[pair]
        abs_M = abs(pencil.M)
        x = np.zeros_like(b)
        residual = complement.project_forces(b)
        errors = np.full(b.shape[1], np.inf)
        for _ in range(_MAX_REFINEMENTS):
            x = complement.project(x + solver(residual))
            residual = complement.project_forces(b - pencil.A @ x + value * (pencil.M @ x))
            terms = pencil.abs_A @ abs(x) + self.sizes[pair] * (abs_M @ abs(x)) + abs(b)
            sizes = terms.max(axis=0)
            previous = errors
            errors = abs(residual).max(axis=0) / np.where(sizes == 0, 1, sizes)
            if not ((errors > 8 * EPS) & (errors < previous / 2)).any():
                break
        return np.where(errors <= _TOLERANCE, x, np.nan)


def _eliminator(inverse: Inverse, border: np.ndarray) -> _Solver:
    """Block elimination with a nearly singular matrix, for a solution orthogonal to the border."""
    border_image = inverse.solve(border)
    schur = blas.inner(border, border_image)

    def solve(b: np.ndarray) -> np.ndarray:
        image = inverse.solve(b)
        excess = np.linalg.solve(schur, blas.inner(border, image))
        return np.asarray(image - blas.times(border_image, excess))

    return solve


def _conjugate_gradients(products: Products, value: float, b: np.ndarray) -> np.ndarray:
    """Solves on the complement. Raises `LinAlgError` if the system is not definite there."""
    columns = [_descend(products, value, column / products.roots) for column in b.T]
    return np.asarray(np.stack(columns, axis=1) / products.roots[:, None])


def _descend(products: Products, value: float, b: np.ndarray) -> np.ndarray:
    x = np.zeros_like(b)
    residual = products.project(b)
    direction = residual.copy()
    squared = products.dot(residual, residual)
    goal = _REDUCTION**2 * squared
    step = 0.0
    while squared > goal:
        image = products.add(-value, direction, products.times(direction))
        curvature = products.dot(direction, image)
        # For the highest values it is negative throughout, which is as good as positive.
        if curvature == 0 or curvature * step < 0:
            raise np.linalg.LinAlgError("The value is not at an end of the spectrum.")
        step = squared / curvature
        x = products.add(step, direction, x)
        residual = products.project(products.add(-step, image, residual))
        previous, squared = squared, products.dot(residual, residual)
        direction = products.add(squared / previous, direction, residual.copy())
    return x
