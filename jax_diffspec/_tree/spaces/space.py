"""A class with a tangent space, and the functions that were declared for it.

An instance of such a class is a *point*. In the methods, `place` and `path` are only for errors.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from ..._declare import errors
from ..._declare.leaf_kinds import Kind, dtype_of, is_array, is_tracer, kind_of, shape_of
from ..._declare.specs import TangentSpace
from ..._declare.types import AnyLeaf, Buffer, PyTree
from ..._jax_tools.varying import varying_like
from .batches import Batches


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chart:
    """A point, with the zero tangent whose leaves are differentiated in its place."""

    point: PyTree
    zero: PyTree


class Space:
    """Calls the functions that the user declared, and checks what comes back."""

    def __init__(self, name: str, declared: TangentSpace) -> None:
        self.name = name
        self.declared = declared
        self.batches = Batches(declared)

    def chart(self, point: PyTree, place: str) -> Chart:
        zero = self.batches.zero(point, place)
        tracers = [leaf for leaf in jax.tree.leaves(point) if is_tracer(leaf)]
        if tracers:
            zero = jax.tree.map(lambda leaf: _varying_if_float(leaf, tracers), zero)
        return Chart(point, zero)

    def refusal(self, place: str) -> Exception:
        """The error for a zero tangent with no floats in it."""
        return TypeError(
            f"{place}: zero= of {self.name} returned what cannot be a tangent. Return a pytree of "
            "float or complex arrays, with no class in it that has a tangent space."
        )

    def perturb(self, point: PyTree, tangent: PyTree, path: str) -> PyTree:
        """The point moved along a tangent, by the function that derivatives go through."""
        if self.declared.perturb is self.declared.retract:
            return self.retract(point, tangent, path)
        return self.batches.map(self.declared.perturb, point, tangent)

    def retract(self, point: PyTree, tangent: PyTree, path: str) -> PyTree:
        """The point moved along a tangent, as an update moves it."""
        moved = self.batches.map(self.declared.retract, point, tangent)
        return like_point(point, moved, "retract", path)

    def local(self, start: PyTree, end: PyTree, place: str) -> PyTree:
        """The tangent at `start` that leads to `end`."""
        if self.declared.local is None:
            raise TypeError(
                f"{place} is a {self.name}, whose tangent space has no local=, so a change in it "
                "cannot be written as a tangent. Pass local=(x, y) -> tangent to "
                "register_tangent_space, or use arrays made from it."
            )
        return self.batches.map(self.declared.local, start, end)


def _varying_if_float(leaf: AnyLeaf, likes: list[Buffer]) -> AnyLeaf:
    """Where each device has a point of its own, it needs a tangent of its own too."""
    return varying_like(leaf, *likes) if kind_of(leaf) is Kind.FLOAT else leaf


def like_point(point: PyTree, moved: PyTree, function: str, path: str) -> PyTree:
    """`moved`, in the dtypes of `point`; refused unless it has that type and those shapes."""
    name = type(point).__name__
    what = errors.place(f"{function}= of {name}", path)
    cure = f"Return a {name} with the static data, shapes and dtypes of the one given."
    old_leaves, treedef = jax.tree_util.tree_flatten_with_path(point)
    new_leaves, new_treedef = jax.tree.flatten(moved)
    if type(moved) is not type(point):
        raise TypeError(f"{what} returned a {type(moved).__name__}. {cure}")
    if new_treedef != treedef:  # type: ignore[operator]
        raise TypeError(f"{what} changed the tree from {treedef} to {new_treedef}. {cure}")

    any_was_cast = False
    for index, ((keys, old), new) in enumerate(zip(old_leaves, new_leaves, strict=True)):
        field = jax.tree_util.keystr(keys, simple=True, separator=".")
        if shape_of(new) != shape_of(old):
            raise ValueError(
                f"{what} changed the shape of {field!r} from {shape_of(old)} to {shape_of(new)}. "
                f"{cure} For a batch, give batch_shape=."
            )
        if not is_array(old) or not is_array(new) or dtype_of(new) == dtype_of(old):
            continue
        if not _differ_only_in_precision(old, new):
            raise TypeError(
                f"{what} changed the dtype of {field!r} from {dtype_of(old)} to "
                f"{dtype_of(new)}. {cure}"
            )
        new_leaves[index] = jnp.asarray(new, dtype_of(old))
        any_was_cast = True
    return jax.tree.unflatten(treedef, new_leaves) if any_was_cast else moved


def _differ_only_in_precision(old: AnyLeaf, new: AnyLeaf) -> bool:
    both_are_floats = kind_of(old) is Kind.FLOAT and kind_of(new) is Kind.FLOAT
    return both_are_floats and jnp.iscomplexobj(new) == jnp.iscomplexobj(old)
