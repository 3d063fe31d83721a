"""What is minimised."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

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
        idle_buffers: for each direction of the vector that moves nothing, as along a unit vector,
            the path of its buffer.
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
        self._params = params
        self.loss = loss
        self.selection = selection
        start, self.unravel = jds.ravel(params, bounds="all", **selection)
        self.start = np.asarray(start, float)
        self.low, self.high = self.unravel.bounds
        self.names = self.unravel.names
        self.model = Model(function, self.unravel, start, data)
        idle = self.unravel.linearize(self.start).idle
        self.idle_buffers = _buffers_of([self.names[abs(row).argmax()] for row in idle])
        self.count = len(start) - len(idle)
        self.has_tangent_space = any(map(_has_tangent, jax.tree.leaves(params, _has_tangent)))

    @functools.cached_property
    def value_names(self) -> list[str]:
        """One for each number of each tangent buffer, tied and fixed ones too."""
        wrt = self.selection["wrt"]
        return jds.ravel(self._params, wrt=wrt, constraints=False, bounds=True)[1].names

    @functools.cached_property
    def entry_buffers(self) -> np.ndarray:
        """For each of `names`, the path of its buffer."""
        return _buffers_of(self.names)

    @functools.cached_property
    def value_buffers(self) -> np.ndarray:
        """The same for `value_names`."""
        return _buffers_of(self.value_names)

    def starting_at(self, vector: np.ndarray) -> Problem:
        """The same problem, with the origin of each tangent space moved to this point."""
        return self._with_params(self.unravel(vector))

    def sizes(self, vector: np.ndarray) -> np.ndarray:
        """How large each entry is.

        A tangent starts at 0 and so shows no size. In a tree that has one, each entry that starts
        at 0 counts as 1.
        """
        return np.where(self.has_tangent_space & (self.start == 0), 1.0, abs(vector))

    def gauge(self, idle: np.ndarray, norms: np.ndarray) -> np.ndarray:
        """Rows that hold the idle directions still, as stiffly as their buffers' other entries."""
        is_own = self.idle_buffers[:, None] == self.entry_buffers
        stiffness = (norms[:, None] * is_own).max(axis=2, keepdims=True)
        return np.asarray(np.nan_to_num(idle * np.where(stiffness > 0, stiffness, 1)))


class Source(Protocol):
    """The model for the fits with some numbers. A call takes `rows_at_once` vectors at most."""

    rows_at_once: int

    def results(self, numbers: np.ndarray, vectors: np.ndarray) -> np.ndarray: ...

    def results_and_slopes(
        self, numbers: np.ndarray, vectors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The slopes have a row for each entry. The caller may overwrite them."""

    def idle_directions(
        self, problem: Problem, numbers: np.ndarray, vectors: np.ndarray
    ) -> np.ndarray:
        """At each vector, a row of length 1 for each of the problem's `idle_buffers`."""


def _buffers_of(names: Sequence[str]) -> np.ndarray:
    """The path of the array that each of these entries is in."""
    return np.array([re.sub(r"\[[\d, ]*\](\.real|\.imag)?$", "", name) for name in names], str)


def _has_tangent(node: Any) -> bool:
    return isinstance(jds.spec_of(type(node)), jds.TangentSpace)
