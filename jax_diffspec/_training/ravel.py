"""The tangent buffers as one dict or one vector, for solvers that take no tree."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from .._core.kinds import common_dtype, shape_of
from .._core.selectors import parameters
from .._core.trees import Parts
from .coordinates import Coordinates
from .unravel import Unravel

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


def ravel(params: T, *, wrt: Any = None, constraints: Any = None) -> tuple[jax.Array, Unravel[T]]:
    """The tangent buffers as one vector, in free coordinates where they have a constraint.

    The order is that of the fields, as `explain` lists them. JAX flattens `split`'s dict and
    `partition`'s `free` by sorted keys, so a vector made from those has another order.

    The gradient of the vector comes from differentiating through `unravel`.

    Args:
        params: the parameters.
        wrt: as for `grad`.
        constraints: as for `wrap_optimizer`. Where fields declare some it must be given, since a
            derivative has its primal's class: `{}` applies them, and `False` keeps natural units.

    Returns:
        `(vector, unravel)`. `unravel(vector)` rebuilds the parameters, and is differentiable.
        `unravel.names` has a name for each entry. `unravel.log_jacobian(vector)` is as
        `jax_diffspec.log_jacobian`. `unravel.standard_errors(vector, covariance)` gives each
        buffer's standard error in natural units, in the form of a gradient.

    Examples:
        >>> vector, unravel = jds.ravel({"b": 3.0, "steps": 7, "w": jnp.ones(2)})
        >>> print(vector, unravel(2 * vector)["b"], unravel.names)
        [3. 1. 1.] 6.0 ['b', 'w[0]', 'w[1]']
    """
    coordinates = Coordinates.of_a_point(parameters(params, "params", wrt), constraints)
    free = coordinates.start()
    dtype = common_dtype(free)
    pieces = [jnp.ravel(jnp.asarray(array, dtype)) for array in free]
    vector = jnp.concatenate(pieces) if pieces else jnp.zeros(0, dtype)
    return vector, Unravel(coordinates.parts, coordinates.constrained)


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
        return parts.perturbed([buffers[path] for path in paths])
