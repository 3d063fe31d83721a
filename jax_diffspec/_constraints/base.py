"""What every constraint provides."""

from __future__ import annotations

import abc
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .numerics import each_all, each_where, log_volume, rounded_to, with_slope_of, working_dtype


class Constraint(abc.ABC):
    """A set in which a buffer may move, with a map onto it from free coordinates.

    A subclass needs `to_free` and `from_free`, written with JAX. Two instances are equal if their
    attributes are, so do not change those.

    Examples:
        >>> class Negative(jds.constraints.Constraint):
        ...     def to_free(self, value):
        ...         return jnp.log(-value)
        ...     def from_free(self, free):
        ...         return -jnp.exp(free)
        >>> vector, unravel = jds.ravel({"slope": -1.0}, constraints={"slope": Negative()})
        >>> print(vector, unravel(vector + 2)["slope"].round(2))
        [0.] -7.39
    """

    @abc.abstractmethod
    def to_free(self, value: jax.Array) -> jax.Array:
        """The free coordinates of a value in the set. They may have another shape."""

    @abc.abstractmethod
    def from_free(self, free: jax.Array) -> jax.Array:
        """The value at any free coordinates, as a differentiable function."""

    def contains(self, value: jax.Array) -> jax.Array:
        """Whether a value is inside the set: one bool, or one for each element of a batch.

        A step that rounding would take outside is held back, for each bool by itself. By default
        there is one, which says that the free coordinates are finite and lead back to the value.
        """
        wide = value.astype(working_dtype(value.dtype))
        free = self.to_free(wide)
        error = jnp.max(jnp.abs(self.from_free(free) - wide), initial=0)
        allowed = max(4 * float(jnp.finfo(value.dtype).eps), 1e-4)
        size = jnp.max(jnp.abs(wide), initial=1)
        return jnp.all(jnp.isfinite(free)) & (error <= allowed * size)

    def log_jacobian(self, free: jax.Array) -> jax.Array:
        """The log-determinant of `from_free`'s Jacobian, summed over a batch.

        By default autodiff builds that Jacobian densely, so give a formula for a large buffer.
        """
        return log_volume(self.from_free, free)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and same_options(vars(self), vars(other))

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        return type(self).__name__

    def _misfit(self, shape: tuple[int, ...], dtype: Any) -> str | None:
        """Why no buffer of this shape can be in the set, with the cure."""
        like = jax.ShapeDtypeStruct(shape, working_dtype(dtype))
        try:
            result = jax.eval_shape(lambda x: self.from_free(self.to_free(x)), like)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            return f"it fails on shape {shape}, with {error!r}. Give one that is made for it."
        if result.shape != shape:
            return f"it turns shape {shape} into {result.shape}. Give one that keeps the shape."
        return None

    def _at(self, index: tuple[Any, ...], shape: tuple[int, ...]) -> Constraint | None:
        """The constraint on `x[index]` that keeps all of `x` in the set, if one is known."""
        return None

    def _resumed(self, kept: jax.Array, value: jax.Array, agrees: jax.Array) -> jax.Array:
        """Coordinates of a value: the kept ones, where they lead to it. `agrees` is by entry."""
        is_current = each_all(agrees, self.contains(value).ndim)
        return each_where(is_current, kept, free_of(self, value))

    def _nudged(self, value: jax.Array) -> jax.Array:
        """A value that was rounded onto the edge of the set, moved back inside."""
        return value

    def _limited(self, free: jax.Array, before: jax.Array, dtype: Any) -> jax.Array:
        """The coordinates after a step, kept from running on where the value cannot follow."""
        return free


def free_of(constraint: Constraint, value: jax.Array) -> jax.Array:
    dtype = working_dtype(value.dtype)
    return constraint.to_free(value.astype(dtype)).astype(dtype)


def value_of(constraint: Constraint, free: jax.Array, dtype: Any) -> jax.Array:
    """`from_free`, as a buffer of this dtype stores it."""
    value = rounded_to(constraint.from_free(free.astype(working_dtype(dtype))), dtype)
    nudged: jax.Array = with_slope_of(constraint._nudged(jax.lax.stop_gradient(value)), value)
    return nudged


def keeps_whole(index: tuple[Any, ...], shape: tuple[int, ...], rank: int) -> bool:
    """Whether an index leaves the last `rank` axes as they are."""
    numbers = np.arange(math.prod(shape[-rank:])).reshape(shape[-rank:])
    chosen = np.broadcast_to(numbers, shape)[index]
    return chosen.shape[-rank:] == numbers.shape and bool(np.all(chosen == numbers))


def same_options(first: Any, second: Any) -> bool:
    """Compares two trees by value. A traced array equals only itself."""
    (ours, treedef), (theirs, other_treedef) = jax.tree.flatten(first), jax.tree.flatten(second)
    return treedef == other_treedef and all(map(_same_leaf, ours, theirs))  # type: ignore[operator]


def _same_leaf(a: Any, b: Any) -> bool:
    if a is b or isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
        return a is b
    if hasattr(a, "dtype") and hasattr(b, "dtype"):
        return a.dtype == b.dtype and np.array_equal(a, b)
    return type(a) is type(b) and bool(a == b)


def brief(array: Any) -> str:
    """An array, in a few characters of a message."""
    if isinstance(array, jax.core.Tracer) or np.size(array) > 9:
        return f"<array {np.shape(array)}>"
    numbers = np.asarray(array).astype(float)
    text = np.array2string(numbers, separator=", ", formatter={"all": "{:.7g}".format})
    return " ".join(text.split())
