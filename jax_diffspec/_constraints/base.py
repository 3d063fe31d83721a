"""What every constraint provides.

A constraint is a set with two maps. `from_free` takes any free coordinates to a value in the set,
and `to_free` goes back. A buffer may hold a batch of values, such as one simplex in each row.
"""

from __future__ import annotations

import abc
import math
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import AnyLeaf, Buffer, DType, PyTree, PyTreeDef, Shape
from .numerics import each_all, each_where, log_volume, rounded_to, with_slope_of, working_dtype

IndexTuple: TypeAlias = tuple[Any, ...]
"""A NumPy index as a tuple of ints, slices, arrays, `None` and `...`."""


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

    # The library calls the methods below. Its own sets override them, and a user's need not.

    # How many trailing axes of the free coordinates belong to one element of a batch. Where that is
    # not known, any entry of the value may depend on any coordinate.
    _free_rank: ClassVar[int | None] = None

    def _spare_count(self, free_shape: Shape) -> int:
        """In how many directions the free coordinates can move without changing the value."""
        return 0

    def _misfit(self, shape: Shape, dtype: DType) -> str | None:
        """Why no buffer of this shape can be in the set, with the cure; `None` if one can."""
        like = jax.ShapeDtypeStruct(shape, working_dtype(dtype))
        try:
            result = jax.eval_shape(lambda value: self.from_free(self.to_free(value)), like)
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            return f"it fails on shape {shape}, with {error!r}. Give one that is made for it."
        if result.shape != shape:
            return f"it turns shape {shape} into {result.shape}. Give one that keeps the shape."
        return None

    def _at(self, index: IndexTuple, shape: Shape) -> Constraint | None:
        """The constraint on `buffer[index]` that keeps the whole buffer in the set, if known."""
        return None

    def _resumed(self, kept: jax.Array, value: jax.Array, agrees: jax.Array) -> jax.Array:
        """The coordinates from which an optimizer takes its next step.

        Any change of the value takes the place of the kept coordinates. So the result has the
        derivative of the coordinates after such an edit, even where the kept ones serve.

        Args:
            kept: the coordinates that the optimizer kept from its last step.
            value: the buffer as it is now. The user may have changed it since.
            agrees: for each entry of `value`, whether `kept` still leads to it.
        """
        batch_rank = self.contains(value).ndim
        is_current = each_all(agrees, batch_rank)
        edited = free_of(self, value)
        if not isinstance(kept, jax.core.Tracer):
            return with_slope_of(each_where(is_current, kept, edited), edited)
        # A derivative that went through the rounded value at each step would drift. So it goes
        # through the kept coordinates, and only that of an edit goes through the value.
        unedited = free_of(self, with_slope_of(value, value_of(self, kept, value.dtype)))
        source = edited + each_where(is_current, kept - unedited, 0)
        return with_slope_of(each_where(is_current, kept, edited), source)

    def _nudged(self, value: jax.Array) -> jax.Array:
        """A value that was rounded onto the edge of the set, moved back inside."""
        return value

    def _limited(self, free: jax.Array, before: jax.Array, dtype: DType) -> jax.Array:
        """Holds back the coordinates of a step from `before` to `free`.

        Near an edge, a buffer of this dtype can come no closer. Coordinates that ran on from there
        would have all that way to come back before the value moved again.
        """
        return free


def free_of(constraint: Constraint, value: jax.Array) -> jax.Array:
    """`to_free`, in at least single precision."""
    dtype = working_dtype(value.dtype)
    return constraint.to_free(value.astype(dtype)).astype(dtype)


def value_of(constraint: Constraint, free: jax.Array, dtype: DType) -> jax.Array:
    """`from_free`, as a buffer of this dtype stores it: rounded, and moved off the set's edge."""
    wide = constraint.from_free(free.astype(working_dtype(dtype)))
    rounded = rounded_to(wide, dtype)
    nudged = constraint._nudged(jax.lax.stop_gradient(rounded))
    value: jax.Array = with_slope_of(nudged, rounded)
    return value


def keeps_whole(index: IndexTuple, shape: Shape, rank: int) -> bool:
    """Whether an index leaves the last `rank` axes as they are.

    It numbers the entries of one vector or matrix, and sees whether the index keeps them in order.
    """
    element_shape = shape[-rank:]
    numbers = np.arange(math.prod(element_shape)).reshape(element_shape)
    chosen = np.broadcast_to(numbers, shape)[index]
    return chosen.shape[-rank:] == numbers.shape and bool(np.all(chosen == numbers))


def options_of(constraint: Constraint | None) -> dict[str, Any]:
    """The attributes of a constraint, such as its bounds, by name."""
    return getattr(constraint, "__dict__", {})


def same_options(first: PyTree, second: PyTree) -> bool:
    """Compares two trees by value. A traced array equals only itself."""
    first_treedef: PyTreeDef
    first_leaves, first_treedef = jax.tree.flatten(first)
    second_leaves, second_treedef = jax.tree.flatten(second)
    return first_treedef == second_treedef and all(map(_same_leaf, first_leaves, second_leaves))


def _same_leaf(first: AnyLeaf, second: AnyLeaf) -> bool:
    if first is second:
        return True
    if isinstance(first, jax.core.Tracer) or isinstance(second, jax.core.Tracer):
        return False
    if hasattr(first, "dtype") and hasattr(second, "dtype"):
        return first.dtype == second.dtype and np.array_equal(first, second)
    return type(first) is type(second) and bool(first == second)


def brief(array: Buffer) -> str:
    """An array, in a few characters of a message."""
    if isinstance(array, jax.core.Tracer) or np.size(array) > 9:
        return f"<array {np.shape(array)}>"
    numbers = np.asarray(array).astype(float)
    text = np.array2string(numbers, separator=", ", formatter={"all": "{:.7g}".format})
    return " ".join(text.split())
