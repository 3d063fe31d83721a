"""The state of a wrapped optimizer. Its form is a stored format."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax

from .._declare import exporting
from .._declare.types import Buffer, PyTree
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .nnx_optimizer import without_empty_variables
from .optax_facts import OptState, by_name
from .stamps import AlwaysStamped, Stamp, decoded, encoded, stamped


class _Parts(NamedTuple):
    inner: OptState
    # A free tree, with `None` for each buffer that is in no set. The coordinates are stored because
    # near a bound a small step changes them, but is lost when the buffer's value is rounded.
    free_coordinates: PyTree


class ConstrainedState(_Parts, AlwaysStamped):
    """The state of a wrapped optimizer that keeps some buffer in a set. Checkpoints name it."""

    def _replace(self, **fields: PyTree) -> OptState:
        return stamped(super()._replace(**fields), self._stamp)


_KEYS = [jax.tree_util.GetAttrKey(name) for name in ConstrainedState._fields]


def _unflatten(stamp: Stamp, children: Iterable[PyTree]) -> ConstrainedState:
    state = tuple.__new__(ConstrainedState, children)
    state._stamp = stamp
    return state


jax.tree_util.register_pytree_with_keys(
    ConstrainedState,
    lambda state: (list(zip(_KEYS, state, strict=True)), state._stamp),
    _unflatten,
    flatten_func=lambda state: (state, state._stamp),
)
exporting.allow_with(ConstrainedState, "jax_diffspec.ConstrainedState", encoded, decoded)


def coordinates_to_store(coordinates: Coordinates, free: Sequence[Buffer]) -> PyTree:
    """`ConstrainedState.free_coordinates`, from the free coordinates of all the buffers."""
    values: list[Buffer | None] = [None] * len(free)
    for number in coordinates.sets:
        values[number] = free[number]
    return without_empty_variables(FreeTree(coordinates.parts).holding(values))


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
