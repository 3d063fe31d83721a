"""What an optimizer's state was made for, beyond what its arrays show.

The outermost node of the state becomes an instance of a subclass that flattens as it does, but puts
the stamp into the treedef. So key paths and leaves, which checkpoints hold, stay as they are.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import jax

from .._constraints.only import Only
from .._declare import exporting, static_json
from .._declare.attributes import recast
from .._declare.libraries import flax_serialization
from .._declare.subclasses import picklable_metaclass
from .._declare.types import PyTree, PyTreeDef
from .optax_facts import OptState

Texts: TypeAlias = tuple[tuple[str, str | None], ...]
"""Pairs of a buffer's path and a short text, which is `None` if it is not known."""


@dataclasses.dataclass(frozen=True, eq=False)
class Stamp:
    """What `init` records for `update` and `transfer_state`. It names buffers by their paths.

    What a stamp does not know equals anything, so equality is not transitive, and cannot be made
    so. `optax.tree_map_params` needs the stamp that `init` makes without parameters to equal every
    other, and `cond` and `scan` need a stored state to match a new one. But two known stamps must
    differ, or `jit` would give one state the stamp of another.

    Attributes:
        entries: for each `only`, a checksum of the entries that it chooses.
        groups: for each `shared`, its buffers, or `None` if that is not known. The first buffer of
            a group has the state.
        held: for the `State` of an `nnx.Optimizer`, the floats that do not train. Its `update`
            strips the Variables, whose classes and marks told `init` of those. For any other tree
            it is `None`, which here is a known value.
        is_known: false if nothing was recorded, as in the form of a state that
            `optax.tree_map_params` asks for, with no parameters.
        sets: for each buffer in a set, a digest of that set; or `None` if that is not known.
        details: the index of each `only`, and the bounds of each `between`. They may be large, so
            their checksums and digests are compared in their place.
        is_outdated: whether the state is from a release that had other free coordinates.
    """

    entries: tuple[tuple[str, str], ...] = ()
    groups: tuple[tuple[str, ...], ...] | None = ()
    held: tuple[str, ...] | None = None
    is_known: bool = True
    sets: Texts | None = None
    details: Mapping[str, Only] | None = dataclasses.field(default=None, repr=False)
    is_outdated: bool = False

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Stamp):
            return False
        if self is other or not self.is_known or not other.is_known:
            return True
        if self.entries != other.entries or self.held != other.held:
            return False
        return _may_be_equal(self.groups, other.groups) and _may_have_equal_texts(
            self.sets, other.sets
        )

    def __hash__(self) -> int:
        return 0  # An unknown stamp equals every other. JAX does not hash a node's static data.


def encoded(stamp: Stamp) -> static_json.Json:
    """A stamp as `jax.export` stores it. `transfer_state` asks for the details if it needs them."""
    return static_json.encoded({**vars(stamp), "details": None})


def decoded(data: static_json.Json) -> Stamp:
    return Stamp(**static_json.decoded(data))


def _may_be_equal(first: object, second: object) -> bool:
    return first is None or second is None or first == second


def _may_have_equal_texts(first: Texts | None, second: Texts | None) -> bool:
    """Compares the texts by position, and not their paths."""
    if first is None or second is None or first == second:
        return True
    if len(first) != len(second):
        return False
    pairs = zip(first, second, strict=True)
    return all(_may_be_equal(text, other_text) for (_, text), (_, other_text) in pairs)


UNKNOWN = Stamp(is_known=False)


class AlwaysStamped:
    """The base of a class of ours whose instances keep a stamp, and so need no subclass."""

    _stamp = UNKNOWN


_StampedType = picklable_metaclass("_StampedType")


def stamped(state: OptState, stamp: Stamp | None) -> OptState:
    """A copy of the state with this stamp. Optax makes tuples and dicts; others get no stamp."""
    if stamp is None or not isinstance(state, tuple | dict):
        return state
    cls: Any = type(state)
    if not isinstance(state, AlwaysStamped):
        cls = stamped_class(cls)
        flax_serialization.register_like(cls, type(state), _plain, _stamped_like)
    # A named tuple's own constructor would take each field as an argument.
    copy = tuple.__new__(cls, state) if isinstance(state, tuple) else cls(state)
    vars(copy)["_stamp"] = stamp
    return copy


def unstamped(state: OptState) -> tuple[OptState, Stamp | None]:
    """The state in its own class, and its stamp if it had one."""
    if isinstance(state, AlwaysStamped):
        return state, state._stamp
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
        "__jds_reduce__": (stamped_class, (base,)),
    }
    cls = _StampedType(base.__name__, (base,), namespace)
    jax.tree_util.register_pytree_with_keys(cls, _flatten_with_keys, _unflatten)
    _allow_export(cls, base)
    return cls


def _allow_export(cls: type, base: Any) -> None:
    """Stores the stamp and a dict's keys. The class of a tuple tells all else of its one level."""

    def encode(static: tuple[PyTreeDef, Stamp]) -> static_json.Json:
        treedef, stamp = static
        level = treedef.unflatten(range(treedef.num_leaves))
        keys = sorted(level, key=level.__getitem__) if isinstance(level, dict) else None
        return [static_json.encoded(keys), encoded(stamp)]

    def rebuilt(data: static_json.Json, children: Iterable[PyTree]) -> OptState:
        keys, stamp = static_json.decoded(data[0]), decoded(data[1])
        if keys is None:
            return stamped(tuple.__new__(base, children), stamp)
        return stamped(base(zip(keys, children, strict=True)), stamp)

    # JAX quotes the name of a class that it does not know, so the name has the cure.
    name = f"{base.__qualname__} with constraints (to deserialize it, first call optimizer.init)"
    exporting.allow_with(cls, name, encode, lambda data: data, rebuilt)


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
