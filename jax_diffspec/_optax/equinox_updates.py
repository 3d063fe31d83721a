"""Updates in the form that `equinox.apply_updates` takes."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import is_stand_in
from .._declare.no_tangent import NoTangent


def as_updates(updates: Any, gradient: Any, classes: Iterable[type]) -> Any:
    """An optimizer's updates. For a gradient from `filter_grad`, they take its form.

    `equinox.apply_updates` refuses `NoTangent`, and optax's refuses `None` for an array, so a fixed
    array gets zeros. They are negative, since adding +0.0 would change a weight of -0.0.
    """
    module = getattr(sys.modules.get("equinox"), "Module", ())
    if not any(issubclass(cls, module) for cls in classes):
        return updates
    slots, treedef = jax.tree.flatten(updates, _is_a_slot)
    given, its_treedef = jax.tree.flatten(gradient, _is_a_slot)
    if treedef != its_treedef or any(slot is NoTangent for slot in given):  # type: ignore[operator]
        return updates
    return jax.tree.unflatten(treedef, map(_in_the_gradients_form, slots, given))


def _is_a_slot(slot: Any) -> bool:
    return slot is None or slot is NoTangent or is_stand_in(slot)


def _in_the_gradients_form(update: Any, gradient: Any) -> Any:
    if hasattr(update, "remainder"):  # `equinox.apply_updates` takes only arrays
        return update.change
    if update is not NoTangent:
        return update
    if gradient is None:
        return None
    is_float = jnp.issubdtype(getattr(gradient, "dtype", bool), jnp.inexact)
    return jnp.full_like(gradient, -0.0) if is_float else NoTangent
