"""Finding a recent result again, by the content of the arrays that it was made from."""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

_BYTES_OF_AN_ENTRY = 16 << 10  # what even the smallest costs, in the objects around its arrays


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class _Content:
    """Arrays as a key. Comparing them whole is far quicker than a digest of them."""

    def __init__(self, arrays: Sequence[np.ndarray], label: Hashable) -> None:
        self.words = [np.ascontiguousarray(x).view(np.uint32) for x in arrays]
        self.label = label, *(x.dtype for x in arrays)
        self._hash = hash((label, *(int(x.sum(dtype=np.uint32)) for x in self.words)))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self.label == other.label and all(map(np.array_equal, self.words, other.words))


class Recent(Generic[T]):
    """It drops the least recently used result for as long as `is_too_much(count, bytes)`."""

    def __init__(self, is_too_much: Callable[[int, int], bool]) -> None:
        self._is_too_much, self._lock = is_too_much, threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._entries = collections.OrderedDict[_Content, tuple[_Content, T, int]]()
        self._sightings: dict[int, int] = {}
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, arrays: Sequence[np.ndarray], label: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for equal arrays and an equal label, or else what it gives now."""
        with self._lock:
            if found := self._entries.get(_Content(arrays, label)):
                self._entries.move_to_end(found[0])
                return found[1]
        result = make()
        nbytes = result.nbytes + sum(x.nbytes for x in arrays) + _BYTES_OF_AN_ENTRY
        if not self._is_too_much(1, nbytes):
            content = _Content([x.copy() for x in arrays], label)  # a view would keep a whole batch
            self._keep(content, result, nbytes)
        else:  # a count that never rises, so that nobody makes it again in order to keep it
            self._sightings[hash(_Content(arrays, label))] = -sys.maxsize
        return result

    def sightings(self, arrays: Sequence[np.ndarray], label: Hashable) -> int:
        """About how often it has lately been asked this of equal arrays, this time included."""
        key = hash(_Content(arrays, label))
        with self._lock:
            count = self._sightings[key] = self._sightings.pop(key, 0) + 1
            if len(self._sightings) > 1024:
                del self._sightings[next(iter(self._sightings))]
        return count

    def _keep(self, content: _Content, result: T, nbytes: int) -> None:
        with self._lock:
            if content not in self._entries:  # another thread may have made it too
                self._entries[content] = content, result, nbytes
                self.nbytes += nbytes
            while self._entries and self._is_too_much(len(self), self.nbytes):
                self.nbytes -= self._entries.popitem(last=False)[1][2]
