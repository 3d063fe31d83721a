"""`tree.vdot` and `tree.norm`, over the tangent buffers alone."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.leaf_kinds import Kind, common_dtype, is_stand_in
from .._declare.no_tangent import NoTangent
from .parts import Parts
from .read_tangent import read
from .selectors import parameters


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
    both = parts.buffers, read(parts, b, "the second tree")
    pairs = zip(*(_without_padding(parts, buffers) for buffers in both), strict=True)
    return _sum_of_products([(x, y) for x, y in pairs if y is not NoTangent])


def norm(tree: Any) -> jax.Array:
    """The Euclidean norm of a tree's tangent buffers.

    Args:
        tree: parameters or a gradient. Each entry of a sparse matrix counts, but no padding.

    Returns:
        A real scalar, in at least single precision.

    Examples:
        >>> print(jds.tree.norm({"steps": 7, "w": jnp.array([3.0, 4.0])}))
        5.0
    """
    parts = parameters(tree, "the tree")
    buffers = _without_padding(parts, parts.buffers)
    return jnp.sqrt(_sum_of_products([(x, x) for x in buffers]).real)


def _without_padding(parts: Parts, buffers: list[Any]) -> list[Any]:
    """With zero in the slots that a sparse class with its structure at hand calls padding."""
    leaves = parts.with_buffers(buffers).leaves
    for node in parts.plan.branches:
        kinds = {parts.plan.leaves[i].kind for i in node.structure}
        if node.spec and node.spec.coordinates and kinds == {Kind.INTEGER}:
            is_entry = jnp.all(node.spec.coordinates(parts.whole(node)) >= 0, axis=-1)
            for i in (i for i in parts.trained(node) if leaves[i] is not NoTangent):
                trailing = tuple(range(is_entry.ndim, jnp.ndim(leaves[i])))
                leaves[i] = jnp.where(jnp.expand_dims(is_entry, trailing), leaves[i], 0)
    return parts.with_leaves(leaves).buffers


def _paired(x: Any, y: Any) -> tuple[Any, Any]:
    if is_stand_in(x):
        return x._paired(y)  # type: ignore[no-any-return]
    return y._paired(x)[::-1] if is_stand_in(y) else (x, y)


def _sum_of_products(pairs: list[tuple[Any, Any]]) -> jax.Array:
    pairs = [_paired(x, y) for x, y in pairs]
    # Half precision would overflow or stall in a long sum.
    dtype = common_dtype([np.float32(0), *(x for pair in pairs for x in pair)])
    terms = [jnp.sum(jnp.asarray(x, dtype).conj() * jnp.asarray(y, dtype)) for x, y in pairs]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros((), dtype)
