"""Arithmetic on tangent buffers alone, whatever stands in the other slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ._classes.no_tangent import NoTangent
from ._core.given import align, read
from ._core.leaves import common_dtype
from ._core.selection import parameters

__all__ = ["map", "norm", "vdot"]

T = TypeVar("T")


def map(f: Callable[..., Any], tree: T, *rest: Any) -> T:
    """`f` over the tangent buffers of some trees. All else comes from `tree`.

    So does a buffer for which one of `rest` holds `NoTangent`.
    """
    parts = parameters(tree, "the tree")
    columns = [align(parts, other, f"tree {n}") for n, other in enumerate(rest, start=2)]
    rows = ([parts.leaves[i], *(column[i] for column in columns)] for i in parts.chosen)
    results = [NoTangent if any(x is NoTangent for x in row) else f(*row) for row in rows]
    return parts.moved(results)  # type: ignore[no-any-return]


def vdot(a: Any, b: Any) -> jax.Array:
    """The inner product of two trees' tangent buffers. As in `jnp.vdot`, `a` is conjugated."""
    parts = parameters(a, "the first tree")
    pairs = zip(parts.buffers, read(parts, b, "the second tree"), strict=True)
    return _sum_of_products([(x, y) for x, y in pairs if y is not NoTangent])


def norm(tree: Any) -> jax.Array:
    """The Euclidean norm of a tree's tangent buffers."""
    buffers = parameters(tree, "the tree").buffers
    return jnp.sqrt(_sum_of_products([(x, x) for x in buffers]).real)


def _sum_of_products(pairs: list[tuple[Any, Any]]) -> jax.Array:
    # Half precision would overflow or stall in a long sum.
    dtype = common_dtype([np.float32(0), *(x for pair in pairs for x in pair)])
    terms = [jnp.sum(jnp.asarray(x, dtype).conj() * jnp.asarray(y, dtype)) for x, y in pairs]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros((), dtype)


def __dir__() -> list[str]:
    return list(__all__)
