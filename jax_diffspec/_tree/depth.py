"""Refusing a tree that has a cycle or is too deep, before JAX flattens it.

On a cycle, JAX's flatten uses up Python's allowance for recursion, and does not give it back.
"""

from __future__ import annotations

import jax

from .._declare import errors
from .._declare.nodes import is_leaf, one_level
from .._declare.types import PyTree

MAX_DEPTH = 256  # Planning takes one Python frame for each level, and JAX's flatten one more.


def classes_in(tree: PyTree, label: str) -> set[type]:
    """The classes of all nodes and leaves, found a level at a time and with no recursion.

    Each eager call comes here, so the work for each node is left to `map` and a comprehension.
    """
    open_node = jax.tree_util.default_registry.flatten_one_level  # It gives `None` for a leaf.
    classes: set[type] = set()
    level = [tree]
    for _ in range(MAX_DEPTH + 1):
        classes.update(map(type, level))
        if jax.tree_util.all_leaves(level):
            return classes
        # Each object is opened once, or a cycle with two branches would double every level.
        distinct = dict(zip(map(id, level), level, strict=True)).values()
        opened = filter(None, map(open_node, distinct))
        level = [child for children, _ in opened for child in children]
    if not level:
        return classes
    raise ValueError(_why_too_deep(tree, label, [], {}))


def _why_too_deep(
    node: PyTree, label: str, steps: list[str], above: dict[int, PyTree]
) -> str | None:
    """The message for the first cycle or overlong path under a node; `None` if there is none.

    `steps` is the path to the node, and `above` has the nodes on that path by their ids.
    """
    path = ".".join(steps)
    if id(node) in above:
        return (
            f"{errors.place(label, path)} is a {type(node).__name__} that contains "
            "itself. A pytree cannot have a cycle: remove the reference back, or keep it outside "
            "the tree."
        )
    if len(steps) > MAX_DEPTH:
        return (
            f"{errors.place(label, path[:40] + '...')} is nested deeper than the limit "
            f"of {MAX_DEPTH} levels. Flatten the chain into a list, or stack it into arrays."
        )
    if is_leaf(node):
        return None
    names, children, _ = one_level(node)
    for name, child in zip(names, children, strict=True):
        message = _why_too_deep(child, label, [*steps, name], above | {id(node): node})
        if message:
            return message
    return None
