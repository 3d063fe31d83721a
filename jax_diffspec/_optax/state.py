"""The state of a wrapped optimizer. Its form is a stored format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._declare.leaf_kinds import shape_of
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .nnx_optimizer import without_empty_variables
from .optax_facts import by_name


class ConstrainedState(NamedTuple):
    """The state of a wrapped optimizer that keeps some buffer in a set. Checkpoints name it."""

    inner: Any
    # A free tree, with `None` for the other buffers. Near a bound, the value cannot hold a step.
    free_coordinates: Any


def kept(coordinates: Coordinates, free: Sequence[Any]) -> Any:
    """What the state holds of these coordinates."""
    values = [x if n in coordinates.sets else None for n, x in enumerate(free)]
    return without_empty_variables(FreeTree(coordinates.parts).holding(values))


def entries_of(coordinates: Coordinates) -> tuple[tuple[str, str], ...]:
    """For each `only`, the buffer's path and a checksum of the entries."""
    paths = coordinates.parts.paths
    return tuple(
        (paths[n], only.checksum(shape_of(coordinates.buffer(n))))
        for n, only in coordinates.constrained.items()
        if only.index
    )


def groups_of(coordinates: Coordinates) -> tuple[tuple[str, ...], ...]:
    """For each `shared`, the paths of its buffers."""
    leaves = coordinates.parts.plan.leaves
    groups: dict[int, list[str]] = {}
    for position, first in coordinates.ties.copies:
        groups.setdefault(first, [leaves[first].path]).append(leaves[position].path)
    return tuple(map(tuple, groups.values()))


def in_the_form_of(form: Any, state: Any) -> Any:
    """The leaves of a state in other containers, if those have the same names."""
    if list(by_name(form)) != list(by_name(state)):
        return state
    return jax.tree.unflatten(jax.tree.structure(form), jax.tree.leaves(state))


def refuse_a_foreign_state(form: Any, state: Any) -> None:
    if misfits := by_name(form).keys() ^ by_name(state).keys():
        raise ValueError(
            f"the state was made for other parameters or another optimizer: it differs at "
            f"{'.'.join(min(misfits))!r}. Refit it with jax_diffspec.transfer_state(optimizer, "
            "state, old_params, params)."
        )
