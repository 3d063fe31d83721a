"""Working out concrete patterns on the host, in memory that does not grow with the shape.

A matrix's pattern is its `indices`. A slot is a position along its `nse` axis, and holds an entry
or padding. A line is a row or a column.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy  # which imports `sparse` on first use

from . import _memory as memory
from ._types import AnyArray, ChosenLines, MatrixShape, ScipyMatrix

PRODUCTS = "A @ B needs {:,} scalar products"  # how `memory.check_room` starts its refusal
_BYTES_PER_PAIR = 70  # at the peak of planning a product


class Terms(NamedTuple):
    """The scalar products of `A @ B`: first one for each entry of the result, then all others."""

    left: np.ndarray  # for each term, the slot in A
    right: np.ndarray  # for each term, the slot in B
    target: np.ndarray  # for each term that is not the first of its entry, the slot in the result
    indices: np.ndarray  # of the result, in row order

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self)


def product(
    a_indices: np.ndarray, a_shape: MatrixShape, b_indices: np.ndarray, b_shape: MatrixShape
) -> Terms:
    """The terms of `A @ B`, from the patterns of the two matrices."""
    row_table, col_table, listed, right = _scalar_products(
        a_indices, stored_slots(a_indices, a_shape), b_indices, stored_slots(b_indices, b_shape)
    )

    # A term is the first of its entry if it starts a row, or its column differs from the last one.
    # `indptr` also points past the last term, so there is one flag more than there are terms.
    is_first = np.ones(listed.nnz + 1, bool)
    is_first[1:-1] = listed.indices[1:] != listed.indices[:-1]
    is_first[listed.indptr] = True
    firsts = np.flatnonzero(is_first[:-1])
    others = np.flatnonzero(~is_first)

    entries_per_row = np.diff(np.searchsorted(firsts, listed.indptr))
    indices = np.empty((len(firsts), 2), np.result_type(a_indices, b_indices))
    indices[:, 0] = row_table.repeat(entries_per_row)
    indices[:, 1] = col_table[listed.indices.take(firsts)]

    left = np.concatenate([listed.data.take(firsts), listed.data.take(others)])
    del listed  # which lowers the peak of memory
    right = np.concatenate([right.take(firsts), right.take(others)])

    # A term belongs to the entry of the latest first term before it, so its target is its position
    # less the other terms up to it. The dtype is unsigned, so that JAX wraps no negative index.
    target = others.astype(np.uint32) - np.arange(1, len(others) + 1, dtype=np.uint32)
    return Terms(left, right, target, indices)


def _scalar_products(
    a_indices: np.ndarray, a_slots: np.ndarray, b_indices: np.ndarray, b_slots: np.ndarray
) -> tuple[np.ndarray, np.ndarray, ScipyMatrix, np.ndarray]:
    """Lists the scalar products of `A @ B` in row order, given the slots that are no padding.

    Returns:
        A table of the result's rows and one of its columns, as `ranks` makes them; a CSR matrix
        over those tables, which has each product's slot in A at the place of its result, with
        duplicates kept apart; and each product's slot in B, in the same order.
    """
    row_table, a_rows = ranks(a_indices[:, 0][a_slots])
    col_table, b_cols = ranks(b_indices[:, 1][b_slots])
    inner_table, a_cols, b_rows = ranks(a_indices[:, 1][a_slots], b_indices[:, 0][b_slots])

    # Each entry of B, in column order, meets the entries of the column of A that its row names.
    a_by_column = _grouped(a_cols, len(inner_table), a_slots, a_rows)
    b_by_column = _grouped(b_cols, len(col_table), b_slots, b_rows)
    pairs = groups_at(a_by_column, b_by_column.data, PRODUCTS)

    def in_row_order(slots: np.ndarray) -> ScipyMatrix:
        """Sorts one slot for each pair by the row of the pair's result.

        SciPy's conversion from CSC to CSR is a stable counting sort, and keeps duplicates apart.
        """
        column_starts = pairs.indptr[b_by_column.indptr]
        by_column = scipy.sparse.csc_array(
            (slots.astype(np.int32, copy=False), pairs.data, column_starts),
            shape=(len(row_table), len(col_table)),
        )
        return by_column.tocsr()

    right = in_row_order(b_by_column.indices.repeat(np.diff(pairs.indptr))).data
    return row_table, col_table, in_row_order(pairs.indices), right


def selection(
    indices: np.ndarray, shape: MatrixShape, axis: int, chosen: ChosenLines
) -> tuple[np.ndarray, np.ndarray]:
    """The slots of the entries in the chosen rows or columns, and their new indices."""
    stored_slots = stored(indices, shape)
    lines = indices[stored_slots, axis]
    if isinstance(chosen, range):
        selected = np.flatnonzero(is_in(chosen, lines))
    else:
        selected, new_lines = _matches(chosen, lines)

    # `selected` counts the stored entries alone, which differs from the slots if there is padding.
    slots = selected if isinstance(stored_slots, slice) else stored_slots[selected]
    new_indices = memory.empty((len(slots), 2), indices.dtype)
    indices.take(slots, axis=0, out=new_indices, mode="clip")
    if isinstance(chosen, range):
        new_lines = place_in(chosen, new_indices[:, axis])
    new_indices[:, axis] = new_lines
    return slots, new_indices


def _matches(chosen: np.ndarray, lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each pair of equal numbers in these arrays, its position in `lines` and in `chosen`."""
    table, chosen, lines = ranks(chosen, lines)
    positions = np.arange(len(chosen), dtype=np.int32)
    positions_by_line = _grouped(chosen, len(table), positions, positions)
    is_chosen = np.diff(positions_by_line.indptr) > 0
    selected = np.flatnonzero(is_chosen.take(lines))
    pairs = groups_at(positions_by_line, lines.take(selected), "the selection has {:,} entries")
    if pairs.nnz > len(selected):  # some line is chosen more than once
        selected = selected.repeat(np.diff(pairs.indptr))
    return selected, pairs.data


def leaders(indices: np.ndarray, shape: MatrixShape) -> np.ndarray | None:
    """For each slot, the first one with its coordinate; or `None` if no coordinate is repeated."""
    stored_slots = stored(indices, shape)
    _, rows = ranks(indices[stored_slots, 0])
    col_table, cols = ranks(indices[stored_slots, 1])
    keys = rows.astype(np.int64) * len(col_table) + cols  # one number for each coordinate
    if (keys[1:] > keys[:-1]).all():
        return None
    ordered = np.sort(keys)  # several times as quick as `argsort`, which only duplicates need
    starts_run = np.concatenate([[True], ordered[1:] != ordered[:-1]])
    if starts_run.all():
        return None

    result = np.arange(len(indices), dtype=np.int32)
    sorted_slots = result[stored_slots][np.argsort(keys)]
    leader_of_run = np.minimum.reduceat(sorted_slots, np.flatnonzero(starts_run))
    run_of_slot = np.cumsum(starts_run) - 1
    result[sorted_slots] = leader_of_run[run_of_slot]
    return result


def is_in(chosen: range, lines: AnyArray) -> AnyArray:
    """Whether each of these lines is in the range."""
    if chosen:
        low, high = sorted((chosen[0], chosen[-1]))
    else:
        low, high = 0, -1
    is_between = (lines >= low) & (lines <= high)
    stride = abs(_step(chosen))
    if stride == 1:
        return is_between
    return is_between & ((lines - low) % stride == 0)


def place_in(chosen: range, lines: AnyArray) -> AnyArray:
    """The position in the range of each of these lines. It is junk for a line outside of it."""
    offsets = lines - chosen.start
    step = _step(chosen)
    return offsets if step == 1 else offsets // step


def _step(chosen: range) -> int:
    """The step, or 1 for a range that takes none, whose step may overflow the indices' dtype."""
    return chosen.step if len(chosen) > 1 else 1


def stored(indices: np.ndarray, shape: MatrixShape) -> np.ndarray | slice:
    """An index of the slots that are no padding. If all are, it is a slice, which saves a copy."""
    # Read as unsigned, a negative index is huge, so one comparison checks both bounds.
    unsigned = np.ascontiguousarray(indices).view(f"u{indices.itemsize}")
    if not len(indices) or unsigned.max() < min(shape):
        return slice(None)
    is_stored = (unsigned[:, 0] < shape[0]) & (unsigned[:, 1] < shape[1])
    if is_stored.all():
        return slice(None)
    return np.flatnonzero(is_stored)


def stored_slots(indices: np.ndarray, shape: MatrixShape) -> np.ndarray:
    """As `stored`, but always an array."""
    slots = np.arange(len(indices), dtype=np.int32)
    return slots[stored(indices, shape)]


def ranks(*arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """Renumbers lines compactly, since a CSR matrix takes memory for each row, even an empty one.

    Returns:
        An increasing table that holds every number of the arrays, and is not much longer than they
        are. Then, for each array, the places of its numbers in that table.
    """
    arrays = tuple(map(np.ascontiguousarray, arrays))
    lengths = [len(numbers) for numbers in arrays]
    largest = max(int(numbers.max(initial=-1)) for numbers in arrays)
    if largest < 4 * sum(lengths):  # compact enough as they are, which saves a sort
        return np.arange(largest + 1, dtype=arrays[0].dtype), *arrays
    table, places = np.unique(np.concatenate(arrays), return_inverse=True)
    boundaries = np.cumsum(lengths[:-1], dtype=int)
    return table, *np.split(places.astype(np.int32), boundaries)


def _grouped(
    keys: np.ndarray, key_count: int, slots: np.ndarray, values: np.ndarray
) -> ScipyMatrix:
    """A CSR matrix with a row for each key, slots as its `indices`, and values as its `data`."""
    slot_count = int(slots.max(initial=-1)) + 1
    return scipy.sparse.csr_array((values, (keys, slots)), shape=(key_count, slot_count))


def groups_at(groups: ScipyMatrix, keys: np.ndarray, refusal: str) -> ScipyMatrix:
    """The rows `keys` of a CSR matrix, if there is room. `refusal` is for `memory.check_room`."""
    group_sizes = np.diff(groups.indptr)
    total = int(group_sizes.take(keys).sum(dtype=np.int64))
    # Slots are counted in 32 bits. Where the memory could hold more pairs than that, each is
    # charged enough bytes that no more fit.
    bytes_at_slot_limit = memory.room() // (2**31 - 1) + 1
    memory.check_room(total, max(_BYTES_PER_PAIR, bytes_at_slot_limit), refusal)
    return groups[keys]
