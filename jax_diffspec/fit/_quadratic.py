"""The linear algebra at a stack of points: the Gauss-Newton step, and what the data see.

Each array has a first axis for the points.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import numpy as np

from ._rows import dots, lengths, rows_of, times

_BLOCK_ROWS = 2048
# `J.T @ J` is many times faster to factorise than `J`, but has the square of its condition number.
# It serves if the trace of its inverse is below this, once its diagonal is scaled to 1.
_MAX_INFLATION = 5e6
_MAX_TINY_SIZE = 24  # for larger matrices, a call of LAPACK for each is the faster way


class Quadratic(NamedTuple):
    """The cost after a step, as `|offsets + matrix @ step|² + |gauge @ step|²` and a constant.

    Attributes:
        matrix: it is square, and has the `J.T @ J` of the Jacobian.
        norms: the length of each column of the Jacobian.
    """

    matrix: np.ndarray
    offsets: np.ndarray
    gauge: np.ndarray
    norms: np.ndarray

    def without(self, is_dropped: np.ndarray) -> Quadratic:
        """The same, with no slope for some entries."""
        if not is_dropped.any():
            return self
        matrix = np.where(is_dropped[:, None], 0, self.matrix)
        return self._replace(matrix=matrix, norms=np.where(is_dropped, 0, self.norms))

    def stacked(self) -> tuple[np.ndarray, np.ndarray]:
        """`matrix` on top of `gauge`, and the offsets of both."""
        offsets = np.concatenate([self.offsets, np.zeros(self.gauge.shape[:2])], axis=1)
        return np.concatenate([self.matrix, self.gauge], axis=1), offsets

    def axes(self, eps: float) -> Axes:
        return _axes_of(*self.stacked(), eps)


class Axes(NamedTuple):
    """Directions that change the residuals at right angles to each other.

    They are judged with each column of the Jacobian scaled to length 1. Unscaled, a parameter of
    size 1e9 would pass for undetermined beside one of 1e-19.

    Attributes:
        units: for each entry, the change that would alter the residuals by 1.
        directions: a column for each direction, in those units.
        strengths: their singular values; or a lower bound, where none of them is weak.
        pulls: the part of the residuals that lies along each direction.
        noise: the strength that rounding alone can give a direction.
        is_seen: whether each direction is stronger than that. The others are called blind.
        root: `root @ root.T` is the inverse of `J.T @ J`, in the directions that are seen.
    """

    units: np.ndarray
    directions: np.ndarray
    strengths: np.ndarray
    pulls: np.ndarray
    noise: np.ndarray
    is_seen: np.ndarray
    root: np.ndarray


class Step(NamedTuple):
    """Where a Gauss-Newton step ends, and by how much it should lower the cost."""

    end: np.ndarray
    gain: np.ndarray


def _axes_of(matrix: np.ndarray, offsets: np.ndarray, eps: float) -> Axes:
    products = matrix.swapaxes(1, 2) @ matrix
    norms = np.sqrt(np.einsum("bii->bi", products))
    units = 1 / np.where(norms > 0, norms, 1)
    _, inverse, inflation = _cholesky(products, norms)
    strengths = (norms > 0) / np.sqrt(inflation)[:, None]
    directions = inverse * np.where(norms > 0, strengths, 1)[:, None]
    pulls = times(inverse.swapaxes(1, 2), times(matrix.swapaxes(1, 2), offsets) * units)

    hard = np.flatnonzero(~(inflation < _MAX_INFLATION))
    if len(hard):
        scaled = matrix[hard] * units[hard, None]
        left, strengths[hard], right = np.linalg.svd(scaled, full_matrices=False)
        directions[hard] = right.swapaxes(1, 2)
        pulls[hard] = times(left.swapaxes(1, 2), offsets[hard])

    noise = max(8 * eps, 1e-13) * np.maximum(strengths[:, 0], 1)
    is_seen = strengths > noise[:, None]
    root = directions * np.where(is_seen, 1 / strengths, 0)[:, None] * units[:, :, None]
    return Axes(units, directions, strengths, pulls, noise, is_seen, root)


def _free_step(axes: Axes) -> tuple[np.ndarray, np.ndarray]:
    """The move and its gain if there are no bounds."""
    pulls = axes.pulls * axes.is_seen
    return -times(axes.root, pulls), dots(pulls, pulls)


def best_step(
    quadratic: Quadratic,
    axes: Axes,
    vector: np.ndarray,
    bounds: tuple[np.ndarray, np.ndarray],
    eps: float,
) -> Step:
    """The best step within the bounds. It ends exactly on a bound that stops it."""
    low, high = bounds
    move, gain = _free_step(axes)
    end = vector + move
    rows = np.flatnonzero(((end < low) | (end > high)).any(axis=1))
    if len(rows):
        end[rows], gain[rows] = _by_active_sets(*rows_of((quadratic, vector, low, high), rows), eps)
    return Step(end, gain)


def _by_active_sets(
    quadratic: Quadratic, vector: np.ndarray, low: np.ndarray, high: np.ndarray, eps: float
) -> Step:
    """Steps as far as the first bound and holds that entry, or frees one that pulls inwards."""
    matrix, offsets = quadratic.stacked()
    end = vector.copy()
    gain = np.zeros(len(end))
    gradient = times(matrix.swapaxes(1, 2), offsets)
    is_held = ((end <= low) & (gradient > 0)) | ((end >= high) & (gradient < 0))
    least_pull = 1e-12 * lengths(offsets)

    rows = np.arange(len(end))
    for _ in range(10 * end.shape[1]):
        free = np.where(is_held[rows, None], 0, matrix[rows])
        move, full_gain = _free_step(_axes_of(free, offsets[rows], eps))
        move[is_held[rows]] = 0
        wall = np.where(move < 0, low[rows], high[rows])
        room = np.where(move != 0, (wall - end[rows]) / move, np.inf)
        part = np.minimum(room.min(axis=1), 1)
        is_stopped = room <= part[:, None]
        move *= part[:, None]
        end[rows] = np.where(is_stopped, wall, np.clip(end[rows] + move, low[rows], high[rows]))
        gain[rows] += full_gain * part * (2 - part)
        offsets[rows] += times(matrix[rows], move)
        is_held[rows] |= is_stopped

        gradient = times(matrix[rows].swapaxes(1, 2), offsets[rows]) / quadratic.norms[rows]
        inwards = np.where(end[rows] <= low[rows], -gradient, gradient)
        inwards = np.where(is_held[rows] & np.isfinite(inwards), inwards, 0)
        is_freed = (part == 1) & (inwards.max(axis=1) > least_pull[rows])
        is_held[rows[is_freed], inwards[is_freed].argmax(axis=1)] = False
        rows = rows[is_freed | (part < 1)]
        if not len(rows):
            break
    return Step(end, gain)


def triangle_of(
    slopes: np.ndarray, residuals: np.ndarray, norms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """`R` and `Q.T @ residuals`, where `Q @ R` is the Jacobian `slopes.T`."""
    _, count, size = slopes.shape
    triangle, inverse, inflation = _cholesky(_products(slopes), norms)
    matrix = triangle * norms[:, None]
    offsets = times(
        inverse.swapaxes(1, 2), np.where(norms > 0, times(slopes, residuals) / norms, 0)
    )

    hard = np.flatnonzero(~(inflation < _MAX_INFLATION))
    if len(hard):
        table: Any = np.zeros((len(hard), count + 1, count + 1))
        step = max(_BLOCK_ROWS, 4 * count)
        for first in range(0, size, step):
            block = slice(first, first + step)
            columns = np.concatenate([slopes[hard, :, block], residuals[hard, None, block]], 1)
            table = np.linalg.qr(np.concatenate([columns.swapaxes(1, 2), table], 1), "r")
        matrix[hard] = table[:, :count, :count]
        offsets[hard] = table[:, :count, count]
    return matrix, offsets


def _products(slopes: np.ndarray) -> np.ndarray:
    """`J.T @ J`. In a global fit, a block of rows reads few parameters."""
    if slopes.shape[2] <= _BLOCK_ROWS:
        return np.asarray(slopes @ slopes.swapaxes(1, 2))
    products = np.zeros((*slopes.shape[:2], slopes.shape[1]))
    for own_slopes, own_products in zip(slopes, products, strict=True):
        for first in range(0, slopes.shape[2], _BLOCK_ROWS):
            block = own_slopes[:, first : first + _BLOCK_ROWS]
            read = np.flatnonzero((block != 0).any(axis=1))
            block = block[read]
            own_products[np.ix_(read, read)] += block @ block.T
    return products


def _cholesky(products: np.ndarray, norms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The upper factor of the scaled products, its inverse, and the sum of that one's squares.

    That sum is NaN or infinite if there is no factor. An entry with no slope gets a diagonal of 1.
    """
    count, size = norms.shape
    units = np.where(norms > 0, 1 / norms, 0)
    # The points lie along the last axis here, so that each of NumPy's loops is long.
    table = np.zeros((size, 2 * size, count))
    table[:, :size] = products.transpose(1, 2, 0) * units.T[:, None] * units.T
    diagonal = np.arange(size)
    table[diagonal, diagonal] = table[diagonal, size + diagonal] = 1
    if size <= _MAX_TINY_SIZE:
        for pivot in range(size):
            row = table[pivot, pivot : size + pivot + 1]
            row /= np.sqrt(row[0])
            table[pivot + 1 :, pivot : size + pivot + 1] -= row[1 : size - pivot, None] * row
            table[pivot + 1 :, pivot] = 0
    else:
        for own in table.transpose(2, 0, 1):
            own[:, size:] = np.nan
            with contextlib.suppress(np.linalg.LinAlgError):
                lower = np.linalg.cholesky(own[:, :size])
                own[:] = np.hstack([lower.T, np.linalg.inv(lower)])
    triangle = table[:, :size].transpose(2, 0, 1).copy()
    inverse = table[:, size:].transpose(2, 1, 0).copy()
    flat = inverse.reshape(count, size * size)
    return triangle, inverse, dots(flat, flat)
