"""Where constraints meet the rest: between a tree's buffers and their free coordinates."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._constraints import checks
from .._constraints.base import free_of, value_of
from .._constraints.matrices import Orthogonal
from .._constraints.numerics import working_dtype
from .._constraints.only import Only
from .._declare.leaf_kinds import dtype_of, shape_of
from .._tree.parts import Parts
from .assignment import assign, refuse_floats_typed_as_ints
from .tangent_volume import log_jacobians
from .ties import Ties


class Coordinates:
    """One array for each buffer. That of a buffer with no constraint is the buffer itself.

    The buffers that follow from others by `ties` are left out of `parts`.
    """

    def __init__(self, parts: Parts, constrained: Mapping[int, Only], ties: Ties) -> None:
        self.parts, self.constrained, self.ties = parts, constrained, ties
        # The buffers that are kept in a set, rather than only narrowed to some entries.
        self.sets = {n: x.constraint for n, x in constrained.items() if x.constraint is not None}

    @classmethod
    def at(cls, parts: Parts, constraints: Any) -> Coordinates:
        """Those for these parameters, by their fields and the user's `constraints=`."""
        by_position, ties = assign(parts, constraints)
        parts = ties.without_followers(parts)
        constrained = {n: by_position[i] for n, i in enumerate(parts.chosen) if i in by_position}
        whole_sets = cls(parts, constrained, ties)
        for n, constraint in whole_sets.sets.items():
            if isinstance(constraint, Orthogonal):
                with jax.ensure_compile_time_eval():
                    piece = constraint.starting_at(whole_sets.entries(n))
                constrained[n] = constrained[n].within(piece)
        return cls(parts, constrained, ties)

    @classmethod
    def of_a_point(cls, parts: Parts, constraints: Any) -> Coordinates:
        """The same, for a caller that may also be given a derivative."""
        coordinates = cls.at(parts, constraints)
        if constraints is None and coordinates.constrained:
            number = min(coordinates.constrained)
            raise ValueError(
                f"{coordinates.place(number)} is declared {coordinates.constrained[number]!r}, and "
                "parameters cannot be told from their gradient. Pass constraints={} for "
                "parameters, to get free coordinates, or constraints=False for a derivative."
            )
        return coordinates

    def buffer(self, number: int) -> Any:
        return self.parts.leaves[self.parts.chosen[number]]

    def place(self, number: int) -> str:
        return self.parts.place(self.parts.chosen[number])

    def entries(self, number: int) -> jax.Array:
        """Those of a constrained buffer that move, in natural units."""
        buffer = self.buffer(number)
        return self.constrained[number].of(jnp.asarray(buffer, dtype_of(buffer)))

    def start(self) -> list[Any]:
        """The coordinates of the parameters as they stand."""
        refuse_floats_typed_as_ints(self.parts)
        free = self.parts.buffers
        for n, only in self.constrained.items():
            if n in self.sets:
                free[n] = checks.checked_start(only, free[n], self.place(n))
            else:
                free[n] = self.entries(n)
        return self.ties.checked(self.parts, free)

    @functools.cached_property
    def likes(self) -> list[Any]:
        """For each buffer, something with the shape and the dtype of its coordinates."""
        likes = self.parts.buffers
        for n, only in self.constrained.items():
            likes[n] = jax.ShapeDtypeStruct(only.shape(shape_of(likes[n])), dtype_of(likes[n]))
        known: dict[Any, Any] = {}  # many buffers share a constraint and a shape
        for n, constraint in self.sets.items():
            if (key := (id(constraint), likes[n])) not in known:
                known[key] = jax.eval_shape(functools.partial(free_of, constraint), likes[n])
            likes[n] = known[key]
        return likes

    def natural(self, number: int, free: Any) -> jax.Array:
        """The entries of a buffer that move, at these coordinates."""
        dtype = dtype_of(self.buffer(number))
        if number in self.sets:
            return value_of(self.sets[number], jnp.asarray(free), dtype)
        return jnp.asarray(free, dtype)

    def params(self, free: Sequence[Any]) -> Any:
        """The user's tree, as a differentiable function of the coordinates."""
        parts = self.filled(free)
        return parts.perturbed(parts.buffers)

    def filled(self, free: Sequence[Any]) -> Parts:
        """With every buffer in natural units, the tied ones too."""
        buffers = list(free)
        for n, only in self.constrained.items():
            buffers[n] = self.natural(n, free[n])
            if only.index:
                whole = jnp.asarray(self.buffer(n))
                if buffers[n].shape != only.shape(whole.shape):
                    raise ValueError(
                        f"the free coordinates of {self.place(n)} have shape {shape_of(free[n])}, "
                        f"but need {self.likes[n].shape}. For a batch, use jax.vmap."
                    )
                buffers[n] = only.put(buffers[n], whole)
        return self.ties.filled(self.parts, buffers)

    def log_jacobian(self, free: Sequence[Any]) -> jax.Array:
        terms = log_jacobians(self.parts.with_buffers(free))
        for n, constraint in self.sets.items():
            dtype = working_dtype(dtype_of(self.buffer(n)))
            terms.append(jnp.sum(constraint.log_jacobian(jnp.asarray(free[n], dtype))))
        with jax.numpy_dtype_promotion("standard"):
            return sum(terms, jnp.asarray(0.0))
