"""Keeping an optimizer from broadcasting a gradient of the wrong shape.

A gradient may have one more leading axis in every buffer, for examples, if the optimizer merges it.
"""

from __future__ import annotations

from typing import Any

import jax

from .._declare.field_roles import Role
from .._declare.leaf_kinds import is_placeholder, is_stand_in, shape_of
from .._declare.no_tangent import NoTangent
from .._tree.parts import Parts, take_apart
from .._tree.read_tangent import align, check_shapes, refuse_other_patterns


def read_gradient(parts: Parts, gradient: Any, what: str) -> list[Any]:
    found = align(parts, gradient, what)
    buffers = [found[i] for i in parts.chosen]
    for path, buffer in zip(parts.paths, buffers, strict=True):
        if buffer is NoTangent:
            raise ValueError(
                f"{what} has NoTangent at {path!r}, which the optimizer trains, so weight decay or "
                "momentum would move it. Give wrap_optimizer the same wrt= as the gradient, or "
                "one that leaves this buffer out. An nnx.Optimizer sees only the marks that the "
                "model had when it was made."
            )
    _refuse_split_gradients(parts, gradient, what)
    if _one_example(buffers) != shapes(parts.buffers):
        check_shapes(parts, found, what)
    refuse_other_patterns(parts, found, what)
    return buffers


def _refuse_split_gradients(parts: Parts, gradient: Any, what: str) -> None:
    """`jax.grad` gives each place of a shared NNX Variable only its own part of the gradient."""
    if not parts.plan.repeats:
        return
    given = take_apart(gradient, what, Role.CONSTANT)
    by_path = {leaf.path: x for leaf, x in zip(given.plan.leaves, given.leaves, strict=True)}
    trained = set(parts.chosen)
    for position, leaf in enumerate(parts.plan.leaves):
        first = parts.plan.first_position(position)
        here, there = by_path.get(leaf.path), by_path.get(parts.plan.leaves[first].path)
        if first in trained and here is not there and not is_placeholder(here):
            raise ValueError(
                f"{what} has arrays of their own at {parts.plan.leaves[first].path!r} and at "
                f"{leaf.path!r}, which are one shared Variable. Take it with jax_diffspec.grad, "
                "which sums them."
            )


def shapes(tree: Any) -> list[tuple[int, ...]]:
    return [shape_of(leaf) for leaf in jax.tree.leaves(tree, is_stand_in)]


def _one_example(tree: Any) -> list[tuple[int, ...]] | None:
    """The shapes without their first axis, if they share one."""
    found = shapes(tree)
    shared = len({shape[:1] for shape in found}) == 1 and all(found)
    return [shape[1:] for shape in found] if shared else None


def fits_only_by_example(inner: Any, state: Any, gradient: Any) -> bool:
    """Compares a gradient with the state, where there are no parameters. It refuses a misfit."""
    misfit = _first_misfit(jax.eval_shape(inner.init, gradient), state)
    if misfit and _one_example(gradient) is not None:
        one = jax.eval_shape(lambda g: inner.init(jax.tree.map(lambda x: x[0], g)), gradient)
        if not _first_misfit(one, state):
            return True
    if misfit:
        raise ValueError(misfit)
    return False


def check_state_kept_its_shapes(state: Any, new_state: Any) -> None:
    """An axis of examples is for an optimizer such as `dpsgd`. Any other would broadcast it."""
    if misfit := _first_misfit(new_state, state):
        raise ValueError(misfit)


def _first_misfit(wanted: Any, state: Any) -> str | None:
    held = dict(jax.tree_util.tree_leaves_with_path(state))
    for path, leaf in jax.tree_util.tree_leaves_with_path(wanted):
        if shape_of(held.get(path, leaf)) != shape_of(leaf):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return (
                f"the gradient for the state at {name!r} has shape {shape_of(leaf)}, but the state "
                f"has {shape_of(held[path])}. Nothing is broadcast: give the parameter's shape."
            )
    return None
