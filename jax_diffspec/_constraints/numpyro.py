"""Lets a constraint of NumPyro stand wherever one of ours can.

NumPyro is optional, so it is never imported here. A user who holds one of its constraints has
imported it already.
"""

from __future__ import annotations

import sys
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from .._declare.types import Shape
from .base import Constraint, IndexTuple, free_of, keeps_whole
from .numerics import each_all

TheirConstraint: TypeAlias = Any
"""A `numpyro.distributions.constraints.Constraint`."""


def is_theirs(constraint: object) -> bool:
    """Whether this is one of NumPyro's constraints."""
    module = sys.modules.get("numpyro.distributions.constraints")
    return module is not None and isinstance(constraint, module.Constraint)


class NumPyroConstraint(Constraint):
    """One of NumPyro's sets, in the coordinates that its `biject_to` gives."""

    def __init__(self, theirs: TheirConstraint) -> None:
        self.theirs = theirs

    @property
    def transform(self) -> Any:
        return sys.modules["numpyro.distributions"].biject_to(self.theirs)

    def to_free(self, value: jax.Array) -> jax.Array:
        return jnp.asarray(self.transform.inv(value))

    def from_free(self, free: jax.Array) -> jax.Array:
        return jnp.asarray(self.transform(free))

    def contains(self, value: jax.Array) -> jax.Array:
        inside = jnp.asarray(self.theirs(value))
        # Some of their sets include the edge, which has no coordinates.
        return inside & each_all(jnp.isfinite(free_of(self, value)), inside.ndim)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        return jnp.sum(self.transform.log_abs_det_jacobian(free, self.from_free(free)))

    def _at(self, index: IndexTuple, shape: Shape) -> Constraint | None:
        rank = self.theirs.event_dim
        has_arrays = any(jnp.ndim(option) for option in jax.tree.leaves(self.theirs))
        if has_arrays:
            return None  # they have the whole buffer's shape, and would not fit the entries
        if rank and not keeps_whole(index, shape, rank):
            return None
        return self

    def __repr__(self) -> str:
        return f"NumPyro's {self.theirs!r}"
