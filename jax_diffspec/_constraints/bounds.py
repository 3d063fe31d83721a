"""Bounds on each entry: `between` and `positive`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._declare.types import DType, Shape
from .base import Constraint, IndexTuple, brief
from .numerics import NumPyOrJaxArray, bounded_exp, numpy_or_jax, smallest_gap, working_dtype

Bound: TypeAlias = ArrayLike | Sequence["Bound"] | None
"""A number, an array, or a list of bounds. `None` or an infinity is no bound."""

# It computes a result for every entry, and is called only if some entry may need that result.
Formula: TypeAlias = Callable[[], jax.Array]


class _Side(NamedTuple):
    """The low or the high side of an interval, for each entry."""

    exists: NumPyOrJaxArray
    bound: jax.Array  # zero where none exists, so that no formula meets an infinity


class Between(Constraint):
    """Each entry lies strictly between its two bounds, either of which may be infinite.

    The coordinate of an entry is a logit if it has both bounds, the logarithm of the distance if
    it has one, and the entry itself if it has none. One buffer may mix all of those.
    """

    _free_rank = 0

    def __init__(self, low: Bound, high: Bound) -> None:
        self.low = _as_bound(low, missing=-np.inf)
        self.high = _as_bound(high, missing=np.inf)

    def to_free(self, value: jax.Array) -> jax.Array:
        has_low, low = _side(self.low, value)
        has_high, high = _side(self.high, value)
        above = _where(has_low, lambda: value - low, lambda: jnp.ones_like(value))
        below = _where(has_high, lambda: high - value, lambda: jnp.ones_like(value))

        def logit() -> jax.Array:
            # Near the middle the logarithms would cancel, and lose a value that is close to zero.
            middle, radius = _middle(low, high)
            is_central = jnp.abs(value - middle) < radius / 2
            offset = jnp.where(is_central, value - middle, 0) / jnp.where(is_central, radius, 1)
            central = 2 * jnp.arctanh(offset)
            outer = jnp.log(above) - jnp.log(below)
            return jnp.where(is_central, central, outer)

        return _by_sides(
            has_low,
            has_high,
            both=logit,
            low=lambda: jnp.log(above),
            high=lambda: jnp.log(below),
            neither=lambda: value,
        )

    def from_free(self, free: jax.Array) -> jax.Array:
        has_low, low = _side(self.low, free)
        has_high, high = _side(self.high, free)

        def sigmoid() -> jax.Array:
            # A sigmoid near 1 would lose the distance to the bound, and with it the slope. So
            # an outer entry is measured from its nearer bound, and a central one from the middle.
            odds = jnp.exp(jnp.where(free < 0, free, -free))
            gap = (high - low) * (odds / (1 + odds))
            middle, radius = _middle(low, high)
            outer = jnp.where(free < 0, low + gap, high - gap)
            is_central = jnp.abs(free) < 1
            central = middle + radius * jnp.tanh(free / 2)
            return jnp.where(is_central, central, outer)

        return _by_sides(
            has_low,
            has_high,
            both=sigmoid,
            low=lambda: low + bounded_exp(free),
            high=lambda: high - bounded_exp(free),
            neither=lambda: free,
        )

    def contains(self, value: jax.Array) -> jax.Array:
        return (value > _like(self.low, value)) & (value < _like(self.high, value))

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        has_low, low = _side(self.low, free)
        has_high, high = _side(self.high, free)
        width = jnp.where(has_low & has_high, high - low, 1)
        terms = _by_sides(
            has_low,
            has_high,
            both=lambda: jnp.log(width) + jax.nn.log_sigmoid(free) + jax.nn.log_sigmoid(-free),
            low=lambda: free,
            high=lambda: free,
            neither=lambda: jnp.zeros_like(free),
        )
        return jnp.sum(terms)

    def limits(self, like: np.ndarray) -> np.ndarray:
        """Two rows, with the low and the high bound of each entry of `like`.

        They are rounded to its dtype, so that a value which starts on a bound is not outside it.
        """
        low = np.broadcast_to(self.low, like.shape).ravel()
        high = np.broadcast_to(self.high, like.shape).ravel()
        with np.errstate(over="ignore"):
            return np.array([low, high]).astype(like.dtype).astype(float)

    def __repr__(self) -> str:
        low = brief(self.low)
        high = brief(self.high)
        if (low, high) == ("0", "inf"):
            return "positive"
        return f"between({low}, {high})"

    def _misfit(self, shape: Shape, dtype: DType) -> str | None:
        for bound in (self.low, self.high):
            if not _broadcasts_to(bound.shape, shape):
                return (
                    f"a bound has shape {bound.shape}, which does not broadcast to {shape}. Give "
                    "a number, or an array of that shape."
                )
        is_known = isinstance(self.low, np.ndarray) and isinstance(self.high, np.ndarray)
        if is_known and not np.all(self.low < self.high):
            return (
                "its low bound is not below its high bound everywhere. Give between(low, high) in "
                "that order; to hold some entries fixed, use only."
            )
        return None

    def _at(self, index: IndexTuple, shape: Shape) -> Constraint | None:
        def at_the_index(bound: NumPyOrJaxArray) -> NumPyOrJaxArray:
            if not bound.ndim:
                return bound
            return numpy_or_jax(bound).broadcast_to(bound, shape)[index]

        return Between(at_the_index(self.low), at_the_index(self.high))

    def _nudged(self, value: jax.Array) -> jax.Array:
        # The hardware would flush a smaller gap to zero.
        gap = float(jnp.finfo(working_dtype(value.dtype)).tiny)
        least, greatest = self._innermost(value, gap)
        return jnp.clip(value, least, greatest)

    def _limited(self, free: jax.Array, before: jax.Array, dtype: DType) -> jax.Array:
        like = jnp.zeros((1,) * free.ndim, dtype)
        least_value, greatest_value = self._innermost(like, smallest_gap(free.dtype))
        at_low = self.to_free(least_value.astype(free.dtype))
        at_high = self.to_free(greatest_value.astype(free.dtype))
        # The limits stand a rounding away from the bounds, wherever a derivative moves those.
        at_low, at_high = jax.lax.stop_gradient((at_low, at_high))
        # With a high bound alone, the coordinate falls as the value rises.
        least = jnp.minimum(at_low, at_high)
        greatest = jnp.maximum(at_low, at_high)
        # A coordinate that was beyond a limit before the step may stay there.
        return jnp.clip(free, jnp.minimum(least, before), jnp.maximum(greatest, before))

    def _innermost(self, like: jax.Array, gap: float) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest number in the set that are at least `gap` from a bound."""
        bounds = jnp.broadcast_arrays(_like(self.low, like), _like(self.high, like))
        low, high = jax.lax.stop_gradient(bounds)
        if not (isinstance(self.low, np.ndarray) and isinstance(self.high, np.ndarray)):
            # XLA would turn `(1 - width) + gap` into `(1 + gap) - width`, and lose the gap.
            low, high = jax.lax.optimization_barrier((low, high))
        least = jnp.maximum(jnp.nextafter(low, high), low + gap)
        greatest = jnp.minimum(jnp.nextafter(high, low), high - gap)
        return least, greatest


def _as_bound(bound: Bound, missing: float) -> NumPyOrJaxArray:
    """An array of floats, with `missing` for each `None`. It is NumPy's, unless it is traced."""
    if isinstance(bound, jax.core.Tracer):
        return bound
    if isinstance(bound, list | tuple):
        entries = [_as_bound(entry, missing) for entry in bound]
        if all(isinstance(entry, np.ndarray) for entry in entries):
            return np.array(entries)
        return jnp.array(entries)
    if bound is None:
        bound = missing
    array = np.array(bound)
    if array.dtype == object and array.ndim:  # it may hold `None`
        return _as_bound(list(array), missing)
    if not np.can_cast(array.dtype, float, "same_kind"):
        raise TypeError(f"between got the bound {bound!r}. Give a real number, an array, or None.")
    return array.astype(float)


def _side(bound: NumPyOrJaxArray, like: jax.Array) -> _Side:
    """A bound in the rank and the dtype of an array. One too large for that dtype is no bound."""
    xp = numpy_or_jax(bound)
    bound = bound.reshape((1,) * (like.ndim - bound.ndim) + bound.shape)
    exists = xp.abs(bound) <= float(jnp.finfo(like.dtype).max)
    return _Side(exists, jnp.asarray(xp.where(exists, bound, 0), like.dtype))


def _broadcasts_to(shape: Shape, target: Shape) -> bool:
    if len(shape) > len(target):
        return False
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return all(size in (1, target_size) for size, target_size in pairs)


def _middle(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The centre of an interval, and half its width."""
    return low / 2 + high / 2, high / 2 - low / 2


def _like(bound: NumPyOrJaxArray, like: jax.Array) -> jax.Array:
    """The bound in the dtype and the rank of an array."""
    with np.errstate(over="ignore"):
        bound = jnp.asarray(bound.astype(like.dtype))
    return jnp.reshape(bound, (1,) * (like.ndim - bound.ndim) + bound.shape)


def _by_sides(
    has_low: NumPyOrJaxArray,
    has_high: NumPyOrJaxArray,
    both: Formula,
    low: Formula,
    high: Formula,
    neither: Formula,
) -> jax.Array:
    """For each entry, the formula for the bounds that it has."""

    def with_a_low_bound() -> jax.Array:
        return _where(has_high, both, low)

    def with_no_low_bound() -> jax.Array:
        return _where(has_high, high, neither)

    return _where(has_low, with_a_low_bound, with_no_low_bound)


def _where(flags: NumPyOrJaxArray, chosen: Formula, other: Formula) -> jax.Array:
    """`jnp.where`, which computes just one formula if that is known to serve every entry."""
    if not isinstance(flags, jax.Array):
        if flags.all():
            return chosen()
        if not flags.any():
            return other()
    return jnp.where(flags, chosen(), other())
