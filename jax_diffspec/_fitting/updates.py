"""Moving parameters, and handing their tangent buffers to other solvers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._classes import errors
from .._classes.no_tangent import NoTangent
from .._selecting.selectors import parameters
from .._tangents.pairing import read
from .._trees.leaves import common_dtype, dtype_of, is_tracer, shape_of
from .._trees.parts import Parts

T = TypeVar("T")


def apply_updates(params: T, updates: Any) -> T:
    """Moves each tangent buffer by its update, or retracts where its class has a tangent space.

    Args:
        params: the parameters.
        updates: a tree in the form of their gradient.

    Returns:
        The moved parameters, in their own dtypes. Every other buffer, and any whose update is
        `NoTangent`, is the same object as before.

    Examples:
        >>> params = jds.apply_updates({"steps": 3, "w": 1.0}, {"steps": jds.NoTangent, "w": 0.5})
        >>> print(params["steps"], params["w"])
        3 1.5
    """
    parts = parameters(params, "params")
    moved = []
    steps = read(parts, updates, "the update")
    for path, buffer, step in zip(parts.paths, parts.buffers, steps, strict=True):
        if step is not NoTangent:
            if jnp.iscomplexobj(step) and not jnp.iscomplexobj(buffer):
                raise TypeError(
                    f"{errors.place('the update', path)} is complex, but the parameter is real. "
                    "Take its real part, or make the parameter complex."
                )
            with jax.numpy_dtype_promotion("standard"):
                step = jnp.add(buffer, step).astype(dtype_of(buffer))
        moved.append(step)
    return parts.moved(moved)  # type: ignore[no-any-return]


def zero_tangent(params: Any, *, keep_structure: bool = True, wrt: Any = None) -> Any:
    """A zero derivative, to start a sum of gradients from.

    Args:
        params: the parameters.
        keep_structure: as for `grad`.
        wrt: as for `grad`.

    Returns:
        Zeros, with the treedef of a gradient with respect to `params`. They share no array with
        `params`, so they can be donated.

    Examples:
        >>> jds.zero_tangent({"steps": 3, "w": jnp.ones(2)})
        {'steps': NoTangent, 'w': Array([0., 0.], dtype=float32)}
    """
    parts = parameters(params, "params", wrt)
    zeros = [jnp.zeros_like(buffer) for buffer in parts.buffers]
    structure = parts.choosing(parts.plan.structure if keep_structure else [])
    leaves = structure.with_buffers(map(_own_copy, structure.buffers)).leaves
    return parts.with_leaves(leaves).derivative(zeros, keep_structure)


def _own_copy(buffer: Any) -> Any:
    if not isinstance(buffer, jax.Array) or is_tracer(buffer):
        return buffer
    with jax.ensure_compile_time_eval():
        return jnp.copy(buffer)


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
