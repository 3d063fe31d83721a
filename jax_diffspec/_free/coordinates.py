"""Converting between a tree's buffers and their free coordinates.

The model holds each buffer in natural units, such as a variance that must be positive. A solver
moves free coordinates instead, such as the logarithm of that variance, where any value is allowed.
`partition`, `ravel`, `explain` and the optimizer's wrapper all convert through `Coordinates`.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp

from .._constraints import checks
from .._constraints.base import Constraint, free_of, value_of
from .._constraints.matrices import Orthogonal
from .._constraints.numerics import evaluating_now_if_known, working_dtype
from .._constraints.only import Only
from .._declare.leaf_kinds import dtype_of, shape_of
from .._declare.types import Buffer, Constraints, PyTree
from .._tree.parts import Parts
from .assignment import assign, refuse_floats_typed_as_ints
from .tangent_volume import log_jacobians
from .ties import Ties


class Coordinates:
    """The free coordinates of a tree, as one array for each buffer that moves by itself.

    A buffer with no constraint is its own coordinates. A buffer goes by its `number`, which is its
    index in `parts.buffers`, and not by its position among all the leaves.

    Attributes:
        parts: the parameters. The buffers that follow from others by `ties` are left out.
        constrained: by number, which entries of a buffer move, and in which set.
        sets: by number, just the sets. A buffer with a bare `only` has none.
        ties: how the buffers that were left out follow from the others.
    """

    def __init__(self, parts: Parts, constrained: Mapping[int, Only], ties: Ties) -> None:
        self.parts = parts
        self.constrained = constrained
        self.ties = ties
        self.sets: dict[int, Constraint] = {}
        for number, only in constrained.items():
            if only.constraint is not None:
                self.sets[number] = only.constraint

    @classmethod
    def at(cls, parts: Parts, constraints: Constraints | Literal[False] | None) -> Coordinates:
        """The coordinates of these parameters, by their fields and the user's `constraints=`."""
        by_position, ties = assign(parts, constraints)
        parts = ties.without_followers(parts)
        constrained = {}
        for number, position in enumerate(parts.chosen):
            if position in by_position:
                constrained[number] = by_position[position]

        # A square orthogonal matrix cannot change its determinant, so its start decides its set.
        whole_sets = cls(parts, constrained, ties)
        for number, constraint in whole_sets.sets.items():
            if isinstance(constraint, Orthogonal):
                with evaluating_now_if_known(whole_sets.buffer(number)):
                    reachable = constraint.starting_at(whole_sets.entries(number))
                constrained[number] = constrained[number].within(reachable)
        return cls(parts, constrained, ties)

    @classmethod
    def of_a_point(
        cls, parts: Parts, constraints: Constraints | Literal[False] | None
    ) -> Coordinates:
        """As `at`, for a function that users call on both parameters and derivatives.

        A derivative has the classes of its parameters, but their constraints do not hold for it.
        So where a field declares one, the user must say which of the two this tree is.
        """
        coordinates = cls.at(parts, constraints)
        if constraints is None and coordinates.constrained:
            number = min(coordinates.constrained)
            raise ValueError(
                f"{coordinates.place(number)} is declared {coordinates.constrained[number]!r}, and "
                "parameters cannot be told from their gradient. Pass constraints={} for "
                "parameters, to get free coordinates, or constraints=False for a derivative."
            )
        return coordinates

    def buffer(self, number: int) -> Buffer:
        return self.parts.leaves[self.parts.chosen[number]]

    def place(self, number: int) -> str:
        """How an error names a buffer."""
        return self.parts.place(self.parts.chosen[number])

    def entries(self, number: int) -> jax.Array:
        """The entries of a constrained buffer that move, in natural units."""
        buffer = self.buffer(number)
        return self.constrained[number].of(jnp.asarray(buffer, dtype_of(buffer)))

    def start(self) -> list[Buffer]:
        """The coordinates of the parameters as they stand."""
        refuse_floats_typed_as_ints(self.parts)
        free = self.parts.buffers
        for number, only in self.constrained.items():
            if number in self.sets:
                free[number] = checks.checked_start(only, free[number], self.place(number))
            else:
                free[number] = self.entries(number)
        return self.ties.checked(self.parts, free)

    @functools.cached_property
    def free_shapes(self) -> list[Buffer]:
        """For each buffer, something with the shape and the dtype of its coordinates."""
        likes = self.parts.buffers
        for number, only in self.constrained.items():
            buffer = likes[number]
            likes[number] = jax.ShapeDtypeStruct(only.shape(shape_of(buffer)), dtype_of(buffer))

        # Many buffers share a constraint and a shape, and one trace serves them all.
        traced: dict[tuple[int, jax.ShapeDtypeStruct], jax.ShapeDtypeStruct] = {}
        for number, constraint in self.sets.items():
            key = (id(constraint), likes[number])
            if key not in traced:
                traced[key] = jax.eval_shape(functools.partial(free_of, constraint), likes[number])
            likes[number] = traced[key]
        return likes

    def natural(self, number: int, free: Buffer) -> jax.Array:
        """The entries of a buffer that move, in natural units, at these coordinates."""
        dtype = dtype_of(self.buffer(number))
        if number in self.sets:
            return value_of(self.sets[number], jnp.asarray(free), dtype)
        return jnp.asarray(free, dtype)

    def params(self, free: Sequence[Buffer]) -> PyTree:
        """The user's tree, as a differentiable function of the coordinates."""
        parts = self.filled(free)
        return parts.perturbed(parts.buffers)

    def filled(self, free: Sequence[Buffer]) -> Parts:
        """The parts at these coordinates, with every buffer in natural units, the tied ones too."""
        buffers = list(free)
        for number in self.constrained:
            buffers[number] = self._whole_buffer(number, free[number])
        return self.ties.filled(self.parts, buffers)

    def _whole_buffer(self, number: int, free: Buffer) -> jax.Array:
        """A constrained buffer at these coordinates, with the entries that `only` holds fixed."""
        only = self.constrained[number]
        entries = self.natural(number, free)
        if not only.picks_entries:
            return entries
        buffer = jnp.asarray(self.buffer(number))
        if entries.shape != only.shape(buffer.shape):
            raise ValueError(
                f"the free coordinates of {self.place(number)} have shape {shape_of(free)}, "
                f"but need {self.free_shapes[number].shape}. For a batch, use jax.vmap."
            )
        return only.put(entries, buffer)

    def log_jacobian(self, free: Sequence[Buffer]) -> jax.Array:
        """The log-determinant of the map to natural units, over tangent spaces and sets."""
        terms = log_jacobians(self.parts.with_buffers(free))
        for number, constraint in self.sets.items():
            dtype = working_dtype(dtype_of(self.buffer(number)))
            term = constraint.log_jacobian(jnp.asarray(free[number], dtype))
            terms.append(jnp.sum(term))
        with jax.numpy_dtype_promotion("standard"):
            return sum(terms, jnp.asarray(0.0))
