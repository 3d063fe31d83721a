"""Copies of Flax NNX models inside a transform, where a change of their state could get lost."""

from __future__ import annotations

import operator
import sys
from typing import Any

import jax

from .._declare.libraries.nnx import (
    _STATE,
    _derives_from,
    _objects,
    is_statistic,
    is_variable,
    variables_in,
)


def with_read_only_state(tree: Any) -> Any:
    """Inside a transform, makes it an error to change a Variable that holds state.

    The tree has just been built from a `rest`, to which no change can get back.
    """
    if "flax.nnx" not in sys.modules or not _objects(tree):
        return tree
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        for variable in variables_in(tree).values():
            if not _derives_from(variable.__class__, "Param"):
                # Each change asks this object whether it may happen. Flax has no public hook for
                # that which stays out of the treedef.
                object.__setattr__(variable, "_trace_state", _ReadOnly(type(variable).__name__))
    return tree


def sharing_state(original: Any, copy: Any) -> Any:
    """Inside a transform, gives a copy of a tree the original's own Variables of state.

    What dropout or BatchNorm changes in the copy then reaches the caller. A Variable that was given
    a new value stays the copy's.
    """
    if "flax.nnx" not in sys.modules or not _objects(original):
        return copy
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(original)):
        return copy

    def chosen(old: Any, new: Any) -> Any:
        if not _derives_from(old.__class__, *_STATE) or type(old) is not type(new):
            return new
        is_unchanged = all(map(operator.is_, jax.tree.leaves(old), jax.tree.leaves(new)))
        return old if is_unchanged else new

    news, treedef = jax.tree.flatten(copy, is_variable)
    return jax.tree.unflatten(treedef, map(chosen, jax.tree.leaves(original, is_variable), news))


def stop_statistics(tree: Any) -> None:
    """Stops derivatives at running statistics in place, so that a copy can share them."""
    variables = variables_in(tree).values() if "flax.nnx" in sys.modules else ()
    for variable in variables:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(variable))
        if is_traced and is_statistic(type(variable)):
            variable.copy_from(jax.tree.map(jax.lax.stop_gradient, variable))


class _ReadOnly:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def is_valid(self) -> bool:
        raise ValueError(
            f"the function changes a {self._kind} of an NNX model that was rebuilt from its free "
            "buffers, where the change would be lost: dropout would draw one mask for ever. Pass "
            "the whole model to jax_diffspec.grad under nnx.jit; or call model.eval() before it is "
            "taken apart; or change an nnx.clone of it, and return that."
        )
