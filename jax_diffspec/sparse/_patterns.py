"""Working out concrete patterns on the host, in memory that does not grow with the shape."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports `sparse` on first use

from . import _memory as memory
from ._entries import Shape

PRODUCTS = "A @ B needs {:,} scalar products"
_BYTES_PER_PAIR = 70  # at the peak of planning a product


class Terms(NamedTuple):
    """The scalar products of `A @ B`: first one for each entry of the result, then all others."""

    left: np.ndarray  # the slot in A
    right: np.ndarray  # the slot in B
    target: np.ndarray  # the slot in the result, for those others
    indices: np.ndarray  # of the result, in row order

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


def product(a: np.ndarray, a_shape: Shape, b: np.ndarray, b_shape: Shape) -> Terms:
    rows, cols, left, right = _scalar_products(a, _stored(a, a_shape), b, _stored(b, b_shape))
    is_first = np.ones(left.nnz + 1, bool)
    is_first[1:-1] = left.indices[1:] != left.indices[:-1]
    is_first[left.indptr] = True
    firsts, others = np.flatnonzero(is_first[:-1]), np.flatnonzero(~is_first)

    indices = np.empty((len(firsts), 2), np.result_type(a, b))
    indices[:, 0] = rows.repeat(np.diff(np.searchsorted(firsts, left.indptr)))
    indices[:, 1] = cols[left.indices.take(firsts)]
    left = np.concatenate([left.data.take(firsts), left.data.take(others)])
    right = np.concatenate([right.take(firsts), right.take(others)])
    # Each follows the first term of its entry. Unsigned, so that JAX wraps no negative one.
    target = others.astype(np.uint32) - np.arange(1, len(others) + 1, dtype=np.uint32)
    return Terms(left, right, target, indices)


def _scalar_products(
    a: np.ndarray, in_a: np.ndarray, b: np.ndarray, in_b: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Any, np.ndarray]:
    """Those of `A @ B`, in row order.

    It gives tables of rows and of columns; a CSR matrix over those, which has each product's slot
    in A at the place of its result; and each one's slot in B.
    """
    rows, a_rows = ranks(a[:, 0][in_a])
    cols, b_cols = ranks(b[:, 1][in_b])
    inner, a_cols, b_rows = ranks(a[:, 1][in_a], b[:, 0][in_b])

    # Each entry of B, in column order, meets the entries of one column of A.
    of_a = _grouped(a_cols, len(inner), in_a, a_rows)
    of_b = _grouped(b_cols, len(cols), in_b, b_rows)
    pairs = groups_at(of_a, of_b.data, PRODUCTS)

    def in_row_order(slots: np.ndarray) -> Any:
        """SciPy's conversion is a stable counting sort, and keeps duplicates apart."""
        by_column = slots.astype(np.int32, copy=False), pairs.data, pairs.indptr[of_b.indptr]
        return scipy.sparse.csc_array(by_column, shape=(len(rows), len(cols))).tocsr()

    right = in_row_order(of_b.indices.repeat(np.diff(pairs.indptr))).data
    return rows, cols, in_row_order(pairs.indices), right


def selection(
    indices: np.ndarray, shape: Shape, axis: int, chosen: np.ndarray | range
) -> tuple[np.ndarray, np.ndarray]:
    """The slots of the entries in the chosen rows or columns, and their new indices."""
    inside = stored(indices, shape)
    lines = indices[inside, axis]
    if isinstance(chosen, range):
        found = np.flatnonzero(is_in(chosen, lines))
    else:
        table, wanted, lines = ranks(chosen, lines)
        numbers = np.arange(len(chosen), dtype=np.int32)
        groups = _grouped(wanted, len(table), numbers, numbers)
        found = np.flatnonzero((np.diff(groups.indptr) > 0).take(lines))
        pairs = groups_at(groups, lines.take(found), "the selection has {:,} entries")
        found = found.repeat(np.diff(pairs.indptr)) if pairs.nnz > len(found) else found
    slots = found if isinstance(inside, slice) else inside[found]
    new = indices.take(slots, axis=0, out=memory.empty((len(slots), 2), indices.dtype), mode="clip")
    new[:, axis] = place_in(chosen, new[:, axis]) if isinstance(chosen, range) else pairs.data
    return slots, new


def leaders(indices: np.ndarray, shape: Shape) -> np.ndarray | None:
    """For each slot, the first one with its coordinate; or `None` if no coordinate is repeated."""
    inside = stored(indices, shape)
    _, rows = ranks(indices[inside, 0])
    table, cols = ranks(indices[inside, 1])
    keys = rows.astype(np.int64) * len(table) + cols
    if (keys[1:] > keys[:-1]).all():
        return None
    ordered = np.sort(keys)  # several times as quick as finding the order
    is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    if is_first.all():
        return None
    result = np.arange(len(indices), dtype=np.int32)
    slots = result[inside][np.argsort(keys)]
    firsts = np.minimum.reduceat(slots, np.flatnonzero(is_first))
    result[slots] = firsts[np.cumsum(is_first) - 1]
    return result


def is_in(chosen: range, numbers: Any) -> Any:
    """For NumPy's arrays and JAX's, as is `place_in`."""
    low, high = sorted((chosen[0], chosen[-1])) if chosen else (0, -1)
    inside = (numbers >= low) & (numbers <= high)
    return inside & ((numbers - low) % abs(chosen.step) == 0) if abs(_step(chosen)) > 1 else inside


def place_in(chosen: range, numbers: Any) -> Any:
    offsets = numbers - chosen.start
    return offsets if _step(chosen) == 1 else offsets // chosen.step


def _step(chosen: range) -> int:
    return chosen.step if len(chosen) > 1 else 1  # it may be too large for the indices' dtype


def stored(indices: np.ndarray, shape: Shape) -> Any:
    """An index of the slots that are no padding."""
    unsigned = np.ascontiguousarray(indices).view(f"u{indices.itemsize}")  # negatives become huge
    if not len(indices) or unsigned.max() < min(shape):
        return slice(None)
    inside = (unsigned[:, 0] < shape[0]) & (unsigned[:, 1] < shape[1])
    return slice(None) if inside.all() else np.flatnonzero(inside)


def _stored(indices: np.ndarray, shape: Shape) -> np.ndarray:
    return np.arange(len(indices), dtype=np.int32)[stored(indices, shape)]  # type: ignore[no-any-return]


def ranks(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """An increasing table, not much longer than these numbers, and the place of each in it."""
    arrays = tuple(map(np.ascontiguousarray, arrays))
    size = max(int(numbers.max(initial=-1)) for numbers in arrays) + 1
    if size <= 4 * sum(map(len, arrays)):
        return np.arange(size, dtype=arrays[0].dtype), *arrays
    table, places = np.unique(np.concatenate(arrays), return_inverse=True)
    return table, *np.split(places.astype(np.int32), np.cumsum([*map(len, arrays[:-1])], dtype=int))


def _grouped(keys: np.ndarray, count: int, slots: np.ndarray, values: np.ndarray) -> Any:
    """A CSR matrix with a row for each key, slots as its `indices`, and values as its `data`."""
    shape = count, int(slots.max(initial=-1)) + 1
    return scipy.sparse.csr_array((values, (keys, slots)), shape=shape)


def groups_at(groups: Any, keys: np.ndarray, what: str) -> Any:
    """Those rows of a CSR matrix, if there is room for them."""
    total = int(np.diff(groups.indptr).take(keys).sum(dtype=np.int64))
    # Slots are counted in 32 bits, so no more than those fit, whatever the memory.
    memory.check_room(total, max(_BYTES_PER_PAIR, memory.room() // (2**31 - 1) + 1), what)
    return groups[keys]
