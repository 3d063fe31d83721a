"""NumPyro's constraints, as ours."""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp

from .base import Constraint, free_of, keeps_whole
from .numerics import each_all


def is_theirs(constraint: Any) -> bool:
    module = sys.modules.get("numpyro.distributions.constraints")
    return module is not None and isinstance(constraint, module.Constraint)


class NumPyroConstraint(Constraint):
    def __init__(self, theirs: Any) -> None:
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

    def _at(self, index: tuple[Any, ...], shape: tuple[int, ...]) -> Constraint | None:
        rank, has_arrays = self.theirs.event_dim, any(map(jnp.ndim, jax.tree.leaves(self.theirs)))
        return self if not has_arrays and (not rank or keeps_whole(index, shape, rank)) else None

    def __repr__(self) -> str:
        return f"NumPyro's {self.theirs!r}"
