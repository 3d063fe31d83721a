"""Arithmetic on tangent buffers alone, whatever stands in the other slots."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ._core import errors
from ._core.kinds import Kind, common_dtype, is_stand_in
from ._core.no_tangent import NoTangent
from ._core.plans import FROZEN
from ._core.reading import align, read, refuse_other_patterns
from ._core.roles import Role
from ._core.selectors import parameters, refuse_lost_marks
from ._core.trees import Parts, take_apart

__all__ = ["map", "norm", "vdot"]

T = TypeVar("T")


def map(f: Callable[..., Any], tree: T, *rest: Any, frozen: bool | None = None) -> T:
    """Applies a function to the tangent buffers of some trees.

    Args:
        f: a function of one buffer from each tree.
        tree: the tree that gives the result its form, and its frozen marks.
        rest: further trees of that form, such as gradients.
        frozen: whether frozen buffers are mapped too, as an average or a cast needs, or stay, as
            a step needs. It must be given where every tree holds an array for one.

    Returns:
        `tree` with the results as its tangent buffers. All else is unchanged, as is a buffer for
        which one of `rest` holds `NoTangent`.

    Examples:
        >>> jds.tree.map(lambda w: 2 * w, {"steps": 3, "w": 1.5})
        {'steps': 3, 'w': 3.0}
        >>> jds.tree.map(max, jds.freeze({"w": 1.0}), {"w": 2.0}, frozen=True)
        {'w': 2.0}
    """
    parts = take_apart(tree, "the tree", ignore_marks=bool(frozen)).checked()
    refuse_lost_marks(parts)
    if frozen is None:
        _refuse_frozen_arrays(parts, rest)
    columns = [align(parts, other, f"tree {n}") for n, other in enumerate(rest, start=2)]
    for n, column in enumerate(columns, start=2):
        refuse_other_patterns(parts, column, f"tree {n}")
    rows = ([parts.leaves[i], *(column[i] for column in columns)] for i in parts.chosen)
    results = [NoTangent if any(x is NoTangent for x in row) else f(*row) for row in rows]
    return parts.moved(results)  # type: ignore[no-any-return]


def _refuse_frozen_arrays(parts: Parts, others: Sequence[Any]) -> None:
    held = {x.path for x in parts.plan.leaves if x.why == FROZEN.why and x.kind is Kind.FLOAT}
    for other in others if held else ():
        leaves = take_apart(other, "the tree", Role.CONSTANT).plan.leaves
        held &= {leaf.path for leaf in leaves if leaf.kind is Kind.FLOAT}
    if held:
        raise ValueError(
            f"{errors.place(parts.label, min(held))} is frozen, so it is unclear whether to map "
            "it. Pass frozen=True to map it too, as for an average or a cast, or frozen=False to "
            "leave it as it is, as for a step."
        )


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


def __dir__() -> list[str]:
    return list(__all__)
