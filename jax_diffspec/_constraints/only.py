"""`only`: which entries of a buffer move."""

from __future__ import annotations

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax_tools.devices import partitioned, replicated, spec_of
from .base import brief, same_options


class Only:
    """The entries `x[index]`, and the set that they are kept in, if any.

    A constraint on a whole buffer is one of these with an empty index.
    """

    def __init__(self, index: Any, constraint: Any) -> None:
        self.index = tuple(map(_as_step, index if isinstance(index, tuple) else (index,)))
        self.constraint = constraint
        self._misfits: dict[tuple[int, ...], str | None] = {}  # checking a large mask is slow
        self._checksums: dict[tuple[int, ...], str] = {}

    def within(self, constraint: Any) -> Only:
        """The same entries, in another set."""
        other = object.__new__(Only)
        vars(other).update(vars(self), constraint=constraint)
        return other

    def of(self, buffer: jax.Array) -> jax.Array:
        if not self.index:
            return buffer
        if not _is_on_several_devices(buffer):
            return buffer[self.index]
        index = self._index_without_slices(buffer.shape)
        entries: jax.Array = partitioned(lambda x: replicated(x[index]), buffer)
        return entries

    def put(self, entries: jax.Array, buffer: jax.Array) -> jax.Array:
        if not self.index:
            return entries
        if not _is_on_several_devices(buffer):
            return buffer.at[self.index].set(entries, unique_indices=True)
        index = self._index_without_slices(buffer.shape)

        def scatter(buffer: jax.Array, entries: jax.Array) -> jax.Array:
            return buffer.at[index].set(replicated(entries), unique_indices=True)

        result: jax.Array = partitioned(scatter, buffer, entries, spec=spec_of(buffer))
        return result

    def _index_without_slices(self, shape: tuple[int, ...]) -> tuple[Any, ...]:
        """The same entries, with their rows listed.

        For a slice of a table that is sharded by rows, the compiler moves whole shards between
        devices. For a list of rows it moves only those.
        """
        first, *others = self.index
        if isinstance(first, int | np.ndarray) or first is ... or first == slice(None):
            return self.index
        if first is None or any(isinstance(step, np.ndarray | bool) for step in others):
            # NumPy would pair a list of rows with the other arrays.
            return tuple(self.positions(shape))
        return (np.arange(*first.indices(shape[0])), *others)

    def spread(self, entries: jax.Array, like: jax.Array, fill: float) -> jax.Array:
        """An array in the buffer's shape, with `fill` at every other entry."""
        return self.put(entries, jnp.full_like(like, fill)) if self.index else entries

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """That of the entries, in a buffer of this shape."""
        return np.broadcast_to(False, shape)[self.index].shape if self.index else shape

    def positions(self, shape: tuple[int, ...]) -> list[np.ndarray]:
        """For each axis of the buffer, the position along it of each entry."""
        axes = np.indices(shape, sparse=True)
        return [np.broadcast_to(axis, shape)[self.index] for axis in axes]

    def checksum(self, shape: tuple[int, ...]) -> str:
        """The same for two indices that choose the same entries in the same order."""
        if shape not in self._checksums:
            positions = np.array(self.positions(shape), "<i8")
            self._checksums[shape] = f"{zlib.crc32(positions.tobytes()):08x}"
        return self._checksums[shape]

    def misfit(self, shape: tuple[int, ...]) -> str | None:
        """Why the index does not suit a buffer of this shape, with the cure."""
        if self.index and shape not in self._misfits:
            self._misfits[shape] = self._find_misfit(shape)
        return self._misfits.get(shape)

    def _find_misfit(self, shape: tuple[int, ...]) -> str | None:
        if _is_traced(self._steps()):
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
        if any(array.dtype != bool for array in arrays):
            flat = np.ravel_multi_index(self.positions(shape), shape)
            distinct, counts = np.unique(flat, return_counts=True)
            if len(distinct) < count:
                entry = [int(n) for n in np.unravel_index(distinct[counts.argmax()], shape)]
                return (
                    f"the index gives the entry {entry} twice. Name each only once; if it is a "
                    "mask of 0 and 1, convert it with astype(bool)."
                )
        return None

    def _steps(self) -> list[Any]:
        return [[x.start, x.stop, x.step] if isinstance(x, slice) else x for x in self.index]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Only):
            return False
        return same_options(self._steps(), other._steps()) and self.constraint == other.constraint

    def __hash__(self) -> int:
        return hash(len(self.index))

    def __reduce__(self) -> tuple[Any, ...]:
        return Only, (self.index, self.constraint)

    def __repr__(self) -> str:
        if not self.index and self.constraint is not None:
            return repr(self.constraint)
        within = "" if self.constraint is None else f", {self.constraint!r}"
        return f"only([{', '.join(map(_text, self.index))}]{within})"


def _is_on_several_devices(buffer: jax.Array) -> bool:
    return bool(jax.typeof(buffer).sharding.mesh.size > 1)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _as_step(step: Any) -> Any:
    """One member of an index. An array is copied, so that a later change to it has no effect."""
    if step is None or step is ... or isinstance(step, slice | int):
        return step
    if _is_traced(step):
        return step  # it is refused later, where the path is known
    array = np.array(step)
    return array if array.size or array.dtype == bool else array.astype(int)


def _text(step: Any) -> str:
    if isinstance(step, slice):
        ends = ("" if x is None else str(x) for x in (step.start, step.stop, step.step))
        return ":".join(ends).removesuffix(":")
    if isinstance(step, np.ndarray) and step.dtype == bool:
        return f"<mask {step.shape}>"
    if isinstance(step, np.ndarray) and step.dtype.kind in "iuf":
        return brief(step)
    return "..." if step is ... else str(step)
