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
from .._declare.leaf_kinds import common_dtype, dtype_of, shape_of
from .._tree.nnx_copies import with_read_only_state
from .._tree.parts import Parts
from .._tree.selectors import parameters
from .coordinates import Coordinates
from .unravel import Unravel, as_reals

T = TypeVar("T")

_NO_BOUNDS = Between(None, None)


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


def ravel(
    params: T, *, wrt: Any = None, constraints: Any = None, bounds: bool | Literal["all"] = False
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
            bounds. A start may then lie on one. It needs values that are not traced. With `"all"`,
            `simplex` has weights that are at least 0, which `unravel` divides by their sum, and
            `ordered` has its first entry and gaps that are at least 0.

    Returns:
        `(vector, unravel)`. `unravel(vector)` rebuilds the parameters, and is differentiable.
        `unravel.names` has a name for each entry. `unravel.log_jacobian(vector)` is as
        `jax_diffspec.log_jacobian`. `unravel.standard_errors(vector, covariance)` gives each
        buffer's standard error in natural units, in a dict by path. `unravel.bounds` is
        `(low, high)`, for each entry. `unravel.linearize(vector)` gives the `names` and `values` of
        the moving entries in natural units, their `slopes` with respect to the vector, and the
        `idle` directions of the vector, which move none.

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


def _ravel_within_bounds(given: Coordinates, closes_sets: bool) -> tuple[jax.Array, Unravel[Any]]:
    constrained = dict(given.constrained)
    bounded: dict[int, Between | Closed] = {}
    for n, constraint in given.sets.items():
        if isinstance(constraint, Between):
            bounded[n] = constraint
            constrained[n] = constrained[n].within(None)
            if not constrained[n].index:
                del constrained[n]
        elif closes_sets and type(constraint) in CLOSED_FORMS:
            bounded[n] = CLOSED_FORMS[type(constraint)]
            constrained[n] = constrained[n].within(bounded[n])
    coordinates = Coordinates(given.parts, constrained, given.ties)

    pieces = []
    limits = [np.zeros((2, 0))]
    for n, array in enumerate(coordinates.start()):
        array = np.asarray(array, dtype_of(array))
        piece = as_reals(array)
        low, high = bounded[n].limits(array) if n in bounded else _NO_BOUNDS.limits(piece)
        outside = piece[(piece < low) | (piece > high)]
        if outside.size:
            raise ValueError(
                f"{coordinates.place(n)} holds {brief(outside[0])}, which is outside "
                f"{bounded[n]!r}. Start within the bounds, or widen them."
            )
        pieces.append(piece)
        limits.append(np.array([low, high]))
    vector = jnp.asarray(np.concatenate(pieces or [[]]).astype(common_dtype(pieces)))
    low, high = np.hstack(limits)
    return vector, Unravel(coordinates.parts, constrained, coordinates.ties, (low, high))


class Rebuild:
    def __init__(self, parts: Parts) -> None:
        # Under another name, a tree that holds this function would seem to hide parameters in it.
        self.__parts__ = parts

    def __reduce__(self) -> tuple[Any, ...]:
        return Rebuild, (self.__parts__,)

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
        return with_read_only_state(parts.perturbed([buffers[path] for path in paths]))
