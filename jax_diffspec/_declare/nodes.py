"""Opening one node of a tree, without descending further."""

from __future__ import annotations

from typing import Any

import jax

from .leaf_kinds import ArrayStandIn
from .no_tangent import NoTangentType
from .types import Names, PyTree, PyTreeDef

# JAX takes these for nodes. Here they count as leaves, so that a derivative has the same paths as
# the tree that was differentiated.
OUR_LEAVES = NoTangentType, ArrayStandIn


def is_leaf(value: PyTree) -> bool:
    return isinstance(value, OUR_LEAVES) or jax.tree_util.all_leaves((value,))


def one_level(node: PyTree) -> tuple[Names, list[PyTree], PyTreeDef]:
    """The names, children and treedef of a node's top level. It never descends further."""
    # JAX asks `is_leaf` about the node first, and then about each child. Going by that order
    # works even for a node that is its own child.
    answers = iter([False])
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda _: next(answers, True))
    names = [str(_unwrap_key(path[0])) for path, _ in pairs]
    children = [child for _, child in pairs]
    return tuple(names), children, treedef


def keyed_children(node: PyTree) -> list[tuple[Any, PyTree]]:
    """The children of a node, each with its index, attribute name or dict key."""
    pairs = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    return [(_unwrap_key(path[0]), child) for path, child in pairs]


def _unwrap_key(key: object) -> object:
    """The index, attribute name or dict key inside one entry of a JAX key path."""
    for attribute in ("idx", "name", "key"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return key
