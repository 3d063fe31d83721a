"""Equinox, paramax and Parax: the floats that are no parameters, and the form of updates."""

import functools
from collections.abc import Iterable
from typing import Any

from ..field_roles import EVERY_FIELD
from ..specs import Spec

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
