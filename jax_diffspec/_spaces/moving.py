"""Calling the `perturb` and `retract` of a tangent space, and checking what comes back."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from .._classes import errors
from .._trees.leaves import Kind, dtype_of, is_array, kind_of, shape_of
from .._trees.plan import Chart
from .batches import over_batch


def perturb(chart: Chart, point: Any, tangent: Any) -> Any:
    if chart.space.perturb is chart.space.retract:
        return retract(chart, point, tangent)
    return over_batch(chart.space, chart.space.perturb, point, tangent)


def retract(chart: Chart, point: Any, tangent: Any) -> Any:
    moved = over_batch(chart.space, chart.space.retract, point, tangent)
    return like_point(chart, point, moved, "retract")


def like_point(chart: Chart, point: Any, moved: Any, function: str) -> Any:
    """`moved`, in the dtypes of `point`; refused unless it has that type and those shapes."""
    name = type(point).__name__
    what = errors.place(f"{function}= of {name}", chart.path)
    cure = f"Return a {name} with the static data, shapes and dtypes of the one given."
    before, treedef = jax.tree_util.tree_flatten_with_path(point)
    after, new_treedef = jax.tree.flatten(moved)
    if type(moved) is not type(point):
        raise TypeError(f"{what} returned a {type(moved).__name__}. {cure}")
    if new_treedef != treedef:  # type: ignore[operator]
        raise TypeError(f"{what} changed the tree from {treedef} to {new_treedef}. {cure}")
    recast = False
    for index, ((path, old), new) in enumerate(zip(before, after, strict=True)):
        field = jax.tree_util.keystr(path, simple=True, separator=".")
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
