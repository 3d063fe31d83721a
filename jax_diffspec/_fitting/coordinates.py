"""Where constraints meet the rest: between a tree's buffers and their free coordinates."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._constraints import checks, steps
from .._constraints.base import free_of, value_of
from .._constraints.entries import Only
from .._constraints.numerics import working_dtype
from .._spaces.volume import log_jacobians
from .._trees.leaves import dtype_of, shape_of
from .._trees.parts import Parts


class Coordinates:
    """One array for each buffer. That of a buffer with no constraint is the buffer itself."""

    def __init__(self, parts: Parts, constrained: Mapping[int, Only]) -> None:
        self.parts, self.constrained = parts, constrained
        # The buffers that are kept in a set, rather than only narrowed to some entries.
        self.sets = {n: x.constraint for n, x in constrained.items() if x.constraint is not None}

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
        free = self.parts.buffers
        for n, only in self.constrained.items():
            checks.refuse_outside(only, free[n], self.place(n))
            checks.warn_of_a_lossy_start(only, free[n], self.place(n))
            free[n] = self.entries(n)
        for n, constraint in self.sets.items():
            free[n] = steps.start(constraint, free[n])
        return free

    @functools.cached_property
    def likes(self) -> list[Any]:
        """For each buffer, something with the shape and the dtype of its coordinates."""
        likes = self.parts.buffers
        for n, only in self.constrained.items():
            likes[n] = jax.ShapeDtypeStruct(only.shape(shape_of(likes[n])), dtype_of(likes[n]))
        for n, constraint in self.sets.items():
            likes[n] = jax.eval_shape(functools.partial(free_of, constraint), likes[n])
        return likes

    def natural(self, number: int, free: Any) -> jax.Array:
        """The entries of a buffer that move, at these coordinates."""
        dtype = dtype_of(self.buffer(number))
        if number in self.sets:
            return value_of(self.sets[number], jnp.asarray(free), dtype)
        return jnp.asarray(free, dtype)

    def params(self, free: Sequence[Any]) -> Any:
        """The user's tree, as a differentiable function of the coordinates."""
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
        return self.parts.perturbed(buffers)

    def log_jacobian(self, free: Sequence[Any]) -> jax.Array:
        terms = log_jacobians(self.parts.with_buffers(free))
        for n, constraint in self.sets.items():
            dtype = working_dtype(dtype_of(self.buffer(n)))
            terms.append(jnp.sum(constraint.log_jacobian(jnp.asarray(free[n], dtype))))
        with jax.numpy_dtype_promotion("standard"):
            return sum(terms, jnp.asarray(0.0))
