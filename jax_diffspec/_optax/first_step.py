"""Making sure that an optimizer can take on new parameters in the middle of a run.

Their moments start from zero while the step count goes on. Most optimizers bear that. `acprop`
divides by a moment that only its very first step leaves out, and would jump by 1e14.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, is_tracer, kind_of
from .._declare.types import AnyLeaf, Buffer, PyTree
from .._free.coordinates import Coordinates
from .._tree.read_tangent import read
from . import optax_facts
from .optax_facts import OptState

if TYPE_CHECKING:
    import optax

# How many times as long as the second step the first may be. A schedule or a bias correction
# changes far less from one step to the next.
_JUMP = 1e4
_CURE = "Call optimizer.init for the new parameters, and start the state afresh."


def refuse_a_learned_step_size(state: OptState, path: str) -> None:
    """Refuses to add the buffer at `path` to an optimizer that learns one step size for all."""
    name = optax_facts.with_a_learned_step_size(state)
    if name:
        raise ValueError(
            f"the state cannot be transferred to {path!r}: a {name} has learned one step size from "
            f"how far the other parameters have moved, which may be far too large there. {_CURE}"
        )


def checked_by_a_trial(
    optimizer: optax.GradientTransformation,
    state: OptState,
    params: PyTree,
    coordinates: Coordinates,
    new_paths: set[str],
) -> OptState:
    """The state, if two trial steps show no jump in the buffers at `new_paths`.

    A jump is an error. Under `jit`, where none can be raised, it fills the state with NaN.

    An optimizer is any pair of functions, so no rule can tell which ones jump. Hence the trial,
    with a made-up gradient of ones. Its steps are thrown away.
    """
    parts = coordinates.parts
    with_followers = coordinates.ties.with_followers(parts)
    ones = [jnp.ones_like(buffer) for buffer in with_followers.buffers]
    gradient = with_followers.derivative(ones, keep_structure=False)
    try:
        first_updates, next_state = optimizer.update(gradient, state, params)
        second_updates, _ = optimizer.update(gradient, next_state, params)
        first_steps = read(parts, optax_facts.halves(first_updates)[0], "the step")
        second_steps = read(parts, optax_facts.halves(second_updates)[0], "the step")
    except (TypeError, ValueError):
        # No trial is possible: the optimizer needs extra arguments, or a gradient for each example.
        return state

    has_jumped = jnp.asarray(False)
    for path, first_step, second_step in zip(parts.paths, first_steps, second_steps, strict=True):
        if path not in new_paths:
            continue
        size = _largest_entry(first_step)
        next_size = _largest_entry(second_step)
        jumps = (next_size > 0) & (size > _JUMP * next_size)
        if not is_tracer(jumps) and jumps:
            raise ValueError(
                f"the state cannot be transferred to {path!r}: with moments of zero in the middle "
                f"of a run, this optimizer's first step there would be {float(size):.0e}. {_CURE}"
            )
        has_jumped |= jumps
    if not is_tracer(has_jumped):
        return state

    def nan_after_a_jump(leaf: AnyLeaf) -> AnyLeaf:
        if kind_of(leaf) is not Kind.FLOAT:
            return leaf
        return jnp.where(has_jumped, jnp.nan, leaf)

    return jax.tree.map(nan_after_a_jump, state)


def _largest_entry(step: Buffer) -> jax.Array:
    return jnp.max(jnp.abs(step), initial=0).astype(float)
