"""A derivative that is zero outside a few rows."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np

from .._core.kinds import ArrayStandIn, is_array, shape_of

_CURE = "use jax_diffspec.wrap_optimizer, jax_diffspec.tree or todense()"


def _no_randomness(*_: Any) -> NoReturn:
    raise TypeError(f"these are the indices of a Rows, and no PRNG keys: {_CURE}.")


# No arithmetic takes a key, so no tool can mistake the indices for numbers. JAX prints the tag.
_SEAL = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=_no_randomness,
    split=_no_randomness,
    random_bits=_no_randomness,
    fold_in=_no_randomness,
    name="jax_diffspec_rows",
    tag=f"indices of a Rows: {_CURE}",
)


class Rows(ArrayStandIn):
    """The derivative of a table of which few rows were read. `grad(..., rows=)` gives it.

    It can be scaled, and added to a table or to another `Rows`. A tool that computes with every
    leaf of a tree fails on it.

    Args:
        indices: the row of each value, with repeats if need be, as in `table.at[indices].add`.
        values: one row for each index.
        shape: that of the table.

    Attributes:
        values: one row for each index, with zeros in the spare slots.
        shape: that of the table.

    Examples:
        >>> rows = jds.Rows([2, 0, 2], jnp.array([1.0, 2.0, 4.0]), shape=(4,))
        >>> print(rows.indices, rows.values, rows.todense())
        [0 2 4] [2. 5. 0.] [2. 0. 5. 0.]
    """

    __array_ufunc__ = None  # makes NumPy defer to the reflected operators
    values: jax.Array
    shape: tuple[int, ...]

    def __init__(self, indices: Any, values: Any, shape: Sequence[int]) -> None:
        indices, values, shape = jnp.asarray(indices), jnp.asarray(values), tuple(shape)
        are_numbers = indices.ndim == 1 and jnp.issubdtype(indices.dtype, jnp.integer)
        if not shape or not are_numbers or values.shape != indices.shape + shape[1:]:
            raise ValueError(
                f"a Rows of shape {shape} got indices of {indices.dtype}{list(indices.shape)} and "
                f"values of shape {values.shape}. Give a vector of integers, and a row for each."
            )
        indices, values = _merged(indices, values, shape[0])
        self.__setstate__((indices, values, shape))

    @property
    def indices(self) -> jax.Array:
        """Each row once, in increasing order. Spare slots follow, with the index `shape[0]`."""
        return self.shape[0] - jax.random.key_data(self._sealed)[..., 0].astype(jnp.int32)

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values."""
        return self.values.dtype

    def todense(self) -> jax.Array:
        """The derivative as `jax.grad` gives it, with the size of the table."""
        if self.values.ndim > len(self.shape):
            return jax.vmap(Rows.todense)(self)
        return self + jnp.zeros(self.shape, self.dtype)  # type: ignore[no-any-return]

    def __len__(self) -> int:
        return self.values.shape[-len(self.shape)]

    def __repr__(self) -> str:
        has_ids = isinstance(self._sealed, jax.Array)
        indices = self.indices if has_ids else self._sealed
        return f"Rows(indices={indices!r}, values={self.values!r}, shape={self.shape})"

    def __getstate__(self) -> tuple[Any, ...]:
        return self.indices, self.values, self.shape

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        indices, self.values, self.shape = state
        # Counted from the end, so that `zeros_like` of each leaf gives spare slots.
        counted = jnp.asarray(self.shape[0] - indices, jnp.uint32)
        self._sealed = jax.random.wrap_key_data(counted[..., None], impl=_SEAL)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a Rows is not an array: {_CURE}.")

    def __neg__(self) -> Rows:
        return with_values(self, -self.values)

    def __mul__(self, factor: Any) -> Rows:
        return with_values(self, self.values * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Rows:
        return with_values(self, self.values / _scalar(divisor))

    def __add__(self, other: Any) -> Any:
        if type(other) is int and other == 0:  # where Python's `sum` starts
            return self
        if not is_array(other):
            return NotImplemented
        self._check_beside(other)
        if isinstance(other, Rows):
            indices = jnp.concatenate([self.indices, other.indices])
            return Rows(indices, jnp.concatenate([self.values, other.values]), self.shape)
        table = jnp.asarray(other, jnp.result_type(other, self.values))
        return table.at[self.indices].add(self.values, mode="drop", indices_are_sorted=True)

    __radd__ = __add__

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def _paired(self, other: Any) -> tuple[jax.Array, jax.Array]:
        if other is self:
            return self.values, self.values
        self._check_beside(other)
        if not isinstance(other, Rows):
            return self.values, take(other, self.indices)
        slots = jnp.searchsorted(other.indices, self.indices)
        found = take(other.indices, slots) == self.indices
        return self.values, take(other.values, jnp.where(found, slots, len(other)))

    def _check_beside(self, other: Any) -> None:
        if shape_of(other) != self.shape:
            raise ValueError(
                f"a Rows of shape {self.shape} met the shape {shape_of(other)}. Nothing is "
                "broadcast: give a table of its own shape, or call todense()."
            )
        for rows in (self, other):
            if isinstance(rows, Rows):
                refuse_a_batch(rows, "a Rows")


def _assembled(shape: tuple[int, ...], children: Any) -> Rows:
    rows = object.__new__(Rows)
    rows.shape, (rows._sealed, rows.values) = shape, children
    return rows


_INDICES, _VALUES = map(jax.tree_util.GetAttrKey, ("_sealed", "values"))
jax.tree_util.register_pytree_with_keys(
    Rows, lambda x: ([(_INDICES, x._sealed), (_VALUES, x.values)], x.shape), _assembled
)


def with_values(rows: Rows, values: jax.Array) -> Rows:
    return _assembled(rows.shape, (rows._sealed, values))


def take(table: Any, indices: jax.Array) -> jax.Array:
    """The rows of a table, with zeros for the spare slots."""
    array = jnp.asarray(table)
    if not len(array):
        return jnp.zeros(indices.shape + array.shape[1:], array.dtype)
    return array.at[indices].get(mode="fill", fill_value=0)


def narrowed(indices: jax.Array, size: int) -> jax.Array:
    """Integers as int32. One that is out of range for this size stays so."""
    limits = jnp.iinfo(indices.dtype)
    return jnp.clip(indices, max(limits.min, -size - 1), min(limits.max, size)).astype(jnp.int32)


def refuse_a_batch(rows: Rows, place: str) -> None:
    if rows.values.ndim != len(rows.shape):
        raise ValueError(
            f"{place} is a batch of Rows, as vmap gives. Compute with it under vmap, call "
            "todense(), or take one gradient of the loss of the whole batch."
        )


@functools.partial(jax.jit, static_argnums=2)
def _merged(indices: jax.Array, values: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    indices, count = narrowed(indices, size), len(indices)
    if not count:
        return indices, values
    indices = jnp.where(indices < -size, size, jnp.where(indices < 0, indices + size, indices))
    distinct, slots = jnp.unique(indices, size=count, fill_value=size, return_inverse=True)
    slots = jnp.where(indices < size, slots, count)
    return distinct, jnp.zeros_like(values).at[slots].add(values, mode="drop")


def _scalar(factor: Any) -> Any:
    if isinstance(factor, Rows) or not is_array(factor) or shape_of(factor):
        raise TypeError(f"a Rows can be scaled only by one number: {_CURE}.")
    return factor
