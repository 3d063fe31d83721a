"""A Levenberg-Marquardt loop with bounds, for a whole chunk of fits, as it is compiled."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _criteria as criteria
from .._losses import Loss
from .._types import Array

# The damping is added to the diagonal of `J.T @ J`, once that is scaled to 1.
FIRST_DAMPING = 1e-3
_NO_DAMPING = 1e-12
_LIGHT_DAMPING = 1e-5
_HOPELESS_DAMPING = 1e8
_RELAXATION = 1e-5  # the factor on a damping under which a step has gained next to nothing
# The most shares that a step from an answer may gain: a two-hundredth of a standard error.
_GAIN_OF_A_PLAIN_MINIMUM = 2.5e-5


class Request(NamedTuple):
    """Where each fit is to start, and how many points it may evaluate, the start among them."""

    vector: Array
    damping: Array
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


class Summary(NamedTuple):
    """All that the loop keeps of a point. Its arrays do not grow with the number of residuals.

    Attributes:
        data_count: how many residuals are, or could become, other than zero.
        products: `J.T @ J`, with the weights of a robust loss.
        gradient: `J.T @ residuals`, likewise.
    """

    vector: Array
    cost: Array
    share: Array
    data_count: Array
    products: Array
    gradient: Array


class Outcome(NamedTuple):
    """Where the loop has left each fit.

    Attributes:
        has_ended: whether more iterations would not help.
        is_stationary: whether a full step within the bounds would gain next to nothing.
        root: `root @ root.T` is the inverse of `J.T @ J`, with a robust loss's weights.
        plain_root: the same with no weights, which is what the errors need.
        residuals: for a robust loss, whose errors need them and `is_datum`; else `None`.
    """

    point: Summary
    damping: Array
    has_ended: Array
    is_stationary: Array
    rounding: Array
    root: Array
    plain_root: Array
    values: Array
    value_slopes: Array
    residuals: Array
    is_datum: Array


class _State(NamedTuple):
    best: Summary
    damping: Array
    has_ended: Array
    next_vector: Array


@dataclasses.dataclass(frozen=True)
class Marquardt:
    """The loop, as the driver of a `Program`. Its private methods are written for one fit."""

    loss: Loss
    low: tuple[float, ...]
    high: tuple[float, ...]
    eps: float

    def __call__(self, model: Callable[..., Evaluation], data: Any, request: Request) -> Outcome:
        def evaluate(vectors: jax.Array) -> Evaluation:
            return model(data, request._replace(vector=vectors))

        def goes_on(counted: tuple[jax.Array, _State]) -> Array:
            count, state = counted
            return (count < request.evaluations[0]) & ~jnp.all(state.has_ended)

        def iterate(counted: tuple[jax.Array, _State]) -> tuple[jax.Array, _State]:
            count, state = counted
            trials = jax.vmap(self._summarize)(state.next_vector, evaluate(state.next_vector))
            return count + 1, jax.vmap(self._advance, (0, 0, None))(state, trials, count == 0)

        # The start is evaluated inside the loop too, so that the model is compiled only once.
        start = request.vector
        zeros = jnp.zeros_like(request.damping)
        # Only the shapes of this summary matter, since that of the start replaces it.
        nothing = Summary(start, zeros, zeros, zeros, start[:, :, None] * start[:, None], start)
        first = _State(nothing, request.damping, jnp.zeros(len(start), bool), start)
        _, last = jax.lax.while_loop(goes_on, iterate, (jnp.int32(0), first))
        return jax.vmap(self._conclude)(last, evaluate(last.best.vector))

    def _summarize(self, vector: jax.Array, evaluation: Evaluation) -> Summary:
        residuals = evaluation.residuals
        data_count = jnp.sum(_is_datum(evaluation), dtype=vector.dtype)
        weights = self.loss.weights(residuals)

        table = jnp.concatenate([evaluation.slopes, residuals[None]])
        products = (table * weights[None]) @ table.T
        return Summary(
            vector,
            cost=self.loss.cost(residuals),
            share=criteria.share_of(weights, residuals, data_count),
            data_count=data_count,
            products=products[:-1, :-1],
            gradient=products[:-1, -1],
        )

    def _advance(self, state: _State, trial: Summary, is_start: jax.Array) -> _State:
        """Takes or rejects a trial, and chooses the next."""
        is_better = is_start | ((trial.cost < state.best.cost) & ~state.has_ended)
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, state.best)
        damping = state.damping * jnp.where(is_start, 1, jnp.where(is_better, 0.1, 10))

        root = _inverse_root(best.products, ~self._is_held(best), damping)
        step, gain = _step_and_gain(root, best.gradient)
        rounding = self._rounding(best)
        is_slight = criteria.gains_little(gain, best.share, rounding, criteria.WORTH_GOING_ON)
        # Under heavy damping any step is short, so a small gain is tried again with less.
        has_arrived = is_slight & ((damping <= _LIGHT_DAMPING) | ~is_better)
        has_ended = has_arrived | ~jnp.isfinite(gain) | (damping > _HOPELESS_DAMPING)
        damping = jnp.maximum(jnp.where(is_slight, damping * _RELAXATION, damping), _NO_DAMPING)

        next_vector = jnp.clip(best.vector + step, *self._bounds(step.dtype))
        return _State(best, damping, state.has_ended | has_ended, next_vector)

    def _conclude(self, state: _State, evaluation: Evaluation) -> Outcome:
        point = state.best
        is_held = self._is_held(point)
        all_free = jnp.ones_like(is_held)
        held_root, root = jax.vmap(_inverse_root, (None, 0, None))(
            point.products, jnp.stack([~is_held, all_free]), 0.0
        )
        step, gain = _step_and_gain(held_root, point.gradient)
        # An entry is rightly held only if its bound still stops it after the others have stepped.
        gradient_after = point.gradient + jnp.sum(point.products * step[None], axis=1)
        stays_held = jnp.all(~is_held | (gradient_after * jnp.sign(point.gradient) >= 0))
        rounding = self._rounding(point)
        gains_little = criteria.gains_little(gain, point.share, rounding, _GAIN_OF_A_PLAIN_MINIMUM)

        outcome = Outcome(
            point,
            state.damping,
            state.has_ended,
            is_stationary=stays_held & gains_little,
            rounding=rounding,
            root=root,
            plain_root=root,
            values=evaluation.values,
            value_slopes=evaluation.value_slopes,
            residuals=None,
            is_datum=None,
        )
        if not self.loss.is_robust:
            return outcome
        return outcome._replace(
            plain_root=_inverse_root(evaluation.slopes @ evaluation.slopes.T, all_free, 0.0),
            residuals=evaluation.residuals,
            is_datum=_is_datum(evaluation),
        )

    def _bounds(self, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low, dtype), np.array(self.high, dtype)

    def _is_held(self, point: Summary) -> Array:
        """For each entry, whether it is at a bound that keeps it from lowering the cost."""
        low, high = self._bounds(point.vector.dtype)
        is_held = (point.vector <= low) & (point.gradient > 0)
        is_held |= (point.vector >= high) & (point.gradient < 0)
        return is_held

    def _rounding(self, point: Summary) -> jax.Array:
        norms = jnp.sqrt(_diagonal(point.products))
        rounding: jax.Array = 2 * self.eps * criteria.size_of_terms(abs(point.vector), norms)
        return rounding


def _is_datum(evaluation: Evaluation) -> Array:
    return (evaluation.residuals != 0) | jnp.any(evaluation.slopes != 0, axis=0)


def _diagonal(matrix: jax.Array) -> jax.Array:
    """As a slice, which compiles faster than the gather of `jnp.diagonal`."""
    return jax.lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def _step_and_gain(root: jax.Array, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The Gauss-Newton step for this `_inverse_root`, and by how much it should lower the cost."""
    whitened = jnp.sum(root * gradient[:, None], axis=0)
    return -jnp.sum(root * whitened[None], axis=1), jnp.sum(whitened**2)


def _inverse_root(products: jax.Array, is_free: jax.Array, damping: jax.Array | float) -> jax.Array:
    """`root @ root.T` is the inverse of the damped `products` of the free entries.

    This is Cholesky's elimination, written out. For a batch of tiny matrices, LAPACK would spend
    its time on being called. An entry that is not free, or has no slope, gets a row of zeros.
    """
    size = len(products)
    diagonal = _diagonal(products)
    units = jnp.where(is_free & (diagonal != 0), 1 / jnp.sqrt(diagonal), 0)
    is_diagonal = np.eye(size, dtype=bool)
    scaled = jnp.where(is_diagonal, 1 + damping, products * units[:, None] * units[None])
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
