"""Optimizers that remember parameters, on a tangent space.

There an optimizer sees zero at every step, since the origin moves with the point. So a position
that it has stored must move back by each step.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._ad.liveness import reached
from .._declare.leaf_kinds import shape_of
from .._declare.types import AnyLeaf, Buffer, PyTree
from .._free.free_tree import FreeTree
from . import optax_facts
from .optax_facts import OptState


def recentred(
    init: Callable[[PyTree], OptState],
    tree: FreeTree,
    params: PyTree,
    steps: PyTree,
    state: OptState,
) -> OptState:
    """The state after an update, with each position that it remembers moved back by the step.

    `params` and `steps` are free trees: what the update was given, and what it gave.
    """
    in_spaces = tree.parts.plan.in_spaces
    # The numbers of the buffers whose origin moves.
    moving = [number for number, position in enumerate(tree.parts.chosen) if position in in_spaces]
    if not moving:
        return state
    tied = optax_facts.tied_to_past_parameters(state)
    if tied:
        raise _refusal(tree, moving[0], type(tied[0]).__name__)

    pairs, treedef = jax.tree_util.tree_flatten_with_path(state)
    leaves = [leaf for _, leaf in pairs]
    owners = optax_facts.owners([path for path, _ in pairs], tree.key_paths())
    origins = tree.buffers(params)
    buffer_steps = tree.buffers(steps)

    def leaves_of_init(buffers: list[Buffer]) -> list[AnyLeaf]:
        return jax.tree.leaves(init(tree.holding(buffers)))

    # A position is a leaf that `init` computes from the parameters, or a copy of them.
    computed_by_init = reached(leaves_of_init, origins, moving)
    moving_origins = [origins[number] for number in moving]
    copies = jax.tree.leaves([optax_facts.stored_parameters(state), moving_origins])
    ids_of_copies = {id(leaf) for leaf in copies}

    for index, (path, leaf) in enumerate(pairs):
        is_a_position = index in computed_by_init or id(leaf) in ids_of_copies
        if not is_a_position:
            continue
        owner = owners.get(path)
        if owner is not None and shape_of(leaf) == shape_of(buffer_steps[owner]):
            if owner in moving:
                leaves[index] = leaf - buffer_steps[owner].astype(leaf.dtype)
        elif jnp.ndim(leaf) > 0:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            raise _refusal(tree, moving[0], name)
    return jax.tree.unflatten(treedef, leaves)


def _refusal(tree: FreeTree, number: int, state_name: str) -> TypeError:
    return TypeError(
        f"{tree.parts.place(tree.parts.chosen[number])} has a tangent space, whose origin moves at "
        f"each step, but the optimizer remembers parameters in {state_name}, where they cannot "
        "follow. Run it unwrapped on the free tree of jax_diffspec.partition, whose origin stays."
    )
