"""Where a wrapped optimizer stands during one update, in free coordinates.

A buffer's `number` counts among the buffers that train. Every constraint is held as an `Only`, here
called `only`: the entries that move, which may be all, and perhaps a set that they are kept in.
"""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from .._constraints import checks, steps
from .._declare.leaf_kinds import dtype_of, is_stand_in, shape_of
from .._declare.types import Buffer, PyTree
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .._jax_tools.devices import sharded_like
from .._jax_tools.varying import varying_like
from .equinox_updates import as_updates
from .gradient_shapes import read_gradient
from .state import coordinates_to_store


class Position:
    """The parameters in free coordinates. It takes a gradient there, and a step back.

    Attributes:
        coordinates: the maps between the buffers and their free coordinates.
        parts: the parameters taken apart, with the buffers that the optimizer moves chosen.
        with_followers: the same, with the buffers that follow others by a tie chosen too.
        tree: the form of the free tree, which the inner optimizer sees.
        free: the free coordinates of each buffer, by its number.
    """

    def __init__(self, coordinates: Coordinates, stored: PyTree) -> None:
        """`stored` has the coordinates that the last update left in the state, or is `None`."""
        self.coordinates = coordinates
        self.parts = coordinates.parts
        self.tree = FreeTree(self.parts, attributes=True)
        self.with_followers = coordinates.ties.with_followers(self.parts)

        self.free = self.parts.buffers
        for number, only in coordinates.constrained.items():
            checks.refuse_outside(only, self.free[number], coordinates.place(number))
            self.free[number] = coordinates.entries(number)
        self._resume_sets(stored)

    def _resume_sets(self, stored: PyTree) -> None:
        """Replaces the entries of each buffer that is kept in a set by their free coordinates.

        Stored coordinates are finer than the value, so they are used while they still lead to it.
        """
        coordinates = self.coordinates
        numbers = [number for number in self.tree.order if number in coordinates.sets]
        arrays = jax.tree.leaves(stored)

        stored_shapes = [shape_of(array) for array in arrays]
        needed_shapes = [coordinates.free_shapes[number].shape for number in numbers]
        if stored_shapes != needed_shapes:
            positions = [self.parts.chosen[number] for number in numbers]
            paths = self.parts.choosing(positions).paths
            raise ValueError(
                f"the state was made for other constraints than those that now hold, at {paths}. "
                "Call init again, or refit it with jax_diffspec.transfer_state."
            )

        for number, array in zip(numbers, arrays, strict=True):
            previous = jnp.asarray(array, coordinates.free_shapes[number].dtype)
            self.free[number] = steps.resume(coordinates.sets[number], self.free[number], previous)

    def free_params(self) -> PyTree:
        """The free tree at this position."""
        return self.tree.of_arrays(self.free)

    def params(self, free_tree: PyTree) -> PyTree:
        """The user's tree at any free tree, such as one that a line search tries."""
        return self.coordinates.params(self.tree.buffers(free_tree))

    def free_gradient(self, gradient: PyTree, what: str, at: PyTree = None) -> PyTree:
        """A gradient of the user's tree as one of the free tree, by the chain rule.

        The rule is applied at the free tree `at`, or else here. Errors call the gradient `what`.
        """
        gradients = read_gradient(self.with_followers, gradient, what)
        free = self.free if at is None else self.tree.buffers(at)

        ties = self.coordinates.ties
        if ties.followers:
            # The gradient of a follower counts towards the buffers that it follows.
            point = self.parts if at is None else self.coordinates.filled(free)
            gradients = ties.gathered(self.parts.with_leaves(point.leaves), gradients)

        free_gradients = list(gradients)
        for number in self.coordinates.constrained:
            free_gradients[number] = self._through_constraint(
                number, free[number], gradients[number]
            )
        return self.tree.of_arrays(free_gradients)

    def _through_constraint(self, number: int, free: jax.Array, gradient: Buffer) -> jax.Array:
        """The free gradient of one constrained buffer, for each example if it has such an axis."""
        if is_stand_in(gradient):
            raise ValueError(
                f"{self.coordinates.place(number)} has a constraint, but its gradient is a Rows. "
                "Leave it out of rows=, or apply the map to the rows that you look up."
            )
        natural = jnp.asarray(gradient)
        pull_back = functools.partial(self._pulled_back, number, free)
        has_examples = natural.ndim > len(shape_of(self.coordinates.buffer(number)))
        if has_examples:
            return jax.vmap(pull_back)(natural)
        return pull_back(natural)

    def _pulled_back(self, number: int, free: jax.Array, gradient: jax.Array) -> jax.Array:
        """Picks the entries that move, and pulls their gradient back through the map to the set."""
        only = self.coordinates.constrained[number]
        if only.picks_entries:
            # Else the compiler would sum the whole gradient of a sharded table on every device.
            gradient = sharded_like(gradient, self.coordinates.buffer(number))
        gradient = only.of(gradient)
        if number not in self.coordinates.sets:
            return gradient
        from_free = self.coordinates.sets[number].from_free
        # Each device may have its own gradient for a buffer that they share.
        value, pull_back = jax.vjp(from_free, varying_like(free, gradient))
        free_gradient: jax.Array = pull_back(varying_like(gradient.astype(value.dtype), value))[0]
        return free_gradient

    def after(self, step: PyTree, gradient: PyTree) -> tuple[PyTree, PyTree]:
        """From a step of the free tree, the updates of the user's tree and coordinates to store.

        The user's `gradient` only tells in which form Equinox needs the updates.
        """
        coordinates = self.coordinates
        updates = self.tree.buffers(step)
        new_free = list(self.free)

        # In a set, a step of the coordinates becomes a change of the entries that move.
        for number, constraint in coordinates.sets.items():
            entries = coordinates.entries(number)
            updates[number], new_free[number] = steps.take(
                constraint, entries, self.free[number], updates[number]
            )

        # The entries that `only` leaves out get an update that changes nothing.
        for number, only in coordinates.constrained.items():
            buffer = coordinates.buffer(number)
            change = updates[number].astype(dtype_of(buffer))
            # Adding +0.0 would turn a pruned weight of -0.0 into +0.0.
            updates[number] = only.spread(change, buffer, fill=-0.0)

        to_store = None
        if coordinates.sets:
            to_store = coordinates_to_store(coordinates, new_free)
        if coordinates.ties.followers:
            updates = coordinates.ties.updates(self.parts, updates)

        update_tree = self.with_followers.derivative(updates, keep_structure=False)
        return as_updates(update_tree, gradient, self.with_followers), to_store
