"""Equinox, paramax and Parax: the floats that are no parameters, and the form of updates."""

import functools
import sys
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._core.kinds import is_stand_in
from .._core.no_tangent import NoTangent
from .._core.roles import EVERY_FIELD
from .._core.specs import Spec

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


def spec(cls: type) -> Spec | None:
    constants = _CONSTANTS.get(_name(cls))
    return Spec(None, constant=constants) if constants else None


def is_state(cls: type) -> bool:
    return _name(cls) == ("equinox", "State")


def is_layer_with_settings(cls: type) -> bool:
    """Whether it is a stock layer whose floats, such as a dropout rate, are set by the user."""
    layers = {("equinox", "Dropout"), ("equinox", "Pool"), ("equinox", "StateIndex")}
    return not layers.isdisjoint(map(_name, cls.__mro__))


def why_fixed(leaf: Any, inside: Iterable[type]) -> str | None:
    """For a float with no declared role, in nodes of these classes."""
    if type(leaf) in (float, complex):
        names = (_name(base) for cls in inside for base in cls.__mro__)
        return None if _OF_ARGUMENTS.isdisjoint(names) else "a Python number given to a function"
    return None


@functools.lru_cache(maxsize=1024)
def hides_its_value(cls: type) -> bool:
    """Whether it is a wrapper from whose arrays `unwrap` computes what the model reads."""
    names = set(map(_name, cls.__mro__))
    return not names.isdisjoint(_WRAPPERS) and names.isdisjoint(_TRANSPARENT)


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
