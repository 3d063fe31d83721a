"""Declarations for the layers of `equinox.nn` that hold a float which is no parameter."""

from .._classes.specs import Spec

_SPECS = {"Dropout": Spec(None, constant=("p",)), "Pool": Spec(None, constant=("init",))}


def builtin_spec(cls: type) -> Spec | None:
    return _SPECS.get(cls.__name__) if str(cls.__module__).startswith("equinox.nn") else None
