"""The inputs of a batch: which leaves differ between its fits, and what each fit gets."""

from __future__ import annotations

import copy
import math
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
        values: the leaf, with one axis for the fits in front.
        shape: that of the axes of the fits, as they were given.
        needs_converting: whether it is data that a fit would widen or convert. That is done to one
            chunk at a time, so that there is no second copy of all the data.
    """

    place: str
    values: Array
    shape: tuple[int, ...]
    needs_converting: bool

    def chunk(self, numbers: np.ndarray) -> Array:
        values = self.values[numbers]
        return as_array(values, self.place) if self.needs_converting else values

    def one(self, number: int | None) -> Array:
        """The leaf of one fit; for `None`, one of that form, with NaN if it can hold that."""
        if number is None:
            dtype = self.chunk(np.arange(0)).dtype
            filling = np.nan if jnp.issubdtype(dtype, jnp.inexact) else 1
            return jnp.full(self.values.shape[1:], filling, dtype)
        leaf = self.chunk(np.array([number]))[0, ...]
        # As an array of JAX, a raw key is not taken for unsigned data.
        return leaf if self.needs_converting else jax.device_put(leaf)


class _Tree:
    """The start or the arguments, with the leaves that are mapped, by position."""

    def __init__(self, tree: PyTree, axes: PyTree, ndim: int, is_data: bool) -> None:
        self._is_leaf = is_list_of_numbers if is_data else None
        self._tree = tree
        self.mapped: dict[int, _Mapped] = {}
        label = "args" if is_data else "params"
        pairs = jax.tree.leaves_with_path(tree, self._is_leaf)
        for position, axis in enumerate(_axis_of_each_leaf(tree, axes, self._is_leaf, label)):
            path, leaf = pairs[position]
            if axis is not None and _is_numeric(leaf):
                place = f"{label} at {jax.tree_util.keystr(path, simple=True, separator='.')!r}"
                # The result reads the start later, when the user's may have changed.
                values, shape = _with_the_fits_first(
                    leaf if is_data else own_copy(leaf), axis, ndim, place
                )
                self.mapped[position] = _Mapped(
                    place, values, shape, is_data and not is_ready(leaf)
                )
        if self.mapped and not is_data:
            self._tree = jax.tree.map(own_copy, tree)

    def holding(self, leaves: dict[int, Array]) -> PyTree:
        """The tree with these in the place of its mapped leaves."""
        if not self.mapped:
            return self._tree
        given, treedef = jax.tree.flatten(self._tree, self._is_leaf)
        return jax.tree.unflatten(treedef, (dict(enumerate(given)) | leaves).values())

    def one(self, number: int | None) -> PyTree:
        return self.holding({position: x.one(number) for position, x in self.mapped.items()})

    def chunk(self, numbers: np.ndarray) -> dict[int, Array]:
        return {position: leaf.chunk(numbers) for position, leaf in self.mapped.items()}


class Inputs:
    """`(params, *args)` under `vmap`'s `in_axes`.

    Attributes:
        shape: that of the axes of the fits. Here they are numbered along one.
        count: the number of fits.
        has_many_starts: whether any leaf of the start is mapped.
        common: the arrays among the arguments that all the fits share.
    """

    def __init__(
        self,
        params: PyTree,
        args: Sequence[PyTree],
        in_axes: PyTree,
        ndim: int,
        wrt: Selector | None,
    ) -> None:
        if not isinstance(ndim, int | np.integer) or ndim < 1:
            raise ValueError(
                f"batch_ndim is {ndim!r}. Give the number of axes of the fits: 1 or more."
            )
        if in_axes is None or isinstance(in_axes, int):
            in_axes = (in_axes,) * (1 + len(args))
        if not isinstance(in_axes, tuple | list) or len(in_axes) != 1 + len(args):
            raise ValueError(
                f"in_axes is {in_axes!r}, but needs {1 + len(args)} entries: one for params, and "
                "one for each argument. Give None for what all the fits share."
            )
        self.in_axes = in_axes[0], tuple(in_axes[1:])
        self._params = _Tree(params, in_axes[0], ndim, is_data=False)
        if not self._params.mapped:
            self._params = _Tree(with_own_arrays(params, wrt), None, ndim, is_data=False)
        self._args = _Tree(tuple(args), tuple(in_axes[1:]), ndim, is_data=True)
        self.shape = _common_shape([*self._params.mapped.values(), *self._args.mapped.values()])
        self.count = math.prod(self.shape)
        self.has_many_starts = bool(self._params.mapped)

        self._data: Data | None = Data(self._args.one(0 if self.count else None))
        arrays = self._data.arrays.items()
        self.common = {position: x for position, x in arrays if position not in self._args.mapped}

    def without_args(self) -> Inputs:
        """The starts alone, which is all that a result must keep."""
        starts = copy.copy(self)
        starts._args = _Tree((), (), 1, is_data=True)
        starts._data = None
        starts.common = {}
        return starts

    def one(self, number: int | None) -> tuple[PyTree, Sequence[PyTree]]:
        """The start and the arguments of one fit; for `None`, made-up ones of their form."""
        return self._params.one(number), self._args.one(number)

    def all_starts(self) -> PyTree:
        """The start with the axes of the fits in front, in each of its numbers and arrays."""

        def repeated(leaf: Any) -> Any:
            if is_key(leaf):
                return jnp.broadcast_to(leaf, (*self.shape, *leaf.shape))
            if _is_numeric(leaf):
                return np.broadcast_to(leaf, (*self.shape, *np.shape(leaf)))
            return leaf

        own = {position: self.in_shape(x.values) for position, x in self._params.mapped.items()}
        leaves, treedef = jax.tree.flatten(self._params.holding(own))
        leaves = [leaf if n in own else repeated(leaf) for n, leaf in enumerate(leaves)]
        return jax.tree.unflatten(treedef, leaves)

    def in_shape(self, array: Array) -> Array:
        """An array with a row for each fit, on the axes of the fits."""
        return array.reshape((*self.shape, *array.shape[1:]))

    def is_finite_start(self) -> np.ndarray:
        """For each fit. A start that was guessed from data with NaN in them is not."""
        is_finite = np.ones(self.count, bool)
        for _, values, _, _ in self._params.mapped.values():
            if not is_key(values):
                is_finite &= np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        return is_finite

    def first_finite_start(self) -> int | None:
        is_finite = self.is_finite_start()
        return int(is_finite.argmax()) if is_finite.any() else None

    def with_largest_integers(self, positions: Sequence[int], numbers: np.ndarray) -> set[int]:
        """For the argument at each position, which of these fits has its largest integer."""
        found = set()
        for position in positions:
            sizes = np.zeros(self.count)
            if leaf := self._args.mapped.get(position):
                axes = tuple(range(1, leaf.values.ndim))
                ends = leaf.values.min(axes, initial=0), leaf.values.max(axes, initial=0)
                sizes = abs(np.array(ends, float)).max(axis=0)
            found.add(int(numbers[sizes[numbers].argmax()]))
        return found

    def chunk(self, numbers: np.ndarray) -> tuple[dict[int, Array], dict[int, Array]]:
        """The mapped leaves of these fits."""
        return self._params.chunk(numbers), self._args.chunk(numbers)

    def traced(self, own: Any, common: dict[int, Array]) -> tuple[PyTree, Sequence[PyTree]]:
        """The start and the arguments of one fit, from its part of a `chunk`."""
        own_params, own_args = own
        args = self._data.arguments(common | own_args) if self._data else ()
        return self._params.holding(own_params), args


def _is_numeric(leaf: Any) -> bool:
    is_array = hasattr(leaf, "dtype") or hasattr(leaf, "__array__")  # a DataFrame has no dtype
    return is_array or isinstance(leaf, list | int | float | complex)


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _axis_of_each_leaf(tree: PyTree, axes: PyTree, is_leaf: Any, label: str) -> list[Any]:
    triples, _ = axes_and_subtrees(tree, axes, label)
    return [axis for _, axis, subtree in triples for _ in jax.tree.leaves(subtree, is_leaf)]


def axes_and_subtrees(tree: PyTree, axes: PyTree, label: str) -> tuple[list[Any], Any]:
    """The path, the axis and the subtree for each leaf of `axes`; and the treedef of `axes`."""
    prefix, treedef = jax.tree.flatten_with_path(axes, lambda axis: axis is None)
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
    return [(*pair, subtree) for pair, subtree in zip(prefix, subtrees, strict=True)], treedef


def _with_the_fits_first(
    leaf: Any, axis: Any, ndim: int, place: str
) -> tuple[Array, tuple[int, ...]]:
    """The leaf with the axes of the fits in front and made into one, and their shape."""
    holds_keys = is_key(leaf)
    array = leaf if holds_keys else np.asanyarray(leaf)
    is_axis = isinstance(axis, int | np.integer) and -array.ndim <= axis < array.ndim
    if not is_axis or axis % array.ndim + ndim > array.ndim:
        wanted = "one of its axes" if ndim == 1 else f"the first of {ndim} axes that hold the fits"
        raise ValueError(
            f"in_axes gives {axis!r} for {place}, which has shape {array.shape}. Give {wanted}, "
            "or None if all the fits share it."
        )
    array = (jnp if holds_keys else np).moveaxis(array, range(axis, axis + ndim), range(ndim))
    shape = array.shape[:ndim]
    return array.reshape((math.prod(shape), *array.shape[ndim:])), shape


def _common_shape(mapped: list[_Mapped]) -> tuple[int, ...]:
    if not mapped:
        raise ValueError(
            "in_axes maps nothing, so there is only one fit. Give the axis along which the data "
            "differ, as in in_axes=(None, None, 0), or call least_squares."
        )
    first = mapped[0]
    for other in mapped[1:]:
        if other.shape != first.shape:
            one, another = (" by ".join(map(str, leaf.shape)) for leaf in (first, other))
            raise ValueError(
                f"{first.place} has {one} fits where it is mapped, but {other.place} has "
                f"{another}. Give them as many, or give None in in_axes for what the fits share."
            )
    return first.shape
