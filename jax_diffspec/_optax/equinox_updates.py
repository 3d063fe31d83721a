"""Updates in the form that `equinox.apply_updates` takes."""

from __future__ import annotations

import sys

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, is_stand_in, kind_of
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, PyTree, PyTreeDef
from .._free.exact_update import ExactUpdate
from .._tree.parts import Parts
from . import nnx_optimizer


def as_updates(updates: PyTree, gradient: PyTree, params: Parts) -> PyTree:
    """An optimizer's updates. For a gradient from `equinox.filter_grad`, they take its form.

    `equinox.apply_updates` refuses `NoTangent`, and optax's refuses `None` for an array, so a fixed
    array gets zeros. They are negative, since adding +0.0 would change a weight of -0.0.
    """
    # If Equinox was never imported this is `()`, of which no class is a subclass.
    module_class = getattr(sys.modules.get("equinox"), "Module", ())
    has_a_module = any(issubclass(branch.cls, module_class) for branch in params.plan.branches)
    if not has_a_module:
        all_train = len(params.chosen) == len(params.leaves)
        if all_train or params.plan.has_mutables or nnx_optimizer.is_state(gradient):
            return updates

    treedef: PyTreeDef
    update_slots, treedef = jax.tree.flatten(updates, _is_a_slot)
    gradient_slots, gradient_treedef = jax.tree.flatten(gradient, _is_a_slot)
    # `filter_grad` has `None` wherever this library's gradients have `NoTangent`.
    if treedef != gradient_treedef or any(slot is NoTangent for slot in gradient_slots):
        return updates
    if has_a_module:
        return treedef.unflatten(map(_in_a_module, update_slots, gradient_slots))
    if params.plan.points:
        return updates  # only `jds.apply_updates` can move a point
    values = treedef.flatten_up_to(params.whole())
    return treedef.unflatten(map(_in_a_container, update_slots, gradient_slots, values))


def _is_a_slot(slot: PyTree) -> bool:
    return slot is None or slot is NoTangent or is_stand_in(slot)


def _in_a_module(update: AnyLeaf, gradient: AnyLeaf) -> AnyLeaf:
    if isinstance(update, ExactUpdate):
        # `equinox.apply_updates` takes only arrays.
        return update.change
    return _no_change(gradient) if update is NoTangent else update


def _in_a_container(update: AnyLeaf, gradient: AnyLeaf, value: AnyLeaf) -> AnyLeaf:
    """Such a tree may go to `optax.apply_updates` too, which needs a zero for an integer."""
    if update is not NoTangent:
        return update
    if gradient is None and hasattr(value, "dtype") and kind_of(value) is Kind.INTEGER:
        return jnp.zeros_like(value)
    return _no_change(gradient)


def _no_change(gradient: AnyLeaf) -> AnyLeaf:
    if gradient is None:
        return None
    is_float = jnp.issubdtype(getattr(gradient, "dtype", bool), jnp.inexact)
    return jnp.full_like(gradient, -0.0) if is_float else NoTangent
