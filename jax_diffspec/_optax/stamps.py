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


@dataclasses.dataclass(frozen=True, eq=False)
class Stamp:
    """Each field goes by the paths of buffers.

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
        return not (self.is_known and other.is_known) or vars(self) == vars(other)

    def __hash__(self) -> int:
        return 0


UNKNOWN = Stamp(is_known=False)


class _StampedType(type):
    """A treedef pickles the class itself, and only its metaclass can say how."""


def stamped(state: Any, stamp: Stamp | None) -> Any:
    """A state that is no tuple or dict, which optax does not make, goes without."""
    if stamp is None or not isinstance(state, tuple | dict):
        return state
    cls = stamped_class(type(state))
    flax_serialization.register_like(cls, type(state), _plain, _like)
    copy = tuple.__new__(cls, state) if isinstance(state, tuple) else cls(state)
    vars(copy)["_stamp"] = stamp
    return copy


def unstamped(state: Any) -> tuple[Any, Stamp | None]:
    if not isinstance(type(state), _StampedType):
        return state, None
    return _plain(state), state._stamp


@functools.cache
def stamped_class(base: type) -> Any:
    namespace = {
        "_stamp": UNKNOWN,  # for a copy that the base's own methods make
        "__module__": base.__module__,
        "__reduce_ex__": lambda state, _: (stamped, unstamped(state)),
    }
    cls = _StampedType(base.__name__, (base,), namespace)
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, _unflatten)
    return cls


copyreg.pickle(_StampedType, lambda cls: (stamped_class, (cls.__base__,)))


def _plain(state: Any) -> Any:
    return recast(state, type(state).__mro__[1])


def _like(plain: Any, state: Any) -> Any:
    return stamped(plain, state._stamp)


def _flatten_with_keys(state: Any) -> tuple[list[tuple[Any, Any]], tuple[Any, Stamp]]:
    plain = _plain(state)
    pairs, treedef = jax.tree.flatten_with_path(plain, lambda node: node is not plain)
    return [(path[0], child) for path, child in pairs], (treedef, state._stamp)


def _unflatten(static: tuple[Any, Stamp], children: Iterable[Any]) -> Any:
    treedef, stamp = static
    return stamped(treedef.unflatten(children), stamp)
