"""The free tree: what an optimizer or an outside solver sees of the parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import is_stand_in
from .._declare.libraries import nnx
from .._tree.parts import Parts
from .._tree.plans import Branch, Node


class Fields(dict[str, Any]):
    """The dict of a declared class's fields, with the key paths of attributes.

    An optimizer gets these, so that a mask sees `.bias`, as it would without the wrapper.
    """


jax.tree_util.register_pytree_with_keys(
    Fields,
    lambda x: ([(jax.tree_util.GetAttrKey(name), x[name]) for name in sorted(x)], tuple(sorted(x))),
    lambda names, children: Fields(zip(names, children, strict=True)),
)


def with_plain_dicts(tree: Any) -> Any:
    def plain(node: Any) -> Any:
        return with_plain_dicts(dict(node)) if type(node) is Fields else node

    return jax.tree.map(plain, tree, is_leaf=lambda node: type(node) is Fields)


class FreeTree:
    """It has a dict of tangent fields for each declared class, and `None` for other constants.

    Its form is a stored format, since optimizer state repeats it.
    """

    def __init__(self, parts: Parts, attributes: bool = False) -> None:
        self.parts, self._dict = parts, Fields if attributes else dict
        self.has_fields = False
        self._numbers = {position: n for n, position in enumerate(parts.chosen)}
        # A dict sorts its keys, so `order` gives the number of the buffer at each leaf.
        self.order, self.treedef = jax.tree.flatten(self._numbered(parts.plan.root))

    def _numbered(self, node: Node) -> Any:
        node = node.tangent or node
        if not isinstance(node, Branch):
            return self._numbers.get(node.span.start)
        keeps_class = not node.is_declared_by_user
        fields = {}
        for position, child in enumerate(node.children):
            if keeps_class or any(i in self._numbers for i in child.span):
                fields[position] = self._numbered(child)
        if nnx.is_list(node.cls):
            # It has a named child beside its numbered ones, and Orbax cannot sort such keys.
            numbered = {int(node.names[i]): x for i, x in fields.items() if node.names[i].isdigit()}
            return [numbered.get(n) for n in range(max(numbered, default=-1) + 1)]
        if keeps_class:
            return node.treedef.unflatten(fields.values())
        self.has_fields |= bool(fields)
        return self._dict({node.names[i]: field for i, field in fields.items()}) or None

    def holding(self, values: Sequence[Any]) -> Any:
        """The tree with one of these in the place of each buffer."""
        return jax.tree.unflatten(self.treedef, [values[n] for n in self.order])

    def of_arrays(self, buffers: Sequence[Any]) -> Any:
        return self.holding([x if is_stand_in(x) else jnp.asarray(x) for x in buffers])

    def buffers(self, tree: Any) -> list[Any]:
        by_number = dict(zip(self.order, jax.tree.leaves(tree, is_stand_in), strict=True))
        return [by_number[n] for n in range(len(by_number))]

    def key_paths(self) -> dict[tuple[Any, ...], int]:
        return dict(jax.tree_util.tree_leaves_with_path(self.holding(range(len(self.order)))))
