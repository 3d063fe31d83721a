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

# On a CPU, XLA writes out all of a scatter's updates before it adds them, so they come in blocks
# of this many numbers, which stay in cache.
_BLOCK = 1 << 18
_WIDE = 8  # past this many columns, moving whole rows is what takes the time


class Target(NamedTuple):
    on_cpu: bool
    tuned: bool  # for one matrix on one CPU device: the code is not partitioned or exported
    batch: int = 1


def batched(
    one: Callable[..., Any], target: Target, a: Any, b: Any, indices: Any, **params: Any
) -> Any:
    # `vmap` would turn the tuned code's branches into selects, which run both sides.
    target = Target(target.on_cpu, target.tuned and b.ndim == 2, math.prod(b.shape[:-2]))
    sizes = *a.shape, *b.shape, *indices.shape
    if not all(isinstance(size, int) for size in sizes):  # `jax.export` has symbols for some
        target = Target(on_cpu=False, tuned=False)
    # XLA would evaluate each operation on closed-over indices while it compiles, and slowly.
    indices = lax.optimization_barrier(indices)
    fn: Callable[..., Any] = functools.partial(one, target=target, **params)
    shared = tuple(axis for axis, size in enumerate(indices.shape[:-2]) if size == 1)
    for axis in reversed(range(indices.ndim - 2)):
        fn = jax.vmap(fn, (0, 0, None if axis in shared else 0))
    return fn(a, b, jnp.squeeze(indices, shared))


def product(data: Any, x: Any, indices: Any, target: Target, size: int, transpose: bool) -> Any:
    count, columns = data.shape[0] if size and x.size else 0, x.shape[1]

    def places(start: Any, length: int) -> tuple[jax.Array, jax.Array]:
        """The row that each entry writes, which is `size` for padding, and the row it reads."""
        entries = lax.dynamic_slice_in_dim(indices, start, length)
        writes, reads, stored = _ends(entries, (size, x.shape[0]), transpose)
        return jnp.where(stored, writes, size), reads

    def add(start: Any, length: int, out: jax.Array) -> jax.Array:
        writes, reads = places(start, length)
        values = lax.dynamic_slice_in_dim(data, start, length)[:, None].astype(out.dtype)
        terms = _vectorised(values * _rows(x, reads), target)
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return lax.scatter_add(out, writes[:, None], terms, numbers, mode="drop")

    def scatter() -> Any:
        out = zeros_varying(x, (size, columns), accumulator(x.dtype))
        return _in_blocks(add, count, columns, target, out).astype(x.dtype)

    def tally(start: Any, length: int, counts: jax.Array) -> jax.Array:
        return counts.at[places(start, length)[0] + 1].add(1, mode="drop")

    def compressed() -> Any:
        """Entries in row order need no scatter: jaxlib has a threaded kernel for them."""
        from jax.experimental.sparse import BCSR

        empty = jnp.zeros(size + 1, jnp.int32)
        counts = _in_blocks(tally, count, indices.shape[1], target, empty)
        reads = places(0, count)[1].astype(jnp.int32)
        return (
            BCSR((data, reads, jnp.cumsum(counts, dtype=jnp.int32)), shape=(size, x.shape[0])) @ x
        )

    large = (
        target.tuned and count * columns > 2 * _BLOCK and max(count, size, x.shape[0]) < 2**31 - 1
    )
    if not (large and columns > _WIDE and x.dtype in (jnp.float32, jnp.float64)):
        return scatter()
    in_order = jnp.all(places(1, count - 1)[0] >= places(0, count - 1)[0])
    return lax.cond(in_order, compressed, scatter)


def sampled(left: Any, right: Any, indices: Any, target: Target, transpose: bool) -> Any:
    count, columns = indices.shape[0] if left.size and right.size else 0, right.shape[1]
    sizes, fused = (left.shape[0], right.shape[0]), target.tuned and count and columns <= _WIDE
    zeros = zeros_varying(left, (indices.shape[0],), accumulator(left.dtype))
    zero = jnp.zeros((), zeros.dtype)

    def fill(start: Any, length: int, out: jax.Array) -> jax.Array:
        writes, reads, _ = _ends(lax.dynamic_slice_in_dim(indices, start, length), sizes, transpose)
        terms = _vectorised(_rows(left, writes) * _rows(right, reads), target)
        # XLA hands a plain sum to a library, which needs all of `terms` in memory. It fuses this
        # one with the gathers, but as scalar code, for short rows only, and on one device.
        sums = lax.reduce(terms, zero, lambda a, b: a - (-b), (1,)) if fused else terms.sum(1)
        return lax.dynamic_update_slice_in_dim(out, sums, start, 0)

    if fused and columns > 1:
        # In a branch, no gather is shared with another product, which would undo the fusion.
        out = lax.cond(indices.max() >= 0, lambda: fill(0, count, zeros), lambda: zeros)
    else:
        out = _in_blocks(fill, count, columns, target, zeros)
    return jnp.where(_ends(indices, sizes, transpose)[2], out, zero).astype(left.dtype)


def _in_blocks(step: Callable[..., Any], count: int, columns: int, target: Target, out: Any) -> Any:
    """Folds `step(start, length, out)` over the entries: in blocks on a CPU, and else at once."""
    width = target.batch * columns
    if not (count and width):
        return out
    # For one vector, the temporaries are no larger than the matrix, and a loop only costs time.
    if not target.on_cpu or width == 1:
        return step(0, count, out)
    block = max(_BLOCK // width, 64)
    whole, rest = divmod(count, block)
    if whole:
        out = lax.fori_loop(0, whole, lambda i, out: step(i * block, block, out), out)
    return step(count - rest, rest, out) if rest else out


def _ends(indices: jax.Array, sizes: tuple[int, int], transpose: bool) -> tuple[Any, Any, Any]:
    """The row that each entry writes, the row that it reads, and whether it is no padding."""
    stored = is_stored(indices, sizes[::-1] if transpose else sizes)
    return indices[:, int(transpose)], indices[:, int(not transpose)], stored


def _rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    picked = lax.gather(x, rows[:, None], numbers, (1, x.shape[1]), mode="clip")
    return picked.astype(accumulator(x.dtype))


def _vectorised(terms: jax.Array, target: Target) -> jax.Array:
    """The identity, with enough work in it that LLVM keeps the loop over a row, and vectorises it.

    It would unroll a shorter body to scalar code, with few cache misses in flight. Narrower rows
    are unrolled even so, and wider ones never.
    """
    if not (target.on_cpu and 16 < terms.shape[1] < 64 and terms.dtype.kind == "f"):
        return terms
    return jnp.where(jnp.isnan(terms**16), jnp.nan, terms)
