"""Copies of Flax NNX models inside a transform, where a change of their state could get lost.

A layer such as dropout or BatchNorm changes its Variables in place. If it is called on a copy that
we made, the caller's model would not see the change. So a copy shares those Variables with the
original, or else refuses to have them changed. Each Variable but a `Param` counts as state.
"""

from __future__ import annotations

import operator
import sys
from typing import TypeVar

import jax

from ..types import PyTree
from .nnx import (
    is_optional_variable,
    is_statistic,
    is_variable,
    outermost_objects,
    variables_in,
)

T = TypeVar("T")


def with_read_only_state(tree: PyTree) -> PyTree:
    """Inside a transform, makes it an error to change a Variable that holds state.

    It is for a tree that was just rebuilt from its free buffers and a stored rest, such as that of
    `partition`. No change can get back to that rest.
    """
    if not _is_a_traced_model(tree):
        return tree
    for variable in variables_in(tree).values():
        if is_optional_variable(variable.__class__):
            # Each change asks this object whether it may happen. Flax has no public hook for
            # that which stays out of the treedef.
            object.__setattr__(variable, "_trace_state", _ReadOnly(type(variable).__name__))
    return tree


def sharing_state(original: T, copy: T) -> T:
    """Inside a transform, gives a copy of a tree the original's own Variables of state.

    What dropout or BatchNorm changes in the copy then reaches the caller. A Variable that was given
    a new value, or another mark, stays the copy's.
    """
    if not _is_a_traced_model(original):
        return copy
    new_leaves, treedef = jax.tree.flatten(copy, is_leaf=is_variable)
    old_leaves = jax.tree.leaves(original, is_leaf=is_variable)
    shared: T = jax.tree.unflatten(treedef, map(_old_if_unchanged_state, old_leaves, new_leaves))
    return shared


def _old_if_unchanged_state(old: PyTree, new: PyTree) -> PyTree:
    if not is_optional_variable(old.__class__) or type(old) is not type(new):
        return new
    is_unchanged = all(map(operator.is_, jax.tree.leaves(old), jax.tree.leaves(new)))
    return old if is_unchanged else new


def stop_statistics(tree: PyTree) -> None:
    """Stops derivatives at running statistics in place, so that a copy can share them."""
    if "flax.nnx" not in sys.modules:
        return
    for variable in variables_in(tree).values():
        if _holds_a_tracer(variable) and is_statistic(type(variable)):
            variable.copy_from(jax.tree.map(jax.lax.stop_gradient, variable))


def _is_a_traced_model(tree: PyTree) -> bool:
    """Whether a tree holds an NNX object, and is inside a transform."""
    if "flax.nnx" not in sys.modules or not outermost_objects(tree):
        return False
    return _holds_a_tracer(tree)


def _holds_a_tracer(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class _ReadOnly:
    """Takes the place of a Variable's trace state, which Flax asks before each change."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def is_valid(self) -> bool:
        raise ValueError(
            f"the function changes a {self._kind} of an NNX model that was rebuilt from its free "
            "buffers, where the change would be lost: dropout would draw one mask for ever. Pass "
            "the whole model to jax_diffspec.grad under nnx.jit; or call model.eval() before it is "
            "taken apart; or change an nnx.clone of it, and return that."
        )
