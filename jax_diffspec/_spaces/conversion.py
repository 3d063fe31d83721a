"""Passing between the raw buffers of a tree and its tangent buffers.

The two differ only where the tree holds a class with a tangent space.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._classes import errors
from .._tangents.reading import align, check_shapes, zeros_for_missing
from .._trees.leaves import dtype_of, is_tracer
from .._trees.parts import Parts
from . import moving as charts
from .batches import over_batch


def buffers_around(base: Parts, moved: Parts) -> list[Any]:
    """The buffers of `moved`, with tangent spaces centred on `base`."""
    if not base.plan.charts:
        return moved.buffers
    found, what = list(moved.leaves), "the result of local="
    for chart in base.plan.charts:
        if chart.space.local is None:
            name = chart.point.form.cls.__name__
            raise TypeError(
                f"{errors.place(base.label, chart.path)} is a {name}, whose tangent space "
                f"has no local=, so a change in it cannot be written as a tangent. Pass "
                f"local=(x, y) -> tangent to register_tangent_space, or use arrays made from it."
            )
        ends = base.whole(chart.point), moved.whole(chart.point)
        tangent = over_batch(chart.space, chart.space.local, *ends)
        span = chart.tangent.span
        found[span.start : span.stop] = align(base, tangent, what, under=chart.tangent)
    buffers = zeros_for_missing(base, check_shapes(base, found, what))
    return [jnp.asarray(b, dtype_of(like)) for b, like in zip(buffers, base.buffers, strict=True)]


def leaves_at(base: Parts, buffers: Sequence[Any]) -> Parts:
    """The inverse of `buffers_around`: the raw leaves of the tree at these buffers."""
    parts = base.with_buffers(buffers)
    for chart in base.plan.charts:
        point = base.whole(chart.point)
        moved = charts.perturb(chart, point, parts.whole(chart.tangent))
        moved = charts.like_point(chart, point, moved, "perturb")
        raw = (i for i in chart.point.span if jax.tree.leaves(base.leaves[i]))
        for position, leaf in zip(raw, jax.tree.leaves(moved), strict=True):
            parts.leaves[position] = leaf
    return parts


def output_buffers(parts: Parts, order: int) -> list[Any]:
    """What to differentiate, `order` times, for the derivative of an output."""
    leaves = list(parts.leaves)
    for chart in parts.plan.charts:
        traced = [i for i in chart.point.span if is_tracer(leaves[i])]
        for position, leaf in zip(traced, _hold([leaves[i] for i in traced], order), strict=True):
            leaves[position] = leaf
    return buffers_around(parts.with_leaves(leaves), parts)


def _hold(values: list[Any], order: int) -> list[Any]:
    """Stops the `order` innermost derivatives only.

    The centre of an output's chart is fixed for the transform that reports it, but an enclosing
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
