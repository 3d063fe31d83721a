"""Refusing a mapped list of arrays that has two readings.

To `vmap`, a list is a tree, and each array in it has the axis of the fits. To NumPy it is one
array, with a row for each fit. If the call makes sense in NumPy's way, only the caller knows.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._data import is_list_of_numbers
from .._types import PyTree, Residuals
from .inputs import Inputs, axes_and_subtrees, is_key


def refuse_ambiguous_lists(
    function: Residuals, inputs: Inputs, given: Sequence[PyTree], read: Callable[..., Inputs]
) -> None:
    """`inputs` is `read(*given)`, where `given` is the start and the tuple of arguments."""
    params, in_params = _with_lists_stacked(given[0], inputs.in_axes[0], "params")
    args, in_args = _with_lists_stacked(given[1], inputs.in_axes[1], "args")
    readings = [(in_args, (given[0], args)), (in_params, (params, given[1]))]
    if in_args and in_params:
        readings.append((in_args, (params, args)))
    for places, trees in readings:
        if places and _can_be_traced(function, read, trees):
            raise ValueError(
                f"{places[0]} is a list or tuple of arrays of one shape, which may be one array "
                "for each fit, or arrays that each have the axis of the fits. For the first, call "
                "np.stack on it. For the second, give in_axes an axis for each of them, as in "
                "in_axes=(None, [0, 0]) for a list of two."
            )


def _can_be_traced(function: Residuals, read: Callable[..., Inputs], trees: Any) -> bool:
    try:
        inputs = read(*trees)
        own = jax.tree.map(lambda array: array[0], inputs.chunk(np.zeros(1, int)))

        def residuals(own: Any) -> PyTree:
            params, args = inputs.traced(own, inputs.common)
            return function(params, *args)

        jax.eval_shape(residuals, own)
    except Exception:  # the user's function may refuse such arguments in any way
        return False
    return True


def _with_lists_stacked(tree: PyTree, axes: PyTree, label: str) -> tuple[PyTree, list[str]]:
    """A tree of the shapes that stacking would give, and the place of each list that is stacked."""
    places = []
    triples, treedef = axes_and_subtrees(tree, axes, label)
    subtrees = []
    for prefix, axis, subtree in triples:

        def stacked(path: Any, node: Any, prefix: Any = prefix) -> Any:
            if not _is_stackable(node):
                return node
            name = jax.tree_util.keystr((*prefix, *path), simple=True, separator=".")
            places.append(f"{label} at {name!r}")
            return np.broadcast_to(node[0], (len(node), *np.shape(node[0])))

        def is_leaf(node: Any) -> bool:
            return is_list_of_numbers(node) or _is_stackable(node)

        if axis is not None and any(map(_is_stackable, jax.tree.leaves(subtree, is_leaf))):
            subtree = jax.tree.map_with_path(stacked, subtree, is_leaf=is_leaf)
        subtrees.append(subtree)
    return (jax.tree.unflatten(treedef, subtrees) if places else tree), places


def _is_stackable(node: Any) -> bool:
    if type(node) not in (list, tuple) or is_list_of_numbers(node):
        return False
    if not all(hasattr(item, "shape") or is_list_of_numbers(item) for item in node):
        return False
    has_keys = any(map(is_key, node))
    return not has_keys and len({np.shape(item) for item in node}) == 1
