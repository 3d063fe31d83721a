"""What is minimised."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_diffspec as jds

from ._data import Data
from ._losses import Loss
from ._model import Model


class Problem:
    """The cost of `function(params, *args)`, as a function of a vector within bounds.

    Attributes:
        start: the vector of `params`.
        count: the number of directions in which the parameters can move.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        params: Any,
        data: Data,
        loss: Loss,
        selection: dict[str, Any],
    ) -> None:
        self._with_params = functools.partial(
            Problem, function, data=data, loss=loss, selection=selection
        )
        self.loss = loss
        self.selection = selection
        start, self.unravel = jds.ravel(params, bounds="all", **selection)
        self.start = np.asarray(start, float)
        self.low, self.high = self.unravel.bounds
        self.names = self.unravel.names
        self.model = Model(function, self.unravel, start, data)
        self.count = len(start) - len(self.unravel.linearize(self.start).idle)
        self.has_tangent_space = any(map(_has_tangent, jax.tree.leaves(params, _has_tangent)))

    def starting_at(self, vector: np.ndarray) -> Problem:
        """The same problem, with the origin of each tangent space moved to this point."""
        return self._with_params(self.unravel(vector))

    def sizes(self, vector: np.ndarray) -> np.ndarray:
        """How large each entry is.

        A tangent starts at 0 and so shows no size. In a tree that has one, each entry that starts
        at 0 counts as 1.
        """
        return np.where(self.has_tangent_space & (self.start == 0), 1.0, abs(vector))

    def gauge(self, vectors: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """At each point, a row for each direction that moves nothing, as along a unit vector.

        It holds that direction still, and is as stiff as the other entries of its buffer are.
        """
        gauge = np.zeros((len(vectors), len(self.start) - self.count, len(self.start)))
        if not gauge.size:
            return gauge
        buffers = np.array([name.rpartition("[")[0] for name in self.names])
        for rows, vector, own_norms in zip(gauge, vectors, norms, strict=True):
            for row, idle in zip(rows, self.unravel.linearize(vector).idle, strict=False):
                row[:] = idle * (own_norms[buffers == buffers[abs(idle).argmax()]].max() or 1.0)
        return np.nan_to_num(gauge)


def _has_tangent(node: Any) -> bool:
    return isinstance(jds.spec_of(type(node)), jds.TangentSpace)
