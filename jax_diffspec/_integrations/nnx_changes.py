"""Keeping what a function changes in place in its arguments, as it may in an NNX Variable.

The function gets copies. Their new values leave the transform with its aux, and are assigned to
the originals.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Mapping
from typing import Any

from .._classes import errors
from .._classes.roles import Role
from .._trees.forms import one_level
from .._trees.parts import take_apart
from .._trees.plan import plan_of
from .._trees.scan import Scan
from . import nnx


def references(trees: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The place and the object of each reference in these labelled trees."""
    found = []
    for label, tree in trees.items():
        scan = Scan(label, ignore_marks=False, opens_objects=False)
        scan.visit(tree, "", is_tangent=False)
        branches = plan_of(tuple(scan.outline), Role.CONSTANT, None).references
        found += [(errors.place(label, x.path), scan.nodes[x.number]) for x in branches]
    return found


def can_be_copied(argument: Any) -> bool:
    """Whether an argument that is not differentiated is a reference, and a tree with no cycle."""
    if not nnx.is_reference(type(argument)):
        return False
    try:
        return bool(references({"": argument}))
    except ValueError:
        return False


def copy_in_this_trace(argument: Any) -> Any:
    """NNX lets a function change only what was made inside its own trace."""
    return take_apart(argument, "the argument", Role.CONSTANT).whole()


class Watch:
    """The references that a function is about to get, and what they hold."""

    def __init__(self, trees: Mapping[str, Any]) -> None:
        self.found = references(trees)
        self.before = [one_level(obj) for _, obj in self.found]

    def changes(self, returned: Any = None) -> dict[int, tuple[Any, bool]]:
        """By its number, the new value of each Variable, and whether the function returned it."""
        if not self.found:
            return {}
        scan = Scan("the output", ignore_marks=False, opens_objects=False)
        scan.visit(returned, "", is_tangent=False)
        handed_back = set(map(id, scan.nodes))
        changed = {}
        for number, ((place, obj), (names, held, _)) in enumerate(
            zip(self.found, self.before, strict=True)
        ):
            names_now, held_now, _ = one_level(obj)
            if names == names_now and all(map(operator.is_, held, held_now)):
                continue
            if nnx.is_variable(obj):
                changed[number] = held_now[0], id(obj) in handed_back
            elif id(obj) not in handed_back:
                errors.warn(
                    f"the function set an attribute of {place}, which is not kept: only a change "
                    "inside a Variable is. Return the model, or that value, as aux."
                )
        return changed

    def warn_of_changes(self, function: str, returned: Any) -> None:
        for number, (_, handed_back) in self.changes(returned).items():
            if not handed_back:
                errors.warn(
                    f"{self.found[number][0]} was changed inside {function}, which cannot keep "
                    "that. Return the new value, and assign it outside."
                )


def keep(changes: Mapping[int, tuple[Any, bool]], originals: Mapping[str, Any]) -> None:
    found = references(originals) if changes else []
    appearances = collections.Counter(id(obj) for _, obj in found)
    for number, (value, handed_back) in changes.items():
        place, variable = found[number]
        if appearances[id(variable)] > 1:
            errors.warn(
                f"{place} was changed, but another argument holds that Variable too, and did not "
                "see the change. Pass one argument that holds both."
            )
        if not nnx.assign(variable, value) and not handed_back:
            errors.warn(
                f"{place} was changed, which cannot be kept, since an enclosing transform closes "
                "over it. Pass the model to that transform as an argument, as with nnx.jit."
            )
