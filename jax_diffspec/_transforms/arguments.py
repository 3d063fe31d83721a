"""What JAX sees of an argument that is differentiated."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core import errors
from .._core.kinds import Kind
from .._core.selectors import narrow
from .._core.trees import Parts, take_apart

FLOATS = frozenset({Kind.FLOAT, Kind.OTHER_JAX_TYPE})
NUMBERS = FLOATS | {Kind.INTEGER, Kind.FLOAT0}
JAX_TYPES = NUMBERS | {Kind.KEY}

OUTPUT = -1


class Mode(NamedTuple):
    """How one transform differs from the others."""

    inputs: frozenset[Kind]  # the leaves that JAX's own transform accepts
    outputs: frozenset[Kind] = frozenset()  # none for a scalar, which is left to JAX
    order: int = 1
    filler_dtype: Any = None  # Jacobians refuse an empty list, so it gets an empty array


@dataclasses.dataclass(frozen=True)
class Buffers:
    """What JAX sees in place of a tree. It nests these by its own rules for each transform."""

    arrays: list[Any]
    owner: int  # the position of an argument, or OUTPUT

    def of(self, parts: Parts) -> list[Any]:
        """The arrays for the buffers of this tree, without a filler."""
        return self.arrays[: len(parts.chosen)]


jax.tree_util.register_dataclass(Buffers, ["arrays"], ["owner"])


def take_arguments_apart(args: Sequence[Any], argnums: Any, wrt: Any = None) -> dict[int, Parts]:
    several = isinstance(argnums, Iterable) and getattr(argnums, "ndim", 1) > 0
    numbers = map(operator.index, argnums if several else [argnums])
    # A number out of range is left for JAX to refuse.
    positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
    if len(set(positions)) < len(positions):
        raise TypeError(f"argnums gives {positions}, with a repeat. Name each only once.")
    inputs = [take_apart(args[i], f"argument {i}") for i in positions]
    if wrt is not None:
        inputs = narrow(inputs, wrt, one_mask_each=several)
    else:
        for parts in inputs:
            if Kind.CALLABLE_WITH_FLOATS in parts.plan.kinds:
                _warn_of_a_callable_with_floats(parts)
    return dict(zip(positions, inputs, strict=True))


def jax_accepts(parts: Parts, kinds: frozenset[Kind]) -> bool:
    return parts.plan.plain and parts.plan.kinds <= kinds


def as_buffers(arrays: list[Any], owner: int, mode: Mode) -> Buffers:
    if not arrays and mode.filler_dtype is not None:
        arrays = [jnp.zeros(0, mode.filler_dtype)]
    return Buffers(arrays, owner)


def differentiable(parts: Parts, accepted: frozenset[Kind]) -> Parts:
    """Refuses, as JAX would, a tree in which nothing could be differentiated."""
    kinds = parts.checked().plan.kinds
    if Kind.FLOAT in kinds or Kind.NO_TANGENT in kinds or kinds <= accepted:
        return parts
    position = next(i for i, node in enumerate(parts.plan.leaves) if node.kind not in accepted)
    leaf, kind = parts.leaves[position], parts.plan.leaves[position].kind
    raise TypeError(
        f"{parts.label} has no tangent buffer: {parts.place(position)} is "
        f"{getattr(leaf, 'dtype', type(leaf).__name__)} ({kind}), and no leaf is float or complex. "
        "Convert it to a float (3.0, not 3), or leave it out of what is differentiated."
    )


def _warn_of_a_callable_with_floats(parts: Parts) -> None:
    position = [x.kind for x in parts.plan.leaves].index(Kind.CALLABLE_WITH_FLOATS)
    name = type(parts.leaves[position]).__name__
    errors.warn(
        f"{parts.place(position)} is a {name}, a callable that is no pytree, so the floats in "
        f"it get no derivative. Declare it with jax_diffspec.register({name}); or, if they are "
        "fixed, keep it in a constant field or wrap it in a lambda."
    )
