"""Passing between the leaves of a point and its tangent, for outputs and custom rules.

In a tree with no tangent space, each of these functions changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from ..._declare.leaf_kinds import Kind, dtype_of, is_tracer, shape_of
from ..._declare.no_tangent import NoTangent
from ..parts import Parts
from ..plans import Branch, Node, Plan, own_span
from ..read_tangent import align, check_shapes, zeros_for_missing
from .space import Space, like_point


def spaces(plan: Plan) -> Iterator[tuple[Space, Branch, Node]]:
    """Each tangent space, with the nodes of its point and of its tangent."""
    for point in plan.points:
        assert point.space and point.tangent
        yield point.space, point, point.tangent


def moving(parts: Parts) -> list[int]:
    """The leaves through which derivatives really flow: a tangent space's are its point's."""
    plan = parts.plan
    positions = set(parts.trained()) - plan.in_spaces
    for point in plan.points:
        positions.update(i for i in own_span(point) if plan.leaves[i].kind is Kind.FLOAT)
    return sorted(positions)


def buffers_around(base: Parts, moved: Parts) -> list[Any]:
    """The buffers of `moved`, with tangent spaces centred on `base`."""
    if not base.plan.points:
        return moved.buffers
    found, what = list(moved.leaves), "the result of local="
    for space, point, tangent in spaces(base.plan):
        step = space.local(base.whole(point), moved.whole(point), base.place(point))
        found[tangent.span.start : tangent.span.stop] = align(base, step, what, under=tangent)
    buffers = zeros_for_missing(base, check_shapes(base, found, what))
    return [jnp.asarray(b, dtype_of(like)) for b, like in zip(buffers, base.buffers, strict=True)]


def leaves_at(base: Parts, buffers: Sequence[Any]) -> Parts:
    """The inverse of `buffers_around`: the tree with each point moved by its tangent."""
    parts = base.with_buffers(buffers)
    for space, point, tangent in spaces(base.plan):
        start = base.whole(point)
        moved = space.perturb(start, parts.whole(tangent), point.path)
        moved = like_point(start, moved, "perturb", point.path)
        positions = [i for i in own_span(point) if jax.tree.leaves(base.leaves[i])]
        parts = parts.choosing(positions).with_buffers(jax.tree.leaves(moved))
    return parts


def convert(parts: Parts, vector: list[Any], to_tangents: bool, transpose: bool) -> list[Any]:
    """Applies the derivative of `buffers_around`, or else of `leaves_at`; or its transpose."""
    if not parts.plan.points:
        return vector
    # The change is linear in plain buffers, so their values, which may be gone, do not matter.
    parts = parts.with_buffers(map(_zeros, parts.buffers))
    points = parts.choosing(moving(parts))
    leaves, tangents = [jnp.asarray(leaf) for leaf in points.buffers], parts.buffers

    def change(values: list[Any]) -> list[Any]:
        if to_tangents:
            return buffers_around(parts, points.with_buffers(values).tangents())
        return leaves_at(parts, values).choosing(points.chosen).buffers

    source, target = (leaves, tangents) if to_tangents else (tangents, leaves)
    pairs = zip(vector, target if transpose else source, strict=True)
    vector = [_zeros(like) if _is_zero(x) else x for x, like in pairs]
    if transpose:
        return list(jax.vjp(change, source)[1](vector)[0])
    return list(jax.jvp(change, (source,), (vector,))[1])


def _is_zero(value: Any) -> bool:
    return value is NoTangent or isinstance(value, SymbolicZero)


def _zeros(like: Any) -> jax.Array:
    if isinstance(like, jax.Array):
        return jnp.zeros_like(like)
    return jnp.zeros(shape_of(like), dtype_of(like))


def output_buffers(parts: Parts, order: int) -> list[Any]:
    """What to differentiate, `order` times, for the derivative of an output."""
    centres = parts
    for point in parts.plan.points:
        traced = centres.choosing([i for i in own_span(point) if is_tracer(parts.leaves[i])])
        centres = traced.with_buffers(_hold(traced.buffers, order)).tangents()
    return buffers_around(centres, parts)


def _hold(values: list[Any], order: int) -> list[Any]:
    """Stops the `order` innermost derivatives only.

    The origin of an output's tangent is fixed for the transform that reports it, but an enclosing
    transform must see it move, which `stop_gradient` would prevent.
    """
    if order == 0 or not values:
        return values

    @jax.custom_jvp
    def held(values: list[Any]) -> list[Any]:
        return values

    @held.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        zeros = [t if t.dtype == jax.float0 else jnp.zeros_like(t) for t in tangents[0]]
        return _hold(primals[0], order - 1), zeros

    return held(values)
