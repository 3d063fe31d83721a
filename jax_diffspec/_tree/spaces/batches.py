"""Batches of a class with a tangent space, whose functions are written for one element.

The user says what a batch is with `batch_shape=`. Without it, a batch whose `zero=` gives just one
tangent would silently move all its elements together. No plain rule tells a batch from an element
with a leading axis, so `_overlooked_axis` guesses, by trying the functions on the shapes of one
slice. The guess can only raise an error, which `batch_shape=` lifts, and never changes a result.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import jax

from ..._declare.leaf_kinds import dtype_of, is_array, is_complex, shape_of
from ..._declare.specs import TangentSpace
from ..._declare.types import Buffer, PyTree, PyTreeDef, Shape


class Batches:
    """The functions of one space, for a point that may be a batch."""

    def __init__(self, space: TangentSpace) -> None:
        self.space = space
        # This cache goes when the plan does. A global one would keep static data alive.
        self.is_element = functools.lru_cache(maxsize=16)(functools.partial(_is_element, space))

    def map(self, function: Callable[..., PyTree], point: PyTree, *others: PyTree) -> PyTree:
        """One of the space's functions, mapped over the batch axes of the point."""
        if self.space.batch_shape:
            for _ in self.space.batch_shape(point):
                function = jax.vmap(function)
        return function(point, *others)

    def zero(self, point: PyTree, place: str) -> PyTree:
        """The zero tangent of a point, with the point's batch axes."""
        if self.space.batch_shape:
            _check_batch_axes(self.space.batch_shape(point), point, place)
            return self.map(self.space.zero, point)
        zero = self.space.zero(point)
        size = _overlooked_axis(self, point, zero)
        if size is not None:
            raise ValueError(
                f"{place} looks like a batch of {size} {type(point).__name__}, but zero= gives "
                "one tangent, which would move them all together. Give register_tangent_space a "
                "batch_shape=; if this is one element, batch_shape=lambda x: ()."
            )
        return zero


def _check_batch_axes(batch: object, point: PyTree, place: str) -> None:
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


def _overlooked_axis(batches: Batches, point: PyTree, zero: PyTree) -> int | None:
    """The size of a first axis that every buffer has, if a slice along it is a whole element."""
    leaves, treedef = jax.tree.flatten(point)
    tangents = jax.tree.leaves(zero)
    shapes = [shape_of(leaf) for leaf in leaves]
    size = _common_first_axis(shapes)
    if size is None or not all(map(is_array, leaves + tangents)):
        return None
    # A row of a rotation matrix turns as the whole matrix does, so it would pass for an element.
    if (size, size) in shapes:
        return None
    # An element holds at least as many numbers as its tangent.
    if _count_reals(leaves) < size * _count_reals(tangents):
        return None
    slices = tuple(map(_one_slice, leaves))
    is_element = batches.is_element(treedef, slices, tuple(map(shape_of, tangents)))
    return size if is_element else None


def _common_first_axis(shapes: list[Shape]) -> int | None:
    """The size of the first axis, if all shapes agree on it, and it is known to be at least 2."""
    sizes = {shape[0] if shape else 1 for shape in shapes}
    if len(sizes) != 1:
        return None
    (size,) = sizes
    return size if isinstance(size, int) and size >= 2 else None


def _one_slice(array: Buffer) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape_of(array)[1:], dtype_of(array))


def _is_element(
    space: TangentSpace,
    treedef: PyTreeDef,
    slices: tuple[jax.ShapeDtypeStruct, ...],
    tangent_shapes: tuple[Shape, ...],
) -> bool:
    """Whether a point made of these slices has the whole's tangent, and keeps its shapes."""

    def move(leaves: tuple[Buffer, ...]) -> tuple[list[Buffer], list[Buffer]]:
        point = jax.tree.unflatten(treedef, leaves)
        zero = space.zero(point)
        return jax.tree.leaves(zero), jax.tree.leaves(space.retract(point, zero))

    try:
        zero, moved = jax.eval_shape(move, slices)
    except Exception:  # The user's functions refuse a slice, so it is no element.
        return False
    shapes = [leaf.shape for leaf in (*zero, *moved)]
    slice_shapes = [leaf.shape for leaf in slices]
    return shapes == [*tangent_shapes, *slice_shapes]


def _count_reals(arrays: list[Buffer]) -> int:
    count = 0
    for array in arrays:
        reals_per_entry = 2 if is_complex(array) else 1
        count += math.prod(shape_of(array)) * reals_per_entry
    return count
