"""A compiled Levenberg-Marquardt loop with bounds. It is trusted with the path, not the verdict.

The fits of a group step together, so those that have ended would wait for the slowest. Instead the
loop pauses, and the caller puts the fits that are left into fewer groups. A fit's `State` holds all
that its path depends on, so it does not matter when the pauses come.
"""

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
_FIRST_DAMPING = 1e-3
_NO_DAMPING = 1e-12
_LIGHT_DAMPING = 1e-5
_HOPELESS_DAMPING = 1e8
_RELAXATION = 1e-5  # the factor on a damping under which a step has gained next to nothing
_SLIGHT_GAIN = 1e-6  # in shares of the cost

# These were chosen by counting the fits that everyday models lose from starts ten times off.
_LEAST_SIZE = 0.3  # of an entry, in parts of its start; without it, none could cross zero
_LONGEST_STEP = 0.8  # of an entry, in parts of its size
_FAR_OFF = 1.2  # an entry that is pulled this many times its size has the wrong size or sign
_WARINESS = 1.5  # the factor on such a pull, from which its restraint is made

# These count evaluations.
_MAX_EVALUATIONS = 256
_OPENING = 32
_STRETCH = 16
_LEAST_GAIN_IN_A_STRETCH = 1e-3  # in shares; a fit that gains less is creeping, and ends


class Request(NamedTuple):
    """What the loop is to do for each fit.

    Attributes:
        vector: where it starts.
        unit: what its residuals are divided by, before the loss.
        pauses_at: the loop pauses when at most so many fits of the group have not ended. It is the
            same for all, but travels with each so that a new value compiles nothing.
    """

    vector: Array
    low: Array
    high: Array
    unit: Array
    pauses_at: Array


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


class State(NamedTuple):
    """How far each fit has come.

    Attributes:
        cost_to_beat: the next vector is taken if its cost is lower.
        earlier_cost: the cost when the present stretch of evaluations began.
    """

    best: _Summary
    next_vector: Array
    cost_to_beat: Array
    damping: Array
    evaluations: Array
    earlier_cost: Array
    has_ended: Array

    @classmethod
    def at(cls, vectors: np.ndarray) -> State:
        """The loop evaluates the start itself, so that the model is not compiled once more."""
        count, size = vectors.shape

        def filled(value: float, *shape: int) -> np.ndarray:
            return np.full((count, *shape), value, vectors.dtype)

        best = _Summary(
            vectors.copy(), filled(0), filled(0), filled(0, size, size), filled(0, size)
        )
        return cls(
            best,
            vectors.copy(),
            cost_to_beat=filled(np.inf),
            damping=filled(_FIRST_DAMPING),
            evaluations=np.zeros(count, np.int32),
            earlier_cost=filled(np.inf),
            has_ended=np.zeros(count, bool),
        )


@dataclasses.dataclass(frozen=True)
class Marquardt:
    """The loop, as a task for a group of fits. It takes a request and a state, and gives a state.

    Few models need differences for their slopes, so that is a loop of its own. The loop without
    them ends at a point whose gradient is NaN.
    """

    loss: Loss
    eps: float
    takes_differences: bool

    def __call__(
        self, evaluate: Callable[[jax.Array], Evaluation], argument: tuple[Request, State]
    ) -> State:
        request, first = argument

        def goes_on(state: State) -> Array:
            return jnp.sum(~state.has_ended) > request.pauses_at[0]

        def iterate(state: State) -> State:
            vectors = state.next_vector
            residuals, slopes, _, _ = evaluate(vectors)
            if self.takes_differences:
                rough = self._differences(evaluate, request, vectors, residuals)
                slopes = jnp.where(jnp.isfinite(slopes), slopes, rough)
            trials = jax.vmap(self._summarize)(request, vectors, residuals, slopes)
            return jax.vmap(self._advance)(request, state, trials)

        return jax.lax.while_loop(goes_on, iterate, first)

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

    def _advance(self, request: Request, state: State, trial: _Summary) -> State:
        """Takes or rejects a trial, and chooses the next."""
        is_start = state.evaluations == 0
        evaluations = state.evaluations + ~state.has_ended
        is_usable = jnp.isfinite(trial.gradient).all()
        if not self.takes_differences:  # such a point ends this loop, and the other goes on from it
            is_usable |= jnp.isnan(trial.gradient).any()
        is_lower = (trial.cost < state.cost_to_beat) & is_usable
        is_better = is_start | (is_lower & ~state.has_ended)
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), trial, state.best)

        # A long row of steps that needed no damping shows that the limits are not needed either.
        pulls = _Pulls.at(best, request, is_wary=state.damping > _NO_DAMPING)
        # A fit that outlasts the opening is in a curved valley, as for two rates that are alike,
        # where the damping must be set finely. A step under much restraint says nothing of it.
        stride = jnp.where(evaluations <= _OPENING, 10, 2).astype(trial.cost.dtype)
        relaxed = state.damping / jnp.where(is_start | (pulls.restraint.max() > 1 / 2), 1, stride)
        damping = jnp.where(is_better, relaxed, state.damping * stride)
        step, gain = _damped_step(best, pulls, damping)
        step, least_gain = _lone_step_instead(step, best, pulls, is_start)

        # This is far below rounding, so that a time that runs off on exact data shows no error bar.
        scales = _scales(request.vector)
        terms = jnp.sum((best.vector / scales) ** 2 * _diagonal(best.products))
        is_slight = gain <= _SLIGHT_GAIN * best.share + (self.eps / 1000) ** 2 * terms
        # Under heavy damping any step is short, so a small gain is tried again with less.
        has_arrived = is_slight & ((damping <= _LIGHT_DAMPING) | ~is_better)
        has_arrived &= pulls.restraint.max() <= _LIGHT_DAMPING
        ends_a_stretch = evaluations % _STRETCH == 0
        creeps = state.earlier_cost - best.cost < _LEAST_GAIN_IN_A_STRETCH * best.share
        gives_up = (ends_a_stretch & creeps) | (evaluations >= _MAX_EVALUATIONS)
        gives_up |= ~jnp.isfinite(gain) | (damping > _HOPELESS_DAMPING)
        has_ended = state.has_ended | has_arrived | gives_up

        next_vector = jnp.clip(best.vector + step * scales, request.low, request.high)
        return State(
            best,
            next_vector=jnp.where(has_ended, best.vector, next_vector),
            cost_to_beat=best.cost - least_gain,
            damping=jnp.maximum(jnp.where(is_slight, damping * _RELAXATION, damping), _NO_DAMPING),
            evaluations=evaluations,
            earlier_cost=jnp.where(ends_a_stretch, best.cost, state.earlier_cost),
            has_ended=has_ended,
        )


class _Pulls(NamedTuple):
    """How the cost pulls at each entry by itself. Steps and sizes are in `_scales`.

    One long step, as to a height or a width of zero, can take away the slopes of the other entries,
    and so lose a strong signal. So an entry is damped the more, the further it is pulled beside its
    own size.

    Attributes:
        is_free: whether no bound holds it.
        lone_steps: the step that it would take if it moved alone.
        has_room: whether that step ends inside the bounds.
        sizes: they are infinite where steps have no limit. An entry that starts at 0 shows no size.
        restraint: its own damping. It fades as the square of the step, so as not to slow the end.
    """

    is_free: Array
    lone_steps: Array
    has_room: Array
    sizes: Array
    restraint: Array

    @classmethod
    def at(cls, best: _Summary, request: Request, is_wary: Array) -> _Pulls:
        is_held = (best.vector <= request.low) & (best.gradient > 0)
        is_held |= (best.vector >= request.high) & (best.gradient < 0)
        diagonal = _diagonal(best.products)
        lone_steps = jnp.where(is_held | (diagonal == 0), 0, -best.gradient / diagonal)
        scales = _scales(request.vector)
        ends = best.vector + lone_steps * scales
        sizes = jnp.maximum(abs(best.vector) / scales, _LEAST_SIZE)
        sizes = jnp.where(is_wary & (request.vector != 0), sizes, np.inf)
        strain = _WARINESS * abs(lone_steps) / sizes
        has_room = (request.low < ends) & (ends < request.high)
        return cls(~is_held, lone_steps, has_room, sizes, strain * (strain / (1 + strain)))


def _damped_step(best: _Summary, pulls: _Pulls, damping: jax.Array) -> tuple[Array, Array]:
    """The step of all the entries, and what it should gain."""
    root = _inverse_root(best.products, pulls.is_free, damping + pulls.restraint)
    whitened = jnp.sum(root * best.gradient[:, None], axis=0)
    step = -jnp.sum(root * whitened[None], axis=1)
    longest = _LONGEST_STEP * pulls.sizes
    return jnp.clip(step, -longest, longest), jnp.sum(whitened**2)


def _lone_step_instead(
    step: jax.Array, best: _Summary, pulls: _Pulls, is_start: Array
) -> tuple[Array, Array]:
    """The step to take, and the least gain for which it counts.

    A height that starts far too small, or with the wrong sign, would drag the others along. So it
    first moves alone, with no limit. That counts only if it gains as much as a linear entry would.
    """
    gains = -pulls.lone_steps * best.gradient
    leads = is_start & (gains == gains.max()) & pulls.has_room
    leads &= abs(pulls.lone_steps) > _FAR_OFF * pulls.sizes
    step = jnp.where(leads.any(), jnp.where(leads, pulls.lone_steps, 0), step)
    return step, jnp.where(leads.any(), 0.999 * gains.max(), 0)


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
