"""Working out concrete patterns on the host, in memory that does not grow with the shape."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np
import scipy  # which imports `sparse` on first use

from ._entries import Shape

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
    rows, a_rows = _ranks(a[:, 0][in_a])
    cols, b_cols = _ranks(b[:, 1][in_b])
    inner, both = _ranks(np.concatenate([a[:, 1][in_a], b[:, 0][in_b]]))
    a_cols, b_rows = np.split(both, [len(in_a)])

    # Each entry of B, in column order, meets the entries of one column of A.
    of_a = _grouped(a_cols, len(inner), in_a, a_rows)
    of_b = _grouped(b_cols, len(cols), in_b, b_rows)
    pairs = _groups_at(of_a, of_b.data, "A @ B needs {:,} scalar products")

    def in_row_order(slots: np.ndarray) -> Any:
        """SciPy's conversion is a stable counting sort, and keeps duplicates apart."""
        by_column = slots.astype(np.int32, copy=False), pairs.data, pairs.indptr[of_b.indptr]
        return scipy.sparse.csc_array(by_column, shape=(len(rows), len(cols))).tocsr()

    right = in_row_order(of_b.indices.repeat(np.diff(pairs.indptr))).data
    return rows, cols, in_row_order(pairs.indices), right


def selection(
    indices: np.ndarray, shape: Shape, axis: int, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slots of the entries in the chosen rows or columns, and their new indices."""
    stored, places = _stored(indices, shape), np.arange(len(chosen))
    table, both = _ranks(np.concatenate([chosen, indices[stored, axis]]))
    wanted, held = np.split(both, [len(chosen)])
    groups = _grouped(wanted, len(table), places, places)
    pairs = _groups_at(groups, held, "the selection has {:,} entries")
    slots = stored.repeat(np.diff(pairs.indptr))
    new = indices[slots]
    new[:, axis] = pairs.data
    return slots, new


def _stored(indices: np.ndarray, shape: Shape) -> np.ndarray:
    rows, cols = indices.T
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    return np.flatnonzero(inside).astype(np.int32)


def _ranks(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An increasing table, no longer than these numbers, and the place of each in it."""
    size = int(numbers.max(initial=-1)) + 1
    if size <= len(numbers):
        return np.arange(size, dtype=numbers.dtype), numbers
    table, places = np.unique(numbers, return_inverse=True)
    return table, places.astype(np.int32)


def _grouped(keys: np.ndarray, count: int, slots: np.ndarray, values: np.ndarray) -> Any:
    """A CSR matrix with a row for each key, slots as its `indices`, and values as its `data`."""
    shape = count, int(slots.max(initial=-1)) + 1
    return scipy.sparse.csr_array((values, (keys, slots)), shape=shape)


def _groups_at(groups: Any, keys: np.ndarray, size: str) -> Any:
    check_room(int(np.diff(groups.indptr)[keys].sum(dtype=np.int64)), size)
    return groups[keys]


def check_room(total: int, size: str) -> None:
    if total > _most_pairs():
        raise ValueError(
            f"{size.format(total)}, or about {total * _BYTES_PER_PAIR / 1e9:,.0f} GB, but at "
            f"most {_most_pairs():,} fit here. Call sum_duplicates first, or work with "
            "dense vectors, as in A @ (B @ x)."
        )


def _most_pairs() -> int:
    most = 2**31 - 1  # slots are counted in 32 bits
    if hasattr(os, "sysconf"):  # not on Windows
        return min(
            most, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_PAIR
        )
    return most
