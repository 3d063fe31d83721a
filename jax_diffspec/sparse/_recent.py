"""Finding a recent result again, by the content of the arrays that it was made from."""

from __future__ import annotations

import collections
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np

_BYTES_OF_AN_ENTRY = 16 << 10  # what even the smallest costs, in the objects around its arrays
_MAX_SIGHTINGS = 1024  # how many different contents are counted at a time


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class _Content:
    """Arrays and a label, as the key of a dictionary.

    The hash is a mere checksum, since comparing arrays whole is far quicker than a digest of them.
    """

    def __init__(self, arrays: Sequence[np.ndarray], label: Hashable) -> None:
        self.words = [np.ascontiguousarray(array).view(np.uint32) for array in arrays]
        self.label = label
        self.dtypes = [array.dtype for array in arrays]
        checksums = [int(words.sum(dtype=np.uint32)) for words in self.words]
        self._hash = hash((label, *checksums))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Content):
            return NotImplemented
        if (self.label, self.dtypes) != (other.label, other.dtypes):
            return False
        return all(map(np.array_equal, self.words, other.words))


class _Entry(NamedTuple, Generic[T]):
    content: _Content  # the key itself, by which the entry is found again without a comparison
    result: T
    nbytes: int


class Recent(Generic[T]):
    """A cache of results that threads can share.

    It drops the least recently used result for as long as `is_too_much(count, bytes)` is true.
    """

    def __init__(self, is_too_much: Callable[[int, int], bool]) -> None:
        self._is_too_much = is_too_much
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        self._entries = collections.OrderedDict[_Content, _Entry[T]]()
        self._sightings: dict[int, int] = {}  # by the hash of a content, the latest last
        self.nbytes = 0

    def __len__(self) -> int:
        return len(self._entries)

    def find(self, arrays: Sequence[np.ndarray], label: Hashable, make: Callable[[], T]) -> T:
        """What `make` gave for equal arrays and an equal label, or else what it gives now."""
        with self._lock:
            entry = self._entries.get(_Content(arrays, label))
            if entry is not None:
                self._entries.move_to_end(entry.content)
                return entry.result

        result = make()
        nbytes = result.nbytes + sum(array.nbytes for array in arrays) + _BYTES_OF_AN_ENTRY
        if self._is_too_much(1, nbytes):
            # The result can never be kept. A count that stays negative tells a caller who goes by
            # `sightings` not to make it again for the sake of the cache.
            self._sightings[hash(_Content(arrays, label))] = -sys.maxsize
            return result
        copies = [array.copy() for array in arrays]  # a view would keep a whole batch alive
        self._keep(_Entry(_Content(copies, label), result, nbytes))
        return result

    def sightings(self, arrays: Sequence[np.ndarray], label: Hashable) -> int:
        """Roughly how often this method lately got equal arrays and label, this call included."""
        key = hash(_Content(arrays, label))
        with self._lock:
            count = self._sightings.pop(key, 0) + 1
            self._sightings[key] = count
            if len(self._sightings) > _MAX_SIGHTINGS:
                oldest = next(iter(self._sightings))
                del self._sightings[oldest]
        return count

    def _keep(self, entry: _Entry[T]) -> None:
        with self._lock:
            if entry.content not in self._entries:  # another thread may have made it too
                self._entries[entry.content] = entry
                self.nbytes += entry.nbytes
            while self._entries and self._is_too_much(len(self), self.nbytes):
                _, oldest = self._entries.popitem(last=False)
                self.nbytes -= oldest.nbytes
