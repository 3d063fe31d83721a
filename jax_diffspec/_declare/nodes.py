"""Opening one node of a tree, without descending further."""

from __future__ import annotations

from typing import Any

import jax

from .leaf_kinds import ArrayStandIn
from .no_tangent import NoTangentType
from .types import Names

# These count as leaves, so that a derivative has the paths of its primal.
OUR_LEAVES = NoTangentType, ArrayStandIn


def is_leaf(value: Any) -> bool:
    return isinstance(value, OUR_LEAVES) or jax.tree_util.all_leaves((value,))


def one_level(node: Any) -> tuple[Names, list[Any], Any]:
    """The names, children and treedef of a node's top level. It never descends further."""
    verdicts = iter([False])  # the node itself is asked about first
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda _: next(verdicts, True))
    return tuple([str(_bare(path[0])) for path, _ in pairs]), [child for _, child in pairs], treedef


def keyed_children(node: Any) -> list[tuple[Any, Any]]:
    """The children of a node, each with its index, attribute name or dict key."""
    pairs = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return [(_bare(path[0]), child) for path, child in pairs]


def _bare(key: Any) -> Any:
    """What a key of JAX holds."""
    for attribute in ("idx", "name", "key"):
        if hasattr(key, attribute):
            return getattr(key, attribute)
    return key
