"""Keeping an optimizer from broadcasting a gradient of the wrong shape.

A gradient may have one more leading axis in every buffer, for examples, if the optimizer merges it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import jax

from .._declare.field_roles import Role
from .._declare.leaf_kinds import is_placeholder, is_stand_in, shape_of
from .._declare.no_tangent import NoTangent
from .._declare.types import Buffer, KeyPath, PyTree, Shape
from .._tree.parts import Parts, take_apart
from .._tree.read_tangent import align, check_shapes, refuse_other_patterns
from .optax_facts import OptState

if TYPE_CHECKING:
    import optax


def read_gradient(parts: Parts, gradient: PyTree, what: str) -> list[Buffer]:
    """The gradient of each chosen buffer of `parts`, checked to fit. Errors call it `what`."""
    aligned = align(parts, gradient, what)
    buffers = [aligned[position] for position in parts.chosen]
    for path, buffer in zip(parts.paths, buffers, strict=True):
        if buffer is NoTangent:
            raise ValueError(
                f"{what} has NoTangent at {path!r}, which the optimizer trains, so weight decay or "
                "momentum would move it. Give wrap_optimizer the same wrt= as the gradient, or "
                "one that leaves this buffer out. An nnx.Optimizer sees only the marks that the "
                "model had when it was made."
            )
    _refuse_split_gradients(parts, gradient, what)
    if _shapes_of_one_example(buffers) != shapes(parts.buffers):
        check_shapes(parts, aligned, what)
    refuse_other_patterns(parts, aligned, what)
    return [aligned[position] for position in parts.chosen]


def _refuse_split_gradients(parts: Parts, gradient: PyTree, what: str) -> None:
    """`jax.grad` gives each place of a shared NNX Variable only its own part of the gradient."""
    if not parts.plan.repeats:
        return
    gradient_parts = take_apart(gradient, what, Role.CONSTANT)
    paths = [leaf.path for leaf in gradient_parts.plan.leaves]
    by_path = dict(zip(paths, gradient_parts.leaves, strict=True))
    trained = set(parts.chosen)
    for position, leaf in enumerate(parts.plan.leaves):
        first_position = parts.plan.first_position(position)
        if first_position not in trained:
            continue
        first_path = parts.plan.leaves[first_position].path
        value = by_path.get(leaf.path)
        if value is not by_path.get(first_path) and not is_placeholder(value):
            raise ValueError(
                f"{what} has arrays of their own at {first_path!r} and at "
                f"{leaf.path!r}, which are one shared Variable. Take it with jax_diffspec.grad, "
                "which sums them."
            )


def shapes(tree: PyTree) -> list[Shape]:
    return [shape_of(leaf) for leaf in jax.tree.leaves(tree, is_stand_in)]


def _shapes_of_one_example(tree: PyTree) -> list[Shape] | None:
    """The shapes of the leaves without their first axis, or `None` if they share no such axis."""
    all_shapes = shapes(tree)
    first_axes = {shape[:1] for shape in all_shapes}
    if len(first_axes) != 1 or () in first_axes:
        return None
    return [shape[1:] for shape in all_shapes]


def fits_only_by_example(
    inner: optax.GradientTransformation, state: OptState, gradient: PyTree
) -> bool:
    """Whether a gradient fits the state only without its first axis. A misfit is an error.

    This serves an update with no parameters, where only the state shows the right shapes.
    """
    misfit = _first_misfit(jax.eval_shape(inner.init, gradient), state)
    if misfit is None:
        return False

    def init_for_one_example(examples: PyTree) -> OptState:
        return inner.init(jax.tree.map(lambda leaf: leaf[0], examples))

    if _shapes_of_one_example(gradient) is not None:
        state_for_one = jax.eval_shape(init_for_one_example, gradient)
        if _first_misfit(state_for_one, state) is None:
            return True
    raise _refusal(misfit)


def check_state_kept_its_shapes(state: OptState, new_state: OptState) -> None:
    """An axis of examples is for an optimizer such as `dpsgd`. Any other would broadcast it."""
    misfit = _first_misfit(new_state, state)
    if misfit is not None:
        raise _refusal(misfit)


class _Misfit(NamedTuple):
    """A leaf of the state whose shape is not the one that the gradient calls for."""

    path: KeyPath
    for_gradient: Shape
    in_state: Shape


def _first_misfit(for_gradient: OptState, state: OptState) -> _Misfit | None:
    """Compares the state that a gradient leads to with the actual one, on the leaves of both."""
    leaves = dict(jax.tree_util.tree_leaves_with_path(state))
    for path, leaf in jax.tree_util.tree_leaves_with_path(for_gradient):
        if path in leaves and shape_of(leaves[path]) != shape_of(leaf):
            return _Misfit(path, shape_of(leaf), shape_of(leaves[path]))
    return None


def _refusal(misfit: _Misfit) -> ValueError:
    name = jax.tree_util.keystr(misfit.path, simple=True, separator=".")
    return ValueError(
        f"the gradient for the state at {name!r} has shape {misfit.for_gradient}, but the state "
        f"has {misfit.in_state}. Nothing is broadcast: give the parameter's shape."
    )
