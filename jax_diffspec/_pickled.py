"""The names that pickles hold. They never change, so the code behind them is free to move.

A public object goes by its public name, and each private one that can get into a pickle by its name
here. When one of these moves, change its import. When it is renamed, import it under this name.
"""

from __future__ import annotations

import importlib
import inspect
import types
from typing import Any

from ._constraints.bounds import Between
from ._constraints.closed import ClosedOrdered, ClosedSimplex
from ._constraints.matrices import Orthogonal, PositiveDefinite, SquareOrthogonal
from ._constraints.numpyro import NumPyroConstraint
from ._constraints.only import Only
from ._constraints.vectors import Ordered, Simplex, UnitNorm
from ._declare.cached_properties import NotingProperty
from ._declare.declarations import declare_on_arrival
from ._declare.field_roles import FieldRoles, Reason, Role
from ._declare.generated_flatten import Layout
from ._declare.leaf_kinds import Kind, shape_of
from ._declare.libraries.jax_sparse import (
    _bcoo_coordinates,
    _compressed_coordinates,
    _coo_coordinates,
)
from ._declare.no_tangent import NoTangentType
from ._free.exact_update import ExactUpdate
from ._free.explain import Row
from ._free.free_tree import Fields
from ._free.ravel import Rebuild
from ._free.rest import Rest, Template, _blank
from ._free.ties import Derived, Formula, Shared, Ties
from ._free.unravel import Linearization, Unravel
from ._optax.stamps import Stamp, stamped, stamped_class
from ._optax.state import ConstrainedState
from ._optax.wrapper import Wrapper
from ._tree.frozen_keys import FrozenBytes, FrozenFloat, FrozenName, FrozenNumber, FrozenTuple
from ._tree.marks import marked_class, with_marks
from ._tree.parts import take_apart_again

__all__ = [
    "Between",
    "ClosedOrdered",
    "ClosedSimplex",
    "ConstrainedState",
    "Derived",
    "ExactUpdate",
    "FieldRoles",
    "Fields",
    "Formula",
    "FrozenBytes",
    "FrozenFloat",
    "FrozenName",
    "FrozenNumber",
    "FrozenTuple",
    "Kind",
    "Layout",
    "Linearization",
    "NoTangentType",
    "NotingProperty",
    "NumPyroConstraint",
    "Only",
    "Ordered",
    "Orthogonal",
    "PositiveDefinite",
    "Reason",
    "Rebuild",
    "Rest",
    "Role",
    "Row",
    "Shared",
    "Simplex",
    "SquareOrthogonal",
    "Stamp",
    "Template",
    "Ties",
    "UnitNorm",
    "Unravel",
    "Wrapper",
    "_bcoo_coordinates",
    "_blank",
    "_compressed_coordinates",
    "_coo_coordinates",
    "declare_on_arrival",
    "marked_class",
    "shape_of",
    "stamped",
    "stamped_class",
    "take_apart_again",
    "with_marks",
]


def __getattr__(name: str) -> Any:
    """A name that only format 5 wrote here, and that leads to a migration."""
    if name != "class_with_marks":
        raise AttributeError(name)
    return importlib.import_module("._stored", __package__).class_of_a_treedef


def name_after_their_modules(*public_modules: types.ModuleType) -> None:
    """Makes `pickle` look for each object in the module that lists it, and not in its own file."""
    for name in __all__:
        _rename(globals()[name], __name__, name)
    for module in public_modules:
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing) or inspect.isfunction(thing):
                _rename(thing, module.__name__, thing.__name__)


def _rename(thing: Any, module: str, name: str) -> None:
    thing.__module__ = module
    thing.__qualname__ = name
    if inspect.isclass(thing):
        # `cloudpickle` stores a bound method, such as an optimizer's `update`, by its function.
        for method_name, method in vars(thing).items():
            if inspect.isfunction(method) and method.__module__.startswith(str(__package__)):
                _rename(method, module, f"{name}.{method_name}")
