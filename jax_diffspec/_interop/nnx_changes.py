"""Keeping what a function changes in place in its arguments, as it may in an NNX Variable.

The function gets copies. Their new values leave the transform with its aux, and are assigned to
the originals.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._core import errors
from .._core.node_forms import one_level
from .._core.plans import plan_of
from .._core.roles import Role
from .._core.scan import Scan
from .._core.trees import Parts, take_apart
from . import nnx

# By its number, the new value of each changed Variable, and whether the function returned it.
Changes = dict[int, tuple[Any, bool]]


def objects_in(trees: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """The place and the object of each Variable and module in these labelled trees."""
    found = []
    for label, tree in trees.items():
        scan = Scan(label, ignore_marks=False, opens_objects=False)
        scan.visit(tree, "", is_tangent=False)
        branches = plan_of(tuple(scan.outline), Role.CONSTANT, None).identities
        found += [(errors.place(label, x.path), scan.nodes[x.number]) for x in branches]
    return found


class Arguments:
    """The arguments of a transform. `inputs` has those that are differentiated, taken apart."""

    def __init__(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: Mapping[int, Parts]
    ) -> None:
        self.kwargs, self.differentiated = kwargs, set(inputs)
        self.mutable: dict[Any, Any] = {}  # by position or keyword
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        for key, value in given.items():
            if key in inputs:
                if inputs[key].plan.identities:
                    self.mutable[key] = value
            elif _can_be_copied(value):
                self.mutable[key] = value

    def run(self, fun: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, Changes]:
        """Calls the function inside the transform, with the inputs that were rebuilt there."""
        given: dict[Any, Any] = {**dict(enumerate(args)), **self.kwargs}
        for key in self.mutable.keys() - self.differentiated:
            # NNX lets a function change only what was made inside its own trace.
            given[key] = take_apart(given[key], "the argument", Role.CONSTANT).whole()
        watch = Watch({f"argument {key}": given[key] for key in self.mutable})
        result = fun(*(given[i] for i in range(len(args))), **{x: given[x] for x in self.kwargs})
        return result, watch.changes(result)

    def keep(self, changes: Changes) -> None:
        keep(changes, {f"argument {key}": value for key, value in self.mutable.items()})


def _can_be_copied(argument: Any) -> bool:
    """Whether an argument that is not differentiated is NNX's, and a tree with no cycle."""
    if not nnx.is_object(type(argument)):
        return False
    try:
        return bool(objects_in({"": argument}))
    except ValueError:
        return False


class Watch:
    """The Variables and modules that a function is about to get, and what they hold."""

    def __init__(self, trees: Mapping[str, Any]) -> None:
        self.found = objects_in(trees)
        self.before = [one_level(obj) for _, obj in self.found]

    def changes(self, returned: Any = None) -> Changes:
        if not self.found:
            return {}
        scan = Scan("the output", ignore_marks=False, opens_objects=False)
        scan.visit(returned, "", is_tangent=False)
        handed_back = set(map(id, scan.nodes))
        changed = {}
        for number, (place, obj) in enumerate(self.found):
            names, held, _ = self.before[number]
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


def keep(changes: Changes, originals: Mapping[str, Any]) -> None:
    found = objects_in(originals) if changes else []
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
