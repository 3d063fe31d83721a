"""The treedef of each single node of a tree, from which that node is built.

A plan serves every tree whose static data are equal, but equal values need not be alike: `1` and
`True` index an array differently. So a node is never built from a plan's own treedefs.
"""

from __future__ import annotations

from typing import TypeAlias

import jax

from .._declare.types import PyTree, PyTreeDef
from .marks import unmarked
from .plans import Branch, Node, Plan

Levels: TypeAlias = dict[Branch, PyTreeDef]
"""For each node, the treedef of its top level, without marks."""


def levels_of(tree: PyTree, plan: Plan) -> Levels:
    """The levels of a tree that has this plan."""
    levels: Levels = {}
    pending: list[tuple[Node, PyTree]] = [(plan.root, tree)]
    while pending:
        node, value = pending.pop()
        if not isinstance(node, Branch):
            continue
        if node.tangent:  # The value is a `Chart`.
            pending.append((node.tangent, value.zero))
            value = value.point
        children, levels[node] = _opened(unmarked(value))
        pending += zip(node.children, children, strict=True)
    return levels


def _opened(node: PyTree) -> tuple[list[PyTree], PyTreeDef]:
    return jax.tree.flatten(node, is_leaf=lambda child: child is not node)
