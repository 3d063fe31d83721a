"""How the two products are computed. Nothing here is differentiated, so it is written for speed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._entries import is_stored
from .._layout import zeros_varying
from .._sums import accumulator
from . import bands, tuning
from .bands import KnownPattern
from .tuning import Target


def batched(
    loop: Callable[..., jax.Array],
    target: Target,
    first: jax.Array,
    second: jax.Array,
    indices: jax.Array,
    **params: Any,
) -> jax.Array:
    """Maps `loop`, which is `product` or `sampled`, over the batch axes of its operands."""
    if second.ndim > 2 and tuning.suits_one_at_a_time(second, indices, target):
        return _one_at_a_time(
            functools.partial(batched, loop, target, **params), first, second, indices
        )

    # A batch is not tuned: `vmap` would turn that code's branches into selects, and run both sides.
    tuned = target.tuned and second.ndim == 2
    target = Target(target.on_cpu, tuned, batch=math.prod(second.shape[:-2]))
    sizes = *first.shape, *second.shape, *indices.shape
    if not all(isinstance(size, int) for size in sizes):  # under `jax.export`, some are symbols
        target = Target(on_cpu=False, tuned=False)
    indices = tuning.hide_constant(indices)

    # Along an axis where `indices` has size 1, all matrices share one pattern.
    shared_axes = [axis for axis, size in enumerate(indices.shape[:-2]) if size == 1]
    mapped: Callable[..., jax.Array] = functools.partial(loop, target=target, **params)
    for axis in reversed(range(indices.ndim - 2)):
        indices_axis = None if axis in shared_axes else 0
        mapped = jax.vmap(mapped, (0, 0, indices_axis))
    return mapped(first, second, jnp.squeeze(indices, tuple(shared_axes)))


def _one_at_a_time(
    loop: Callable[..., jax.Array], first: jax.Array, second: jax.Array, indices: jax.Array
) -> jax.Array:
    """Runs `loop` for each place along the first batch axis, in turn."""
    if len(indices) == 1:
        results: jax.Array = lax.map(lambda pair: loop(*pair, indices[0]), (first, second))
    else:
        results = lax.map(lambda operands: loop(*operands), (first, second, indices))
    return results


def product(
    data: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    target: Target,
    size: int,
    transpose: bool,
    known: KnownPattern | None,
) -> jax.Array:
    """`A @ x`, or `A.T @ x`, with `size` rows. Each entry adds a scaled row of `x` to one row."""
    count = data.shape[0] if size and x.size else 0  # of the entries to visit
    columns = x.shape[1]
    if known and count and columns == 1 and target.tuned:
        dealt = known.bands((size, len(x)), transpose)
        if dealt:
            return bands.product(dealt, data, x[:, 0])[:, None]

    def rows_of_block(start: jax.Array | int, length: int) -> tuple[jax.Array, jax.Array]:
        """The row that each entry writes, which is `size` for padding, and the row it reads."""
        block = lax.dynamic_slice_in_dim(indices, start, length)
        ends = _ends(block, (size, x.shape[0]), transpose)
        return jnp.where(ends.is_stored, ends.writes, size), ends.reads

    def add_block(start: jax.Array | int, length: int, out: jax.Array) -> jax.Array:
        writes, reads = rows_of_block(start, length)
        values = lax.dynamic_slice_in_dim(data, start, length)[:, None].astype(out.dtype)
        terms = tuning.vectorised(values * _gather_rows(x, reads), target)
        whole_rows = lax.ScatterDimensionNumbers(
            update_window_dims=(1,), inserted_window_dims=(0,), scatter_dims_to_operand_dims=(0,)
        )
        return lax.scatter_add(out, writes[:, None], terms, whole_rows, mode="drop")

    def by_scatter() -> jax.Array:
        out = zeros_varying(x, (size, columns), accumulator(x.dtype))
        return tuning.in_blocks(add_block, count, columns, target, out).astype(x.dtype)

    def count_block(start: jax.Array | int, length: int, counts: jax.Array) -> jax.Array:
        """Counts the entries of each row one place further on, so that the counts start with 0."""
        writes, _ = rows_of_block(start, length)
        return counts.at[writes + 1].add(1, mode="drop")

    def by_csr_kernel() -> jax.Array:
        from jax.experimental.sparse import BCSR

        counts = jnp.zeros(size + 1, jnp.int32)
        counts = tuning.in_blocks(count_block, count, indices.shape[1], target, counts)
        _, reads = rows_of_block(0, count)
        reads = reads.astype(jnp.int32)
        row_starts = jnp.cumsum(counts, dtype=jnp.int32)
        out: jax.Array = BCSR((data, reads, row_starts), shape=(size, x.shape[0])) @ x
        return out

    if not tuning.suits_csr_kernel(count, size, x, target):
        return by_scatter()
    later_writes, _ = rows_of_block(1, count - 1)
    earlier_writes, _ = rows_of_block(0, count - 1)
    in_row_order = jnp.all(later_writes >= earlier_writes)
    out: jax.Array = lax.cond(in_row_order, by_csr_kernel, by_scatter)
    return out


def sampled(
    left: jax.Array,
    right: jax.Array,
    indices: jax.Array,
    target: Target,
    transpose: bool,
    known: KnownPattern | None,
) -> jax.Array:
    """`left @ right.T` at each entry of A, or of `A.T`, with zero for padding."""
    count = indices.shape[0] if left.size and right.size else 0  # of the entries to visit
    columns = right.shape[1]
    sizes = left.shape[0], right.shape[0]
    is_fused = tuning.suits_fusion(count, columns, target)
    zeros = zeros_varying(left, (indices.shape[0],), accumulator(left.dtype))

    def fill_block(start: jax.Array | int, length: int, out: jax.Array) -> jax.Array:
        block = lax.dynamic_slice_in_dim(indices, start, length)
        ends = _ends(block, sizes, transpose)
        terms = _gather_rows(left, ends.writes) * _gather_rows(right, ends.reads)
        terms = tuning.vectorised(terms, target)
        sums = tuning.fused_sums(terms) if is_fused else terms.sum(1)
        return lax.dynamic_update_slice_in_dim(out, sums, start, 0)

    if is_fused:
        out = tuning.apart(lambda: fill_block(0, count, zeros), indices, zeros)
    else:
        out = tuning.in_blocks(fill_block, count, columns, target, zeros)
    stored = _ends(indices, sizes, transpose).is_stored
    return jnp.where(stored, out, 0).astype(left.dtype)


class _Ends(NamedTuple):
    """What each entry connects in `A @ x`, or in `A.T @ x`."""

    writes: jax.Array  # a row of the result
    reads: jax.Array  # a row of `x`
    is_stored: jax.Array  # false for padding


def _ends(indices: jax.Array, sizes: tuple[int, int], transpose: bool) -> _Ends:
    """`sizes` has the number of rows of the result, and that of `x`."""
    if transpose:
        stored = is_stored(indices, sizes[::-1])
        return _Ends(writes=indices[:, 1], reads=indices[:, 0], is_stored=stored)
    stored = is_stored(indices, sizes)
    return _Ends(writes=indices[:, 0], reads=indices[:, 1], is_stored=stored)


def _gather_rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    """`x[rows]` in the dtype to add in. The row of padding is clipped to one that exists."""
    whole_rows = lax.GatherDimensionNumbers(
        offset_dims=(1,), collapsed_slice_dims=(0,), start_index_map=(0,)
    )
    picked = lax.gather(x, rows[:, None], whole_rows, (1, x.shape[1]), mode="clip")
    return picked.astype(accumulator(x.dtype))
