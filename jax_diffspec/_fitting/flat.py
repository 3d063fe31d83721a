"""The tangent buffers as one dict or one vector, for solvers that take no tree."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._selecting.selectors import parameters
from .._trees.leaves import common_dtype, dtype_of, shape_of
from .._trees.parts import Parts

T = TypeVar("T")


def split(
    params: T, *, wrt: Any = None
) -> tuple[dict[str, jax.Array], Callable[[Mapping[str, ArrayLike]], T]]:
    """The tangent buffers in a dict by path.

    Args:
        params: the parameters.
        wrt: as for `grad`.

    Returns:
        The dict, in which a repeated path gets `#2`, and a differentiable function that rebuilds
        the parameters from such a dict.

    Examples:
        >>> buffers, rebuild = jds.split({"layers": [1.0], "steps": 3})
        >>> list(buffers)
        ['layers.0']
        >>> rebuild({"layers.0": 2.0})
        {'layers': [2.0], 'steps': 3}
    """
    parts = parameters(params, "params", wrt)
    return dict(zip(parts.names, map(jnp.asarray, parts.buffers), strict=True)), Rebuild(parts)


def ravel(params: T, *, wrt: Any = None) -> tuple[jax.Array, Callable[[ArrayLike], T]]:
    """The tangent buffers as one vector. A gradient ravels in the order of its parameters.

    That is the order of the fields, as `explain` lists them. JAX flattens `split`'s dict and
    `partition`'s `free` by sorted keys, so a vector made from those has another order.

    Args:
        params: the parameters.
        wrt: as for `grad`.

    Returns:
        The vector, and a differentiable function that rebuilds the parameters from one.

    Examples:
        >>> vector, rebuild = jds.ravel({"b": 3.0, "steps": 7, "w": jnp.ones(2)})
        >>> print(vector, rebuild(2 * vector)["b"])
        [3. 1. 1.] 6.0
    """
    parts = parameters(params, "params", wrt)
    dtype = common_dtype(parts.buffers)
    pieces = [jnp.ravel(jnp.asarray(buffer, dtype)) for buffer in parts.buffers]
    vector = jnp.concatenate(pieces) if pieces else jnp.zeros(0, dtype)
    return vector, Unravel(parts)


class _Rebuilder:
    def __init__(self, parts: Parts) -> None:
        # Under another name, a tree that holds this function would seem to hide parameters in it.
        self.__parts__ = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__parts__,)


class Rebuild(_Rebuilder):
    def __call__(self, buffers: Mapping[str, ArrayLike]) -> Any:
        parts = self.__parts__
        paths = parts.names
        if misfits := buffers.keys() ^ set(paths):
            path = min(misfits)
            fault = "has the unknown" if path in buffers else "lacks the"
            raise ValueError(f"the dict {fault} path {path!r}. Give the keys that split gave.")
        for path, buffer in zip(paths, parts.buffers, strict=True):
            if shape_of(buffers[path]) != shape_of(buffer):
                raise ValueError(
                    f"the buffer at {path!r} has shape {shape_of(buffers[path])}, but the "
                    f"parameter has {shape_of(buffer)}. Give it that shape, or use jax.vmap."
                )
        return parts.perturbed([buffers[path] for path in paths])


class Unravel(_Rebuilder):
    def __call__(self, vector: ArrayLike) -> Any:
        return _unravel(self.__parts__, jnp.asarray(vector))


def _unravel(parts: Parts, vector: jax.Array) -> Any:
    ends = [0, *itertools.accumulate(math.prod(shape_of(buffer)) for buffer in parts.buffers)]
    if vector.shape != (ends[-1],):
        raise ValueError(
            f"the vector has shape {vector.shape}, but the parameters ravel to ({ends[-1]},). "
            "Give a vector of that shape; for a batch, use jax.vmap."
        )
    buffers = []
    for like, (start, stop) in zip(parts.buffers, itertools.pairwise(ends), strict=True):
        piece = vector[start:stop].reshape(shape_of(like))
        buffers.append((piece if jnp.iscomplexobj(like) else piece.real).astype(dtype_of(like)))
    return parts.perturbed(buffers)
