"""Telling whether a call of a marked class makes a copy or a new instance.

`dataclasses.replace` writes `obj.__class__(...)`, just as a user does who wants a new layer. A copy
keeps its marks and a new instance has none, so where it may be either, nothing is decided here.
"""

from __future__ import annotations

import operator
from types import FrameType

import jax

from .._declare.nodes import one_level
from .._declare.types import PyTree

# These call the class of an instance only to copy it, as `dataclasses.replace` and a restore do.
_COPYING_MODULES = ("dataclasses.", "attr.", "flax.serialization.", "orbax.")


def is_known_to_copy(caller: FrameType) -> bool:
    return f"{caller.f_globals.get('__name__')}.".startswith(_COPYING_MODULES)


def receiver_of(caller: FrameType, cls: type) -> PyTree | None:
    """The instance of the marked class whose method is calling, if there is one."""
    receiver = caller.f_locals.get("self")
    return receiver if type(receiver) is cls else None


def replaced_fields(original: PyTree, made: PyTree, fields: list[str]) -> list[str]:
    """Those of these fields in which a node does not hold the very leaves of the original."""
    before, after = _children(original), _children(made)
    replaced = []
    for name in fields:
        # A class's own flatten may not name its children, and then all of them must be the same.
        old = jax.tree.leaves(before.get(name, before))
        new = jax.tree.leaves(after.get(name, after))
        if len(old) != len(new) or not all(map(operator.is_, old, new)):
            replaced.append(name)
    return replaced


def _children(node: PyTree) -> dict[str, PyTree]:
    names, children, _ = one_level(node)
    return dict(zip(names, children, strict=True))
