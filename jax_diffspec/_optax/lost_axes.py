"""Refusing an optimizer that would treat a buffer differently once `only` has taken axes from it.

The entries that a mask chooses have one axis. So a weight decay for `ndim > 1` would leave them
out, and `muon` would take them for a bias. To see that, the optimizer is traced twice: on the
buffer's own shape, and on as many numbers with fewer axes. The two programs must do the same.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.leaf_kinds import shape_and_dtype, shape_of
from .._declare.types import PyTree, Shape
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from . import optax_facts

_ONLY_REARRANGE = {"broadcast_in_dim", "convert_element_type", "copy", "reshape", "squeeze"}


def refuse_lost_axes(optimizer: Any, coordinates: Coordinates) -> None:
    numbers = [number for number in coordinates.constrained if _loses_axes(coordinates, number)]
    if not numbers:
        return
    with_every_axis = _behaviour(optimizer, coordinates, numbers, flattened=[])
    if _behaviour(optimizer, coordinates, numbers, flattened=numbers) == with_every_axis:
        return
    for count, number in enumerate(numbers, 1):
        if _behaviour(optimizer, coordinates, numbers, numbers[:count]) != with_every_axis:
            whole, seen = shape_of(coordinates.buffer(number)), coordinates.free_shapes[number]
            raise ValueError(
                f"{coordinates.place(number)} has shape {whole}, but under only the optimizer sees "
                f"{seen.shape}, and it treats those differently. If a mask or labels test ndim, "
                "compute them from the parameters beforehand, or by jax_diffspec.mask. For one "
                "layer, give only a slice, which keeps the axis. For an optimizer of whole "
                "matrices, such as muon or adafactor, drop only, and chain a step that multiplies "
                "the updates by your mask."
            )


def _loses_axes(coordinates: Coordinates, number: int) -> bool:
    if not coordinates.constrained[number].picks_entries:
        return False
    whole = shape_of(coordinates.buffer(number))
    return len(whole) > max(len(coordinates.free_shapes[number].shape), 1) and 0 not in whole


def _behaviour(
    optimizer: Any, coordinates: Coordinates, numbers: Sequence[int], flattened: Sequence[int]
) -> list[Hashable] | None:
    """What a first step does to whole buffers, or `None` if the optimizer fails on those."""
    shapes = list(map(shape_and_dtype, coordinates.free_shapes))
    for number in numbers:
        shape = shape_of(coordinates.buffer(number))
        if number in flattened:
            shape = _with_fewer_axes(shape, max(len(shapes[number].shape), 1))
        shapes[number] = jax.ShapeDtypeStruct(shape, shapes[number].dtype)
    extra = optax_facts.accepted(optimizer.update, {"value": 1.0})

    def first_step(params: PyTree) -> PyTree:
        return optimizer.update(params, optimizer.init(params), params, **extra)

    try:
        traced = jax.make_jaxpr(first_step)(FreeTree(coordinates.parts, True).holding(shapes))
    except Exception:  # It may need more arguments, or hold arrays made for the chosen entries.
        return None
    return list(_operations(traced.jaxpr))


def _with_fewer_axes(shape: Shape, rank: int) -> Shape:
    joined = len(shape) - rank + 1
    return (math.prod(shape[:joined]), *shape[joined:])


def _operations(jaxpr: Any) -> Iterator[Hashable]:
    """Each operation on floats, with its constants and the sizes of its results.

    Those on integers are left out, since an index needs some for each axis.
    """
    for equation in jaxpr.eqns:
        for operand in filter(_is_float, equation.invars):
            if hasattr(operand, "val"):
                yield np.asarray(operand.val).tobytes()
        inner = [value for value in jax.tree.leaves(equation.params) if hasattr(value, "eqns")]
        for program in inner:
            yield from _operations(program)
        sizes = [math.prod(result.aval.shape) for result in filter(_is_float, equation.outvars)]
        if sizes and not inner and equation.primitive.name not in _ONLY_REARRANGE:
            yield equation.primitive.name, *sizes


def _is_float(variable: Any) -> bool:
    return bool(jnp.issubdtype(getattr(variable.aval, "dtype", bool), jnp.inexact))
