"""Ways round XLA and LLVM on a CPU. None changes a result.

Each says what the gradient of a product costs without it, by `benchmarks/tuning.py`: the median of
three runs on the machine of docs/benchmarks.md, and the least in brackets. One that gains under a
tenth should go.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_BLOCK = 1 << 18  # numbers that stay in cache
_WIDE = 8  # past this many columns, moving whole rows is what takes the time


class Target(NamedTuple):
    on_cpu: bool
    tuned: bool  # for one matrix on one CPU device: the code is not partitioned or exported
    batch: int = 1


def hide_constant(indices: jax.Array) -> jax.Array:
    """XLA would evaluate each operation on closed-over indices while it compiles.

    That takes seconds at a million entries: see `benchmarks/solve.py`. The barrier is free to run.
    """
    return jnp.asarray(lax.optimization_barrier(indices))


def in_blocks(step: Callable[..., Any], count: int, columns: int, target: Target, out: Any) -> Any:
    """Folds `step(start, length, out)` over the entries, in blocks.

    XLA writes out all of a scatter's updates before it adds them.
    Without it: 1.4x (1.2x) at 32 columns.
    """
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


def suits_csr_kernel(count: int, size: int, x: Any, target: Target) -> bool:
    """Whether entries in row order should go to jaxlib's threaded kernel, and not a scatter.

    Without it: 1.2x (1.1x) at 32 columns.
    """
    if not target.tuned or x.dtype not in (jnp.float32, jnp.float64):
        return False
    rows, columns = x.shape
    return bool(
        columns > _WIDE and count * columns > 2 * _BLOCK and max(count, size, rows) < 2**31 - 1
    )


def suits_fusion(count: int, columns: int, target: Target) -> bool:
    """Whether the sampled product should be one loop, by `fused_sums` inside `apart`.

    Without it: 1.7x (1.7x) at 4 columns, and 1.5x (1.1x) at 8.
    """
    return target.tuned and count > 0 and 1 < columns <= _WIDE


def fused_sums(terms: jax.Array) -> jax.Array:
    """XLA hands a plain sum to a library, which needs all of `terms` in memory.

    It fuses this one with the gathers, but as scalar code, which suits short rows only.
    """
    return jnp.asarray(lax.reduce(terms, jnp.zeros((), terms.dtype), lambda a, b: a - (-b), (1,)))


def apart(compute: Callable[[], jax.Array], indices: jax.Array, zeros: jax.Array) -> jax.Array:
    """In a branch, no gather is shared with another product, which would undo the fusion.

    Without it: the same time, but over twice the scratch memory, which `test_kernel.py` bounds.
    """
    return jnp.asarray(lax.cond(indices.max() >= 0, compute, lambda: zeros))


def vectorised(terms: jax.Array, target: Target) -> jax.Array:
    """The identity, with enough work in it that LLVM keeps the loop over a row, and vectorises it.

    It would unroll a shorter body to scalar code, with few cache misses in flight. Narrower rows
    are unrolled even so, and wider ones never. Without it: 1.6x (1.3x) at 32 columns.
    """
    if not (target.on_cpu and 16 < terms.shape[1] < 64 and terms.dtype.kind == "f"):
        return terms
    return jnp.where(jnp.isnan(terms**16), jnp.nan, terms)
