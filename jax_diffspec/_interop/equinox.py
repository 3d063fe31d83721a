"""Equinox, paramax and Parax: the floats that are no parameters, and the form of updates."""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp

from .._core.no_tangent import NoTangent
from .._core.node_kinds import NodeKind
from .._core.roles import EVERY_FIELD
from .._core.specs import Spec
from .._core.trees import Parts

_CONSTANTS = {
    ("equinox", "Dropout"): ("p",),
    ("equinox", "Pool"): ("init",),
    ("equinox", "State"): (EVERY_FIELD,),
    ("equinox", "StateIndex"): ("init",),
    ("paramax", "NonTrainable"): ("tree",),
    ("paramax", "RealToIncreasingOnInterval"): ("interval", "min_width"),
    ("parax", "AbstractConstant"): (EVERY_FIELD,),
}
# They hold the arguments of a function. As for `filter_grad`, only arrays are parameters there.
_OF_ARGUMENTS = {
    ("equinox", "Partial"),
    ("paramax", "Parameterize"),
    ("parax", "Parameterize"),
    ("parax", "Apply"),
}
_WRAPPERS = {("paramax", "AbstractUnwrappable"), ("parax", "AbstractUnwrappable")}
_TRANSPARENT = {("parax", "Annotate"), ("parax", "Combine"), ("parax", "Tie")}


def _name(cls: type) -> tuple[str, str]:
    return str(cls.__module__).partition(".")[0], cls.__name__


class EquinoxLayers(NodeKind):
    def spec(self, cls: type) -> Spec | None:
        constants = _CONSTANTS.get(_name(cls))
        return Spec(None, constant=constants) if constants else None

    def holds_python_numbers_fixed(self, cls: type) -> bool:
        return not _OF_ARGUMENTS.isdisjoint(map(_name, cls.__mro__))


@functools.lru_cache(maxsize=1024)
def hides_its_value(cls: type) -> bool:
    """Whether it is a wrapper from whose arrays `unwrap` computes what the model reads."""
    names = set(map(_name, cls.__mro__))
    return not names.isdisjoint(_WRAPPERS) and names.isdisjoint(_TRANSPARENT)


def as_updates(parts: Parts, buffers: list[Any], gradient: Any) -> Any:
    """An optimizer's updates. For a gradient from `filter_grad`, they take its form.

    `equinox.apply_updates` refuses `NoTangent`, and optax's refuses `None` for an array, so a fixed
    array gets zeros. They are negative, since adding +0.0 would change a weight of -0.0.
    """
    updates = parts.derivative(buffers, keep_structure=False)
    module = getattr(sys.modules.get("equinox"), "Module", ())
    if not any(issubclass(branch.form.cls, module) for branch in parts.plan.branches):
        return updates
    slots, treedef = jax.tree.flatten(updates, _is_empty)
    given, its_treedef = jax.tree.flatten(gradient, _is_empty)
    if treedef != its_treedef or any(slot is NoTangent for slot in given):  # type: ignore[operator]
        return updates
    return jax.tree.unflatten(treedef, map(_in_the_gradients_form, slots, given))


def _is_empty(slot: Any) -> bool:
    return slot is None or slot is NoTangent


def _in_the_gradients_form(update: Any, gradient: Any) -> Any:
    if update is not NoTangent:
        return update
    if gradient is None:
        return None
    is_float = jnp.issubdtype(getattr(gradient, "dtype", bool), jnp.inexact)
    return jnp.full_like(gradient, -0.0) if is_float else NoTangent
