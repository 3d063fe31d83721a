"""An optax transformation that sees tangent buffers only.

The user's optimizer, called the inner one here, never sees the user's tree. It sees the free tree,
which has one array of unconstrained coordinates for each buffer that trains. One update goes:

1. `Wrapper._resume` finds the `Position` of the parameters in those coordinates.
2. `Position.free_gradient` takes the user's gradient to them, by the chain rule.
3. `Wrapper._step` runs the inner optimizer there.
4. `Position.after` takes its step back to updates of the user's tree.

Parameters come as a list of "halves". There is one, except under `optax.lookahead`, which has fast
parameters and slow ones. The gradient belongs to the first half.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import Any, Literal

import jax

from .._declare.leaf_kinds import Kind, is_array, is_stand_in, shape_and_dtype
from .._declare.libraries import nnx
from .._declare.types import Constraints, PyTree, Selector
from .._free.assignment import names_a_set, names_entries_or_groups
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree, with_plain_dicts
from .._tree.parts import Parts, take_apart
from .._tree.read_tangent import check_shapes
from .._tree.training import parameters
from . import nnx_optimizer, optax_facts
from .abstract_params import coordinates_at, copy_of, start_of
from .gradient_shapes import check_state_kept_its_shapes, fits_only_by_example, shapes
from .lazy import optax
from .lost_axes import refuse_lost_axes
from .masks import AS_A_FUNCTION, refuse_unfit_masks
from .nnx_view import refuse_a_misleading_state
from .optax_facts import OptState, Update
from .position import Position
from .recentring import recentred
from .record import entries_of, record_of
from .stamps import UNKNOWN, Stamp, stamped, unstamped
from .state import (
    ConstrainedState,
    coordinates_to_store,
    in_the_form_of,
    refuse_a_foreign_state,
)
from .step_by_rows import update_by_rows


def wrap_optimizer(
    optimizer: optax.GradientTransformation,
    wrt: Selector | None = None,
    *,
    constraints: Constraints | Literal[False] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Makes an optax optimizer see, and keep state for, tangent buffers only.

    The optimizer sees the buffers of `partition`'s `free`, under the model's own key paths. Its
    updates hold `NoTangent` in every other slot, so both `jax_diffspec.apply_updates` and
    `optax.apply_updates` leave those alone. The wrapper goes outermost, around `chain`,
    `MultiSteps` and the like.

    Where a buffer has a constraint, the optimizer sees its free coordinates and their gradient.
    The updates come back in natural units, and `update` needs `params`. If any buffer is kept in a
    set, the optimizer's own state is `state.inner`.

    Args:
        optimizer: any optax transformation.
        wrt: narrows it to some tangent buffers, as for `grad`.
        constraints: a dict from path patterns to constraints, which adds to those of the fields.
            A later entry wins, and `None` lifts one.

    Returns:
        An optax transformation of the user's own parameters and gradients.

    Examples:
        >>> import optax
        >>> A = SparseMatrix.fromdense(jnp.eye(2))
        >>> optimizer = jds.wrap_optimizer(optax.sgd(0.25))
        >>> updates, state = optimizer.update(jds.grad(SparseMatrix.sum)(A), optimizer.init(A), A)
        >>> print(jds.apply_updates(A, updates).data)
        [0.75 0.75]
    """
    optax = optax_facts.library()
    if isinstance(constraints, Mapping):
        constraints = dict(constraints)  # a copy, which the caller's later changes do not reach
    wrapper = Wrapper(optimizer, wrt, constraints)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    """The arguments of `wrap_optimizer`, whose result holds this object's `init` and `update`."""

    inner: optax.GradientTransformation
    wrt: Selector | None
    constraints: Constraints | Literal[False] | None = None

    def init(self, params: PyTree) -> OptState:
        """The inner optimizer's state for the free tree, with what `update` needs beside it."""
        if optax_facts.is_placeholder(params):
            return self._form_of_a_state(params)
        optax_facts.refuse_shared_halves(params)
        halves = self.coordinates(params)
        if nnx_optimizer.is_state(params):
            refuse_a_misleading_state(halves[0], lambda model: self.coordinates(model)[0])
        starts = [start_of(half) for half in halves]

        free_trees = []
        for half, start in zip(halves, starts, strict=True):
            free_trees.append(FreeTree(half.parts, attributes=True).holding(start))
        state = with_plain_dicts(self._inner_init(optax_facts.joined(free_trees)))
        refuse_lost_axes(self.inner, halves[0])

        if halves[0].sets:
            to_store = optax_facts.joined(list(map(coordinates_to_store, halves, starts)))
            # A copy, since the optimizer may keep these arrays too, and none can be donated twice.
            state = ConstrainedState(state, jax.tree.map(copy_of, to_store))
        return stamped(state, self._stamp_for(params, halves[0]))

    def _inner_init(self, free_tree: PyTree) -> OptState:
        """The inner optimizer's `init`, with a clearer error if a mask does not fit."""
        try:
            return self.inner.init(free_tree)
        except (TypeError, ValueError) as error:
            refuse_unfit_masks(self.inner, optax_facts.halves(free_tree)[0])
            error.add_note(f"For a mask or labels, use jax_diffspec.mask. {AS_A_FUNCTION}")
            raise

    def update(
        self, updates: PyTree, state: OptState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, OptState]:
        """One step. The gradient is called `updates`, as in every optax transformation."""
        gradient = updates
        extra = nnx_optimizer.extra_arguments_for(params, extra)
        if optax_facts.is_an_average(state):
            _refuse_to_drop_buffers(gradient, self.wrt)
        state, stamp = unstamped(state)
        positions, inner_state = self._resume(gradient, state, stamp or Stamp(), params)
        here = positions[0]

        free_gradient = here.free_gradient(gradient, "the gradient")
        if free_gradient is None:
            # Nothing trains. The inner optimizer would take the empty free tree, which is `None`,
            # for missing parameters, so it is not called.
            free_steps = None
        else:
            free_trees = [position.free_params() for position in positions]
            free_params = None if params is None else optax_facts.joined(free_trees)
            free_steps, inner_state = self._step(
                here, free_gradient, inner_state, free_params, extra
            )

        natural_updates, to_store = _after_steps(positions, free_steps, gradient)
        new_state = _outer_state(here.coordinates, inner_state, to_store)
        if here.parts.plan.has_mutables:
            # NNX's `sow` and `eval` change the treedef of a model, but that of the state must stay.
            new_state = in_the_form_of(state, new_state)
        if stamp is not None and stamp.sets is None and not nnx_optimizer.is_state(gradient):
            # The state had no full record, but after this step it is in the present coordinates.
            stamp = record_of(here.coordinates, stamp.held)
        return natural_updates, stamped(new_state, stamp)

    def _resume(
        self, gradient: PyTree, state: OptState, stamp: Stamp, params: PyTree
    ) -> tuple[list[Position], OptState]:
        """The position of each half of the parameters, and the state of the inner optimizer."""
        if params is None:
            # The gradient has the form of the parameters, which is enough if none is constrained.
            halves = self.coordinates(gradient, "the gradient")
            _refuse_constraints_without_params(halves[0])
        else:
            halves = self.coordinates(params, held=stamp.held)
        if stamp.held and self.wrt is None:
            _refuse_gradients_of_held_buffers(gradient, stamp.held)
        if halves[0].parts.plan.optional and self.wrt is None:
            _refuse_gradients_of_other_variables(gradient)
        if stamp.entries:
            _refuse_changed_entries(stamp, halves[0])

        if not isinstance(state, ConstrainedState):
            return [Position(half, None) for half in halves], state
        stored_halves = optax_facts.halves(state.free_coordinates)
        pairs = zip(halves, stored_halves, strict=True)
        return [Position(half, stored) for half, stored in pairs], state.inner

    def _step(
        self,
        here: Position,
        gradient: PyTree,
        state: OptState,
        params: PyTree,
        extra: dict[str, Any],
    ) -> tuple[PyTree, OptState]:
        """The inner optimizer's update. `gradient`, `params` and the steps are all free trees.

        `params` is `None` if the user gave no parameters.
        """
        if params is None:
            like_params = jax.tree.map(shape_and_dtype, gradient, is_leaf=is_stand_in)
        else:
            like_params = params

        # A state stores a class's fields as a plain dict, and `nnx.Optimizer` makes a `State` of
        # each dict. The inner optimizer needs the containers that its own `init` would make.
        if here.tree.has_fields or here.parts.plan.has_mutables or nnx_optimizer.is_state(gradient):
            state = in_the_form_of(jax.eval_shape(self._inner_init, like_params), state)

        # A gradient may have a leading axis of examples, if the optimizer merges it as `dpsgd`
        # does. Only the shapes of the results can show whether it did.
        if params is None:
            by_example = fits_only_by_example(self.inner, state, like_params)
        else:
            by_example = shapes(here.tree.buffers(gradient)) != shapes(here.free)

        update = self._inner_update(here, gradient, extra)
        try:
            steps, new_state = update(gradient, state, params)
        except (ValueError, TypeError, AttributeError):
            refuse_a_foreign_state(jax.eval_shape(self._inner_init, like_params), state)
            raise

        first_step = optax_facts.halves(steps)[0]
        if by_example:
            if params is not None:
                _check_step_has_no_examples(here, first_step)
            check_state_kept_its_shapes(state, new_state)
        if params is not None:
            # The origin of a tangent space moves with each step, and stored positions must follow.
            new_state = recentred(self.inner.init, here.tree, params, first_step, new_state)
        if here.tree.has_fields:
            new_state = with_plain_dicts(new_state)
        return steps, new_state

    def _inner_update(self, here: Position, gradient: PyTree, extra: dict[str, Any]) -> Update:
        """The inner `update` with its extra arguments bound, and by rows if a gradient is so."""
        free_extra = {}
        for name, value in optax_facts.accepted(self.inner.update, extra).items():
            free_extra[name] = optax_facts.extra_argument(
                name, value, here.params, here.free_gradient
            )
        update = functools.partial(self.inner.update, **free_extra)

        has_rows = any(map(is_stand_in, here.tree.buffers(gradient)))
        if not has_rows:
            return update
        places = [here.parts.place(position) for position in here.parts.chosen]
        return functools.partial(update_by_rows, update, here.tree.key_paths(), places)

    def coordinates(
        self, params: PyTree, label: str = "params", held: tuple[str, ...] | None = None
    ) -> list[Coordinates]:
        """The coordinates of each half of the parameters. `held` is `Stamp.held`."""
        return [self._coordinates(half, label, held) for half in optax_facts.halves(params)]

    def _coordinates(self, tree: PyTree, label: str, held: tuple[str, ...] | None) -> Coordinates:
        if not nnx_optimizer.is_state(tree):
            return coordinates_at(parameters(tree, label, self.wrt), self.constraints)

        # `nnx.Optimizer` may have taken the Variables out of this `State`. The user's patterns are
        # for the paths that it had with them, so buffers are chosen on a tree that has those paths.
        restored = nnx_optimizer.with_variables(tree)
        if held is not None and not nnx.variables_in(tree):
            # Bare arrays do not show what trains, so this goes by what `init` saw.
            parts = _without_paths(parameters(restored, label), set(held))
        else:
            parts = parameters(restored, label, self.wrt)
        of_restored = coordinates_at(parts, self.constraints)

        # Both trees have the same leaves in the same order, so the choice carries over.
        parts = take_apart(tree, label)
        left_out = set(range(len(parts.leaves))).difference(of_restored.parts.chosen)
        return Coordinates(parts.leaving_out(left_out), of_restored.constrained, of_restored.ties)

    def _stamp_for(self, params: PyTree, coordinates: Coordinates) -> Stamp | None:
        """The stamp of a new state, or `None` if there is nothing to record."""
        held = None
        if nnx_optimizer.is_state(params):
            held = _held_paths(params, self.wrt)
        stamp = record_of(coordinates, held)
        # Even an empty stamp is needed if `_form_of_a_state` gives one, since treedefs must match.
        if stamp != Stamp(sets=()) or names_entries_or_groups(self.constraints):
            return stamp
        return None

    def _form_of_a_state(self, placeholder: PyTree) -> OptState:
        """A state for `optax.tree_map_params`, which gives a placeholder for the parameters.

        With no parameters to look at, only `constraints` can tell which form the state has.
        """
        state = self.inner.init(placeholder)
        if names_a_set(self.constraints):
            state = ConstrainedState(state, placeholder)
        if names_entries_or_groups(self.constraints):
            state = stamped(state, UNKNOWN)
        return state


def _after_steps(
    positions: list[Position], free_steps: PyTree, gradient: PyTree
) -> tuple[PyTree, PyTree]:
    """The updates of the user's tree, and the coordinates to store, each with its halves joined."""
    if len(positions) > 1 and free_steps:
        step_of_each = free_steps  # `lookahead` gives a pair
    else:
        step_of_each = [free_steps] * len(positions)

    all_updates = []
    all_to_store = []
    for position, step in zip(positions, step_of_each, strict=True):
        updates, to_store = position.after(step, gradient)
        all_updates.append(updates)
        all_to_store.append(to_store)
    return optax_facts.joined(all_updates), optax_facts.joined(all_to_store)


def _outer_state(coordinates: Coordinates, inner_state: OptState, to_store: PyTree) -> OptState:
    """The wrapper's state around that of the inner optimizer, before it is stamped."""
    if coordinates.constrained or coordinates.ties.followers:
        # A line search stores a gradient in free coordinates, which the user must not get back.
        inner_state = optax_facts.without_stored_value(inner_state)
    if coordinates.sets:
        return ConstrainedState(inner_state, to_store)
    return inner_state


def _without_paths(parts: Parts, paths: set[str]) -> Parts:
    leaves = parts.plan.leaves
    left_out = [position for position in parts.chosen if leaves[position].path in paths]
    return parts.leaving_out(left_out)


def _fixed_positions(parts: Parts) -> list[int]:
    """The positions of the leaves that do not train, in order."""
    return sorted(set(range(len(parts.leaves))).difference(parts.chosen))


def _held_paths(params: PyTree, wrt: Selector | None) -> tuple[str, ...] | None:
    """For the `State` of an NNX model, the paths of its floats that do not train."""
    parts = parameters(nnx_optimizer.with_variables(params), "params", wrt)
    fixed = [parts.plan.leaves[position] for position in _fixed_positions(parts)]
    paths = tuple(leaf.path for leaf in fixed if leaf.kind is Kind.FLOAT)
    if not paths and wrt is None:
        return None
    # Even an empty tuple tells `update` something: not to try `wrt` on bare arrays.
    return paths


def _check_step_has_no_examples(here: Position, step: PyTree) -> None:
    """Refuses a step that kept the gradient's axis of examples, since it would be broadcast."""
    of_step = here.parts.with_buffers(here.tree.buffers(step))
    of_params = here.parts.with_buffers(here.free)
    check_shapes(of_params, of_step.leaves, "the gradient")


def _refuse_constraints_without_params(coordinates: Coordinates) -> None:
    """The chain rule through a constraint or a tie needs the values of the parameters."""
    parts = coordinates.parts
    constrained = [parts.chosen[number] for number in coordinates.constrained]
    positions = constrained or coordinates.ties.followers
    if positions:
        raise ValueError(
            f"{parts.place(min(positions))} has a constraint, so update "
            "needs the parameters. Call update(gradient, state, params)."
        )


def _refuse_changed_entries(stamp: Stamp, coordinates: Coordinates) -> None:
    """Refuses a buffer whose `only` chooses other entries than when the state was made."""
    pairs = itertools.zip_longest(stamp.entries, entries_of(coordinates), fillvalue=("", ""))
    for (old_path, old_checksum), (path, checksum) in pairs:
        # The paths may differ: `nnx.Optimizer` gives other ones to `init` than to `update`.
        if checksum != old_checksum:
            changed = path or old_path or "the buffer"
            raise ValueError(
                f"the state was made for other entries of {changed!r} than only now chooses. Call "
                "init again, or refit it with jax_diffspec.transfer_state."
            )


def _refuse_gradients_of_held_buffers(gradient: PyTree, held: tuple[str, ...]) -> None:
    """Refuses a gradient for a buffer that did not train when the `nnx.Optimizer` was made.

    That optimizer hides frozen marks from `update`, which so cannot tell if one has been lifted.
    """
    parts = take_apart(nnx_optimizer.with_variables(gradient), "the gradient")
    for position in parts.chosen:
        if parts.plan.leaves[position].path in held:
            raise ValueError(
                f"{parts.place(position)} has an array, but that buffer did not train when the "
                "nnx.Optimizer was made. To train it, call jax_diffspec.transfer_state if it was "
                "frozen, or name it in wrap_optimizer's wrt= if it is no Param. To leave it, take "
                "the gradient with jax_diffspec.grad, or give wrap_optimizer a wrt= without it."
            )


def _refuse_gradients_of_other_variables(gradient: PyTree) -> None:
    """Whoever took a gradient by a Variable that is no Param may expect that to train."""
    parts = take_apart(gradient, "the gradient")
    if parts.plan.optional:
        raise ValueError(
            f"{parts.place(parts.plan.optional[0])} has an array, but the optimizer trains only "
            "Params by default. Give wrap_optimizer the gradient's wrt=, or wrt=nnx.Param."
        )


def _refuse_to_drop_buffers(tree: PyTree, wrt: Selector | None) -> None:
    """`optax.ema` returns parameters, so its result would lack each array that does not train."""
    parts = parameters(tree, "the tree", wrt)
    for position in _fixed_positions(parts):
        if is_array(parts.leaves[position]):
            raise ValueError(
                f"{parts.place(position)} does not train, so a wrapped optax.ema would leave it "
                "out of the average. Average parameters with "
                "jax_diffspec.tree.map(f, average, params, frozen=True)."
            )
