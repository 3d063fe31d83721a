"""Frozen marks. A node with frozen buffers is an instance of a subclass that names their fields.

A mark goes on the lowest node that can hold it, which as a rule holds the buffer itself. So it goes
wherever that node goes. As a part of the class, it is a part of the treedef. `marked_classes.py`
makes those subclasses.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping

from .._declare.attributes import recast
from .._declare.subclasses import FROZEN_NAMES, frozen_names
from .._declare.types import Names, PyTree
from .frozen_keys import frozen_key, plain_key, was_frozen

# A mark is the name of a field. This ending follows it if the field is a subtree that is frozen as
# a whole, because nothing in it can hold a mark. Pickles hold the marks in this form.
WHOLE_FIELD = ".**"
# This ending follows it if the field held a Python float of an Equinox module. `jax.jit` makes an
# array of that, which must not start to train when its layer is unfrozen.
WAS_A_FLOAT = ".<float>"
# This ending makes the opposite kind of mark: the field is declared constant, but trains here.
THAWED = ".<trains>"
# A mark with this ending stands beside another. A method has put a new value into that field, by a
# call that may have meant a copy or a new instance. Such a node can be used, but not trained.
DOUBTED = ".<copy or new?>"


def unmarked(node: PyTree) -> PyTree:
    """A shallow copy of a marked node in its plain class; any other node as it is."""
    cls = type(node)
    if FROZEN_NAMES not in vars(cls):
        return node
    return copy_as(node, cls.__bases__[-1])


def fields_named(names: Names) -> list[str]:
    """The fields that these marks freeze."""
    frozen = [name for name in names if not name.endswith((THAWED, DOUBTED))]
    return [name.removesuffix(WHOLE_FIELD).removesuffix(WAS_A_FLOAT) for name in frozen]


def fields_thawed(names: Names) -> list[str]:
    """The constant fields that these marks let train."""
    return [name.removesuffix(THAWED) for name in names if name.endswith(THAWED)]


def fields_doubted(names: Names) -> list[str]:
    """The fields whose marks may not be meant for them."""
    return [name.removesuffix(DOUBTED) for name in names if name.endswith(DOUBTED)]


def copy_as(node: PyTree, cls: type) -> PyTree:
    """A shallow copy as an instance of `cls`, which is its class with other marks or none."""
    if not isinstance(node, dict):
        return recast(node, cls)
    frozen_fields = set(fields_named(frozen_names(cls)))

    def convert_key(key: Hashable) -> Hashable:
        return frozen_key(key) if str(key) in frozen_fields else plain_key(key)

    return recast(node, cls, convert_key)


def with_plain_keys(node: PyTree) -> PyTree:
    """A mapping without the frozen keys that it got from a marked dict; any other node as it is."""
    if not isinstance(node, Mapping) or not any(map(was_frozen, node)):
        return node
    if isinstance(node, dict):
        return recast(node, type(node), plain_key)
    constructor: Callable[..., PyTree] = type(node)
    return constructor({plain_key(key): value for key, value in node.items()})
