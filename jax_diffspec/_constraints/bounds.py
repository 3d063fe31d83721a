"""Bounds on each entry: `between` and `positive`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .base import Constraint, brief
from .numerics import bounded_exp, smallest_gap, working_dtype

Formula = Callable[[], jax.Array]


class Between(Constraint):
    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = _as_bound(low, -np.inf), _as_bound(high, np.inf)

    def to_free(self, value: jax.Array) -> jax.Array:
        (has_low, low), (has_high, high) = self._sides(value)
        above = _where(has_low, lambda: value - low, lambda: jnp.ones_like(value))
        below = _where(has_high, lambda: high - value, lambda: jnp.ones_like(value))

        def logit() -> jax.Array:
            # Near the middle the logarithms would cancel, and lose a value that is close to zero.
            middle, radius = _middle(low, high)
            is_central = jnp.abs(value - middle) < radius / 2
            offset = jnp.where(is_central, value - middle, 0) / jnp.where(is_central, radius, 1)
            return jnp.where(is_central, 2 * jnp.arctanh(offset), jnp.log(above) - jnp.log(below))

        return _by_sides(
            has_low,
            has_high,
            both=logit,
            low=lambda: jnp.log(above),
            high=lambda: jnp.log(below),
            neither=lambda: value,
        )

    def from_free(self, free: jax.Array) -> jax.Array:
        (has_low, low), (has_high, high) = self._sides(free)

        def sigmoid() -> jax.Array:
            # A sigmoid near 1 would lose the distance to the bound, and with it the slope.
            odds = jnp.exp(jnp.where(free < 0, free, -free))
            gap = (high - low) * (odds / (1 + odds))
            middle, radius = _middle(low, high)
            outer = jnp.where(free < 0, low + gap, high - gap)
            return jnp.where(jnp.abs(free) < 1, middle + radius * jnp.tanh(free / 2), outer)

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
        (has_low, low), (has_high, high) = self._sides(free)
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
        """The low and the high bound of each entry, rounded as a start on them would be."""
        sides = np.array([np.broadcast_to(x, like.shape).ravel() for x in (self.low, self.high)])
        with np.errstate(over="ignore"):
            return sides.astype(like.dtype).astype(float)

    def __repr__(self) -> str:
        bounds = f"{brief(self.low)}, {brief(self.high)}"
        return "positive" if bounds == "0, inf" else f"between({bounds})"

    def _misfit(self, shape: tuple[int, ...], dtype: Any) -> str | None:
        for bound in (self.low, self.high):
            pairs = zip(bound.shape[::-1], shape[::-1], strict=False)
            if bound.ndim > len(shape) or any(n not in (1, size) for n, size in pairs):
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

    def _at(self, index: tuple[Any, ...], shape: tuple[int, ...]) -> Constraint | None:
        def chosen(bound: Any) -> Any:
            xp: Any = np if isinstance(bound, np.ndarray) else jnp
            return xp.broadcast_to(bound, shape)[index] if bound.ndim else bound

        return Between(chosen(self.low), chosen(self.high))

    def _nudged(self, value: jax.Array) -> jax.Array:
        gap = float(jnp.finfo(working_dtype(value.dtype)).tiny)  # less would be flushed to zero
        return jnp.clip(value, *self._innermost(value, gap))

    def _limited(self, free: jax.Array, before: jax.Array, dtype: Any) -> jax.Array:
        like = jnp.zeros((1,) * free.ndim, dtype)
        innermost = self._innermost(like, smallest_gap(free.dtype))
        first, last = (self.to_free(x.astype(free.dtype)) for x in innermost)
        least, most = jnp.minimum(first, last), jnp.maximum(first, last)
        return jnp.clip(free, jnp.minimum(least, before), jnp.maximum(most, before))

    def _innermost(self, like: jax.Array, gap: float) -> tuple[jax.Array, jax.Array]:
        """The least and the greatest number in the set that are at least `gap` from a bound."""
        bounds = jnp.broadcast_arrays(_like(self.low, like), _like(self.high, like))
        low, high = jax.lax.stop_gradient(bounds)
        return (
            jnp.maximum(jnp.nextafter(low, high), low + gap),
            jnp.minimum(jnp.nextafter(high, low), high - gap),
        )

    def _sides(self, like: jax.Array) -> list[tuple[Any, jax.Array]]:
        """For the low and the high side: where there is a bound, and the bound, or else zero."""
        sides = []
        for bound in (self.low, self.high):
            xp: Any = np if isinstance(bound, np.ndarray) else jnp
            bound = bound.reshape((1,) * (like.ndim - bound.ndim) + bound.shape)
            exists = xp.abs(bound) <= float(jnp.finfo(like.dtype).max)
            sides.append((exists, jnp.asarray(xp.where(exists, bound, 0), like.dtype)))
        return sides


def _as_bound(bound: Any, missing: float) -> Any:
    """An array of floats, with `missing` for each `None`. It is NumPy's, unless it is traced."""
    if isinstance(bound, jax.core.Tracer):
        return bound
    if isinstance(bound, list | tuple):
        bounds = [_as_bound(entry, missing) for entry in bound]
        return (np if all(isinstance(x, np.ndarray) for x in bounds) else jnp).array(bounds)
    array = np.array(missing if bound is None else bound)
    if array.dtype == object and array.ndim:
        return _as_bound(list(array), missing)
    if not np.can_cast(array.dtype, float, "same_kind"):
        raise TypeError(f"between got the bound {bound!r}. Give a real number, an array, or None.")
    return array.astype(float)


def _middle(low: jax.Array, high: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The centre of an interval, and half its width."""
    return low / 2 + high / 2, high / 2 - low / 2


def _like(bound: Any, like: jax.Array) -> jax.Array:
    """The bound in the dtype and the rank of an array."""
    with np.errstate(over="ignore"):
        bound = jnp.asarray(bound.astype(like.dtype))
    return jnp.reshape(bound, (1,) * (like.ndim - bound.ndim) + bound.shape)


def _by_sides(
    has_low: Any, has_high: Any, both: Formula, low: Formula, high: Formula, neither: Formula
) -> jax.Array:
    """For each entry, the formula for the bounds that it has."""
    return _where(
        has_low, lambda: _where(has_high, both, low), lambda: _where(has_high, high, neither)
    )


def _where(flags: Any, chosen: Formula, other: Formula) -> jax.Array:
    """It computes only one formula if that is known to serve every entry."""
    if not isinstance(flags, jax.Array):
        if flags.all():
            return chosen()
        if not flags.any():
            return other()
    return jnp.where(flags, chosen(), other())
