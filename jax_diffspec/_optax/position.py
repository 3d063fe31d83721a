"""Where a wrapped optimizer stands during one update, in free coordinates."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._constraints import checks, steps
from .._declare.leaf_kinds import dtype_of, is_stand_in, shape_of
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .._jax_tools.devices import sharded_like
from .equinox_updates import as_updates
from .gradient_shapes import read_gradient
from .state import kept


class Position:
    """`free` has the coordinates of the parameters: those that were kept, where they still hold."""

    def __init__(self, coordinates: Coordinates, kept: Any) -> None:
        self.coordinates, self.parts = coordinates, coordinates.parts
        self.tree = FreeTree(self.parts, attributes=True)
        self.with_followers = coordinates.ties.with_followers(self.parts)
        self.free = self.parts.buffers
        for n, only in coordinates.constrained.items():
            checks.refuse_outside(only, self.free[n], coordinates.place(n))
            self.free[n] = coordinates.entries(n)
        numbers = [n for n in self.tree.order if n in coordinates.sets]
        arrays = jax.tree.leaves(kept)
        if [shape_of(x) for x in arrays] != [coordinates.likes[n].shape for n in numbers]:
            paths = self.parts.choosing([self.parts.chosen[n] for n in numbers]).paths
            raise ValueError(
                f"the state was made for other constraints than those that now hold, at {paths}. "
                "Call init again, or refit it with jax_diffspec.transfer_state."
            )
        for n, array in zip(numbers, arrays, strict=True):
            stored = jnp.asarray(array, coordinates.likes[n].dtype)
            self.free[n] = steps.resume(coordinates.sets[n], self.free[n], stored)

    def params(self, free_tree: Any) -> Any:
        return self.coordinates.params(self.tree.buffers(free_tree))

    def free_gradient(self, given: Any, what: str, at: Any = None) -> Any:
        """The chain rule, at the free tree `at` or else here."""
        gradient = read_gradient(self.with_followers, given, what)
        free = self.free if at is None else self.tree.buffers(at)
        if self.coordinates.ties.followers:
            leaves = self.parts.leaves if at is None else self.coordinates.filled(free).leaves
            gradient = self.coordinates.ties.gathered(self.parts.with_leaves(leaves), gradient)
        result = list(gradient)
        for n in self.coordinates.constrained:
            if is_stand_in(gradient[n]):
                raise ValueError(
                    f"{self.coordinates.place(n)} has a constraint, but its gradient is a Rows. "
                    "Leave it out of rows=, or apply the map to the rows that you look up."
                )
            natural = jnp.asarray(gradient[n])
            pull = functools.partial(self._pulled_back, n, free[n])
            by_example = natural.ndim > len(shape_of(self.coordinates.buffer(n)))
            result[n] = jax.vmap(pull)(natural) if by_example else pull(natural)
        return self.tree.of_arrays(result)

    def _pulled_back(self, number: int, free: jax.Array, gradient: jax.Array) -> jax.Array:
        only = self.coordinates.constrained[number]
        if only.index:
            # Else the compiler would sum the whole gradient of a sharded table on every device.
            gradient = sharded_like(gradient, self.coordinates.buffer(number))
        gradient = only.of(gradient)
        if number not in self.coordinates.sets:
            return gradient
        value, pull = jax.vjp(self.coordinates.sets[number].from_free, free)
        result: jax.Array = pull(gradient.astype(value.dtype))[0]
        return result

    def after(self, step: Any, gradient: Any) -> tuple[Any, Any]:
        """From a step of the free tree, the updates in natural units and the new coordinates."""
        updates, free = self.tree.buffers(step), list(self.free)
        for n, constraint in self.coordinates.sets.items():
            entries = self.coordinates.entries(n)
            updates[n], free[n] = steps.take(constraint, entries, free[n], updates[n])
        for n, only in self.coordinates.constrained.items():
            buffer = self.coordinates.buffer(n)
            # Adding +0.0 would turn a pruned weight of -0.0 into +0.0.
            updates[n] = only.spread(updates[n].astype(dtype_of(buffer)), buffer, fill=-0.0)
        coordinates = kept(self.coordinates, free) if self.coordinates.sets else None
        if self.coordinates.ties.followers:
            updates = self.coordinates.ties.updates(self.parts, updates)
        tree = self.with_followers.derivative(updates, keep_structure=False)
        return as_updates(tree, gradient, (x.cls for x in self.parts.plan.branches)), coordinates
