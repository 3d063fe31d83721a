"""The free tree: what an optimizer or an outside solver sees of the parameters."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import is_stand_in
from .._declare.libraries import nnx
from .._declare.types import AnyLeaf, Buffer, KeyPath, Names, PyTree
from .._tree.parts import Parts
from .._tree.plans import Branch, Node


class Fields(dict[str, Any]):
    """The dict of a declared class's fields, with the key paths of attributes.

    An optimizer gets these, so that a mask sees `.bias`, as it would without the wrapper.
    """


def _flatten_fields(fields: Fields) -> tuple[list[tuple[Hashable, PyTree]], Names]:
    names = tuple(sorted(fields))
    return [(jax.tree_util.GetAttrKey(name), fields[name]) for name in names], names


def _unflatten_fields(names: Names, children: Iterable[PyTree]) -> Fields:
    return Fields(zip(names, children, strict=True))


jax.tree_util.register_pytree_with_keys(Fields, _flatten_fields, _unflatten_fields)


def with_plain_dicts(tree: PyTree) -> PyTree:
    """The tree with a `dict` in the place of each `Fields`."""

    def plain(node: PyTree) -> PyTree:
        if type(node) is Fields:
            return with_plain_dicts(dict(node))
        return node

    return jax.tree.map(plain, tree, is_leaf=lambda node: type(node) is Fields)


class FreeTree:
    """The form of the free tree, which converts between it and the list `parts.buffers`.

    The free tree has a dict of tangent fields in the place of each class that the user declared,
    and `None` for a constant in any other container. Stored optimizer states have this form too,
    so it must not change.

    Args:
        parts: the parameters.
        attributes: whether those dicts are `Fields`.

    Attributes:
        order: for each leaf of the free tree, the index of its buffer. The two orders differ,
            because JAX sorts the keys of a dict.
        has_fields: whether the tree holds a dict in the place of a declared class.
    """

    def __init__(self, parts: Parts, attributes: bool = False) -> None:
        self.parts = parts
        self.has_fields = False
        self._dict = Fields if attributes else dict
        self._numbers = {position: number for number, position in enumerate(parts.chosen)}
        self._levels = parts.levels()
        self.order, self.treedef = jax.tree.flatten(self._numbered(parts.plan.root))

    def _numbered(self, node: Node) -> PyTree:
        """The free tree of a node, in which each leaf is the index of its buffer."""
        node = node.tangent or node  # a point of a tangent space is seen as its tangent
        if not isinstance(node, Branch):
            return self._numbers.get(node.span.start)

        keeps_class = not node.is_declared_by_user
        subtrees = {}
        for index, child in enumerate(node.children):
            if keeps_class or not self._numbers.keys().isdisjoint(child.span):
                subtrees[index] = self._numbered(child)
        if nnx.is_list(node.cls):
            return _as_plain_list(node.names, subtrees)
        if keeps_class:
            return self._levels[node].unflatten(subtrees.values())
        if not subtrees:
            return None
        self.has_fields = True
        return self._dict({node.names[index]: subtree for index, subtree in subtrees.items()})

    def holding(self, values: Sequence[AnyLeaf]) -> PyTree:
        """The free tree with one of these values in the place of each buffer."""
        return jax.tree.unflatten(self.treedef, [values[number] for number in self.order])

    def of_arrays(self, buffers: Sequence[Buffer]) -> PyTree:
        """As `holding`, with each buffer as a JAX array. A stand-in, such as `Rows`, is kept."""
        arrays = [buffer if is_stand_in(buffer) else jnp.asarray(buffer) for buffer in buffers]
        return self.holding(arrays)

    def buffers(self, tree: PyTree) -> list[Buffer]:
        """Undoes `holding`."""
        leaves = jax.tree.leaves(tree, is_stand_in)
        by_number = dict(zip(self.order, leaves, strict=True))
        return [by_number[number] for number in range(len(by_number))]

    def key_paths(self) -> dict[KeyPath, int]:
        """The index of the buffer at each of the free tree's key paths."""
        numbered = self.holding(range(len(self.order)))
        return dict(jax.tree_util.tree_leaves_with_path(numbered))


def _as_plain_list(names: Names, subtrees: dict[int, PyTree]) -> list[PyTree]:
    """The items of an NNX list, from the subtrees by their index in `names`.

    An NNX list has a named child beside its numbered ones, and Orbax cannot sort such keys.
    """
    items = {}
    for index, subtree in subtrees.items():
        if names[index].isdigit():
            items[int(names[index])] = subtree
    length = max(items, default=-1) + 1
    return [items.get(index) for index in range(length)]
