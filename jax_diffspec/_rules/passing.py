"""One argument or the output of a custom rule, as the list of arrays that JAX's rule sees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from .._classes.no_tangent import NoTangent
from .._core.coordinates import coordinates, displaced
from .._core.leaves import Kind, dtype_of, shape_of
from .._core.parts import Parts
from .._core.plan import Skeleton


class Port:
    """It keeps no tracer: JAX may run a rule long after the trace that called the function."""

    def __init__(self, parts: Parts, passes: Callable[[Any], bool]) -> None:
        self.skeleton = parts.skeleton
        self.moving = _moving(self.skeleton)
        passed = {*self.moving, *(i for i, leaf in enumerate(parts.leaves) if passes(leaf))}
        self.passed = sorted(passed)
        self.rest = [None if i in passed else leaf for i, leaf in enumerate(parts.leaves)]

    def values(self, parts: Parts) -> list[Any]:
        return [parts.leaves[i] for i in self.passed]

    def parts(self, values: Sequence[Any]) -> Parts:
        return _replaced(Parts(self.skeleton, self.rest), self.passed, values)

    def form(self) -> list[str]:
        return [self.skeleton.slots[i].path for i in self.passed]

    def to_buffers(self, parts: Parts, raw: Sequence[Any], cotangent: bool) -> list[Any]:
        """JAX's derivative of the passed values, as a derivative of the tangent buffers."""
        by_position = dict(zip(self.passed, raw, strict=True))
        vector = [by_position[i] for i in self.moving]
        return self._convert(parts, vector, raw_to_chart=not cotangent, transpose=cotangent)

    def to_raw(self, parts: Parts, buffers: list[Any], cotangent: bool) -> list[Any]:
        """The inverse of `to_buffers`. JAX takes `None` for a zero cotangent, but not tangent."""
        vector = self._convert(parts, buffers, raw_to_chart=cotangent, transpose=cotangent)
        raw = {i: x for i, x in zip(self.moving, vector, strict=True) if x is not NoTangent}
        return [
            raw[i] if i in raw else None if cotangent else zero_from_primal(parts.leaves[i])
            for i in self.passed
        ]

    def _convert(
        self, parts: Parts, vector: list[Any], raw_to_chart: bool, transpose: bool
    ) -> list[Any]:
        """Applies the derivative of the change of coordinates, or its transpose."""
        if not self.skeleton.charts:
            return vector
        # The change is linear in plain buffers, so their values, which may be gone, do not matter.
        parts = parts.with_buffers([_zeros(buffer) for buffer in parts.buffers])
        raw, chart = [jnp.asarray(parts.leaves[i]) for i in self.moving], parts.buffers

        def change(values: list[Any]) -> list[Any]:
            if raw_to_chart:
                return coordinates(parts, _replaced(parts, self.moving, values))
            leaves = displaced(parts, values).leaves
            return [leaves[i] for i in self.moving]

        source, target = (raw, chart) if raw_to_chart else (chart, raw)
        pairs = zip(vector, target if transpose else source, strict=True)
        vector = [_zeros(like) if _is_zero(x) else x for x, like in pairs]
        if transpose:
            return list(jax.vjp(change, source)[1](vector)[0])
        return list(jax.jvp(change, (source,), (vector,))[1])


def _moving(skeleton: Skeleton) -> list[int]:
    """The leaves through which derivatives really flow: a tangent space's are its point's."""
    moving = set(skeleton.positions())
    for chart in skeleton.charts:
        moving.difference_update(chart.tangent.span)
        moving.update(i for i in chart.point.span if skeleton.slots[i].kind is Kind.FLOAT)
    return sorted(moving)


def _replaced(parts: Parts, positions: Sequence[int], values: Sequence[Any]) -> Parts:
    leaves = list(parts.leaves)
    for position, value in zip(positions, values, strict=True):
        leaves[position] = value
    return Parts(parts.skeleton, leaves)


def _is_zero(value: Any) -> bool:
    return value is NoTangent or isinstance(value, SymbolicZero)


def _zeros(like: Any) -> jax.Array:
    if isinstance(like, jax.Array):
        return jnp.zeros_like(like)
    return jnp.zeros(shape_of(like), dtype_of(like))
