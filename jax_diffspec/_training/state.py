"""The state of a wrapped optimizer. Its form is a stored format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from .._core.kinds import shape_of
from .._core.subclasses import Tagging
from .._interop import nnx
from .._interop.optax import by_name
from .coordinates import Coordinates
from .free_tree import FreeTree


class ConstrainedState(NamedTuple):
    """The state of a wrapped optimizer that keeps some buffer in a set. Checkpoints name it."""

    inner: Any
    # A free tree, with `None` for the other buffers. Near a bound, the value cannot hold a step.
    free_coordinates: Any


def kept(coordinates: Coordinates, free: Sequence[Any]) -> Any:
    """What the state holds of these coordinates."""
    values = [x if n in coordinates.sets else None for n, x in enumerate(free)]
    return nnx.without_empty_variables(FreeTree(coordinates.parts).holding(values))


class Stamp(NamedTuple):
    """What a state was made for, beyond what its arrays show. It is kept in the state's type.

    Attributes:
        entries: for each `only`, the buffer's path and a checksum of the entries.
        held: for the `State` of an `nnx.Optimizer`, the paths of the floats that do not train. Its
            `update` strips the Variables, whose classes and marks told `init` of those.
    """

    entries: tuple[tuple[str, str], ...] = ()
    held: tuple[str, ...] = ()


STAMPS = Tagging("for")
_HELD = "held"  # in the place of a checksum


def entries_of(coordinates: Coordinates) -> tuple[tuple[str, str], ...]:
    paths = coordinates.parts.paths
    return tuple(
        (paths[n], only.checksum(shape_of(coordinates.buffer(n))))
        for n, only in coordinates.constrained.items()
        if only.index
    )


def stamped(state: Any, stamp: Stamp) -> Any:
    """The state, with the stamp in its type. Key paths and leaves stay."""
    if not isinstance(state, tuple | dict):
        return state
    pairs = (*stamp.entries, *((path, _HELD) for path in stamp.held))
    return STAMPS.tagged(state, tuple(f"{path}@{checksum}" for path, checksum in pairs))


def unstamped(state: Any) -> tuple[Any, Stamp]:
    entries, held = [], []
    for name in STAMPS.names_of(type(state)):
        path, _, checksum = name.rpartition("@")
        if checksum == _HELD:
            held.append(path)
        else:
            entries.append((path, checksum))
    return STAMPS.plain(state), Stamp(tuple(entries), tuple(held))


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
