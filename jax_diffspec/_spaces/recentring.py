"""Optimizers that remember parameters, on a tangent space.

There an optimizer is shown zero at every step, since the origin moves with the point. So a position
that it has stored must move back by each step.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .._classes import errors
from .._integrations.optax_states import owners
from .._trees.free_tree import BareTree
from .._trees.leaves import shape_of
from .._trees.liveness import reached

# These states depend on past parameters in a way that no shift can mend.
_UNSHIFTABLE = ("LookaheadState", "MomoState", "MomoAdamState")


def recentred(init: Any, bare: BareTree, params: Any, steps: Any, state: Any) -> Any:
    """The state after an update, which gave `steps` for the bare `params`."""
    moving = [n for n, i in enumerate(bare.parts.chosen) if i in bare.parts.plan.in_stand_ins]
    if not moving:
        return state
    found = [type(x).__name__ for x in _nodes(state, _UNSHIFTABLE)]
    if found:
        _warn(bare, moving[0], found[0])
        return state

    pairs, treedef = jax.tree_util.tree_flatten_with_path(state)
    leaves, owner = [leaf for _, leaf in pairs], owners([path for path, _ in pairs], bare)
    shown, step = bare.buffers(params), bare.buffers(steps)
    from_init = reached(lambda x: jax.tree.leaves(init(bare.holding(x))), shown, moving)
    # L-BFGS starts with zeros, and only `update` stores the parameters.
    stored = [x.params for x in _nodes(state, ("ScaleByLBFGSState",))]
    copies = {id(leaf) for leaf in jax.tree.leaves([stored, [shown[n] for n in moving]])}
    for number, (path, leaf) in enumerate(pairs):
        if number not in from_init and id(leaf) not in copies:
            continue
        n = owner.get(path)
        if n is not None and shape_of(leaf) == shape_of(step[n]):
            leaves[number] = leaf - step[n].astype(leaf.dtype) if n in moving else leaf
        elif jnp.ndim(leaf) > 0:
            _warn(bare, moving[0], jax.tree_util.keystr(path, simple=True, separator="."))
    return jax.tree.unflatten(treedef, leaves)


def _nodes(state: Any, types: tuple[str, ...]) -> list[Any]:
    def is_wanted(node: Any) -> bool:
        return type(node).__name__ in types

    return list(filter(is_wanted, jax.tree.leaves(state, is_wanted)))


def _warn(bare: BareTree, number: int, state_name: str) -> None:
    errors.warn(
        f"{bare.parts.place(bare.parts.chosen[number])} has a tangent space, whose origin moves at "
        f"each step, but the optimizer remembers parameters in {state_name}, where they cannot "
        "follow. Run it unwrapped on the free tree of jax_diffspec.partition, whose origin stays."
    )
