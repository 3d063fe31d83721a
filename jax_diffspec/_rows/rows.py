"""A derivative that is zero outside a few rows."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from .._declare import exporting, static_json
from .._declare.leaf_kinds import ArrayStandIn, is_array, shape_of
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, Buffer, DType, Shape
from . import seal, slots
from .seal import CURE

# A pickle of the leaves of a `Rows` from 0.4.0 looks for this name here.
_no_randomness = seal.no_randomness


class Rows(ArrayStandIn, metaclass=seal.NamesTheCure):
    """The derivative of a table of which few rows were read. `grad(..., rows=)` gives it.

    It can be scaled, cast, and added to a table or to another `Rows`. A stack of them, as `vmap` or
    `scan` gives, is joined by `sum(0)` or `mean(0)`. A tool that computes with every leaf of a tree
    fails on it.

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
    shape: Shape
    _sealed: jax.Array
    # Whether each row is known to have one slot, in order. That is not known of one that was put
    # together from leaves, which `jax.tree.map` may have concatenated or shuffled.
    _is_merged = False

    def __init__(self, indices: Buffer, values: Buffer, shape: Sequence[int]) -> None:
        indices = jnp.asarray(indices)
        values = jnp.asarray(values)
        shape = tuple(shape)
        are_numbers = indices.ndim == 1 and jnp.issubdtype(indices.dtype, jnp.integer)
        if not shape or not are_numbers or values.shape != indices.shape + shape[1:]:
            raise ValueError(
                f"a Rows of shape {shape} got indices of {indices.dtype}{list(indices.shape)} and "
                f"values of shape {values.shape}. Give a vector of integers, and a row for each."
            )
        indices, self.values = slots.merged(indices, values, shape[0])
        self._sealed = seal.sealed(indices, shape[0])
        self.shape = shape
        self._is_merged = True

    @property
    def indices(self) -> jax.Array:
        """Each row once, in increasing order. Spare slots follow, with the index `shape[0]`."""
        self._refuse_a_tangent()
        indices: jax.Array = seal.unsealed(self._sealed, self.shape[0])
        return indices

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values."""
        return self.values.dtype

    def todense(self) -> jax.Array:
        """The derivative as `jax.grad` gives it, with the size of the table."""
        self._refuse_a_tangent()
        dense: jax.Array = _dense(self)
        return dense

    def astype(self, dtype: DType) -> Rows:
        """The same rows, with their values in another float or complex dtype."""
        if not jnp.issubdtype(dtype, jnp.inexact):
            raise TypeError(
                f"a Rows holds floats or complex numbers, and cannot be cast to {dtype}. "
                "Cast its todense()."
            )
        return with_values(self, self.values.astype(dtype))

    def sum(self, axis: int | None = None) -> Rows:
        """Joins a stack of `Rows`, as `vmap`, `scan` or `lax.map` gives, by adding them.

        Args:
            axis: an axis of the stack, counted from the front.

        Returns:
            A `Rows` with the slots of them all. It costs what those do, whatever the table's size.

        Examples:
            >>> gradient = jds.grad(lambda table, ids: table[ids].sum(), rows=True)
            >>> stacked = jax.vmap(gradient, (None, 0))(jnp.ones(4), jnp.array([[0, 2], [2, 3]]))
            >>> print(stacked.sum(0).todense())
            [1. 0. 2. 1.]
        """
        size = self.shape[0]
        indices, values = slots.joined(self.indices, self.values, size, self._stack_axis(axis))
        joined = _assembled(self.shape, (seal.sealed(indices, size), values))
        joined._is_merged = True
        return joined

    def mean(self, axis: int | None = None) -> Rows:
        """As `sum`, divided by the length of that axis of the stack."""
        count = self.values.shape[self._stack_axis(axis)]
        # In half precision the sum may overflow where the mean does not.
        is_coarse = self.dtype.itemsize < 4
        precise = self.astype(jnp.float32) if is_coarse else self
        total = precise.sum(axis)
        return with_values(total, _divided(total.values, count)).astype(self.dtype)

    def _refuse_a_tangent(self) -> None:
        sealed: AnyLeaf = self._sealed
        if sealed is NoTangent or getattr(sealed, "dtype", None) == jax.float0:
            raise TypeError(
                "this is the derivative of a Rows, which has values but no indices. Call "
                "Rows(primal.indices, tangent.values, primal.shape), or todense() inside the "
                "function that you differentiate."
            )

    def _stack_axis(self, axis: int | None) -> int:
        stack = self.values.shape[: -len(self.shape)]
        if not stack:
            raise ValueError(
                "sum and mean join a stack of Rows, as vmap or scan gives, but this is a single "
                "Rows. To reduce over the table's own axes, call todense() first."
            )
        if not isinstance(axis, int | np.integer) or not 0 <= axis < len(stack):
            raise ValueError(
                f"axis={axis} is no axis of this stack of Rows, which has shape {stack}. Give one, "
                "counted from the front, as in sum(0); or call todense() first."
            )
        return operator.index(axis)

    def __len__(self) -> NoReturn:
        raise TypeError(
            "a Rows has no one length. Write rows.shape[0] for the rows of its table, or "
            "len(rows.indices) for its slots."
        )

    def __bool__(self) -> NoReturn:
        raise TypeError("a Rows is neither true nor false. Write rows.values.any().")

    def _compare(self, other: object) -> Any:
        if not is_array(other):
            return NotImplemented  # so that Python finds it unequal to `None` or `NoTangent`
        raise TypeError("a Rows cannot be compared. Compare its values, or its todense().")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _compare
    __hash__ = object.__hash__  # which defining `__eq__` would take away

    def __repr__(self) -> str:
        # `jax.tree.map` may have put anything in the place of the leaves.
        has_ids = isinstance(self._sealed, jax.Array | np.ndarray) and _is_seal(self._sealed)
        indices = self.indices if has_ids else self._sealed
        return f"Rows(indices={indices!r}, values={self.values!r}, shape={self.shape})"

    def __getstate__(self) -> tuple[jax.Array, jax.Array, Shape]:
        return self.indices, self.values, self.shape

    def __setstate__(self, state: tuple[jax.Array, jax.Array, Shape]) -> None:
        indices, self.values, self.shape = state
        self._sealed = seal.sealed(indices, self.shape[0])

    def __array__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"a Rows is not an array: {CURE}.")

    def __neg__(self) -> Rows:
        return with_values(self, -self.values)

    def __mul__(self, factor: Buffer) -> Rows:
        return with_values(self, self.values * _scalar(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Buffer) -> Rows:
        return with_values(self, self.values / _scalar(divisor))

    def __add__(self, other: Rows | Buffer) -> Buffer:
        if type(other) is int and other == 0:  # where Python's `sum` starts
            return self
        if not is_array(other):
            return NotImplemented
        self._check_beside(other)
        if isinstance(other, Rows):
            indices = jnp.concatenate([self.indices, other.indices])
            return Rows(indices, jnp.concatenate([self.values, other.values]), self.shape)
        table = jnp.asarray(other, jnp.result_type(other, self.values))
        return slots.add_rows(table, self.indices, self.values.astype(table.dtype))

    __radd__ = __add__

    def __sub__(self, other: Rows | Buffer) -> Buffer:
        return self + -other

    def __rsub__(self, other: Rows | Buffer) -> Buffer:
        return -self + other

    def paired_with(self, other: Rows | Buffer) -> tuple[jax.Array, jax.Array]:
        """The values of this and of `other` at the rows that this has, for an inner product."""
        self._check_beside(other)
        rows = in_order(self)
        if other is self:
            return rows.values, rows.values
        if not isinstance(other, Rows):
            return rows.values, slots.take(other, rows.indices)
        other = in_order(other)
        return rows.values, slots.rows_at(rows.indices, other.indices, other.values)

    def _check_beside(self, other: Rows | Buffer) -> None:
        """Refuses to combine this with another shape, or to combine stacks."""
        if shape_of(other) != self.shape:
            raise ValueError(
                f"a Rows of shape {self.shape} met the shape {shape_of(other)}. Nothing is "
                "broadcast: give a table of its own shape, or call todense()."
            )
        for rows in (self, other):
            if isinstance(rows, Rows):
                refuse_a_batch(rows, "a Rows")


def _assembled(shape: Shape, children: Iterable[AnyLeaf]) -> Rows:
    """A `Rows` from its sealed indices and its values, with no check and no merging."""
    rows = object.__new__(Rows)
    rows.shape = shape
    rows._sealed, rows.values = children
    return rows


_INDICES = jax.tree_util.GetAttrKey("_sealed")
_VALUES = jax.tree_util.GetAttrKey("values")


def _flatten_with_keys(rows: Rows) -> tuple[list[tuple[Any, AnyLeaf]], Shape]:
    return [(_INDICES, rows._sealed), (_VALUES, rows.values)], rows.shape


jax.tree_util.register_pytree_with_keys(Rows, _flatten_with_keys, _assembled)


def with_values(rows: Rows, values: jax.Array) -> Rows:
    """The same slots, with other values."""
    result = _assembled(rows.shape, (rows._sealed, values))
    result._is_merged = rows._is_merged
    return result


def in_order(rows: Rows) -> Rows:
    """With one slot for each row, as a norm or an optimizer needs."""
    return rows if rows._is_merged else Rows(rows.indices, rows.values, rows.shape)


def refuse_a_batch(rows: Rows, place: str) -> None:
    if rows.values.ndim != len(rows.shape):
        raise ValueError(
            f"{place} is a stack of Rows, as vmap or scan gives. Join it with sum(0) or mean(0), "
            "as in jax_diffspec.tree.map(lambda g: g.mean(0), stacked); compute with it under "
            "vmap; or call todense()."
        )


@jax.jit
def _dense(rows: Rows) -> Buffer:
    if rows.values.ndim > len(rows.shape):
        return jax.vmap(_dense)(rows)
    return rows + jnp.zeros(rows.shape, rows.dtype)


@functools.partial(jax.jit, static_argnums=1)
def _divided(values: jax.Array, count: int) -> jax.Array:
    return values / count


def _is_seal(leaf: AnyLeaf) -> bool:
    """Whether an array holds sealed indices, as keys or as the bare data of keys."""
    is_bare = leaf.dtype == np.uint32 and leaf.shape[-1:] == seal.KEY_SHAPE
    return bool(is_bare or jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def _scalar(factor: Buffer) -> Buffer:
    if isinstance(factor, Rows) or not is_array(factor) or shape_of(factor):
        raise TypeError(f"a Rows can be scaled only by one number: {CURE}.")
    return factor


exporting.allow_with(Rows, "jax_diffspec.Rows", static_json.encoded, static_json.decoded)
