"""A class with a tangent space, and the functions that were declared for it."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..._declare import errors
from ..._declare.leaf_kinds import Kind, dtype_of, is_array, kind_of, shape_of
from ..._declare.specs import TangentSpace
from .batches import Batches


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Chart:
    """A point, with the zero tangent whose leaves are differentiated in its place."""

    point: Any
    zero: Any


class Space:
    """Calls the functions that the user declared, and checks what comes back."""

    def __init__(self, name: str, declared: TangentSpace) -> None:
        self.name, self.declared, self.batches = name, declared, Batches(declared)

    def chart(self, point: Any, place: str) -> Chart:
        return Chart(point, self.batches.zero(point, place))

    def refusal(self, place: str) -> Exception:
        return TypeError(
            f"{place}: zero= of {self.name} returned what cannot be a tangent. Return a pytree of "
            "float or complex arrays, with no class in it that has a tangent space."
        )

    def perturb(self, node: Any, tangent: Any, path: str) -> Any:
        if self.declared.perturb is self.declared.retract:
            return self.retract(node, tangent, path)
        return self.batches.map(self.declared.perturb, node, tangent)

    def retract(self, node: Any, tangent: Any, path: str) -> Any:
        moved = self.batches.map(self.declared.retract, node, tangent)
        return like_point(node, moved, "retract", path)

    def local(self, start: Any, end: Any, place: str) -> Any:
        if self.declared.local is None:
            raise TypeError(
                f"{place} is a {self.name}, whose tangent space has no local=, so a change in it "
                "cannot be written as a tangent. Pass local=(x, y) -> tangent to "
                "register_tangent_space, or use arrays made from it."
            )
        return self.batches.map(self.declared.local, start, end)


def like_point(point: Any, moved: Any, function: str, path: str) -> Any:
    """`moved`, in the dtypes of `point`; refused unless it has that type and those shapes."""
    name = type(point).__name__
    what = errors.place(f"{function}= of {name}", path)
    cure = f"Return a {name} with the static data, shapes and dtypes of the one given."
    before, treedef = jax.tree_util.tree_flatten_with_path(point)
    after, new_treedef = jax.tree.flatten(moved)
    if type(moved) is not type(point):
        raise TypeError(f"{what} returned a {type(moved).__name__}. {cure}")
    if new_treedef != treedef:  # type: ignore[operator]
        raise TypeError(f"{what} changed the tree from {treedef} to {new_treedef}. {cure}")
    recast = False
    for index, ((keys, old), new) in enumerate(zip(before, after, strict=True)):
        field = jax.tree_util.keystr(keys, simple=True, separator=".")
        if shape_of(new) != shape_of(old):
            raise ValueError(
                f"{what} changed the shape of {field!r} from {shape_of(old)} to {shape_of(new)}. "
                f"{cure} For a batch, give batch_shape=."
            )
        if is_array(old) and is_array(new) and dtype_of(new) != dtype_of(old):
            floats = kind_of(old) is kind_of(new) is Kind.FLOAT
            if not floats or jnp.iscomplexobj(new) != jnp.iscomplexobj(old):
                raise TypeError(
                    f"{what} changed the dtype of {field!r} from {dtype_of(old)} to "
                    f"{dtype_of(new)}. {cure}"
                )
            after[index], recast = jnp.asarray(new, dtype_of(old)), True
    return jax.tree.unflatten(treedef, after) if recast else moved
