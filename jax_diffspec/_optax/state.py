"""The state of a wrapped optimizer. Its form is a stored format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import jax

from .._declare.leaf_kinds import shape_of
from .._declare.types import Buffer, PyTree
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .nnx_optimizer import without_empty_variables
from .optax_facts import OptState, by_name


class ConstrainedState(NamedTuple):
    """The state of a wrapped optimizer that keeps some buffer in a set. Checkpoints name it."""

    inner: OptState
    # A free tree, with `None` for each buffer that is in no set. The coordinates are stored because
    # near a bound a small step changes them, but is lost when the buffer's value is rounded.
    free_coordinates: PyTree


def coordinates_to_store(coordinates: Coordinates, free: Sequence[Buffer]) -> PyTree:
    """`ConstrainedState.free_coordinates`, from the free coordinates of all the buffers."""
    values: list[Buffer | None] = [None] * len(free)
    for number in coordinates.sets:
        values[number] = free[number]
    return without_empty_variables(FreeTree(coordinates.parts).holding(values))


def entries_of(coordinates: Coordinates) -> tuple[tuple[str, str], ...]:
    """For each `only`, the buffer's path and a checksum of the entries."""
    paths = coordinates.parts.paths
    entries = []
    for number, only in coordinates.constrained.items():
        if only.picks_entries:
            checksum = only.checksum(shape_of(coordinates.buffer(number)))
            entries.append((paths[number], checksum))
    return tuple(entries)


def groups_of(coordinates: Coordinates) -> tuple[tuple[str, ...], ...]:
    """For each `shared`, the paths of its buffers."""
    leaves = coordinates.parts.plan.leaves
    groups: dict[int, list[str]] = {}
    for position, first in coordinates.ties.copies:
        group = groups.setdefault(first, [leaves[first].path])
        group.append(leaves[position].path)
    return tuple(map(tuple, groups.values()))


def in_the_form_of(form: OptState, state: OptState) -> OptState:
    """The leaves of `state` in the containers of `form`, if both name their leaves alike."""
    if list(by_name(form)) != list(by_name(state)):
        return state
    return jax.tree.unflatten(jax.tree.structure(form), jax.tree.leaves(state))


def refuse_a_foreign_state(form: OptState, state: OptState) -> None:
    """Refuses a state whose leaves have other names than those of `form`, which `init` made."""
    misfits = by_name(form).keys() ^ by_name(state).keys()
    if misfits:
        raise ValueError(
            f"the state was made for other parameters or another optimizer: it differs at "
            f"{'.'.join(min(misfits))!r}. Refit it with jax_diffspec.transfer_state(optimizer, "
            "state, old_params, params)."
        )
