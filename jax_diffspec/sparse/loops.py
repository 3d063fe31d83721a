"""How the two products are computed. Nothing here is differentiated, so it is written for speed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .entries import accumulator, is_stored
from .layout import zeros_varying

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
    fn: Callable[..., Any] = functools.partial(one, target=target, **params)
    shared = tuple(axis for axis, size in enumerate(indices.shape[:-2]) if size == 1)
    for axis in reversed(range(indices.ndim - 2)):
        fn = jax.vmap(fn, (0, 0, None if axis in shared else 0))
    return fn(a, b, jnp.squeeze(indices, shared))


def product(data: Any, x: Any, indices: Any, target: Target, size: int, transpose: bool) -> Any:
    wide = x.shape[1] > _WIDE
    tune = _vectorised if target.on_cpu and wide else lambda terms: terms

    def add(start: Any, length: int, out: jax.Array) -> jax.Array:
        values, entries = (lax.dynamic_slice_in_dim(a, start, length) for a in (data, indices))
        writes, reads, stored = _ends(entries, (size, len(x)), transpose)
        terms = tune(values[:, None].astype(out.dtype) * tune(_rows(x, reads)))
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        writes = jnp.where(stored, writes, size)
        return lax.scatter_add(out, writes[:, None], terms, numbers, mode="drop")

    def scatter() -> Any:
        out = zeros_varying(x, (size, x.shape[1]), accumulator(x.dtype))
        return _in_blocks(add, len(data) if size else 0, x, target, out).astype(x.dtype)

    large = len(data) * x.shape[1] > 2 * _BLOCK and max(len(data), size, len(x)) < 2**31 - 1
    native = target.tuned and x.dtype in (jnp.float32, jnp.float64)
    if not (native and wide and large and size and len(x)):
        return scatter()
    writes, reads, stored = _ends(indices, (size, len(x)), transpose)
    writes = jnp.where(stored, writes, size)
    in_order = jnp.all(writes[1:] >= writes[:-1])
    return lax.cond(in_order, lambda: _compressed(data, writes, reads, x, size), scatter)


def _compressed(data: Any, writes: Any, reads: Any, x: Any, size: int) -> Any:
    """Entries in row order need no scatter: jaxlib has a threaded kernel for them, behind BCSR."""
    from jax.experimental.sparse import BCSR

    counts = jnp.zeros(size + 1, jnp.int32).at[writes + 1].add(1, mode="drop")
    buffers = data, reads.astype(jnp.int32), jnp.cumsum(counts, dtype=jnp.int32)
    return BCSR(buffers, shape=(size, len(x))) @ x


def sampled(left: Any, right: Any, indices: Any, target: Target, transpose: bool) -> Any:
    def fill(start: Any, length: int, out: jax.Array) -> jax.Array:
        entries = lax.dynamic_slice_in_dim(indices, start, length)
        writes, reads, stored = _ends(entries, (len(left), len(right)), transpose)
        terms = _rows(left, writes) * _rows(right, reads)
        zero = jnp.zeros((), terms.dtype)
        # XLA hands a plain sum to a library, which needs all of `terms` in memory. It fuses this
        # one with the gathers, but cannot partition it.
        sums = (
            lax.reduce(terms, zero, lambda a, b: a - (-b), (1,)) if target.tuned else terms.sum(1)
        )
        return lax.dynamic_update_slice_in_dim(out, jnp.where(stored, sums, zero), start, 0)

    out = zeros_varying(left, (len(indices),), accumulator(left.dtype))
    count = len(indices) if len(left) else 0
    if not (target.tuned and count and right.size):
        return _in_blocks(fill, count, right, target, out).astype(left.dtype)
    if right.shape[1] == 1:
        return fill(0, count, out).astype(left.dtype)
    # In a branch of its own, no gather is shared with another product, which would undo the fusion.
    return lax.cond(indices.max() >= 0, lambda: fill(0, count, out), lambda: out).astype(left.dtype)


def _in_blocks(step: Callable[..., Any], count: int, x: Any, target: Target, out: Any) -> Any:
    """Folds `step(start, length, out)` over the entries: in blocks on a CPU, and else at once."""
    if not (count and x.size and target.batch):
        return out
    block = max(_BLOCK // (target.batch * x.shape[1]), 64)
    whole, rest = divmod(count, block) if target.on_cpu else (0, count)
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


def _vectorised(terms: jax.Array) -> jax.Array:
    """The identity. Before JAX 0.12, a loop body with less in it is unrolled to scalar code."""
    is_real = jnp.issubdtype(terms.dtype, jnp.floating)
    return jnp.where(jnp.isnan(terms), jnp.nan, terms) if is_real else terms
