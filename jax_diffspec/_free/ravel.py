"""The tangent buffers as one dict or one vector, for solvers that take no tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._constraints.base import brief
from .._constraints.bounds import Between
from .._constraints.closed import CLOSED_FORMS, Closed
from .._declare.frameworks import with_read_only_state
from .._declare.leaf_kinds import common_dtype, dtype_of, is_tracer, shape_of
from .._declare.types import Buffer, Constraints, PyTree, Selector
from .._tree.parts import Parts
from .._tree.training import parameters
from .coordinates import Coordinates
from .unravel import Unravel, as_reals

T = TypeVar("T")

_NO_BOUNDS = Between(None, None)


def split(
    params: T, *, wrt: Selector | None = None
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
    arrays = [jnp.asarray(buffer) for buffer in parts.buffers]
    return dict(zip(parts.names, arrays, strict=True)), Rebuild(parts)


def ravel(
    params: T,
    *,
    wrt: Selector | None = None,
    constraints: Constraints | Literal[False] | None = None,
    bounds: bool | Literal["all"] = False,
) -> tuple[jax.Array, Unravel[T]]:
    """The tangent buffers as one real vector, in free coordinates where they have a constraint.

    The order is that of the fields, as `explain` lists them. JAX flattens `split`'s dict and
    `partition`'s `free` by sorted keys, so a vector made from those has another order.

    A complex entry takes two places, its real part first.

    The gradient of the vector comes from differentiating through `unravel`.

    Args:
        params: the parameters.
        wrt: as for `grad`.
        constraints: as for `wrap_optimizer`. Where fields declare some it must be given, since a
            derivative has its primal's class: `{}` applies them, and `False` keeps natural units.
        bounds: whether `positive` and `between` keep natural units, for a solver that takes
            bounds. A start may then lie on one. A traced start is not checked. With `"all"`,
            `simplex` has weights that are at least 0, which `unravel` divides by their sum, and
            `ordered` has its first entry and gaps that are at least 0.

    Returns:
        `(vector, unravel)`. `unravel(vector)` rebuilds the parameters, and is differentiable.
        `unravel.names` has a name for each entry. `unravel.log_jacobian(vector)` is as
        `jax_diffspec.log_jacobian`. `unravel.standard_errors(vector, covariance)` gives each
        buffer's standard error in natural units, in a dict by path. `unravel.bounds` is
        `(low, high)`, for each entry. `unravel.linearize(vector)` gives the `names` and `values` of
        the moving entries in natural units, their `slopes` with respect to the vector, and the
        `idle` directions of the vector, which move none. `unravel.tied` says, by path, why each
        buffer that follows others is not in the vector.

    Examples:
        >>> vector, unravel = jds.ravel({"b": 3.0, "steps": 7, "w": jnp.ones(2)})
        >>> print(vector, unravel(2 * vector)["b"], unravel.names)
        [3. 1. 1.] 6.0 ['b', 'w[0]', 'w[1]']
    """
    coordinates = Coordinates.of_a_point(parameters(params, "params", wrt), constraints)
    if bounds:
        return _ravel_within_bounds(coordinates, closes_sets=bounds == "all")
    pieces = [as_reals(jnp.asarray(array)) for array in coordinates.start()]
    dtype = common_dtype(pieces)
    vector = jnp.concatenate(pieces, dtype=dtype) if pieces else jnp.zeros(0, dtype)
    return vector, Unravel(coordinates.parts, coordinates.constrained, coordinates.ties)


def _ravel_within_bounds(
    unbounded: Coordinates, closes_sets: bool
) -> tuple[jax.Array, Unravel[PyTree]]:
    """`ravel`, where a solver's bounds take the place of some maps to free coordinates."""
    constrained = dict(unbounded.constrained)
    bounded: dict[int, Between | Closed] = {}
    for number, constraint in unbounded.sets.items():
        if isinstance(constraint, Between):
            bounded[number] = constraint
            constrained[number] = constrained[number].within(None)
            if not constrained[number].index:
                del constrained[number]
        elif closes_sets and type(constraint) in CLOSED_FORMS:
            bounded[number] = CLOSED_FORMS[type(constraint)]
            constrained[number] = constrained[number].within(bounded[number])
    coordinates = Coordinates(unbounded.parts, constrained, unbounded.ties)

    pieces = []
    limits = [np.zeros((2, 0))]
    for number, array in enumerate(coordinates.start()):
        # NumPy compiles nothing, where JAX would compile each operation for each new shape.
        piece = as_reals(array if is_tracer(array) else np.asarray(array, dtype_of(array)))
        if number in bounded:
            limits.append(bounded[number].limits(np.zeros(shape_of(array), piece.dtype)))
            _refuse_outside(piece, limits[-1], bounded[number], coordinates.place(number))
        else:
            limits.append(_NO_BOUNDS.limits(np.zeros(piece.shape)))
        pieces.append(piece)

    dtype = common_dtype(pieces)
    if any(map(is_tracer, pieces)):
        vector = jnp.concatenate(pieces, dtype=dtype)
    else:
        vector = jnp.asarray(np.concatenate(pieces or [[]]).astype(dtype))
    low, high = np.hstack(limits)
    return vector, Unravel(coordinates.parts, constrained, coordinates.ties, (low, high))


def _refuse_outside(
    piece: Buffer, limits: np.ndarray, bounds: Between | Closed, place: str
) -> None:
    if is_tracer(piece):
        return
    low, high = limits
    outside = piece[(piece < low) | (piece > high)]
    if outside.size:
        raise ValueError(
            f"{place} holds {brief(outside[0])}, which is outside {bounds!r}. Start within the "
            "bounds, or widen them."
        )


class Rebuild:
    """The second result of `split`: from a dict of buffers back to the parameters."""

    def __init__(self, parts: Parts) -> None:
        # Under another name, a tree that holds this function would seem to hide parameters in it.
        self.__parts__ = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebuild, (self.__parts__,)

    def __call__(self, buffers: Mapping[str, ArrayLike]) -> PyTree:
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
        return with_read_only_state(parts.perturbed([buffers[path] for path in paths]))
