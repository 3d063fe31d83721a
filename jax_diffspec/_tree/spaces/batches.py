"""Batches of a class with a tangent space, whose functions are written for one element."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from ..._declare.leaf_kinds import is_array, is_complex, shape_and_dtype, shape_of
from ..._declare.specs import TangentSpace


class Batches:
    """The functions of one space, for a point that may be a batch."""

    def __init__(self, space: TangentSpace) -> None:
        self.space = space
        # A cache of its own goes when the plan does, and so keeps no static data alive.
        self.is_element = functools.lru_cache(maxsize=16)(functools.partial(_is_element, space))

    def map(self, function: Callable[..., Any], point: Any, *others: Any) -> Any:
        """One of the space's functions, mapped over the batch axes of the point."""
        if self.space.batch_shape:
            for _ in self.space.batch_shape(point):
                function = jax.vmap(function)
        return function(point, *others)

    def zero(self, point: Any, place: str) -> Any:
        if self.space.batch_shape:
            _check_batch_axes(self.space.batch_shape(point), point, place)
            return self.map(self.space.zero, point)
        zero = self.space.zero(point)
        if size := _overlooked_axis(self, point, zero):
            raise ValueError(
                f"{place} looks like a batch of {size} {type(point).__name__}, but zero= gives "
                "one tangent, which would move them all together. Give register_tangent_space a "
                "batch_shape=; if this is one element, batch_shape=lambda x: ()."
            )
        return zero


def _check_batch_axes(batch: Any, point: Any, place: str) -> None:
    name = type(point).__name__
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"{place}: batch_shape= of {name} returned {batch!r}. Return a tuple of sizes, such "
            "as x.values.shape[:-1]."
        )
    for path, leaf in jax.tree_util.tree_leaves_with_path(point):
        if shape_of(leaf)[: len(batch)] != tuple(batch):
            field = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(
                f"{place}: batch_shape= of {name} gives {tuple(batch)}, but {field!r} has shape "
                f"{shape_of(leaf)}. Give each buffer those leading axes, or make that field static."
            )


def _overlooked_axis(batches: Batches, point: Any, zero: Any) -> int | None:
    """The size of a first axis that every buffer has, if a slice along it is a whole element."""
    (leaves, treedef), tangents = jax.tree.flatten(point), jax.tree.leaves(zero)
    shapes = [shape_of(leaf) for leaf in leaves]
    sizes = {shape[0] if shape else 1 for shape in shapes}
    size = sizes.pop() if len(sizes) == 1 else 1
    if not isinstance(size, int) or size < 2 or not all(map(is_array, leaves + tangents)):
        return None
    # A row of a rotation matrix turns as the whole matrix does, so it would pass for an element.
    if (size, size) in shapes or _numbers(leaves) < size * _numbers(tangents):
        return None
    slices = tuple(jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in map(shape_and_dtype, leaves))
    is_element = batches.is_element(treedef, slices, tuple(map(shape_of, tangents)))
    return size if is_element else None


def _is_element(space: TangentSpace, treedef: Any, slices: Any, tangent_shapes: Any) -> bool:
    def move(leaves: Any) -> tuple[list[Any], list[Any]]:
        point = jax.tree.unflatten(treedef, leaves)
        zero = space.zero(point)
        return jax.tree.leaves(zero), jax.tree.leaves(space.retract(point, zero))

    try:
        zero, moved = jax.eval_shape(move, slices)
    except Exception:  # the functions refuse a slice, so it is no element
        return False
    return [x.shape for x in (*zero, *moved)] == [*tangent_shapes, *(x.shape for x in slices)]


def _numbers(arrays: list[Any]) -> int:
    return sum(math.prod(shape_of(x)) * (2 if is_complex(x) else 1) for x in arrays)
