"""Declarations for the classes of Equinox and paramax that hold a float which is no parameter."""

from .._classes.roles import EVERY_FIELD
from .._classes.specs import Spec
from .._trees.node_kinds import NodeKind

_CONSTANTS = {
    ("equinox", "Dropout"): ("p",),
    ("equinox", "Pool"): ("init",),
    ("equinox", "State"): (EVERY_FIELD,),
    ("equinox", "StateIndex"): ("init",),
    ("paramax", "NonTrainable"): ("tree",),
    ("paramax", "RealToIncreasingOnInterval"): ("interval", "min_width"),
}


class EquinoxLayers(NodeKind):
    def spec(self, cls: type) -> Spec | None:
        constants = _CONSTANTS.get((str(cls.__module__).partition(".")[0], cls.__name__))
        return Spec(None, constant=constants) if constants else None
