"""Carrying trees across a JAX transform, whatever their leaves are."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax

from .leaves import dtype_of, is_array, is_tracer, shape_of
from .parts import Parts
from .plan import Role, Skeleton


class Shell:
    """Trees less their JAX arrays. It compares by identity, so no cache mistakes two."""

    def __init__(self) -> None:
        self.trees: list[tuple[Skeleton, list[Any], dict[int, int]]] = []


@jax.tree_util.register_pytree_node_class
class Carrier:
    """A pytree whose leaves are the distinct JAX arrays of some trees.

    Other leaves come through as the same objects, and so does an array that stands in two places.
    """

    def __init__(self, shell: Shell, arrays: Iterable[Any]) -> None:
        self.shell, self.arrays = shell, list(arrays)

    def tree_flatten(self) -> tuple[list[Any], Shell]:
        return self.arrays, self.shell

    @classmethod
    def tree_unflatten(cls, shell: Shell, arrays: Iterable[Any]) -> Carrier:
        return cls(shell, arrays)

    def open(self) -> list[Parts]:
        opened = []
        for skeleton, rest, sources in self.shell.trees:
            leaves = list(rest)
            for position, source in sources.items():
                leaves[position] = self.arrays[source]
            opened.append(Parts(skeleton, leaves))
        return opened


def _is_jax_value(leaf: Any) -> bool:
    return is_tracer(leaf) or isinstance(leaf, jax.Array)


def carry(*trees: Parts, is_carried: Callable[[Any], bool] = _is_jax_value) -> Carrier:
    shell, arrays, seen = Shell(), list[Any](), dict[int, int]()
    for parts in trees:
        rest, sources = list(parts.leaves), {}
        for position, leaf in enumerate(parts.leaves):
            if is_carried(leaf):
                if id(leaf) not in seen:
                    seen[id(leaf)] = len(arrays)
                    arrays.append(leaf)
                rest[position], sources[position] = None, seen[id(leaf)]
        shell.trees.append((parts.skeleton, rest, sources))
    return Carrier(shell, arrays)


def hollow(parts: Parts) -> Parts:
    """The parts with only what it takes to build and read derivatives: no value but structure."""
    points = {i for chart in parts.skeleton.charts for i in chart.point.span}
    pairs = enumerate(zip(parts.skeleton.slots, parts.leaves, strict=True))
    leaves = [
        leaf if slot.role is Role.STRUCTURE or i in points else outline(leaf)
        for i, (slot, leaf) in pairs
    ]
    return Parts(parts.skeleton, leaves)


def outline(leaf: Any) -> Any:
    """The shape and dtype of an array; `None` for any other leaf."""
    return jax.ShapeDtypeStruct(shape_of(leaf), dtype_of(leaf)) if is_array(leaf) else None
