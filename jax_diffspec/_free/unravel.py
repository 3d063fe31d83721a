"""The second result of `ravel`: from a vector back to parameters, names and standard errors."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._constraints import propagation
from .._constraints.numerics import working_dtype
from .._constraints.only import Only
from .._declare.leaf_kinds import common_dtype, dtype_of, is_complex, is_tracer, shape_of
from .._tree.nnx_copies import with_read_only_state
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
    def __init__(
        self,
        parts: Parts,
        constrained: Mapping[int, Only],
        ties: Ties = NO_TIES,
        bounds: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        # Under another name, a tree that holds this function would seem to hide parameters in it.
        self.__coordinates__ = Coordinates(parts, constrained, ties)
        self.__bounds__ = bounds

    def __reduce__(self) -> tuple[Any, ...]:
        its = self.__coordinates__
        return type(self), (its.parts, its.constrained, its.ties, self.__bounds__)

    def __call__(self, vector: ArrayLike) -> T:
        pieces = [jnp.asarray(piece) for piece in self._pieces(vector)]
        params: T = with_read_only_state(self.__coordinates__.params(pieces))
        return params

    @property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value of each entry: infinite, but for `bounds=True`."""
        size = self._size
        return self.__bounds__ or (np.full(size, -np.inf), np.full(size, np.inf))

    @property
    def names(self) -> list[str]:
        """A name for each entry of the vector, such as "tau", "amp[2]" or "z.imag".

        The index is that in the buffer, unless the free coordinates have a shape of their own.
        """
        return self._names([shape_of(like) for like in self.__coordinates__.likes])

    def log_jacobian(self, vector: ArrayLike) -> jax.Array:
        """What a sampler of the vector adds to a log-density that is written in natural units."""
        return self.__coordinates__.log_jacobian(self._pieces(vector))

    def linearize(self, vector: ArrayLike) -> Linearization:
        """What converts a covariance to natural units: `slopes @ covariance @ slopes.T`."""
        coordinates, point = self.__coordinates__, np.asarray(vector, float)
        shapes, size = [shape_of(like) for like in coordinates.likes], len(point)
        values, slopes, idle = [np.zeros(0)], [np.zeros((0, size))], [np.zeros((0, size))]
        for n, span in enumerate(self._spans):
            value, into_vector = point[span], np.eye(span.stop - span.start, size, span.start)
            if n in coordinates.sets:
                free = jnp.asarray(value.reshape(shapes[n]), dtype_of(coordinates.likes[n]))
                value, slope, still = propagation.linearize(coordinates.sets[n], free)
                idle.append(still @ into_vector)
                shapes[n], into_vector = value.shape, slope @ into_vector
            values.append(value.ravel())
            slopes.append(into_vector)
        names = self._names(shapes)
        return Linearization(names, np.hstack(values), np.vstack(slopes), np.vstack(idle))

    def standard_errors(self, vector: ArrayLike, covariance: ArrayLike) -> dict[str, Any]:
        """Each buffer's standard error in natural units, to first order, in a dict by path.

        An entry that `only` holds fixed has 0. A complex one has those of its two parts as its
        own two. A tangent space has those of its part of the vector.
        """
        coordinates, pieces, size = self.__coordinates__, self._pieces(vector), self._size
        matrix: Any = covariance if is_tracer(covariance) else np.asarray(covariance)
        if matrix.shape != (size, size):
            raise ValueError(
                f"the covariance has shape {matrix.shape}, but the vector has {size} entries. Give "
                f"the whole ({size}, {size}) matrix; for variances alone, their jnp.diag."
            )
        errors = []
        for n, (free, span) in enumerate(zip(pieces, self._spans, strict=True)):
            buffer, block = coordinates.buffer(n), matrix[span, span]
            if n in coordinates.sets:
                point = jnp.asarray(free, working_dtype(free.dtype))
                error = propagation.standard_errors(coordinates.sets[n].from_free, point, block)
            else:
                error = _from_reals(propagation.deviations(block), free)
            errors.append(error.astype(dtype_of(buffer)))
            if n in coordinates.constrained:
                errors[n] = coordinates.constrained[n].spread(
                    jnp.asarray(errors[n]), buffer, fill=0.0
                )

        parts = coordinates.ties.with_followers(coordinates.parts.with_buffers(errors))
        for position, first in coordinates.ties.copies:
            parts.leaves[position] = parts.leaves[first]
        derived = [formula.position for formula in coordinates.ties.formulas]
        if derived:
            reals = list(map(as_reals, pieces))
            error = propagation.errors_of(
                functools.partial(self._values_at, derived), reals, matrix
            )
            for position in derived:
                buffer = parts.leaves[position]
                count = math.prod(shape_of(buffer)) * (2 if is_complex(buffer) else 1)
                parts.leaves[position] = _from_reals(error[:count], buffer)
                error = error[count:]
        return dict(zip(parts.names, parts.buffers, strict=True))

    def _values_at(self, positions: list[int], reals: list[jax.Array]) -> jax.Array:
        """Some leaves as one real vector, from the coordinates of each buffer as real numbers."""
        pieces = list(map(_from_reals, reals, self.__coordinates__.likes))
        leaves = self.__coordinates__.filled(pieces).leaves
        values = [as_reals(leaves[position]) for position in positions]
        return jnp.concatenate(values, dtype=common_dtype(values))

    def _names(self, shapes: list[tuple[int, ...]]) -> list[str]:
        coordinates, names = self.__coordinates__, []
        for n, (path, shape) in enumerate(zip(coordinates.parts.names, shapes, strict=True)):
            only, buffer = coordinates.constrained.get(n), coordinates.buffer(n)
            indices: Any = np.ndindex(shape)
            if only and only.index and only.shape(shape_of(buffer)) == shape:
                axes = (axis.ravel().tolist() for axis in only.positions(shape_of(buffer)))
                indices = zip(*axes, strict=True) if shape_of(buffer) else indices
            ends = (".real", ".imag") if is_complex(buffer) else ("",)
            names += [f"{path}{list(index) or ''}{end}" for index in indices for end in ends]
        return names

    @functools.cached_property
    def _spans(self) -> list[slice]:
        likes = self.__coordinates__.likes
        sizes = (math.prod(shape_of(like)) * (2 if is_complex(like) else 1) for like in likes)
        return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    @property
    def _size(self) -> int:
        return max((span.stop for span in self._spans), default=0)

    def _pieces(self, given: ArrayLike) -> list[Any]:
        """The coordinates of each buffer."""
        vector = given if isinstance(given, np.ndarray) else jnp.asarray(given)
        if vector.shape != (self._size,) or is_complex(vector):
            raise ValueError(
                f"the vector is {vector.dtype} of shape {vector.shape}, but the parameters ravel "
                f"to real numbers of shape ({self._size},). Give such a vector, with two places "
                "for each complex entry; for a batch, use jax.vmap."
            )
        if isinstance(vector, np.ndarray) or not self._spans:  # this compiles nothing
            pieces: Any = [vector[span] for span in self._spans]
        else:
            pieces = jax.lax.split(vector, [span.stop - span.start for span in self._spans])
        return list(map(_from_reals, pieces, self.__coordinates__.likes))


def as_reals(array: Any) -> Any:
    """A vector in which each complex entry takes two places: its real part, and then the other."""
    xp: Any = np if isinstance(array, np.ndarray) else jnp
    return xp.ravel(xp.stack([array.real, array.imag], -1) if is_complex(array) else array)


def _from_reals(vector: Any, like: Any) -> Any:
    dtype = dtype_of(like)
    if is_complex(like) and isinstance(vector, np.ndarray):
        vector = vector.astype(float).view(complex)
    elif is_complex(like):
        parts = vector.astype(jnp.finfo(dtype).dtype)
        vector = jax.lax.complex(parts[::2], parts[1::2])
    return vector.reshape(shape_of(like)).astype(dtype)
