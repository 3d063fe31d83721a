"""Getting whole trees through a JAX transform, which takes only arrays."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax

from .._core.kinds import is_ref, is_tracer
from .._core.roles import Role
from .._core.trees import Parts, take_apart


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
    leaves = take_apart([tree.leaves for tree in trees], "the carried trees", Role.CONSTANT)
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
