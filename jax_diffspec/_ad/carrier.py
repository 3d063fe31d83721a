"""Getting whole trees through a JAX transform, which takes only arrays.

An aux output or a residual may hold strings, functions, and objects that are no pytrees but have
tracers inside. `carry` shows JAX the arrays alone, and `Carrier.unpack` rebuilds the trees.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable

import jax

from .._declare.attributes import assemble, stored
from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_ref, is_stand_in, is_tracer, kind_of
from .._declare.types import AnyLeaf, Buffer, Names, PyTree
from .._tree.parts import Parts, take_apart
from .._tree.unknown_leaves import hides


@dataclasses.dataclass(frozen=True, eq=False)
class _Packing:
    """All of the carried trees but their arrays.

    It compares by identity, so that no cache of JAX mistakes one packing for another.

    Attributes:
        trees: each tree, with no leaves.
        leaves: a list of leaves for each tree. The places of the arrays are chosen, and empty.
        numbers: for each of those places, the index of its array in `Carrier.arrays`.
    """

    trees: list[Parts]
    leaves: Parts
    numbers: list[int]


@dataclasses.dataclass(frozen=True)
class Carrier:
    """A pytree whose leaves are the distinct JAX arrays in some trees.

    Every other leaf comes through a transform as the same object. An array that stands in two
    places is carried once, so it is still one object afterwards.
    """

    arrays: list[Buffer]
    packing: _Packing

    def unpack(self) -> list[Parts]:
        """The trees that were given to `carry`, around the arrays that this now holds."""
        packing = self.packing
        arrays = [self.arrays[number] for number in packing.numbers]
        leaves_of_each = packing.leaves.with_buffers(arrays).whole()
        pairs = zip(packing.trees, leaves_of_each, strict=True)
        return [tree.with_leaves(leaves) for tree, leaves in pairs]


jax.tree_util.register_dataclass(Carrier, ["arrays"], ["packing"])


def carry(*trees: Parts) -> Carrier:
    """Packs the trees, so that they can pass through JAX as an aux or as residuals."""
    # The leaves are taken apart again, since one of them may be an object with tracers inside.
    leaves = take_all_apart([tree.leaves for tree in trees], "the carried trees")
    leaves = leaves.choosing([i for i, leaf in enumerate(leaves.leaves) if _belongs_to_jax(leaf)])

    distinct = {id(array): array for array in leaves.buffers}
    number_by_id = {array_id: number for number, array_id in enumerate(distinct)}
    packing = _Packing(
        trees=[tree.tangents().with_leaves([]) for tree in trees],
        leaves=leaves.without_buffers(),
        numbers=[number_by_id[id(array)] for array in leaves.buffers],
    )
    return Carrier(list(distinct.values()), packing)


def _belongs_to_jax(leaf: AnyLeaf) -> bool:
    return is_tracer(leaf) or isinstance(leaf, jax.Array) or is_ref(leaf)


def take_all_apart(tree: PyTree, label: str) -> Parts:
    """Takes a tree apart so that every tracer in it is a leaf.

    No declaration is applied, and an object that is no pytree is opened if it hides tracers.
    """
    parts = take_apart(tree, label, Role.CONSTANT)
    if not any(map(_hides_tracers, parts.leaves)):
        return parts
    return take_apart(_with_objects_opened(tree), label, Role.CONSTANT)


def _hides_tracers(leaf: AnyLeaf) -> bool:
    is_object = is_stand_in(leaf) or (kind_of(leaf) is Kind.NOT_JAX_TYPE and not callable(leaf))
    return is_object and hides(leaf, is_tracer)


def _with_objects_opened(tree: PyTree) -> PyTree:
    """The tree with an `_Object` around each leaf that hides tracers."""
    parts = take_apart(tree, "an object that holds traced values", Role.CONSTANT)
    leaves = list(parts.leaves)
    for position, leaf in enumerate(parts.leaves):
        if _hides_tracers(leaf):
            leaves[position] = _Object(leaf)
    return parts.with_leaves(leaves).whole()


@jax.tree_util.register_pytree_node_class
class _Object:
    """Wraps an object that is no pytree, so that its attributes flatten as children.

    Unflattening gives an object of the wrapped class, with no wrapper around it.
    """

    def __init__(self, obj: object) -> None:
        if isinstance(obj, dict | list | tuple | collections.deque):
            raise TypeError(
                f"a {type(obj).__name__} holds traced values, but this kind of container is not a "
                "pytree. Use a list, tuple or dict, or register the class with jax.tree_util."
            )
        self.obj = obj

    def tree_flatten(self) -> tuple[list[PyTree], tuple[type, Names]]:
        attributes = stored(self.obj)
        children = _with_objects_opened(list(attributes.values()))
        return children, (type(self.obj), tuple(attributes))

    @staticmethod
    def tree_unflatten(class_and_names: tuple[type, Names], values: Iterable[PyTree]) -> object:
        cls, names = class_and_names
        return assemble(cls, zip(names, values, strict=True))
