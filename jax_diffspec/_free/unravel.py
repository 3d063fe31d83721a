"""The second result of `ravel`: from a vector back to parameters, names and standard errors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._constraints import propagation
from .._constraints.numerics import NumPyOrJaxArray, numpy_or_jax, working_dtype
from .._constraints.only import Only
from .._declare.frameworks import with_read_only_state
from .._declare.leaf_kinds import common_dtype, dtype_of, is_complex, is_tracer, shape_of
from .._declare.types import Buffer, Shape
from .._tree.parts import Parts
from .coordinates import Coordinates
from .ties import NO_TIES, Ties

T = TypeVar("T")


class Linearization(NamedTuple):
    """The entries that a vector moves, in natural units and as real numbers. None is tied.

    Attributes:
        names: one for each entry.
        values: the entries.
        slopes: their Jacobian with respect to the vector.
        idle: a row for each direction of the vector that moves none, as along a unit vector.
    """

    names: list[str]
    values: np.ndarray
    slopes: np.ndarray
    idle: np.ndarray


class Unravel(Generic[T]):
    """Rebuilds the parameters from a vector, and tells what the entries of that vector mean.

    The vector holds the free coordinates of one buffer after another, as real numbers.
    """

    def __init__(
        self,
        parts: Parts,
        constrained: Mapping[int, Only],
        ties: Ties = NO_TIES,
        bounds: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        # A tree may hold this function as a leaf. The check for parameters that are hidden inside
        # a leaf passes over attributes with names like these, and would refuse it otherwise.
        self.__coordinates__ = Coordinates(parts, constrained, ties)
        self.__bounds__ = bounds

    def __reduce__(self) -> tuple[Any, ...]:
        coordinates = self.__coordinates__
        arguments = (coordinates.parts, coordinates.constrained, coordinates.ties, self.__bounds__)
        return type(self), arguments

    def __call__(self, vector: ArrayLike) -> T:
        pieces = [jnp.asarray(piece) for piece in self._pieces(vector)]
        params: T = with_read_only_state(self.__coordinates__.params(pieces))
        return params

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of each entry: infinite, but for `bounds=True`."""
        if self.__bounds__:
            return self.__bounds__
        size = self._size
        return np.full(size, -np.inf), np.full(size, np.inf)

    @property
    def names(self) -> list[str]:
        """A name for each entry of the vector, such as "tau", "amp[2]" or "z.imag".

        The index is that in the buffer, unless the free coordinates have a shape of their own.
        """
        return self._names([shape_of(like) for like in self.__coordinates__.free_shapes])

    @property
    def tied(self) -> dict[str, str]:
        """How each buffer that follows another is tied, by its path, in the order of the fields.

        The words are those of `explain`: "derived", or "shared with <path>".
        """
        parts = self.__coordinates__.parts
        descriptions = self.__coordinates__.ties.descriptions(parts)
        return {parts.plan.leaves[position].path: text for position, text in descriptions.items()}

    def log_jacobian(self, vector: ArrayLike) -> jax.Array:
        """What a sampler of the vector adds to a log-density that is written in natural units."""
        return self.__coordinates__.log_jacobian(self._pieces(vector))

    def linearize(self, vector: ArrayLike) -> Linearization:
        """What converts a covariance to natural units: `slopes @ covariance @ slopes.T`."""
        coordinates = self.__coordinates__
        point = np.asarray(vector, float)
        size = len(point)
        shapes = []
        # Each list starts with an empty block, so that a tree with no buffer can be stacked too.
        values = [np.zeros(0)]
        slopes = [np.zeros((0, size))]
        idle = [np.zeros((0, size))]
        for number, span in enumerate(self._spans):
            like = coordinates.free_shapes[number]
            # This matrix picks the buffer's coordinates out of the vector.
            selection = np.eye(span.stop - span.start, size, span.start)
            if number not in coordinates.sets:
                shapes.append(shape_of(like))
                values.append(point[span].ravel())
                slopes.append(selection)
                continue
            free = jnp.asarray(point[span].reshape(shape_of(like)), dtype_of(like))
            value, jacobian, idle_directions = propagation.linearize(coordinates.sets[number], free)
            shapes.append(value.shape)
            values.append(value.ravel())
            slopes.append(jacobian @ selection)
            idle.append(idle_directions @ selection)
        names = self._names(shapes)
        return Linearization(names, np.hstack(values), np.vstack(slopes), np.vstack(idle))

    def standard_errors(self, vector: ArrayLike, covariance: ArrayLike) -> dict[str, Buffer]:
        """Each buffer's standard error in natural units, to first order, in a dict by path.

        An entry that `only` holds fixed has 0. A complex one has those of its two parts as its
        own two. A tangent space has those of its part of the vector.
        """
        coordinates = self.__coordinates__
        pieces = self._pieces(vector)
        size = self._size
        matrix: NumPyOrJaxArray = covariance if is_tracer(covariance) else np.asarray(covariance)
        if matrix.shape != (size, size):
            raise ValueError(
                f"the covariance has shape {matrix.shape}, but the vector has {size} entries. Give "
                f"the whole ({size}, {size}) matrix; for variances alone, their jnp.diag."
            )
        own_errors = []
        for number, (free, span) in enumerate(zip(pieces, self._spans, strict=True)):
            own_errors.append(self._error_of_buffer(number, free, matrix[span, span]))

        # These parts hold an error in the place of each buffer, once the followers have theirs.
        errors = coordinates.ties.with_followers(coordinates.parts.with_buffers(own_errors))
        for position, first in coordinates.ties.copies:
            errors.leaves[position] = errors.leaves[first]
        for position, error in self._errors_of_derived(pieces, matrix).items():
            errors.leaves[position] = error
        return dict(zip(errors.names, errors.buffers, strict=True))

    def _error_of_buffer(self, number: int, free: Buffer, covariance: NumPyOrJaxArray) -> Buffer:
        """The standard errors of a buffer that moves by itself, from its block of covariance."""
        coordinates = self.__coordinates__
        buffer = coordinates.buffer(number)
        if number in coordinates.sets:
            point = jnp.asarray(free, working_dtype(free.dtype))
            error = propagation.standard_errors(coordinates.sets[number], point, covariance)
        else:
            error = _from_reals(propagation.deviations(covariance), free)
        error = error.astype(dtype_of(buffer))
        if number not in coordinates.constrained:
            return error
        return coordinates.constrained[number].spread(jnp.asarray(error), buffer, fill=0.0)

    def _errors_of_derived(
        self, pieces: list[Buffer], covariance: NumPyOrJaxArray
    ) -> dict[int, Buffer]:
        """The standard errors of the derived buffers, by the positions of their leaves."""
        coordinates = self.__coordinates__
        positions = [formula.position for formula in coordinates.ties.formulas]
        if not positions:
            return {}
        derived_values = functools.partial(self._values_at, positions)
        reals = [as_reals(piece) for piece in pieces]
        remaining = propagation.errors_of(derived_values, reals, covariance)
        errors = {}
        for position in positions:
            buffer = coordinates.parts.leaves[position]
            count = _count_of_reals(buffer)
            errors[position] = _from_reals(remaining[:count], buffer)
            remaining = remaining[count:]
        return errors

    def _values_at(self, positions: list[int], reals: list[jax.Array]) -> jax.Array:
        """Some leaves as one real vector, from the coordinates of each buffer as real numbers."""
        pieces = list(map(_from_reals, reals, self.__coordinates__.free_shapes))
        leaves = self.__coordinates__.filled(pieces).leaves
        values = [as_reals(leaves[position]) for position in positions]
        return jnp.concatenate(values, dtype=common_dtype(values))

    def _names(self, shapes: list[Shape]) -> list[str]:
        """A name for each real number, where each buffer gives an array of one of these shapes."""
        coordinates = self.__coordinates__
        names = []
        for number, (path, shape) in enumerate(zip(coordinates.parts.names, shapes, strict=True)):
            suffixes = (".real", ".imag") if is_complex(coordinates.buffer(number)) else ("",)
            for index in self._indices(number, shape):
                entry = f"{path}{list(index)}" if index else path
                for suffix in suffixes:
                    names.append(entry + suffix)
        return names

    def _indices(self, number: int, shape: Shape) -> Iterable[tuple[int, ...]]:
        """The index to show for each entry of an array of this shape, which stands for a buffer.

        Where the array holds the entries that `only` chose, that is their index in the buffer.
        """
        only = self.__coordinates__.constrained.get(number)
        buffer_shape = shape_of(self.__coordinates__.buffer(number))
        if (
            only is None
            or not only.picks_entries
            or not buffer_shape
            or only.shape(buffer_shape) != shape
        ):
            return np.ndindex(shape)
        along_each_axis = [axis.ravel().tolist() for axis in only.positions(buffer_shape)]
        return zip(*along_each_axis, strict=True)

    @functools.cached_property
    def _spans(self) -> list[slice]:
        """Where the coordinates of each buffer lie in the vector."""
        spans = []
        start = 0
        for like in self.__coordinates__.free_shapes:
            stop = start + _count_of_reals(like)
            spans.append(slice(start, stop))
            start = stop
        return spans

    @property
    def _size(self) -> int:
        """The length of the vector."""
        return self._spans[-1].stop if self._spans else 0

    def _pieces(self, given: ArrayLike) -> list[Buffer]:
        """Cuts a vector into the coordinates of each buffer, in their own shapes and dtypes."""
        vector = given if isinstance(given, np.ndarray) else jnp.asarray(given)
        if vector.shape != (self._size,) or is_complex(vector):
            raise ValueError(
                f"the vector is {vector.dtype} of shape {vector.shape}, but the parameters ravel "
                f"to real numbers of shape ({self._size},). Give such a vector, with two places "
                "for each complex entry; for a batch, use jax.vmap."
            )
        pieces: Sequence[NumPyOrJaxArray]
        if isinstance(vector, np.ndarray) or not self._spans:
            # Slicing in NumPy compiles nothing.
            pieces = [vector[span] for span in self._spans]
        else:
            pieces = jax.lax.split(vector, [span.stop - span.start for span in self._spans])
        return list(map(_from_reals, pieces, self.__coordinates__.free_shapes))


def as_reals(array: NumPyOrJaxArray) -> NumPyOrJaxArray:
    """A vector in which each complex entry takes two places: its real part, and then the other."""
    xp = numpy_or_jax(array)
    if is_complex(array):
        array = xp.stack([array.real, array.imag], -1)
    return xp.ravel(array)


def _from_reals(vector: NumPyOrJaxArray, like: Buffer) -> NumPyOrJaxArray:
    """Undoes `as_reals`, for an array with the shape and the dtype of `like`."""
    dtype = dtype_of(like)
    if is_complex(like) and isinstance(vector, np.ndarray):
        vector = vector.astype(float).view(complex)
    elif is_complex(like):
        reals = vector.astype(jnp.finfo(dtype).dtype)
        vector = jax.lax.complex(reals[::2], reals[1::2])
    return vector.reshape(shape_of(like)).astype(dtype)


def _count_of_reals(like: Buffer) -> int:
    """The length of `as_reals(like)`."""
    size = math.prod(shape_of(like))
    return 2 * size if is_complex(like) else size
