"""How much a tangent space's `perturb` stretches volume, for samplers."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._constraints.numerics import log_volume
from .._declare.leaf_kinds import Kind, is_complex, kind_of
from .._tree.parts import Parts
from .._tree.plans import Branch, Node
from .._tree.spaces.conversion import spaces
from .._tree.spaces.space import Space


def log_jacobians(parts: Parts) -> list[jax.Array]:
    """One term for each tangent space that has a buffer, at the tangents that `parts` holds."""
    chosen = set(parts.chosen)
    return [
        _log_jacobian(parts, space, point, tangent)
        for space, point, tangent in spaces(parts.plan)
        if not chosen.isdisjoint(tangent.span)
    ]


def _log_jacobian(parts: Parts, space: Space, point: Branch, tangent: Node) -> jax.Array:
    floats = parts.choosing([i for i in tangent.span if parts.plan.leaves[i].kind is Kind.FLOAT])
    moving = parts.trained(tangent)

    def of_element(origin: Any, buffers: list[Any]) -> jax.Array:
        element = floats.with_buffers(buffers).choosing(moving)
        vector, unravel = ravel_pytree([_real_parts(x) for x in element.buffers])

        def perturbed(vector: jax.Array) -> jax.Array:
            values = [jax.lax.complex(*x) if len(x) == 2 else x[0] for x in unravel(vector)]
            moved = space.declared.perturb(origin, element.with_buffers(values).whole(tangent))
            numbers = [_real_parts(x) for x in jax.tree.leaves(moved) if kind_of(x) is Kind.FLOAT]
            return ravel_pytree(numbers)[0]

        return log_volume(perturbed, vector)

    return jnp.sum(space.batches.map(of_element, parts.whole(point), floats.buffers))


def _real_parts(array: Any) -> tuple[Any, ...]:
    return (jnp.real(array), jnp.imag(array)) if is_complex(array) else (array,)
