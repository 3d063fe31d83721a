"""Passing between the leaves of a point and its tangent, for outputs and custom rules.

A function computes with the leaves of a point, such as the nine numbers of a rotation matrix, but a
derivative is written in its tangent, such as three angles. In a tree with no tangent space, each of
these functions changes nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from ..._declare.leaf_kinds import Kind, dtype_of, is_tracer
from ..._declare.no_tangent import NoTangent
from ..._declare.types import Buffer
from ..._jax_tools.kept_rules import with_jvp
from ..._jax_tools.varying import varying_like, zeros_like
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
    """The positions through which derivatives flow: for a point, its floats, not its tangent."""
    plan = parts.plan
    positions = set(parts.trained()) - plan.in_spaces
    for point in plan.points:
        for position in own_span(point):
            if plan.leaves[position].kind is Kind.FLOAT:
                positions.add(position)
    return sorted(positions)


def buffers_around(base: Parts, moved: Parts) -> list[Buffer]:
    """The buffers of `moved`, with each point written as a tangent at its point in `base`."""
    if not base.plan.points:
        return moved.buffers
    what = "the result of local="
    leaves = list(moved.leaves)
    for (space, point, tangent), end in zip(spaces(base.plan), moved.plan.points, strict=True):
        step = space.local(base.whole(point), moved.whole(end), base.place(point))
        leaves[tangent.span.start : tangent.span.stop] = align(base, step, what, under=tangent)
    buffers = zeros_for_missing(base, check_shapes(base, leaves, what))
    pairs = zip(buffers, base.buffers, strict=True)
    return [jnp.asarray(buffer, dtype_of(like)) for buffer, like in pairs]


def leaves_at(base: Parts, buffers: Sequence[Buffer]) -> Parts:
    """The inverse of `buffers_around`: the tree with each point moved by its tangent."""
    parts = base.with_buffers(buffers)
    for space, point, tangent in spaces(base.plan):
        start = base.whole(point)
        moved = space.perturb(start, parts.whole(tangent), point.path)
        moved = like_point(start, moved, "perturb", point.path)
        # `NoTangent` has a position in a plan, but is no leaf to JAX.
        positions = [at for at in own_span(point) if jax.tree.leaves(base.leaves[at])]
        parts = parts.choosing(positions).with_buffers(jax.tree.leaves(moved))
    return parts


def convert(parts: Parts, vector: list[Buffer], to_tangents: bool, transpose: bool) -> list[Buffer]:
    """Takes a derivative from the leaves of points to their tangents, or back.

    With `to_tangents` it applies the derivative of `buffers_around`, and else that of `leaves_at`.
    With `transpose` it applies the transpose of that derivative, as a cotangent needs.
    """
    if not parts.plan.points:
        return vector
    # The change is linear in plain buffers, so their values, which may be gone, do not matter.
    parts = parts.with_buffers(map(zeros_like, parts.buffers))
    by_leaves = parts.choosing(moving(parts))
    leaves = [jnp.asarray(leaf) for leaf in by_leaves.buffers]

    def leaves_to_tangents(values: list[Buffer]) -> list[Buffer]:
        return buffers_around(parts, by_leaves.with_buffers(values).tangents())

    def tangents_to_leaves(values: list[Buffer]) -> list[Buffer]:
        return leaves_at(parts, values).choosing(by_leaves.chosen).buffers

    change = leaves_to_tangents if to_tangents else tangents_to_leaves
    inputs = leaves if to_tangents else parts.buffers
    if transpose:
        outputs, pull_back = jax.vjp(change, inputs)
        (converted,) = pull_back(_with_real_zeros(vector, outputs))
    else:
        _, converted = jax.jvp(change, (inputs,), (_with_real_zeros(vector, inputs),))
    return list(converted)


def _with_real_zeros(vector: list[Buffer], likes: list[Buffer]) -> list[Buffer]:
    """The vector, with an array of zeros for each `NoTangent` and symbolic zero."""
    filled = []
    for value, like in zip(vector, likes, strict=True):
        if value is NoTangent or isinstance(value, SymbolicZero):
            value = zeros_like(like)
        filled.append(varying_like(value, like))
    return filled


def output_buffers(parts: Parts, order: int) -> list[Buffer]:
    """What to differentiate, `order` times, for the derivative of an output.

    For a point, that is the tangent which leads to it from a copy of it that is held still.
    """
    centres = parts
    for point in parts.plan.points:
        positions = [position for position in own_span(point) if is_tracer(parts.leaves[position])]
        traced = centres.choosing(positions)
        centres = traced.with_buffers(_hold(traced.buffers, order)).tangents()
    return buffers_around(centres, parts)


def _hold(values: list[Buffer], order: int) -> list[Buffer]:
    """Stops the `order` innermost derivatives only.

    The origin of an output's tangent is fixed for the transform that reports it, but an enclosing
    transform must see it move, which `stop_gradient` would prevent.
    """
    if order == 0 or not values:
        return values

    def rule(
        primals: tuple[list[Buffer]], _: tuple[list[Buffer]]
    ) -> tuple[list[Buffer], list[Buffer]]:
        (values,) = primals
        return _hold(values, order - 1), [zero_from_primal(value) for value in values]

    held: list[Buffer] = with_jvp(lambda values: values, rule)(values)
    return held
