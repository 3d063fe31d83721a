"""What `nnx.Optimizer` does to the trees that it hands to an optimizer."""

from __future__ import annotations

import sys
from typing import Any

import jax

from .._declare.libraries.nnx import is_variable


def is_state(tree: Any) -> bool:
    return type(tree) is getattr(sys.modules.get("flax.nnx"), "State", None)


def with_variables(tree: Any) -> Any:
    """A `State` from which `nnx.Optimizer` took the Variables, with the paths that it had."""

    def restored(node: Any) -> Any:
        if type(node) is dict or is_state(node):
            return type(node)({key: restored(child) for key, child in node.items()})
        return node if is_variable(node) else {"value": node}

    return restored(tree) if is_state(tree) else tree


def without_empty_variables(tree: Any) -> Any:
    """`None` replaces each Variable with no array, on which an older `nnx.Optimizer` fails."""

    def is_empty(node: Any) -> bool:
        return is_variable(node) and not jax.tree.leaves(node)

    return jax.tree.map(lambda node: None if is_empty(node) else node, tree, is_leaf=is_empty)
