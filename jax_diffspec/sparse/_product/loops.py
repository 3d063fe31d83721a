"""How the two products are computed. Nothing here is differentiated, so it is written for speed."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._entries import is_stored
from .._layout import zeros_varying
from .._sums import accumulator
from . import tuning
from .tuning import Target


def batched(
    one: Callable[..., Any], target: Target, a: Any, b: Any, indices: Any, **params: Any
) -> Any:
    # `vmap` would turn the tuned code's branches into selects, which run both sides.
    target = Target(target.on_cpu, target.tuned and b.ndim == 2, math.prod(b.shape[:-2]))
    sizes = *a.shape, *b.shape, *indices.shape
    if not all(isinstance(size, int) for size in sizes):  # `jax.export` has symbols for some
        target = Target(on_cpu=False, tuned=False)
    indices = tuning.hide_constant(indices)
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
        terms = tuning.vectorised(values * _rows(x, reads), target)
        numbers = lax.ScatterDimensionNumbers((1,), (0,), (0,))
        return lax.scatter_add(out, writes[:, None], terms, numbers, mode="drop")

    def scatter() -> Any:
        out = zeros_varying(x, (size, columns), accumulator(x.dtype))
        return tuning.in_blocks(add, count, columns, target, out).astype(x.dtype)

    def tally(start: Any, length: int, counts: jax.Array) -> jax.Array:
        return counts.at[places(start, length)[0] + 1].add(1, mode="drop")

    def compressed() -> Any:
        from jax.experimental.sparse import BCSR

        empty = jnp.zeros(size + 1, jnp.int32)
        counts = tuning.in_blocks(tally, count, indices.shape[1], target, empty)
        reads = places(0, count)[1].astype(jnp.int32)
        return (
            BCSR((data, reads, jnp.cumsum(counts, dtype=jnp.int32)), shape=(size, x.shape[0])) @ x
        )

    if not tuning.suits_csr_kernel(count, size, x, target):
        return scatter()
    in_order = jnp.all(places(1, count - 1)[0] >= places(0, count - 1)[0])
    return lax.cond(in_order, compressed, scatter)


def sampled(left: Any, right: Any, indices: Any, target: Target, transpose: bool) -> Any:
    count, columns = indices.shape[0] if left.size and right.size else 0, right.shape[1]
    sizes, fused = (left.shape[0], right.shape[0]), tuning.suits_fusion(count, columns, target)
    zeros = zeros_varying(left, (indices.shape[0],), accumulator(left.dtype))

    def fill(start: Any, length: int, out: jax.Array) -> jax.Array:
        writes, reads, _ = _ends(lax.dynamic_slice_in_dim(indices, start, length), sizes, transpose)
        terms = tuning.vectorised(_rows(left, writes) * _rows(right, reads), target)
        sums = tuning.fused_sums(terms) if fused else terms.sum(1)
        return lax.dynamic_update_slice_in_dim(out, sums, start, 0)

    if fused:
        out = tuning.apart(lambda: fill(0, count, zeros), indices, zeros)
    else:
        out = tuning.in_blocks(fill, count, columns, target, zeros)
    return jnp.where(_ends(indices, sizes, transpose)[2], out, 0).astype(left.dtype)


def _ends(indices: jax.Array, sizes: tuple[int, int], transpose: bool) -> tuple[Any, Any, Any]:
    """The row that each entry writes, the row that it reads, and whether it is no padding."""
    stored = is_stored(indices, sizes[::-1] if transpose else sizes)
    return indices[:, int(transpose)], indices[:, int(not transpose)], stored


def _rows(x: jax.Array, rows: jax.Array) -> jax.Array:
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    picked = lax.gather(x, rows[:, None], numbers, (1, x.shape[1]), mode="clip")
    return picked.astype(accumulator(x.dtype))
