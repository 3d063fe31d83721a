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
from ._declare.generated_flatten import Layout as FieldLayout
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
from ._tree.marked_classes import marked_class, with_marks
from ._tree.parts import take_apart_again

__all__ = [
    "Between",
    "ClosedOrdered",
    "ClosedSimplex",
    "ConstrainedState",
    "Derived",
    "ExactUpdate",
    "FieldLayout",
    "FieldRoles",
    "Fields",
    "Formula",
    "FrozenBytes",
    "FrozenFloat",
    "FrozenName",
    "FrozenNumber",
    "FrozenTuple",
    "Kind",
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
    """A name that only earlier releases wrote here, and that leads to a migration."""
    migrations = {"class_with_marks": "class_of_a_treedef", "Layout": "Layout"}
    if name not in migrations:
        raise AttributeError(name)
    return getattr(importlib.import_module("._stored", __package__), migrations[name])


class _PublicModule(str):
    """The `__module__` of a public class, which has to name two modules.

    `pickle` writes its text, which is the public module. `inspect` and `typing` look it up in
    `sys.modules`, and need the module that defines the class. So this string equals both names,
    and hashes as the second, `home`. That breaks Python's rule that equal strings hash alike, but
    it is the only way to serve both readers without moving the class.
    """

    home: str

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.home)

    def __hash__(self) -> int:
        return hash(self.home)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def name_after_their_modules(*public_modules: types.ModuleType) -> None:
    """Makes `pickle` look for each object in the module that lists it, and not in its own file."""
    for name in __all__:
        _rename(globals()[name], __name__, name)
    for module in public_modules:
        for name in module.__all__:
            thing = getattr(module, name)
            if inspect.isclass(thing):
                _rename_a_public_class(thing, module.__name__)
            elif inspect.isfunction(thing):
                _rename(thing, module.__name__, thing.__name__)


def _rename_a_public_class(cls: Any, module: str) -> None:
    public = _PublicModule(module)
    public.home = cls.__module__
    # From Python 3.13 on, `inspect` needs this attribute, which a change of `__module__` deletes.
    first_line = vars(cls).get("__firstlineno__")
    _rename(cls, module, cls.__name__)
    cls.__module__ = public
    if first_line is not None:
        cls.__firstlineno__ = first_line


def _rename(thing: Any, module: str, name: str) -> None:
    thing.__module__ = module
    thing.__qualname__ = name
    if inspect.isclass(thing):
        # `cloudpickle` stores a bound method, such as an optimizer's `update`, by its function.
        for method_name, method in vars(thing).items():
            if inspect.isfunction(method) and method.__module__.startswith(str(__package__)):
                _rename(method, module, f"{name}.{method_name}")
