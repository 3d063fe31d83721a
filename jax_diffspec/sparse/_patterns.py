"""Working out concrete patterns on the host, in memory that does not grow with the shape."""

from __future__ import annotations

import os
from typing import NamedTuple

import numpy as np

from ._entries import Shape

_BYTES_PER_PAIR = 70  # at the peak of planning a product


class Terms(NamedTuple):
    """The scalar products of `A @ B`: first one for each entry of the result, then all others."""

    left: np.ndarray  # the slot in A
    right: np.ndarray  # the slot in B
    target: np.ndarray  # the slot in the result, for those others
    indices: np.ndarray  # of the result, in row order


def product(a: np.ndarray, a_shape: Shape, b: np.ndarray, b_shape: Shape) -> Terms:
    in_a, in_b = _stored(a, a_shape), _stored(b, b_shape)
    a, b = a[in_a], b[in_b]
    left, right = _equal_pairs(a[:, 1], b[:, 0], "A @ B needs {:,} scalar products")
    # Ranks in place of indices, so that one integer holds a coordinate of any shape.
    rows, row_ranks = np.unique(a[:, 0], return_inverse=True)
    cols, col_ranks = np.unique(b[:, 1], return_inverse=True)
    keys = row_ranks[left] * len(cols) + col_ranks[right]
    order = np.argsort(keys, kind="stable")
    keys = keys[order]
    is_first = np.diff(keys, prepend=-1) > 0
    row_of, col_of = np.divmod(keys[is_first], max(len(cols), 1))
    indices = np.stack([rows[row_of], cols[col_of]], axis=1)
    target = np.cumsum(is_first, dtype=np.uint32) - 1  # unsigned, so JAX wraps no negative one
    order = np.concatenate([order[is_first], order[~is_first]])
    return Terms(in_a[left[order]], in_b[right[order]], target[~is_first], indices)


def selection(
    indices: np.ndarray, shape: Shape, axis: int, chosen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The slots of the entries in the chosen rows or columns, and their new indices."""
    stored = _stored(indices, shape)
    found, places = _equal_pairs(indices[stored, axis], chosen, "the selection has {:,} entries")
    new = indices[stored[found]]
    new[:, axis] = places
    return stored[found], new


def _stored(indices: np.ndarray, shape: Shape) -> np.ndarray:
    rows, cols = indices.T
    inside = (rows >= 0) & (rows < shape[0]) & (cols >= 0) & (cols < shape[1])
    return np.flatnonzero(inside).astype(np.int32)


def _equal_pairs(first: np.ndarray, second: np.ndarray, size: str) -> tuple[np.ndarray, np.ndarray]:
    """Each `i` and `j` with `first[i] == second[j]`, in the order of `i`."""
    order = np.argsort(second, kind="stable").astype(np.int32)
    starts, stops = (np.searchsorted(second[order], first, side) for side in ("left", "right"))
    counts = stops - starts
    total = int(counts.sum())
    if total > _most_pairs():
        raise ValueError(
            f"{size.format(total)}, or about {total * _BYTES_PER_PAIR / 1e9:,.0f} GB, but at "
            f"most {_most_pairs():,} fit here. Call sum_duplicates first, or work with "
            "dense vectors, as in A @ (B @ x)."
        )
    i = np.repeat(np.arange(len(first), dtype=np.int32), counts)
    offsets = starts - (np.cumsum(counts) - counts)
    return i, order[np.arange(total) + offsets[i]]


def _most_pairs() -> int:
    most = 2**31 - 1  # slots are counted in 32 bits
    if hasattr(os, "sysconf"):  # not on Windows
        return min(
            most, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _BYTES_PER_PAIR
        )
    return most
