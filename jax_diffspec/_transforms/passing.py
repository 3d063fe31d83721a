"""One argument or the output of a custom rule, as the list of arrays that JAX's rule sees.

Those are the *passed* leaves: the chosen ones of its `Parts`. They differ from its tangent buffers
in that a tangent space passes its point, and in that every tracer is among them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.custom_derivatives import zero_from_primal

from .._core.no_tangent import NoTangent
from .._core.trees import Parts
from .._spaces.conversion import convert, moving


def passing(parts: Parts, passes: Callable[[Any], bool]) -> Parts:
    passed = (i for i, leaf in enumerate(parts.leaves) if passes(leaf))
    return parts.choosing(sorted({*moving(parts.plan), *passed}))


def from_jax(parts: Parts, passed: Sequence[int], raw: Sequence[Any], cotangent: bool) -> Any:
    """JAX's derivative of the passed leaves, as a derivative in the user's classes."""
    by_position = dict(zip(passed, raw, strict=True))
    vector = [by_position[i] for i in moving(parts.plan)]
    buffers = convert(parts, vector, to_tangents=not cotangent, transpose=cotangent)
    return parts.derivative(buffers, keep_structure=True)


def to_jax(parts: Parts, passed: Sequence[int], buffers: list[Any], cotangent: bool) -> list[Any]:
    """The other way. JAX takes `None` for a zero cotangent, but not for a zero tangent."""
    vector = convert(parts, buffers, to_tangents=cotangent, transpose=cotangent)
    raw = {i: x for i, x in zip(moving(parts.plan), vector, strict=True) if x is not NoTangent}
    return [
        raw[i] if i in raw else None if cotangent else zero_from_primal(parts.leaves[i])
        for i in passed
    ]
