"""A quicker flatten and unflatten for marked dicts, lists and tuples.

`jit` flattens its arguments and unflattens its results on every call. The general way for a marked
node copies it twice, and asks JAX for the treedef of its top level. Here that way is taken once for
each length or set of keys, and its result serves again.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .types import PyTree, PyTreeDef

Flatten = Callable[[PyTree], tuple[Sequence[PyTree], PyTreeDef]]
Unflatten = Callable[[PyTreeDef, Iterable[PyTree]], PyTree]

_MAX_SHORTCUTS = 64  # for one marked class


class Functions(NamedTuple):
    flatten: Flatten
    unflatten: Unflatten


def with_shortcuts(subclass: type, base: type, flatten: Flatten, unflatten: Unflatten) -> Functions:
    """Functions with the same results as the given ones, which are quicker for a builtin base."""
    if base is dict:
        return _for_dicts(subclass, flatten, unflatten)
    if base is list or base is tuple:
        return _for_sequences(subclass, base, flatten)
    return Functions(flatten, unflatten)


def _for_dicts(subclass: Any, flatten: Flatten, unflatten: Unflatten) -> Functions:
    # By the keys in the dict's own order, a function that reads its values, and its treedef.
    readers: dict[tuple[str, ...], tuple[Callable[[PyTree], Sequence[PyTree]], PyTreeDef]] = {}
    # By the `id` of such a treedef, which `readers` keeps alive, the keys as the subclass has them.
    keys_by_treedef: dict[int, tuple[str, ...]] = {}
    new_dict, fill = dict.__new__, dict.update

    def quick_flatten(node: PyTree) -> tuple[Sequence[PyTree], PyTreeDef]:
        known = readers.get(tuple(node))
        if known is not None:
            return known[0](node), known[1]
        children, treedef = flatten(node)
        _, keys = treedef.node_data()
        # Other keys may be equal without being alike, as 1 and True are.
        if len(readers) < _MAX_SHORTCUTS and all(type(key) is str for key in keys):
            _, treedef = readers.setdefault(tuple(node), (_reader(keys), treedef))
            keys_by_treedef[id(treedef)] = tuple(unflatten(treedef, children))
        return children, treedef

    def quick_unflatten(treedef: PyTreeDef, children: Iterable[PyTree]) -> PyTree:
        keys = keys_by_treedef.get(id(treedef))
        if keys is None:
            return unflatten(treedef, children)
        node = new_dict(subclass)
        fill(node, zip(keys, children))  # noqa: B905, since `strict` would add a third to the time
        return node

    return Functions(quick_flatten, quick_unflatten)


def _reader(keys: list[str]) -> Callable[[PyTree], Sequence[PyTree]]:
    """Like `operator.itemgetter`, but it gives a sequence for one key or for none too."""
    if len(keys) > 1:
        return operator.itemgetter(*keys)
    return lambda node: tuple(node.values())


def _for_sequences(subclass: type, base: Any, flatten: Flatten) -> Functions:
    treedefs: dict[int, PyTreeDef] = {}  # by length

    def quick_flatten(node: PyTree) -> tuple[Sequence[PyTree], PyTreeDef]:
        treedef = treedefs.get(len(node))
        if treedef is not None:
            return tuple(node), treedef
        children, treedef = flatten(node)
        if len(treedefs) < _MAX_SHORTCUTS:
            treedefs[len(node)] = treedef
        return children, treedef

    def quick_unflatten(_: PyTreeDef, children: Iterable[PyTree]) -> PyTree:
        node = base.__new__(subclass, children)
        base.__init__(node, children)  # A tuple is filled by the first call, and a list by this.
        return node

    return Functions(quick_flatten, quick_unflatten)
