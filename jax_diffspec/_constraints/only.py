"""`only`: which entries of a buffer move."""

from __future__ import annotations

import zlib
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import PyTree, Shape
from .._jax_tools.devices import partitioned, replicated, spec_of
from .base import IndexTuple, brief, same_options

Index: TypeAlias = Any
"""What NumPy takes between brackets: an int, a slice, an array, a mask, or a tuple of those."""


class Only:
    """The entries `buffer[index]`, and the set that they are kept in, if any.

    A constraint on a whole buffer is one of these with an empty index.

    Attributes:
        index: always a tuple. Each of its members is called a step here.
        constraint: what the user gave, until it meets a buffer. From then on, it is a `Constraint`
            or `None`.
    """

    def __init__(self, index: Index, constraint: Any) -> None:
        if not isinstance(index, tuple):
            index = (index,)
        self.index: IndexTuple = tuple(map(_as_step, index))
        self.constraint = constraint
        # Reading a large mask is slow, so these results are kept for each shape of buffer.
        self._misfits: dict[Shape, str | None] = {}
        self._checksums: dict[Shape, str] = {}

    @property
    def picks_entries(self) -> bool:
        """Whether it has an index, and so is not about the whole buffer."""
        return bool(self.index)

    def within(self, constraint: Any) -> Only:
        """The same entries, in another set."""
        # The constructor would copy the index, and lose the results that are kept for it.
        other = object.__new__(Only)
        vars(other).update(vars(self), constraint=constraint)
        return other

    def of(self, buffer: jax.Array) -> jax.Array:
        """The entries of a buffer that move."""
        if not self.index:
            return buffer
        if not _is_on_several_devices(buffer):
            return buffer[self.index]
        index = self._index_without_slices(buffer.shape)
        entries: jax.Array = partitioned(lambda whole: replicated(whole[index]), buffer)
        return entries

    def put(self, entries: jax.Array, buffer: jax.Array) -> jax.Array:
        """The buffer with new values for the entries that move."""
        if not self.index:
            return entries
        if not _is_on_several_devices(buffer):
            return buffer.at[self.index].set(entries, unique_indices=True)
        index = self._index_without_slices(buffer.shape)

        def scatter(buffer: jax.Array, entries: jax.Array) -> jax.Array:
            return buffer.at[index].set(replicated(entries), unique_indices=True)

        result: jax.Array = partitioned(scatter, buffer, entries, spec=spec_of(buffer))
        return result

    def _index_without_slices(self, shape: Shape) -> IndexTuple:
        """An index of the same entries, with a list of rows in the place of a slice of them.

        For a slice of a table that is sharded by rows, the compiler moves whole shards between
        devices. For a list of rows it moves only those.
        """
        first, *others = self.index
        if isinstance(first, int | np.ndarray) or first is ... or first == slice(None):
            return self.index
        if first is None or any(isinstance(step, np.ndarray | bool) for step in others):
            # NumPy would pair a list of rows with the other arrays.
            return tuple(self.positions(shape))
        rows = np.arange(*first.indices(shape[0]))
        return (rows, *others)

    def spread(self, entries: jax.Array, like: jax.Array, fill: float) -> jax.Array:
        """An array in the buffer's shape, with `fill` at every other entry."""
        if not self.index:
            return entries
        return self.put(entries, jnp.full_like(like, fill))

    def shape(self, shape: Shape) -> Shape:
        """The shape of the entries that move, in a buffer of this shape."""
        if not self.index:
            return shape
        return np.broadcast_to(False, shape)[self.index].shape

    def positions(self, shape: Shape) -> list[np.ndarray]:
        """For each axis of the buffer, the position along it of each entry."""
        axes = np.indices(shape, sparse=True)
        return [np.broadcast_to(axis, shape)[self.index] for axis in axes]

    def checksum(self, shape: Shape) -> str:
        """A text that is equal for two indices that choose the same entries in the same order."""
        if shape not in self._checksums:
            positions = np.array(self.positions(shape), "<i8")
            self._checksums[shape] = f"{zlib.crc32(positions.tobytes()):08x}"
        return self._checksums[shape]

    def misfit(self, shape: Shape) -> str | None:
        """Why the index does not suit a buffer of this shape, with the cure."""
        if self.index and shape not in self._misfits:
            self._misfits[shape] = self._find_misfit(shape)
        return self._misfits.get(shape)

    def _find_misfit(self, shape: Shape) -> str | None:
        if _is_traced(self._index_as_tree()):
            return "the index is traced, and it sets the size of the state. Make it outside jit."
        try:
            count = np.prod(self.shape(shape))
        except (IndexError, TypeError) as error:
            return (
                f"the index does not fit shape {shape}: {error}. Give ints within that shape, "
                "slices, or a mask of bools."
            )
        arrays = [step for step in self.index if isinstance(step, np.ndarray)]
        if not count and not arrays and all(shape):
            return f"the index chooses nothing in shape {shape}. Give a slice within that shape."
        if all(array.dtype == bool for array in arrays):
            return None  # only an array of integers can name an entry twice

        flat_positions = np.ravel_multi_index(self.positions(shape), shape)
        distinct, repeats = np.unique(flat_positions, return_counts=True)
        if len(distinct) < count:
            most_repeated = np.unravel_index(distinct[repeats.argmax()], shape)
            entry = [int(position) for position in most_repeated]
            return (
                f"the index gives the entry {entry} twice. Name each only once; if it is a "
                "mask of 0 and 1, convert it with astype(bool)."
            )
        return None

    def _index_as_tree(self) -> list[PyTree]:
        """The index with each slice as a list, since JAX does not look inside a slice."""
        steps: list[PyTree] = []
        for step in self.index:
            if isinstance(step, slice):
                steps.append([step.start, step.stop, step.step])
            else:
                steps.append(step)
        return steps

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Only):
            return False
        has_same_index = same_options(self._index_as_tree(), other._index_as_tree())
        return has_same_index and self.constraint == other.constraint

    def __hash__(self) -> int:
        return hash(len(self.index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Only, (self.index, self.constraint)

    def __repr__(self) -> str:
        if not self.index and self.constraint is not None:
            return repr(self.constraint)
        index = ", ".join(map(_text, self.index))
        if self.constraint is None:
            return f"only([{index}])"
        return f"only([{index}], {self.constraint!r})"


def _is_on_several_devices(buffer: jax.Array) -> bool:
    return bool(jax.typeof(buffer).sharding.mesh.size > 1)


def _is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _as_step(step: Index) -> Index:
    """One member of an index. An array is copied, so that a later change to it has no effect."""
    if step is None or step is ... or isinstance(step, slice | int):
        return step
    if _is_traced(step):
        return step  # it is refused later, where the path is known
    array = np.array(step)
    if not array.size and array.dtype != bool:
        return array.astype(int)  # NumPy makes floats of an empty list
    return array


def _text(step: Index) -> str:
    """One member of an index, as it would be written between brackets."""
    if isinstance(step, slice):
        ends = ["" if end is None else str(end) for end in (step.start, step.stop, step.step)]
        return ":".join(ends).removesuffix(":")
    if isinstance(step, np.ndarray) and step.dtype == bool:
        return f"<mask {step.shape}>"
    if isinstance(step, np.ndarray) and step.dtype.kind in "iuf":
        return brief(step)
    return "..." if step is ... else str(step)
