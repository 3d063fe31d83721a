"""Workarounds for slow code that XLA and LLVM make for a CPU. None changes a result.

Each docstring says how much longer the gradient of a product takes without the workaround, by
`benchmarks/tuning.py` in the run of docs/benchmarks.md: the mean of three matrices, and the least
in brackets. A workaround that gains under a tenth should be removed.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK = 1 << 18  # numbers that stay in cache
_LARGE = 1 << 12  # scalar products, which outweigh a turn of a loop
_WIDE = 8  # past this many columns, moving whole rows is what takes the time


class Target(NamedTuple):
    """What a product is being compiled for, which decides the workarounds that apply."""

    on_cpu: bool
    tuned: bool  # for one matrix on one CPU device: the code is not partitioned or exported
    batch: int = 1  # how many matrices are multiplied at once


def hide_constant(indices: jax.Array) -> jax.Array:
    """The same indices, on which XLA does not evaluate operations while it compiles.

    It would do so for closed-over indices, which takes seconds at a million entries: see
    `benchmarks/solve.py`. The barrier is free to run.
    """
    return jnp.asarray(lax.optimization_barrier(indices))


def in_blocks(
    step: Callable[..., jax.Array], count: int, columns: int, target: Target, out: jax.Array
) -> jax.Array:
    """Folds `step(start, length, out)` over `count` entries, in blocks that fit in cache.

    XLA writes out all of a scatter's updates before it adds them.
    Without it: 2.1x (2.0x) at 32 columns.
    """
    width = target.batch * columns
    if not (count and width):
        return out
    # For one vector, the temporaries are no larger than the matrix, and a loop only costs time.
    if not target.on_cpu or width == 1:
        return step(0, count, out)
    length = max(_BLOCK // width, 64)
    block_count, remainder = divmod(count, length)

    def whole_block(number: jax.Array, out: jax.Array) -> jax.Array:
        return step(number * length, length, out)

    if block_count:
        out = lax.fori_loop(0, block_count, whole_block, out)
    if remainder:
        out = step(count - remainder, remainder, out)
    return out


def suits_one_at_a_time(x: jax.Array, indices: jax.Array, target: Target) -> bool:
    """Whether the matrices of a batch are so large that each should get the tuned code by itself.

    Without it: 2.3x with 8 heads of 8 columns, by `benchmarks/graphs.py`, in one run.
    """
    return target.tuned and x.size > 0 and indices.shape[-2] * x.shape[-1] >= _LARGE


def suits_csr_kernel(count: int, size: int, x: jax.Array, target: Target) -> bool:
    """Whether entries in row order should go to jaxlib's threaded kernel, and not a scatter.

    Without it: 1.4x (1.3x) at 32 columns.
    """
    if not target.tuned or x.dtype not in (jnp.float32, jnp.float64):
        return False
    rows, columns = x.shape
    is_large = columns > _WIDE and count * columns > 2 * _BLOCK
    fits_int32 = max(count, size, rows) < 2**31 - 1
    return is_large and fits_int32


def suits_fusion(count: int, columns: int, target: Target) -> bool:
    """Whether the sampled product should be one loop, by `fused_sums` inside `apart`.

    Without it: 1.5x (1.5x) at 4 columns, and 1.2x (1.2x) at 8.
    """
    return target.tuned and count > 0 and 1 < columns <= _WIDE


def fused_sums(terms: jax.Array) -> jax.Array:
    """The sum of each row, written with a subtraction so that XLA does not see a plain sum.

    XLA hands a plain sum to a library, which needs all of `terms` in memory. It fuses this one with
    the gathers, but as scalar code, which suits short rows only.
    """
    zero = jnp.zeros((), terms.dtype)
    return jnp.asarray(lax.reduce(terms, zero, lambda total, term: total - (-term), (1,)))


def apart(compute: Callable[[], jax.Array], indices: jax.Array, zeros: jax.Array) -> jax.Array:
    """`compute()`, in a branch that is skipped only if there is nothing but padding.

    In a branch, no gather is shared with another product, which would undo the fusion.
    Without it: the same time, but over twice the scratch memory, which `test_kernel.py` bounds.
    """
    return jnp.asarray(lax.cond(indices.max() >= 0, compute, lambda: zeros))


def vectorised(terms: jax.Array, target: Target) -> jax.Array:
    """The identity, with enough work in it that LLVM keeps the loop over a row, and vectorises it.

    It would unroll a shorter body to scalar code, with few cache misses in flight. Narrower rows
    are unrolled even so, and wider ones never. Without it: 1.4x (1.4x) at 32 columns.
    """
    helps = target.on_cpu and 16 < terms.shape[1] < 64 and terms.dtype.kind == "f"
    if not helps:
        return terms
    return jnp.where(jnp.isnan(terms**16), jnp.nan, terms)
