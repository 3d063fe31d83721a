"""What `nnx.Optimizer` does to the trees that it hands to an optimizer."""

from __future__ import annotations

import sys

import jax

from .._declare.libraries.nnx import is_variable
from .._declare.types import PyTree


def is_state(tree: PyTree) -> bool:
    """Whether the tree is an `nnx.State`. This does not import Flax, which is optional."""
    return type(tree) is getattr(sys.modules.get("flax.nnx"), "State", None)


def with_variables(tree: PyTree) -> PyTree:
    """Gives a `State` back the paths that it had before `nnx.Optimizer` took its Variables out.

    A dict with the key "value" stands for each missing Variable. Other trees stay as they are.
    """
    if not is_state(tree):
        return tree

    def restored(node: PyTree) -> PyTree:
        if type(node) is dict or is_state(node):
            return type(node)({key: restored(child) for key, child in node.items()})
        return node if is_variable(node) else {"value": node}

    return restored(tree)


def without_empty_variables(tree: PyTree) -> PyTree:
    """`None` replaces each Variable with no array, on which an older `nnx.Optimizer` fails."""

    def is_empty(node: PyTree) -> bool:
        return is_variable(node) and not jax.tree.leaves(node)

    return jax.tree.map(lambda node: None if is_empty(node) else node, tree, is_leaf=is_empty)
