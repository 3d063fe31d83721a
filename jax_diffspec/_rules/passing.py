"""One argument or the output of a custom rule, as the list of arrays that JAX's rule sees.

Those are the *passed* leaves: the chosen ones of its `Parts`. They differ from its tangent buffers
in that a tangent space passes its point, and in that every tracer is among them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._classes.no_tangent import NoTangent
from .._spaces.conversion import buffers_around, leaves_at
from .._trees.leaves import Kind, dtype_of, shape_of
from .._trees.parts import Parts
from .._trees.plan import Plan


def passing(parts: Parts, passes: Callable[[Any], bool]) -> Parts:
    passed = (i for i, leaf in enumerate(parts.leaves) if passes(leaf))
    return parts.choosing(sorted({*moving(parts.plan), *passed}))


def moving(plan: Plan) -> list[int]:
    """The leaves through which derivatives really flow: a tangent space's are its point's."""
    positions = set(plan.tangent)
    for chart in plan.charts:
        positions.difference_update(chart.tangent.span)
        positions.update(i for i in chart.point.span if plan.leaves[i].kind is Kind.FLOAT)
    return sorted(positions)


def from_jax(parts: Parts, passed: Sequence[int], raw: Sequence[Any], cotangent: bool) -> Any:
    """JAX's derivative of the passed leaves, as a derivative in the user's classes."""
    by_position = dict(zip(passed, raw, strict=True))
    vector = [by_position[i] for i in moving(parts.plan)]
    buffers = _convert(parts, vector, raw_to_chart=not cotangent, transpose=cotangent)
    return parts.derivative(buffers, keep_structure=True)


def to_jax(parts: Parts, passed: Sequence[int], buffers: list[Any], cotangent: bool) -> list[Any]:
    """The other way. JAX takes `None` for a zero cotangent, but not for a zero tangent."""
    vector = _convert(parts, buffers, raw_to_chart=cotangent, transpose=cotangent)
    raw = {i: x for i, x in zip(moving(parts.plan), vector, strict=True) if x is not NoTangent}
    return [
        raw[i] if i in raw else None if cotangent else zero_from_primal(parts.leaves[i])
        for i in passed
    ]


def _convert(parts: Parts, vector: list[Any], raw_to_chart: bool, transpose: bool) -> list[Any]:
    """Applies the derivative of the change between raw leaves and charts, or its transpose."""
    if not parts.plan.charts:
        return vector
    # The change is linear in plain buffers, so their values, which may be gone, do not matter.
    parts = parts.with_buffers(map(_zeros, parts.buffers))
    points = parts.choosing(moving(parts.plan))
    raw, chart = [jnp.asarray(leaf) for leaf in points.buffers], parts.buffers

    def change(values: list[Any]) -> list[Any]:
        if raw_to_chart:
            return buffers_around(parts, points.with_buffers(values).tangents())
        return leaves_at(parts, values).choosing(points.chosen).buffers

    source, target = (raw, chart) if raw_to_chart else (chart, raw)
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
