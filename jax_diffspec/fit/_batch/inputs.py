"""The inputs of a batch: which leaves differ between its fits, and what each fit gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from .._data import Data, as_array, is_list_of_numbers, is_ready, own_copy, with_own_arrays
from .._types import Array, PyTree, Selector


class _Mapped(NamedTuple):
    """A leaf that differs between the fits.

    Attributes:
        place: how an error names it.
        values: the leaf, with the axis of the fits in front.
        needs_converting: whether it is data that a fit would widen or convert. That is done to one
            chunk at a time, so that there is no second copy of all the data.
    """

    place: str
    values: Array
    needs_converting: bool

    def chunk(self, numbers: np.ndarray) -> Array:
        values = self.values[numbers]
        return as_array(values, self.place) if self.needs_converting else values

    def one(self, number: int | None) -> Array:
        """The leaf of one fit; for `None`, a made-up one of that form."""
        if number is None:
            return jnp.ones(self.values.shape[1:], self.chunk(np.arange(0)).dtype)
        leaf = self.chunk(np.array([number]))[0, ...]
        # As an array of JAX, a raw key is not taken for unsigned data.
        return leaf if self.needs_converting else jax.device_put(leaf)


class _Tree:
    """The start or the arguments, with the leaves that are mapped, by position."""

    def __init__(self, tree: PyTree, axes: PyTree, is_data: bool) -> None:
        is_leaf = is_list_of_numbers if is_data else None
        pairs, self._treedef = jax.tree.flatten_with_path(tree, is_leaf)
        self._tree = tree
        # The result reads the start later, when the user's may have changed.
        self._leaves = [leaf if is_data else own_copy(leaf) for _, leaf in pairs]
        self.mapped: dict[int, _Mapped] = {}
        label = "args" if is_data else "params"
        for position, axis in enumerate(_axis_of_each_leaf(tree, axes, is_leaf, label)):
            path, _ = pairs[position]
            leaf = self._leaves[position]
            if axis is not None and _is_numeric(leaf):
                place = f"{label} at {jax.tree_util.keystr(path, simple=True, separator='.')!r}"
                needs_converting = is_data and not is_ready(leaf)
                values = _with_the_axis_first(leaf, axis, place)
                self.mapped[position] = _Mapped(place, values, needs_converting)

    def holding(self, leaves: dict[int, Array]) -> PyTree:
        """The tree with these in the place of its mapped leaves."""
        if not self.mapped:
            return self._tree
        return jax.tree.unflatten(self._treedef, (dict(enumerate(self._leaves)) | leaves).values())

    def one(self, number: int | None) -> PyTree:
        return self.holding({position: x.one(number) for position, x in self.mapped.items()})

    def chunk(self, numbers: np.ndarray) -> dict[int, Array]:
        return {position: leaf.chunk(numbers) for position, leaf in self.mapped.items()}


class Inputs:
    """`(params, *args)` under `vmap`'s `in_axes`.

    Attributes:
        count: the number of fits.
        has_many_starts: whether any leaf of the start is mapped.
        common: the arrays among the arguments that all the fits share.
    """

    def __init__(
        self, params: PyTree, args: Sequence[PyTree], in_axes: PyTree, wrt: Selector | None
    ) -> None:
        if in_axes is None or isinstance(in_axes, int):
            in_axes = (in_axes,) * (1 + len(args))
        if not isinstance(in_axes, tuple | list) or len(in_axes) != 1 + len(args):
            raise ValueError(
                f"in_axes is {in_axes!r}, but needs {1 + len(args)} entries: one for params, and "
                "one for each argument. Give None for what all the fits share."
            )
        self._params = _Tree(params, in_axes[0], is_data=False)
        if not self._params.mapped:
            self._params = _Tree(with_own_arrays(params, wrt), None, is_data=False)
        self._args = _Tree(tuple(args), tuple(in_axes[1:]), is_data=True)
        self.count = _common_length([*self._params.mapped.values(), *self._args.mapped.values()])
        self.has_many_starts = bool(self._params.mapped)

        self._data = Data(self._args.one(0 if self.count else None))
        arrays = self._data.arrays.items()
        self.common = {position: x for position, x in arrays if position not in self._args.mapped}

    def one(self, number: int | None) -> tuple[PyTree, Sequence[PyTree]]:
        """The start and the arguments of one fit; for `None`, made-up ones of their form."""
        return self._params.one(number), self._args.one(number)

    def all_starts(self) -> PyTree:
        """The start with a leading axis for the fits in each of its numbers and arrays."""

        def repeated(leaf: Any) -> Any:
            if _is_key(leaf):
                return jnp.broadcast_to(leaf, (self.count, *leaf.shape))
            if _is_numeric(leaf):
                return np.broadcast_to(leaf, (self.count, *np.shape(leaf)))
            return leaf

        own = {position: leaf.values for position, leaf in self._params.mapped.items()}
        leaves, treedef = jax.tree.flatten(self._params.holding(own))
        leaves = [leaf if n in own else repeated(leaf) for n, leaf in enumerate(leaves)]
        return jax.tree.unflatten(treedef, leaves)

    def is_finite_start(self) -> np.ndarray:
        """For each fit. A start that was guessed from data with NaN in them is not."""
        is_finite = np.ones(self.count, bool)
        for _, values, _ in self._params.mapped.values():
            if not _is_key(values):
                is_finite &= np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        return is_finite

    def first_finite_start(self) -> int | None:
        is_finite = self.is_finite_start()
        return int(is_finite.argmax()) if is_finite.any() else None

    def chunk(self, numbers: np.ndarray) -> tuple[dict[int, Array], dict[int, Array]]:
        """The mapped leaves of these fits."""
        return self._params.chunk(numbers), self._args.chunk(numbers)

    def traced(self, own: Any, common: dict[int, Array]) -> tuple[PyTree, Sequence[PyTree]]:
        """The start and the arguments of one fit, from its part of a `chunk`."""
        own_params, own_args = own
        return self._params.holding(own_params), self._data.arguments(common | own_args)


def _is_numeric(leaf: Any) -> bool:
    is_array = hasattr(leaf, "dtype") or hasattr(leaf, "__array__")  # a DataFrame has no dtype
    return is_array or isinstance(leaf, list | int | float | complex)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _axis_of_each_leaf(tree: PyTree, axes: PyTree, is_leaf: Any, label: str) -> list[Any]:
    def spread(axis: Any, subtree: PyTree) -> list[Any]:
        return [axis] * len(jax.tree.leaves(subtree, is_leaf))

    prefix, treedef = jax.tree.flatten(axes, lambda axis: axis is None)
    try:
        try:
            subtrees = treedef.flatten_up_to(tree)  # type: ignore[attr-defined]
        except ValueError:  # a frozen tree matches no plain one, but has the same leaves
            subtrees = treedef.flatten_up_to(jds.unfreeze(tree))  # type: ignore[attr-defined]
    except ValueError as error:
        raise ValueError(
            f"in_axes does not match {label}. Give an int or None for each whole argument, or a "
            "prefix of its tree with those as leaves."
        ) from error
    pairs = zip(prefix, subtrees, strict=True)
    return [each for axis, subtree in pairs for each in spread(axis, subtree)]


def _with_the_axis_first(leaf: Any, axis: Any, place: str) -> Array:
    is_key = _is_key(leaf)
    array = leaf if is_key else np.asanyarray(leaf)
    if not isinstance(axis, int | np.integer) or not -array.ndim <= axis < array.ndim:
        raise ValueError(
            f"in_axes gives {axis!r} for {place}, which has shape {array.shape}. Give one of its "
            "axes, or None if all the fits share it."
        )
    return (jnp if is_key else np).moveaxis(array, axis, 0)


def _common_length(mapped: list[_Mapped]) -> int:
    if not mapped:
        raise ValueError(
            "in_axes maps nothing, so there is only one fit. Give the axis along which the data "
            "differ, as in in_axes=(None, None, 0), or call least_squares."
        )
    first = mapped[0]
    for other in mapped[1:]:
        if len(other.values) != len(first.values):
            raise ValueError(
                f"{first.place} has {len(first.values)} fits along its mapped axis, but "
                f"{other.place} has {len(other.values)}. Give them one length, or give None in "
                "in_axes for what all the fits share."
            )
    return len(first.values)
