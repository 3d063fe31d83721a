"""An optax transformation that sees tangent buffers only."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, is_array, is_stand_in, shape_and_dtype
from .._declare.libraries import nnx
from .._free.assignment import names_a_set, names_entries_or_groups
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree, with_plain_dicts
from .._tree.parts import take_apart
from .._tree.read_tangent import check_shapes
from .._tree.selectors import parameters
from . import optax_facts as optax_support
from .gradient_shapes import check_state_kept_its_shapes, fits_only_by_example, shapes
from .nnx_optimizer import is_state, with_variables
from .position import Position
from .recentring import recentred
from .stamps import UNKNOWN, Stamp, stamped, unstamped
from .state import (
    ConstrainedState,
    entries_of,
    groups_of,
    in_the_form_of,
    kept,
    refuse_a_foreign_state,
)
from .step_by_rows import update_by_rows

if TYPE_CHECKING:
    import optax


def wrap_optimizer(
    optimizer: optax.GradientTransformation, wrt: Any = None, *, constraints: Any = None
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
    optax = optax_support.library()
    constraints = dict(constraints) if isinstance(constraints, Mapping) else constraints
    wrapper = Wrapper(optimizer, wrt, constraints)
    return optax.GradientTransformationExtraArgs(wrapper.init, wrapper.update)


@dataclasses.dataclass(frozen=True, eq=False)
class Wrapper:
    inner: Any
    wrt: Any
    constraints: Any = None

    def coordinates(
        self, params: Any, label: str = "params", held: tuple[str, ...] | None = None
    ) -> list[Coordinates]:
        """Those of the parameters; for `lookahead`, of the fast ones and of the slow."""
        return [self._coordinates(tree, label, held) for tree in optax_support.halves(params)]

    def _coordinates(self, tree: Any, label: str, held: tuple[str, ...] | None) -> Coordinates:
        named = with_variables(tree)
        if named is not tree and held is not None and not nnx.variables_in(tree):
            parts = parameters(named, label)
            paths = set(held)
            parts = parts.leaving_out(i for i in parts.chosen if parts.plan.leaves[i].path in paths)
        else:
            parts = parameters(named, label, self.wrt)
        found = Coordinates.at(parts, self.constraints)
        if named is tree:
            return found
        parts = take_apart(tree, label)
        left_out = set(range(len(parts.leaves))).difference(found.parts.chosen)
        return Coordinates(parts.leaving_out(left_out), found.constrained, found.ties)

    def init(self, params: Any) -> Any:
        if optax_support.is_placeholder(params):
            return self._form_of_a_state(params)
        optax_support.refuse_shared_halves(params)
        starts = [(x, x.start()) for x in self.coordinates(params)]
        trees = [FreeTree(x.parts, attributes=True).of_arrays(start) for x, start in starts]
        try:
            state = with_plain_dicts(self.inner.init(optax_support.joined(trees)))
        except ValueError as error:
            error.add_note("For a mask or labels, give a function, or use jax_diffspec.mask.")
            raise
        coordinates = starts[0][0]
        if coordinates.sets:
            free = optax_support.joined([kept(x, start) for x, start in starts])
            # A copy, since the optimizer may keep these arrays too, and none can be donated twice.
            state = ConstrainedState(state, jax.tree.map(jnp.copy, free))
        held = _held_paths(params, self.wrt) if is_state(params) else None
        stamp = Stamp(entries_of(coordinates), groups_of(coordinates), held)
        is_needed = stamp != Stamp() or names_entries_or_groups(self.constraints)
        return stamped(state, stamp if is_needed else None)

    def _form_of_a_state(self, placeholder: Any) -> Any:
        """For `optax.tree_map_params`, which gives no parameters, so only the options tell."""
        state = self.inner.init(placeholder)
        if names_a_set(self.constraints):
            state = ConstrainedState(state, placeholder)
        return stamped(state, UNKNOWN if names_entries_or_groups(self.constraints) else None)

    def update(self, updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        if optax_support.is_an_average(state):
            _refuse_to_drop_buffers(updates, self.wrt)
        state, stamp = unstamped(state)
        positions, inner_state = self._resume(updates, state, stamp or UNKNOWN, params)
        here = positions[0]
        gradient = here.free_gradient(updates, "the gradient")
        steps = None
        if gradient is not None:  # else nothing trains, which optax takes for missing parameters
            free = optax_support.joined([x.tree.of_arrays(x.free) for x in positions])
            given = None if params is None else free
            steps, inner_state = self._step(here, gradient, inner_state, given, extra)
        steps = steps if len(positions) > 1 and steps else [steps] * len(positions)
        after = [x.after(step, updates) for x, step in zip(positions, steps, strict=True)]
        moves, coordinates = map(list, zip(*after, strict=True))

        if here.coordinates.constrained or here.coordinates.ties.followers:
            inner_state = optax_support.without_stored_value(inner_state)
        if here.coordinates.sets:
            inner_state = ConstrainedState(inner_state, optax_support.joined(coordinates))
        if here.parts.plan.has_nnx:  # `sow` and `eval` change the treedef of a model
            inner_state = in_the_form_of(state, inner_state)
        return optax_support.joined(moves), stamped(inner_state, stamp)

    def _resume(
        self, updates: Any, state: Any, stamp: Stamp, params: Any
    ) -> tuple[list[Position], Any]:
        """The position of each half of the parameters, and the state of the inner optimizer."""
        if params is not None:
            halves = self.coordinates(params, held=stamp.held)
        else:
            halves = self.coordinates(updates, "the gradient")
            parts, followers = halves[0].parts, halves[0].ties.followers
            if bound := [parts.chosen[n] for n in halves[0].constrained] or followers:
                raise ValueError(
                    f"{parts.place(min(bound))} has a constraint, so update "
                    "needs the parameters. Call update(gradient, state, params)."
                )
        if stamp.held and self.wrt is None:
            _refuse_gradients_of_held_buffers(updates, stamp.held)
        if stamp.entries and (changed := _changed_entries(stamp, halves[0])):
            raise ValueError(
                f"the state was made for other entries of {changed!r} than only now chooses. Call "
                "init again, or refit it with jax_diffspec.transfer_state."
            )
        if not isinstance(state, ConstrainedState):
            return [Position(x, None) for x in halves], state
        pairs = zip(halves, optax_support.halves(state.free_coordinates), strict=True)
        return [Position(x, its_own) for x, its_own in pairs], state.inner

    def _step(
        self, here: Position, gradient: Any, state: Any, free: Any, extra: dict[str, Any]
    ) -> tuple[Any, Any]:
        """The inner optimizer's update, all in free coordinates."""
        tree, parts = here.tree, here.parts

        like = (
            jax.tree.map(shape_and_dtype, gradient, is_leaf=is_stand_in) if free is None else free
        )

        def form() -> Any:
            return jax.eval_shape(self.inner.init, like)

        # The state stores fields as plain dicts, and `nnx.Optimizer` makes a `State` of each dict.
        if tree.has_fields or parts.plan.has_nnx or is_state(gradient):
            state = in_the_form_of(form(), state)
        if free is None:
            by_example = fits_only_by_example(self.inner, state, like)
        else:
            by_example = shapes(tree.buffers(gradient)) != shapes(here.free)
        extra = optax_support.accepted(self.inner.update, extra)
        for name, value in extra.items():
            extra[name] = optax_support.extra_argument(name, value, here.params, here.free_gradient)
        update = functools.partial(self.inner.update, **extra)
        if any(map(is_stand_in, tree.buffers(gradient))):
            places = [parts.place(position) for position in parts.chosen]
            update = functools.partial(update_by_rows, update, tree.key_paths(), places)
        try:
            steps, new_state = update(gradient, state, free)
        except (ValueError, TypeError, AttributeError):
            refuse_a_foreign_state(form(), state)
            raise

        step = optax_support.halves(steps)[0]
        if by_example:
            if free is not None:
                stepped = parts.with_buffers(tree.buffers(step))
                check_shapes(parts.with_buffers(here.free), stepped.leaves, "the gradient")
            check_state_kept_its_shapes(state, new_state)
        if free is not None:
            new_state = recentred(self.inner.init, tree, free, step, new_state)
        return steps, with_plain_dicts(new_state) if tree.has_fields else new_state


def _changed_entries(stamp: Stamp, coordinates: Coordinates) -> str | None:
    """The path of a buffer whose `only` is not the one that the state was made for."""
    pairs = itertools.zip_longest(stamp.entries, entries_of(coordinates), fillvalue=("", ""))
    for (old_path, old_checksum), (path, checksum) in pairs:
        # The paths may differ: `nnx.Optimizer` gives other ones to `init` than to `update`.
        if checksum != old_checksum:
            return path or old_path or "the buffer"
    return None


def _held_paths(params: Any, wrt: Any) -> tuple[str, ...] | None:
    """For the `State` of an NNX model, the paths of its floats that do not train."""
    parts = parameters(with_variables(params), "params", wrt)
    fixed = set(range(len(parts.leaves))).difference(parts.chosen)
    leaves = [parts.plan.leaves[position] for position in sorted(fixed)]
    paths = tuple(leaf.path for leaf in leaves if leaf.kind is Kind.FLOAT)
    # With no `wrt` to be tried on bare arrays, and nothing held, there is nothing to tell `update`.
    return paths if paths or wrt is not None else None


def _refuse_gradients_of_held_buffers(gradient: Any, held: tuple[str, ...]) -> None:
    """`nnx.Optimizer` hides the marks from `update`, which cannot tell if they have changed."""
    parts = take_apart(with_variables(gradient), "the gradient")
    for position in parts.chosen:
        if parts.plan.leaves[position].path in held:
            raise ValueError(
                f"{parts.place(position)} has an array, but that buffer did not train when the "
                "nnx.Optimizer was made. To train it, make the optimizer again. To leave it, take "
                "the gradient with jax_diffspec.grad, or give wrap_optimizer a wrt= without it."
            )


def _refuse_to_drop_buffers(tree: Any, wrt: Any) -> None:
    parts = parameters(tree, "the tree", wrt)
    for position in sorted(set(range(len(parts.leaves))).difference(parts.chosen)):
        if is_array(parts.leaves[position]):
            raise ValueError(
                f"{parts.place(position)} does not train, so a wrapped optax.ema would leave it "
                "out of the average. Average parameters with "
                "jax_diffspec.tree.map(f, average, params, frozen=True)."
            )
