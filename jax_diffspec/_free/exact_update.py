"""An update that lands exactly on a value, however much smaller that is than the old one."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.leaf_kinds import ArrayStandIn
from .._declare.types import Buffer, DType


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExactUpdate(ArrayStandIn):
    """The update of a derived buffer, which must land on the value of its formula.

    One array cannot do that: in float32, `1 + (2e-9 - 1)` is 0. So this update has two parts, and
    `old + update` adds one after the other.

    Attributes:
        change: the new value less the old, rounded.
        remainder: what is still missing once `change` has been added.
    """

    change: jax.Array
    remainder: jax.Array

    __array_ufunc__ = None  # makes NumPy defer to `__radd__`

    @classmethod
    def between(cls, old: Buffer, new: jax.Array) -> ExactUpdate:
        old = jnp.asarray(old, new.dtype)
        # A masked logit stays at -inf, from which nothing can be subtracted.
        stays_infinite = (new == old) & jnp.isinf(new)
        change = jnp.where(stays_infinite, 0, new - old)
        remainder = jnp.where(stays_infinite, 0, new - (old + change))
        return cls(change, remainder)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.change.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.change.dtype

    def __radd__(self, old: Buffer) -> jax.Array:
        moved: jax.Array = (old + self.change) + self.remainder
        return moved

    __add__ = __radd__

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.change, dtype)

    def paired_with(self, other: Buffer) -> tuple[jax.Array, Buffer]:
        """The arrays that stand for this update and another in an inner product."""
        return self.change, getattr(other, "change", other)
