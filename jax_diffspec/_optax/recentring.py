"""Optimizers that remember parameters, on a tangent space.

There an optimizer sees zero at every step, since the origin moves with the point. So a position
that it has stored must move back by each step.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .._ad.liveness import reached
from .._declare.leaf_kinds import shape_of
from .._free.free_tree import FreeTree
from . import optax_facts


def recentred(init: Any, tree: FreeTree, params: Any, steps: Any, state: Any) -> Any:
    """The state after an update, which gave `steps` for the free tree `params`."""
    moving = [n for n, i in enumerate(tree.parts.chosen) if i in tree.parts.plan.in_spaces]
    if not moving:
        return state
    if tied := optax_facts.tied_to_past_parameters(state):
        raise _refusal(tree, moving[0], type(tied[0]).__name__)

    pairs, treedef = jax.tree_util.tree_flatten_with_path(state)
    leaves = [leaf for _, leaf in pairs]
    owner = optax_facts.owners([path for path, _ in pairs], tree.key_paths())
    origin, step = tree.buffers(params), tree.buffers(steps)
    # A position is a leaf that `init` computes from the parameters, or a copy of them.
    from_init = reached(lambda x: jax.tree.leaves(init(tree.holding(x))), origin, moving)
    stored = [optax_facts.stored_parameters(state), [origin[n] for n in moving]]
    copies = {id(leaf) for leaf in jax.tree.leaves(stored)}
    for number, (path, leaf) in enumerate(pairs):
        if number not in from_init and id(leaf) not in copies:
            continue
        n = owner.get(path)
        if n is not None and shape_of(leaf) == shape_of(step[n]):
            leaves[number] = leaf - step[n].astype(leaf.dtype) if n in moving else leaf
        elif jnp.ndim(leaf) > 0:
            raise _refusal(tree, moving[0], jax.tree_util.keystr(path, simple=True, separator="."))
    return jax.tree.unflatten(treedef, leaves)


def _refusal(tree: FreeTree, number: int, state_name: str) -> TypeError:
    return TypeError(
        f"{tree.parts.place(tree.parts.chosen[number])} has a tangent space, whose origin moves at "
        f"each step, but the optimizer remembers parameters in {state_name}, where they cannot "
        "follow. Run it unwrapped on the free tree of jax_diffspec.partition, whose origin stays."
    )
