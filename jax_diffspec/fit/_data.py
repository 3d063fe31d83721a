"""The arguments of a fit, as people hold them and as JAX needs them."""

from __future__ import annotations

import contextlib
import copy
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds


class Data:
    """The `*args` of the residuals.

    Attributes:
        arrays: the leaves that are traced, by their position among all the leaves.
        lists: those that were lists of numbers, as NumPy arrays.
        places: how an error names each leaf.
    """

    def __init__(self, args: Sequence[Any]) -> None:
        pairs, self._treedef = jax.tree.flatten_with_path(args, is_leaf=is_list_of_numbers)
        self.arrays: dict[int, jax.Array] = {}
        self.lists: dict[int, np.ndarray] = {}
        self._leaves = [leaf for _, leaf in pairs]
        self._notes = []
        self.places = []
        for position, (path, leaf) in enumerate(pairs):
            place = f"args at {jax.tree_util.keystr(path, simple=True, separator='.')!r}"
            self.places.append(place)
            if isinstance(leaf, list):
                # It is not traced, so that the function can still branch on its items.
                self.lists[position] = as_array(leaf, place)
            elif is_ready(leaf):
                self.arrays[position] = leaf
            elif hasattr(leaf, "dtype") and np.asarray(leaf).dtype.kind in "biufc":
                self.arrays[position] = jnp.asarray(as_array(leaf, place))
            elif hasattr(leaf, "dtype"):
                self._notes.append(
                    f"{place} has dtype {leaf.dtype}, which JAX cannot compute with. If it holds "
                    "data, convert it with np.asarray(..., dtype=float)."
                )

    def arguments(self, arrays: dict[int, jax.Array]) -> Sequence[Any]:
        """The arguments, with these in the place of `self.arrays`."""
        leaves = dict(enumerate(self._leaves)) | self.lists | arrays
        arguments: Sequence[Any] = jax.tree.unflatten(self._treedef, leaves.values())
        return arguments

    def with_floats_at(self, position: int) -> Data:
        other = copy.copy(self)
        other.arrays, other.lists = dict(self.arrays), dict(self.lists)
        holder: dict[int, Any] = other.lists if position in self.lists else other.arrays
        holder[position] = holder[position].astype(float)
        return other

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Adds the likely causes to a type error from the user's function."""
        try:
            yield
        except TypeError as error:
            for note in self._notes:
                error.add_note(note)
            if isinstance(error, jax.errors.TracerArrayConversionError):
                error.add_note(
                    "A fit differentiates the function. Write jnp.exp for np.exp, and so on, and "
                    "pass a table's columns as arguments of their own."
                )
            raise


def with_own_arrays(params: Any, wrt: Any) -> Any:
    """The start with copies of its NumPy arrays, which the user may change after the fit."""
    if not any(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(params)):
        return params
    # A map over the tree itself would part the Variables that an NNX model shares.
    halves = jds.partition(params, wrt=wrt, constraints=False)
    return jds.combine(*jax.tree.map(own_copy, halves))


def own_copy(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def is_list_of_numbers(node: Any) -> bool:
    """Whether it is a list of numbers, or a list of such lists that all have one shape."""
    if type(node) is not list or not node:
        return False
    if all(isinstance(item, numbers.Complex) for item in node):
        return True
    return all(map(is_list_of_numbers, node)) and len({np.shape(item) for item in node}) == 1


def is_ready(leaf: Any) -> bool:
    """Whether it is an array of JAX that needs no conversion."""
    return isinstance(leaf, jax.Array) and not _may_overflow(leaf)


def _may_overflow(array: jax.Array) -> bool:
    """Whether it holds unsigned or short integers, for which `-t` or `t**2` would wrap around."""
    is_raw_key = array.dtype == np.uint32 and array.shape[-1:] == (2,)
    is_short = array.dtype in (np.int8, np.int16)
    return is_short or (jnp.issubdtype(array.dtype, jnp.unsignedinteger) and not is_raw_key)


def as_array(given: Any, place: str) -> np.ndarray:
    """In JAX's widest dtype of its kind. Integers stay integers, since they may be indices."""
    if np.ma.is_masked(given):
        raise ValueError(
            f"{place} has masked entries, which JAX would fit too. Leave them out of each array, "
            "as x[~y.mask] does; or pass y.filled(1) and y.mask, and set the masked residuals to 0 "
            "with jnp.where."
        )
    exact = np.asarray(given)
    kind = {"b": bool, "i": int, "u": int, "c": complex}.get(exact.dtype.kind, float)
    array = exact.astype(jax.dtypes.canonicalize_dtype(kind))
    if kind is int and not np.array_equal(array, exact):
        raise ValueError(
            f"{place} holds integers that {array.dtype} cannot. Subtract an offset from them, or "
            "convert them to floats."
        )
    return array
