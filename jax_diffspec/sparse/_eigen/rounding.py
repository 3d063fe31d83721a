"""How finely the entries of `A` and `M` were given."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp

from .._types import DType

_SINGLE = float(jnp.finfo(jnp.float32).eps)
_DOUBLE = float(jnp.finfo(jnp.float64).eps)


class Rounding(NamedTuple):
    """The `eps` of each matrix's dtype. Integers are exact, so count as double precision."""

    of_A: float
    of_M: float = _DOUBLE

    @classmethod
    def of(cls, *dtypes: DType) -> Rounding:
        return cls(*map(_eps, dtypes))

    @property
    def eps(self) -> float:
        """The coarser of the two. Half precision counts as single, in which it is computed."""
        return min(max(self), _SINGLE)

    @property
    def is_double(self) -> bool:
        return max(self) == _DOUBLE


def _eps(dtype: DType) -> float:
    return float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.inexact) else _DOUBLE
