"""Equinox, paramax and Parax: which of the floats in their classes are no parameters.

A class is known by its package and its name, so that none of the three has to be imported.
"""

import functools
from collections.abc import Iterable

from ..field_roles import EVERY_FIELD
from ..specs import Spec
from ..types import AnyLeaf

_CONSTANT_FIELDS = {
    ("equinox", "Dropout"): ("p",),
    ("equinox", "Pool"): ("init",),
    ("equinox", "State"): (EVERY_FIELD,),
    ("equinox", "StateIndex"): ("init",),
    ("paramax", "NonTrainable"): ("tree",),
    ("paramax", "RealToIncreasingOnInterval"): ("interval", "min_width"),
    ("parax", "AbstractConstant"): (EVERY_FIELD,),
}
_LAYERS_WITH_SETTINGS = {("equinox", "Dropout"), ("equinox", "Pool"), ("equinox", "StateIndex")}
# These hold the arguments of a function. As for `filter_grad`, only arrays are parameters there.
_ARGUMENT_HOLDERS = {
    ("equinox", "Partial"),
    ("paramax", "Parameterize"),
    ("parax", "Parameterize"),
    ("parax", "Apply"),
}
# `unwrap` replaces each wrapper with a value. A transparent one gives its arrays as they are.
_WRAPPERS = {("paramax", "AbstractUnwrappable"), ("parax", "AbstractUnwrappable")}
_TRANSPARENT_WRAPPERS = {("parax", "Annotate"), ("parax", "Combine"), ("parax", "Tie")}


def _package_and_name(cls: type) -> tuple[str, str]:
    package, _, _ = str(cls.__module__).partition(".")
    return package, cls.__name__


def _derives_from(cls: type, classes: set[tuple[str, str]]) -> bool:
    return not classes.isdisjoint(map(_package_and_name, cls.__mro__))


def spec(cls: type) -> Spec | None:
    """The declaration that the class comes with, if it has one."""
    constants = _CONSTANT_FIELDS.get(_package_and_name(cls))
    if constants is None:
        return None
    return Spec(tangent=None, constant=constants)


def is_state(cls: type) -> bool:
    return _package_and_name(cls) == ("equinox", "State")


def is_module(cls: type) -> bool:
    return _derives_from(cls, {("equinox", "Module")})


def is_layer_with_settings(cls: type) -> bool:
    """Whether it is a layer of Equinox whose floats, such as a dropout rate, the user sets."""
    return _derives_from(cls, _LAYERS_WITH_SETTINGS)


def why_fixed(leaf: AnyLeaf, inside: Iterable[type]) -> str | None:
    """Why a float with no declared role is constant, or `None` if it is not.

    `inside` has the classes of the nodes around the leaf.
    """
    if type(leaf) not in (float, complex):
        return None
    if any(_derives_from(cls, _ARGUMENT_HOLDERS) for cls in inside):
        return "a Python number given to a function"
    return None


@functools.lru_cache(maxsize=1024)
def hides_its_value(cls: type) -> bool:
    """Whether it is a wrapper from whose arrays `unwrap` computes what the model reads."""
    return _derives_from(cls, _WRAPPERS) and not _derives_from(cls, _TRANSPARENT_WRAPPERS)
