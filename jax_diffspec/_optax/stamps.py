"""What an optimizer's state was made for, beyond what its arrays show.

The outermost node of the state becomes an instance of a subclass that flattens as it does, but puts
the stamp into the treedef. So key paths and leaves, which checkpoints hold, stay as they are.
"""

from __future__ import annotations

import copyreg
import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax

from .._declare.attributes import recast
from .._declare.libraries import flax_serialization
from .._declare.types import PyTree, PyTreeDef
from .optax_facts import OptState


@dataclasses.dataclass(frozen=True, eq=False)
class Stamp:
    """What `init` records for `update` and `transfer_state`. It names buffers by their paths.

    Attributes:
        entries: for each `only`, a checksum of the entries that it chooses.
        groups: for each `shared`, its buffers. The first one has the state.
        held: for the `State` of an `nnx.Optimizer`, the floats that do not train. Its `update`
            strips the Variables, whose classes and marks told `init` of those.
        is_known: false in the form of a state that `optax.tree_map_params` asks for, with no
            parameters. Such a stamp equals any other.
    """

    entries: tuple[tuple[str, str], ...] = ()
    groups: tuple[tuple[str, ...], ...] = ()
    held: tuple[str, ...] | None = None
    is_known: bool = True

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stamp):
            return False
        if not self.is_known or not other.is_known:
            return True
        return vars(self) == vars(other)

    def __hash__(self) -> int:
        return 0  # an unknown stamp equals every other, so all must hash alike


UNKNOWN = Stamp(is_known=False)


class _StampedType(type):
    """The metaclass of stamped states. A treedef pickles their class, and only this can say how."""


def stamped(state: OptState, stamp: Stamp | None) -> OptState:
    """A copy of the state with this stamp. Optax makes tuples and dicts; others get no stamp."""
    if stamp is None or not isinstance(state, tuple | dict):
        return state
    cls = stamped_class(type(state))
    flax_serialization.register_like(cls, type(state), _plain, _stamped_like)
    # A named tuple's own constructor would take each field as an argument.
    copy = tuple.__new__(cls, state) if isinstance(state, tuple) else cls(state)
    vars(copy)["_stamp"] = stamp
    return copy


def unstamped(state: OptState) -> tuple[OptState, Stamp | None]:
    """The state in its own class, and its stamp if it had one."""
    if not isinstance(type(state), _StampedType):
        return state, None
    return _plain(state), state._stamp


@functools.cache
def stamped_class(base: type) -> Any:
    """The subclass of a state's class whose instances carry a stamp."""
    namespace = {
        "_stamp": UNKNOWN,  # for a copy that the base's own methods make
        "__module__": base.__module__,
        "__reduce_ex__": lambda state, _: (stamped, unstamped(state)),
    }
    cls = _StampedType(base.__name__, (base,), namespace)
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, _unflatten)
    return cls


copyreg.pickle(_StampedType, lambda cls: (stamped_class, (cls.__base__,)))


def _plain(state: OptState) -> OptState:
    base = type(state).__mro__[1]
    return recast(state, base)


def _stamped_like(plain: OptState, state: OptState) -> OptState:
    return stamped(plain, state._stamp)


def _flatten_with_keys(state: OptState) -> tuple[list[tuple[Any, PyTree]], tuple[PyTreeDef, Stamp]]:
    """Flattens one level, as the base class would, and adds the stamp to the static data."""
    plain = _plain(state)
    pairs, treedef = jax.tree.flatten_with_path(plain, lambda node: node is not plain)
    children = [(path[0], child) for path, child in pairs]
    return children, (treedef, state._stamp)


def _unflatten(static: tuple[PyTreeDef, Stamp], children: Iterable[PyTree]) -> OptState:
    treedef, stamp = static
    return stamped(treedef.unflatten(children), stamp)
