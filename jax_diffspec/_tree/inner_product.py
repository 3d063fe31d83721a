"""`tree.vdot` and `tree.norm`, over the tangent buffers alone."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.leaf_kinds import ArrayStandIn, Kind, common_dtype
from .._declare.no_tangent import NoTangent
from .._declare.types import Buffer, PyTree
from .parts import Parts
from .plans import Branch
from .read_tangent import read
from .training import all_tangents


def vdot(a: PyTree, b: PyTree) -> jax.Array:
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
    parts = all_tangents(a, "the first tree")
    buffers_of_b = read(parts, b, "the second tree")
    lefts = _without_padding(parts, parts.buffers)
    rights = _without_padding(parts, buffers_of_b)
    pairs = zip(lefts, rights, strict=True)
    return _sum_of_products([(left, right) for left, right in pairs if right is not NoTangent])


def norm(tree: PyTree) -> jax.Array:
    """The Euclidean norm of a tree's tangent buffers.

    Args:
        tree: parameters or a gradient. Each entry of a sparse matrix counts, but no padding.

    Returns:
        A real scalar, in at least single precision.

    Examples:
        >>> print(jds.tree.norm({"steps": 7, "w": jnp.array([3.0, 4.0])}))
        5.0
    """
    parts = all_tangents(tree, "the tree")
    buffers = _without_padding(parts, parts.buffers)
    squared_norm = _sum_of_products([(buffer, buffer) for buffer in buffers])
    return jnp.sqrt(squared_norm.real)


def _without_padding(parts: Parts, buffers: list[Buffer]) -> list[Buffer]:
    """The buffers, with zero in each slot of a sparse class that is padding."""
    leaves = parts.with_buffers(buffers).leaves
    for node in parts.plan.branches:
        is_entry = _slots_with_entries(parts, node)
        if is_entry is None:
            continue
        for position in parts.trained(node):
            values = leaves[position]
            if values is not NoTangent:
                trailing_axes = tuple(range(is_entry.ndim, jnp.ndim(values)))
                leaves[position] = jnp.where(jnp.expand_dims(is_entry, trailing_axes), values, 0)
    return parts.with_leaves(leaves).buffers


def _slots_with_entries(parts: Parts, node: Branch) -> jax.Array | None:
    """Whether each slot of a sparse node is an entry. Padding has a negative coordinate.

    It is `None` for any other node, and for a gradient that was made without its structure.
    """
    spec = node.spec
    if spec is None or not spec.coordinates:
        return None
    kinds = {parts.plan.leaves[position].kind for position in node.structure}
    if kinds != {Kind.INTEGER}:
        return None
    return jnp.all(spec.coordinates(parts.whole(node)) >= 0, axis=-1)


def _as_arrays(left: Buffer, right: Buffer) -> tuple[Buffer, Buffer]:
    """If one is a stand-in such as `Rows`, just the entries of both where it may not be zero."""
    if isinstance(left, ArrayStandIn):
        return left.paired_with(right)
    if isinstance(right, ArrayStandIn):
        right_entries, left_entries = right.paired_with(left)
        return left_entries, right_entries
    return left, right


def _sum_of_products(pairs: list[tuple[Buffer, Buffer]]) -> jax.Array:
    pairs = [_as_arrays(left, right) for left, right in pairs]
    # Half precision would overflow or stall in a long sum, so the dtype is at least `float32`.
    operands: list[Buffer] = [np.float32(0)]
    for pair in pairs:
        operands.extend(pair)
    dtype = common_dtype(operands)

    terms = []
    for left, right in pairs:
        terms.append(jnp.sum(jnp.asarray(left, dtype).conj() * jnp.asarray(right, dtype)))
    if not terms:
        return jnp.zeros((), dtype)
    return sum(terms[1:], terms[0])  # To start from zero would add an operation.
