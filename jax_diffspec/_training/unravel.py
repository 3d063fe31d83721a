"""The second result of `ravel`: from a vector back to parameters, names and standard errors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._constraints.entries import Only
from .._constraints.numerics import working_dtype
from .._constraints.propagation import standard_errors
from .._core.kinds import dtype_of, is_complex, shape_of
from .._core.trees import Parts
from .coordinates import Coordinates

T = TypeVar("T")


class Unravel(Generic[T]):
    def __init__(self, parts: Parts, constrained: Mapping[int, Only]) -> None:
        # Under another name, a tree that holds this function would seem to hide parameters in it.
        self.__coordinates__ = Coordinates(parts, constrained)

    def __reduce__(self) -> tuple[Any, ...]:
        return Unravel, (self.__coordinates__.parts, self.__coordinates__.constrained)

    def __call__(self, vector: ArrayLike) -> T:
        params: T = self.__coordinates__.params(self._pieces(vector))
        return params

    @property
    def names(self) -> list[str]:
        """A name for each entry of the vector, such as "tau" or "amp[2]".

        The index is that in the buffer, unless the free coordinates have a shape of their own.
        """
        coordinates, names = self.__coordinates__, []
        for n, path in enumerate(coordinates.parts.names):
            shape, only = shape_of(coordinates.likes[n]), coordinates.constrained.get(n)
            whole = shape_of(coordinates.buffer(n))
            indices: Any = np.ndindex(shape)
            if only and only.index and only.shape(whole) == shape:
                axes = (axis.ravel().tolist() for axis in only.positions(whole))
                indices = zip(*axes, strict=True) if whole else indices
            names += [f"{path}{list(index) or ''}" for index in indices]
        return names

    def log_jacobian(self, vector: ArrayLike) -> jax.Array:
        """What a sampler of the vector adds to a log-density that is written in natural units."""
        return self.__coordinates__.log_jacobian(self._pieces(vector))

    def standard_errors(self, vector: ArrayLike, covariance: ArrayLike) -> Any:
        """Each buffer's standard error in natural units, to first order, as a gradient holds it.

        An entry that `only` holds fixed has 0. A tangent space has those of its part of the vector.
        """
        coordinates, pieces, spans = self.__coordinates__, self._pieces(vector), self._spans()
        size = jnp.size(vector)
        matrix = covariance if isinstance(covariance, jax.core.Tracer) else np.asarray(covariance)
        if matrix.shape != (size, size):
            raise ValueError(
                f"the covariance has shape {matrix.shape}, but the vector has {size} entries. Give "
                f"the whole ({size}, {size}) matrix; for variances alone, their jnp.diag."
            )
        errors = []
        for n, (free, span) in enumerate(zip(pieces, spans, strict=True)):
            buffer, block = coordinates.buffer(n), matrix[span, span].real
            function = coordinates.sets[n].from_free if n in coordinates.sets else jnp.asarray
            point = free.real.astype(working_dtype(free.real.dtype))
            errors.append(jnp.asarray(standard_errors(function, point, block), dtype_of(buffer)))
            if n in coordinates.constrained:
                errors[n] = coordinates.constrained[n].spread(errors[n], buffer, fill=0.0)
        return coordinates.parts.derivative(errors, keep_structure=False)

    def _spans(self) -> list[slice]:
        sizes = (math.prod(shape_of(like)) for like in self.__coordinates__.likes)
        return [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]

    def _pieces(self, given: ArrayLike) -> list[jax.Array]:
        """The coordinates of each buffer."""
        vector, spans = jnp.asarray(given), self._spans()
        size = spans[-1].stop if spans else 0
        if vector.shape != (size,):
            raise ValueError(
                f"the vector has shape {vector.shape}, but the parameters ravel to ({size},). "
                "Give a vector of that shape; for a batch, use jax.vmap."
            )
        pieces = []
        for like, span in zip(self.__coordinates__.likes, spans, strict=True):
            piece = vector[span].reshape(shape_of(like))
            pieces.append((piece if is_complex(like) else piece.real).astype(dtype_of(like)))
        return pieces
