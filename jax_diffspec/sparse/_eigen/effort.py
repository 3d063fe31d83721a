"""Guessing whether products with the matrix will be quicker than its factors.

The guess only sets a budget of products. Once that is spent, factors take over, so a wrong guess
costs time and changes no result. Costs are counted in products with one stored entry.

A breadth-first search gives both sides. Its front cuts the graph, and elimination leaves a dense
block as wide as that cut. And a Krylov method needs a few steps for each level of the search.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph

from .._types import ScipyMatrix
from .pencil import Pencil

_COST_OF_A_ROW = 30  # the work on vectors in one step
_COST_OF_A_STEP = 30_000  # the work of Python in one step
_COST_OF_A_CUT = 30  # of the search with factors, over the cube of the cut's width
_LEAST_STEPS = 400  # the search with factors takes as long as this many, even with no fill
_STEPS_PER_LEVEL = 40
_WIDEST_RANGE = 1e5  # of row sizes. Products round at the largest, which would drown the typical.


class ExhaustedError(Exception):
    """The budget is spent."""


@dataclasses.dataclass
class Budget:
    """How many more products with the matrix may be taken."""

    steps: float

    def spend(self) -> None:
        self.steps -= 1
        if self.steps < 0:
            raise ExhaustedError


def budget(pencil: Pencil, value: float) -> Budget | None:
    """The products that cost as much as factors, or `None` if they are unlikely to suffice.

    `value` is roughly where in the spectrum the work is.
    """
    if not pencil.is_lumped or not is_in_range(pencil, 0):
        return None
    cost_of_factors, levels = _cost_and_levels(pencil.A)
    cost_of_step = pencil.A.nnz + _COST_OF_A_ROW * pencil.size + _COST_OF_A_STEP
    steps = _LEAST_STEPS + cost_of_factors / cost_of_step
    # Values that are small beside the largest rows lie close together, and take more steps.
    stiffness = max(1, pencil.largest_row / max(2, 2 * abs(value)))
    return Budget(steps) if steps > _STEPS_PER_LEVEL * levels * stiffness**0.5 else None


def is_in_range(pencil: Pencil, value: float) -> bool:
    """Whether the rounding of products is small beside this value, or beside a typical row."""
    return pencil.largest_row <= _WIDEST_RANGE * max(1, abs(value))


def _cost_and_levels(matrix: ScipyMatrix) -> tuple[float, float]:
    """The cost of the fill, and the number of levels in the largest connected part."""
    graph = scipy.sparse.csr_array(
        (np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape
    )
    # A hub would hide the shape of the rest. It is eliminated last, but it slows the ordering.
    degrees = np.diff(graph.indptr).astype(float)
    is_hub = degrees > 10 * np.sqrt(len(degrees))
    cost_of_hubs = float((degrees[is_hub] ** 2).sum())
    if is_hub.all():
        return cost_of_hubs, 1
    if is_hub.any():
        graph = graph[~is_hub][:, ~is_hub]

    order, parents = _search_largest_part(graph)
    positions = np.empty(graph.shape[0], int)
    positions[order] = np.arange(len(order))
    reached_from = positions[parents[order[1:]]]  # ascending
    # The fronts when a third of the nodes are done, and one level earlier.
    done = len(order) // 3 + 1
    earlier = int(reached_from[done - 1]) + 1 if done < len(order) else done
    cut = 0
    widest_front = 1
    for start in (done, earlier):
        front = int(np.searchsorted(reached_from, start)) + 1 - start
        widest_front = max(widest_front, front)
        if front**3 * _COST_OF_A_CUT < graph.nnz:
            continue  # too narrow to matter
        # The branches of a tree are eliminated one by one, so each piece of the rest counts alone.
        rest = order[start:]
        cut = max(cut, np.bincount(_parts(graph[rest][:, rest])[:front]).max(initial=0))
        if 2 * cut > front:
            break
    width = float(cut + is_hub.sum())
    copies = graph.shape[0] // len(order)  # as if all parts were like the largest
    return _COST_OF_A_CUT * width**3 * copies + cost_of_hubs, len(order) / widest_front


def _search_largest_part(graph: ScipyMatrix) -> tuple[np.ndarray, np.ndarray]:
    """A breadth-first order and each node's parent, from a node of least degree."""
    degrees = np.diff(graph.indptr)
    order, parents = scipy.sparse.csgraph.breadth_first_order(graph, int(degrees.argmin()))
    if 2 * len(order) >= len(degrees):
        return order, parents
    parts = _parts(graph)
    nodes = np.flatnonzero(parts == np.bincount(parts).argmax())
    return scipy.sparse.csgraph.breadth_first_order(graph, int(nodes[degrees[nodes].argmin()]))


def _parts(graph: ScipyMatrix) -> np.ndarray:
    # The pattern is symmetric, so its strong parts are its parts, and need no transpose.
    return scipy.sparse.csgraph.connected_components(graph, connection="strong")[1]
