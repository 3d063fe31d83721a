"""Updates in the form that `equinox.apply_updates` takes."""

from __future__ import annotations

import sys
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import is_stand_in
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, PyTree, PyTreeDef
from .._free.exact_update import ExactUpdate


def as_updates(updates: PyTree, gradient: PyTree, classes: Iterable[type]) -> PyTree:
    """An optimizer's updates. For a gradient from `equinox.filter_grad`, they take its form.

    `classes` are those of the nodes in the parameters. Only a tree with an Equinox module changes.

    `equinox.apply_updates` refuses `NoTangent`, and optax's refuses `None` for an array, so a fixed
    array gets zeros. They are negative, since adding +0.0 would change a weight of -0.0.
    """
    # If Equinox was never imported this is `()`, of which no class is a subclass.
    module_class = getattr(sys.modules.get("equinox"), "Module", ())
    if not any(issubclass(cls, module_class) for cls in classes):
        return updates

    treedef: PyTreeDef
    update_slots, treedef = jax.tree.flatten(updates, _is_a_slot)
    gradient_slots, gradient_treedef = jax.tree.flatten(gradient, _is_a_slot)
    # `filter_grad` has `None` wherever this library's gradients have `NoTangent`.
    if treedef != gradient_treedef or any(slot is NoTangent for slot in gradient_slots):
        return updates
    return jax.tree.unflatten(treedef, map(_in_the_gradients_form, update_slots, gradient_slots))


def _is_a_slot(slot: PyTree) -> bool:
    return slot is None or slot is NoTangent or is_stand_in(slot)


def _in_the_gradients_form(update: AnyLeaf, gradient: AnyLeaf) -> AnyLeaf:
    if isinstance(update, ExactUpdate):
        # `equinox.apply_updates` takes only arrays.
        return update.change
    if update is not NoTangent:
        return update
    if gradient is None:
        return None
    is_float = jnp.issubdtype(getattr(gradient, "dtype", bool), jnp.inexact)
    return jnp.full_like(gradient, -0.0) if is_float else NoTangent
