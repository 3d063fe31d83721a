"""Getting whole trees through a JAX transform, which takes only arrays."""

from __future__ import annotations

import collections
import dataclasses
from typing import Any

import jax

from .._declare.attributes import assemble, stored
from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_ref, is_stand_in, is_tracer, kind_of
from .._tree.parts import Parts, take_apart
from .._tree.unknown_leaves import hides


@dataclasses.dataclass(frozen=True, eq=False)
class _Packing:
    """All but the arrays. It compares by identity, so that no cache of JAX mistakes two."""

    trees: list[Parts]  # with no leaves
    leaves: Parts  # a list of leaves for each tree, with the arrays chosen and left out
    numbers: list[int]  # of the array for each chosen place


@dataclasses.dataclass(frozen=True)
class Carrier:
    """A pytree of the distinct JAX arrays in some trees.

    Other leaves come through as the same objects, and so does an array that stands in two places.
    """

    arrays: list[Any]
    packing: _Packing

    def unpack(self) -> list[Parts]:
        arrays = [self.arrays[number] for number in self.packing.numbers]
        leaves = self.packing.leaves.with_buffers(arrays).whole()
        return [tree.with_leaves(x) for tree, x in zip(self.packing.trees, leaves, strict=True)]


jax.tree_util.register_dataclass(Carrier, ["arrays"], ["packing"])


def carry(*trees: Parts) -> Carrier:
    # Taken apart again, since a leaf may be an object with tracers inside.
    leaves = take_all_apart([tree.leaves for tree in trees], "the carried trees")
    leaves = leaves.choosing([i for i, leaf in enumerate(leaves.leaves) if _is_jaxs(leaf)])
    arrays = {id(array): array for array in leaves.buffers}
    number_of = {key: number for number, key in enumerate(arrays)}
    packing = _Packing(
        trees=[tree.tangents().with_leaves([]) for tree in trees],
        leaves=leaves.without_buffers(),
        numbers=[number_of[id(array)] for array in leaves.buffers],
    )
    return Carrier(list(arrays.values()), packing)


def _is_jaxs(leaf: Any) -> bool:
    return is_tracer(leaf) or isinstance(leaf, jax.Array) or is_ref(leaf)


def take_all_apart(tree: Any, label: str) -> Parts:
    """With no declaration applied, and with each object opened that hides tracers."""
    parts = take_apart(tree, label, Role.CONSTANT)
    if not any(map(_hides_tracers, parts.leaves)):
        return parts
    return take_apart(_opened(tree), label, Role.CONSTANT)


def _hides_tracers(leaf: Any) -> bool:
    is_object = is_stand_in(leaf) or (kind_of(leaf) is Kind.NOT_JAX_TYPE and not callable(leaf))
    return is_object and hides(leaf, is_tracer)


def _opened(tree: Any) -> Any:
    parts = take_apart(tree, "an object that holds traced values", Role.CONSTANT)
    return parts.with_leaves([_Object(x) if _hides_tracers(x) else x for x in parts.leaves]).whole()


@jax.tree_util.register_pytree_node_class
class _Object:
    """It flattens as the attributes of an object that is no pytree, and comes back as that."""

    def __init__(self, obj: Any) -> None:
        if isinstance(obj, dict | list | tuple | collections.deque):
            raise TypeError(
                f"a {type(obj).__name__} holds traced values, but this kind of container is not a "
                "pytree. Use a list, tuple or dict, or register the class with jax.tree_util."
            )
        self.obj = obj

    def tree_flatten(self) -> tuple[list[Any], tuple[type, tuple[str, ...]]]:
        attributes = stored(self.obj)
        return _opened([*attributes.values()]), (type(self.obj), tuple(attributes))

    @staticmethod
    def tree_unflatten(form: tuple[type, tuple[str, ...]], values: Any) -> Any:
        return assemble(form[0], zip(form[1], values, strict=True))
