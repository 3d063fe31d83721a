"""How much a tangent space's `perturb` stretches volume, for samplers.

A sampler moves the tangent, while the user's density is one of the point. Their ratio is the
volume of the Jacobian of `perturb`, which autodiff builds here for each element of a batch.
"""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._constraints.numerics import log_volume
from .._declare.leaf_kinds import Kind, is_complex, kind_of
from .._declare.types import Buffer, PyTree
from .._tree.parts import Parts
from .._tree.plans import Branch, Node
from .._tree.spaces.conversion import spaces
from .._tree.spaces.space import Space


def log_jacobians(parts: Parts) -> list[jax.Array]:
    """One term for each tangent space that has a buffer, at the tangents that `parts` holds."""
    chosen = set(parts.chosen)
    terms = []
    for space, point, tangent in spaces(parts.plan):
        if not chosen.isdisjoint(tangent.span):
            terms.append(_log_jacobian(parts, space, point, tangent))
    return terms


def _log_jacobian(parts: Parts, space: Space, point: Branch, tangent: Node) -> jax.Array:
    """The term of one point, summed over its batch."""
    leaves = parts.plan.leaves
    float_positions = [position for position in tangent.span if leaves[position].kind is Kind.FLOAT]
    floats = parts.choosing(float_positions)
    moving = parts.trained(tangent)

    def of_element(origin: PyTree, buffers: list[Buffer]) -> jax.Array:
        element = floats.with_buffers(buffers).choosing(moving)
        vector, unravel = ravel_pytree([_real_parts(buffer) for buffer in element.buffers])

        def perturbed(vector: jax.Array) -> jax.Array:
            values = [_from_real_parts(reals) for reals in unravel(vector)]
            step = element.with_buffers(values).whole(tangent)
            return _floats_as_vector(space.declared.perturb(origin, step))

        return log_volume(perturbed, vector)

    return jnp.sum(space.batches.map(of_element, parts.whole(point), floats.buffers))


def _floats_as_vector(tree: PyTree) -> jax.Array:
    floats = [leaf for leaf in jax.tree.leaves(tree) if kind_of(leaf) is Kind.FLOAT]
    vector, _ = ravel_pytree([_real_parts(leaf) for leaf in floats])
    return vector


def _real_parts(array: Buffer) -> tuple[Buffer, ...]:
    """The real and the imaginary part of a complex array, or a real array alone."""
    if is_complex(array):
        return jnp.real(array), jnp.imag(array)
    return (array,)


def _from_real_parts(reals: Sequence[jax.Array]) -> jax.Array:
    if len(reals) == 2:
        return jax.lax.complex(*reals)
    return reals[0]
