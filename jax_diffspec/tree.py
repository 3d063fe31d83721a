"""Arithmetic on tangent buffers alone, whatever stands in the other slots."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ._classes.no_tangent import NoTangent
from ._selecting.selectors import parameters
from ._tangents.pairing import read, warn_of_other_patterns
from ._tangents.reading import align
from ._trees.leaves import common_dtype

__all__ = ["map", "norm", "vdot"]

T = TypeVar("T")


def map(f: Callable[..., Any], tree: T, *rest: Any) -> T:
    """Applies a function to the tangent buffers of some trees.

    Args:
        f: a function of one buffer from each tree.
        tree: the tree that gives the result its form.
        rest: further trees of that form, such as gradients.

    Returns:
        `tree` with the results as its tangent buffers. All else is unchanged, as is a buffer for
        which one of `rest` holds `NoTangent`.

    Examples:
        >>> jds.tree.map(lambda w: 2 * w, {"steps": 3, "w": 1.5})
        {'steps': 3, 'w': 3.0}
    """
    parts = parameters(tree, "the tree")
    columns = [align(parts, other, f"tree {n}") for n, other in enumerate(rest, start=2)]
    rows = ([parts.leaves[i], *(column[i] for column in columns)] for i in parts.chosen)
    results = [NoTangent if any(x is NoTangent for x in row) else f(*row) for row in rows]
    for n, (column, other) in enumerate(zip(columns, rest, strict=True), start=2):
        warn_of_other_patterns(parts, column, other, f"tree {n}")
    return parts.moved(results)  # type: ignore[no-any-return]


def vdot(a: Any, b: Any) -> jax.Array:
    """The inner product of two trees' tangent buffers.

    Args:
        a: a tree, which is conjugated, as in `jnp.vdot`.
        b: a tree of the same form.

    Returns:
        A scalar, in at least single precision.

    Examples:
        >>> print(jds.tree.vdot({"steps": 3, "w": 2.0}, {"steps": 3, "w": 4.0}))
        8.0
    """
    parts = parameters(a, "the first tree")
    pairs = zip(parts.buffers, read(parts, b, "the second tree"), strict=True)
    return _sum_of_products([(x, y) for x, y in pairs if y is not NoTangent])


def norm(tree: Any) -> jax.Array:
    """The Euclidean norm of a tree's tangent buffers.

    Args:
        tree: parameters or a gradient. Each slot counts, the padding of a sparse matrix too.

    Returns:
        A real scalar, in at least single precision.

    Examples:
        >>> print(jds.tree.norm({"steps": 7, "w": jnp.array([3.0, 4.0])}))
        5.0
    """
    buffers = parameters(tree, "the tree").buffers
    return jnp.sqrt(_sum_of_products([(x, x) for x in buffers]).real)


def _sum_of_products(pairs: list[tuple[Any, Any]]) -> jax.Array:
    # Half precision would overflow or stall in a long sum.
    dtype = common_dtype([np.float32(0), *(x for pair in pairs for x in pair)])
    terms = [jnp.sum(jnp.asarray(x, dtype).conj() * jnp.asarray(y, dtype)) for x, y in pairs]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros((), dtype)


def __dir__() -> list[str]:
    return list(__all__)
