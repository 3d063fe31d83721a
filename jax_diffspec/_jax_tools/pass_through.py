"""Primitives that compute nothing, and exist only for what JAX's transforms do to them.

Such a primitive returns its first `count` operands, the *results*, as they are. Any others
are the *arguments* on which its derivative depends. It compiles to no operation.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from .._declare.types import Buffer


def pass_through_primitive(name: str, cls: type[Primitive] = Primitive) -> Primitive:
    """A new primitive that can be run and compiled. The caller gives it its other rules."""
    primitive = cls(name)
    primitive.multiple_results = True
    primitive.def_impl(_results)
    primitive.def_abstract_eval(_results)
    mlir.register_lowering(primitive, lambda _, *operands, **params: _results(*operands, **params))
    return primitive


def _results(*operands: Any, count: int, **_: object) -> list[Any]:
    return list(operands[:count])


def zero_tangents(results: Sequence[Buffer]) -> list[Any]:
    """The tangents by which the rule of a primitive says that these results do not move."""
    return [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def is_zero(tangent: Buffer) -> bool:
    """Whether the rule of a primitive got no tangent or cotangent here. An integer has none."""
    return type(tangent) is ad.Zero or jax.typeof(tangent).dtype == jax.float0
