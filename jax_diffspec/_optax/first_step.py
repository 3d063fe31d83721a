"""Making sure that an optimizer can take on new parameters in the middle of a run.

Their moments start from zero while the step count goes on. Most optimizers bear that. `acprop`
divides by a moment that only its very first step leaves out, and would jump by 1e14.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, is_tracer, kind_of
from .._free.coordinates import Coordinates
from .._tree.read_tangent import read
from . import optax_facts as optax_support

# How many times as long as the second step the first may be. A schedule or a bias correction
# changes far less from one step to the next.
_JUMP = 1e4
_CURE = "Call optimizer.init for the new parameters, and start the state afresh."


def refuse_a_learned_step_size(state: Any, path: str) -> None:
    if name := optax_support.with_a_learned_step_size(state):
        raise ValueError(
            f"the state cannot be transferred to {path!r}: a {name} has learned one step size from "
            f"how far the other parameters have moved, which may be far too large there. {_CURE}"
        )


def checked_by_a_trial(
    optimizer: Any, state: Any, params: Any, coordinates: Coordinates, new_paths: set[str]
) -> Any:
    """The state, if two trial steps show no jump in these buffers; else an error, or traced NaN."""
    parts = coordinates.ties.with_followers(coordinates.parts)
    gradient = parts.derivative([jnp.ones_like(x) for x in parts.buffers], keep_structure=False)
    own = coordinates.parts
    try:
        first, next_state = optimizer.update(gradient, state, params)
        second, _ = optimizer.update(gradient, next_state, params)
        steps = [read(own, optax_support.halves(x)[0], "the step") for x in (first, second)]
    except (TypeError, ValueError):  # it needs extra arguments, or a gradient for each example
        return state

    has_jumped = jnp.asarray(False)
    for path, one, two in zip(own.paths, *steps, strict=True):
        if path not in new_paths:
            continue
        size, next_size = (jnp.max(jnp.abs(x), initial=0).astype(float) for x in (one, two))
        jumps = (next_size > 0) & (size > _JUMP * next_size)
        if not is_tracer(jumps) and jumps:
            raise ValueError(
                f"the state cannot be transferred to {path!r}: with moments of zero in the middle "
                f"of a run, this optimizer's first step there would be {float(size):.0e}. {_CURE}"
            )
        has_jumped |= jumps
    if not is_tracer(has_jumped):
        return state

    def spoilt(leaf: Any) -> Any:
        return jnp.where(has_jumped, jnp.nan, leaf) if kind_of(leaf) is Kind.FLOAT else leaf

    return jax.tree.map(spoilt, state)
