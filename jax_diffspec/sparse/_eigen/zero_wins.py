"""An entrywise product in which zero times NaN is zero, in every derivative too.

A derivative that does not exist is NaN, and with plain products it would spoil the gradient of a
loss that never reads it. `jnp.where` cannot help, since JAX cannot transpose a test of a tangent.
So this is a primitive, declared to be linear in each factor.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._layout import vary_together

_times_p = Primitive("sparse_product_where_zero_wins")


def times(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a * b`, but zero wherever either is. Both have one shape and one dtype."""
    product: jax.Array = _times_p.bind(*vary_together(a, b))
    return product


def _evaluate(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where((a == 0) | (b == 0), 0, a * b)


def _transpose(cotangent: Any, a: Any, b: Any) -> tuple[jax.Array | None, jax.Array | None]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    if ad.is_undefined_primal(a):
        return times(cotangent, b), None
    return None, times(a, cotangent)


def _vmap(args: Sequence[jax.Array], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
    factors = []
    for arg, axis in zip(args, axes, strict=True):
        factors.append(arg[None] if axis is None else jnp.moveaxis(arg, axis, 0))
    return times(*jnp.broadcast_arrays(*factors)), 0


_times_p.def_impl(_evaluate)
_times_p.def_abstract_eval(lambda a, b: a.update(weak_type=False))
mlir.register_lowering(_times_p, mlir.lower_fun(_evaluate, multiple_results=False))
ad.defjvp(_times_p, lambda da, a, b: times(da, b), lambda db, a, b: times(a, db))
ad.primitive_transposes[_times_p] = _transpose
batching.primitive_batchers[_times_p] = _vmap
