"""Keeping JAX from handing a backward rule the wrong residuals.

If a residual of a `custom_vjp` is one of its arguments, JAX records only that argument's position.
In the gradient of a `scan`, JAX 0.10 and earlier then put the constants of the function's body in
front of its arguments, and keep the old positions. So a second derivative reads other arrays.
"""

from __future__ import annotations

from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from .._declare.leaf_kinds import is_array, is_tracer
from .._declare.types import Buffer
from .pass_through import pass_through_primitive


class _Vanishing(Primitive):
    """A primitive that is gone once JAX replays the trace that holds it.

    JAX then sees that the residual is an argument after all, and stores no copy of it.
    """

    def bind(self, *operands: Any, **params: Any) -> Any:
        return list(operands)


_alias_p = pass_through_primitive("jax_diffspec_residual", _Vanishing)
ad.primitive_jvps[_alias_p] = lambda primals, tangents, count: (primals, tangents)
batching.fancy_primitive_batchers[_alias_p] = lambda _, operands, axes, count: (
    [_alias(*operands)],
    axes,
)


def _alias(array: Buffer) -> Buffer:
    return Primitive.bind(_alias_p, array, count=1)[0]


def apart_from(arguments: list[Buffer], residuals: list[Buffer]) -> list[Buffer]:
    """The same residuals, none of which is the same tracer as one of the arguments."""
    ids = {id(argument) for argument in arguments if is_tracer(argument) and is_array(argument)}
    return [_alias(residual) if id(residual) in ids else residual for residual in residuals]
