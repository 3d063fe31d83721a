"""The latest small systems, with which a callback can solve on its own thread.

The trip to the worker takes several times as long as such a solve. These systems hold only NumPy's
arrays, so any thread may use or free them. A callback only reads here, so an interrupt breaks
nothing: the worker alone writes, and replaces the whole dictionary in one step.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .systems import Prepared

_MAX_COUNT = 4
_MAX_NUMBERS = 4096  # in the matrix, and in the right-hand sides

_systems: dict[Hashable, Prepared] = {}


def find(data: np.ndarray, indices: np.ndarray, b: np.ndarray) -> Prepared | None:
    return _systems.get(_key(data, indices, b)) if _is_small(data, b) else None


def offer(data: np.ndarray, indices: np.ndarray, b: np.ndarray, system: Prepared) -> None:
    """Keeps the system if it is small and needs no SuperLU. Only the worker may call this."""
    global _systems
    if system.suits_any_thread and _is_small(data, b):
        latest = list(_systems.items())[1 - _MAX_COUNT :]
        _systems = dict([*latest, (_key(data, indices, b), system)])


def _is_small(data: np.ndarray, b: np.ndarray) -> bool:
    """A batch of matrices never is."""
    return data.ndim == 1 and max(data.size, b.size) <= _MAX_NUMBERS


def _key(data: np.ndarray, indices: np.ndarray, b: np.ndarray) -> Hashable:
    return len(b), data.dtype, data.tobytes(), indices.tobytes()
