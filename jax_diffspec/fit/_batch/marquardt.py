"""A compiled Levenberg-Marquardt loop with bounds. It is trusted with the path, not the verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._losses import Loss
from .._types import Array

# The damping is added to the diagonal of `J.T @ J`, once that is scaled to 1.
FIRST_DAMPING = 1e-3
_NO_DAMPING = 1e-12
_LIGHT_DAMPING = 1e-5
_HOPELESS_DAMPING = 1e8
_RELAXATION = 1e-5  # the factor on a damping under which a step has gained next to nothing
_SLIGHT_GAIN = 1e-6  # in shares of the cost
_WARINESS = 100


class Request(NamedTuple):
    """What the loop is to do for each fit.

    Attributes:
        vector: where it starts.
        unit: what its residuals are divided by, before the loss.
        is_wary: 1 if an entry is to be damped the more, the less its whole value matters; else 0.
        stride: the factor by which the damping falls after a good step, and rises after a bad one.
        reach: the part of its distance to a bound that an entry may go in one step.
        evaluations: how many points it may evaluate, the start among them.
    """

    vector: Array
    low: Array
    high: Array
    unit: Array
    damping: Array
    is_wary: Array
    stride: Array
    reach: Array
    evaluations: Array


class Evaluation(NamedTuple):
    """What the user's model gives at a vector.

    Attributes:
        slopes: those of the residuals, with a row for each entry of the vector.
        values: the numbers of all the tangent buffers, tied ones too, in natural units.
        value_slopes: their Jacobian by the vector.
    """

    residuals: Array
    slopes: Array
    values: Array
    value_slopes: Array


class _Summary(NamedTuple):
    """All that the loop keeps of a point. Its arrays do not grow with the number of residuals.

    Attributes:
        products: `J.T @ J`, with the weights of a robust loss, and each entry in its `_scales`.
        gradient: `J.T @ residuals`, likewise.
    """

    vector: Array
    cost: Array
    share: Array
    products: Array
    gradient: Array


class _State(NamedTuple):
    best: _Summary
    damping: Array
    has_ended: Array
    next_vector: Array


@dataclasses.dataclass(frozen=True)
class Marquardt:
    """The loop, as a task for a group of fits.

    For each it gives the vector, the damping, whether it has ended, and whether it has stopped
    for want of slopes. Few models need differences for those, so that is a loop of its own.
    """

    loss: Loss
    eps: float
    takes_differences: bool

    def __call__(self, evaluate: Callable[[jax.Array], Evaluation], request: Request) -> Any:
        def goes_on(counted: tuple[jax.Array, _State]) -> Array:
            count, state = counted
            return (count < request.evaluations[0]) & ~jnp.all(state.has_ended)

        def iterate(counted: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
            count, state = counted
            vectors = state.next_vector
            residuals, slopes, _, _ = evaluate(vectors)
            if self.takes_differences:
                rough = self._differences(evaluate, request, vectors, residuals)
                slopes = jnp.where(jnp.isfinite(slopes), slopes, rough)
            trials = jax.vmap(self._summarize)(request, vectors, residuals, slopes)
            advance = jax.vmap(self._advance, (0, 0, 0, None))
            return count + 1, advance(request, state, trials, count == 0)

        # The start is evaluated inside the loop too, so that the model is not compiled once more.
        start = request.vector
        zeros = jnp.zeros_like(request.damping)
        # Only the shapes of this summary matter, since that of the start replaces it.
        nothing = _Summary(start, zeros, zeros, start[:, :, None] * start[:, None], start)
        first = _State(nothing, request.damping, jnp.zeros(len(start), bool), start)
        _, last = jax.lax.while_loop(goes_on, iterate, (jnp.int32(0), first))
        lacks_slopes = jnp.isfinite(last.best.cost) & jnp.isnan(last.best.gradient).any(axis=1)
        return last.best.vector, last.damping, last.has_ended, lacks_slopes

    def _differences(
        self, evaluate: Any, request: Request, vectors: jax.Array, residuals: jax.Array
    ) -> Array:
        """Slopes from one side. They are good enough for a path, and the test takes its own."""
        steps = self.eps**0.5 * _scales(vectors)
        steps = jnp.where(vectors + steps > request.high, -steps, steps)

        def along(direction: Array) -> Array:
            move = steps * direction[None]
            return (evaluate(vectors + move)[0] - residuals) / move.sum(axis=1, keepdims=True)

        return jax.vmap(along, out_axes=1)(np.eye(vectors.shape[1], dtype=vectors.dtype))

    def _summarize(
        self, request: Request, vector: jax.Array, residuals: jax.Array, slopes: jax.Array
    ) -> _Summary:
        """This and the next are written for one fit."""
        residuals = residuals * (1 / request.unit)
        slopes = slopes * (_scales(request.vector) / request.unit)[:, None]
        weights = self.loss.weights(residuals)
        table = jnp.concatenate([slopes, residuals[None]])
        products = (table * weights[None]) @ table.T
        cost = squares = products[-1, -1]
        if self.loss.is_robust:
            cost, squares = self.loss.cost(residuals), jnp.sum((weights * residuals) ** 2)
        return _Summary(
            vector, cost, squares / len(residuals), products[:-1, :-1], products[:-1, -1]
        )

    def _advance(self, request: Request, state: _State, trial: _Summary, is_start: Array) -> _State:
        """Takes or rejects a trial, and chooses the next."""
        is_usable = jnp.isfinite(trial.gradient).all()
        if not self.takes_differences:  # such a point ends this loop, and the other goes on from it
            is_usable |= jnp.isnan(trial.gradient).any()
        is_lower = (trial.cost < state.best.cost) & is_usable
        is_better = is_start | (is_lower & ~state.has_ended)
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, state.best)
        factor = jnp.where(is_better, 1 / request.stride, request.stride)
        damping = state.damping * jnp.where(is_start, 1, factor)

        is_held = (best.vector <= request.low) & (best.gradient > 0)
        is_held |= (best.vector >= request.high) & (best.gradient < 0)
        scales = _scales(request.vector)
        terms = (best.vector / scales) ** 2 * _diagonal(best.products)
        wariness = jnp.where((terms > 0) & (request.is_wary > 0), _WARINESS * best.cost / terms, 0)
        root = _inverse_root(best.products, ~is_held, damping * (1 + wariness))
        whitened = jnp.sum(root * best.gradient[:, None], axis=0)
        step = -jnp.sum(root * whitened[None], axis=1) * scales
        gain = jnp.sum(whitened**2)

        is_slight = gain <= _SLIGHT_GAIN * best.share + (2 * self.eps) ** 2 * terms.sum()
        # Under heavy damping any step is short, so a small gain is tried again with less.
        has_arrived = is_slight & ((damping <= _LIGHT_DAMPING) | ~is_better)
        has_ended = (
            state.has_ended | has_arrived | ~jnp.isfinite(gain) | (damping > _HOPELESS_DAMPING)
        )
        damping = jnp.maximum(jnp.where(is_slight, damping * _RELAXATION, damping), _NO_DAMPING)

        def within_reach(bound: Array) -> Array:
            gap = jnp.where(jnp.isfinite(bound), best.vector - bound, 0)
            return bound + (1 - request.reach) * gap

        low, high = within_reach(request.low), within_reach(request.high)
        next_vector = jnp.clip(best.vector + step, low, high)
        return _State(best, damping, has_ended, jnp.where(has_ended, best.vector, next_vector))


def _scales(vector: jax.Array) -> jax.Array:
    return jnp.where(vector != 0, abs(vector), 1)


def _diagonal(matrix: jax.Array) -> jax.Array:
    """As a slice, which compiles faster than the gather of `jnp.diagonal`."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def _inverse_root(products: jax.Array, is_free: jax.Array, damping: jax.Array) -> jax.Array:
    """`root @ root.T` is the inverse of the damped `products` of the free entries.

    This is Cholesky's elimination, written out. For a batch of tiny matrices, LAPACK would spend
    its time on being called. An entry that is not free, or has no slope, gets a row of zeros.
    """
    size = len(products)
    diagonal = _diagonal(products)
    units = jnp.where(is_free & (diagonal != 0), 1 / jnp.sqrt(diagonal), 0)
    is_diagonal = np.eye(size, dtype=bool)
    scaled = jnp.where(is_diagonal, 1 + damping[None], products * units[:, None] * units[None])
    rows = jnp.arange(size)[:, None]

    def eliminate(pivot: jax.Array, table: jax.Array) -> jax.Array:
        row = jax.lax.dynamic_index_in_dim(table, pivot, keepdims=False)
        row /= jnp.sqrt(jax.lax.dynamic_index_in_dim(row, pivot, keepdims=False))
        below = jnp.where(rows > pivot, table - row[:size, None] * row[None], table)
        return jnp.where(rows == pivot, row[None], below)

    table = jnp.concatenate([scaled, is_diagonal], axis=1, dtype=scaled.dtype)
    table = jax.lax.fori_loop(0, size, eliminate, table)
    root: jax.Array = table[:, size:].T * units[:, None]
    return root
