"""The private classes in a `rest`, a `rebuild` or an `unravel` that was pickled in format 2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._core import fields as own_flatten
from .._core import plans as plan
from .._core.node_forms import Form
from .._core.scan import Entry, Repeat
from .._core.trees import Parts
from .._spaces.space import Space
from .._training import unravel

_Static = own_flatten.OwnStatic


class _Unused:
    """A node of a plan. Those are made anew from the outline."""


Leaf = Branch = Chart = _Unused


class Reference(NamedTuple):
    number: int
    is_repeat: bool


class Plan:
    def __setstate__(self, state: dict[str, Any]) -> None:
        present = plan.Plan(_outline(state["outline"]), state["role"], state["left_out"])
        self.__class__ = plan.Plan  # type: ignore[assignment]
        vars(self).update(vars(present))


def _outline(stored: Sequence[Any]) -> tuple[Entry, ...]:
    outline: list[Entry] = []
    firsts: dict[int, int] = {}
    nodes = 0
    for entry in stored:
        if isinstance(entry, Reference):
            first = firsts.setdefault(entry.number, nodes)
            outline += [Repeat(first)] if entry.is_repeat else []
            continue
        if isinstance(entry, Form):
            nodes += 1
            space = vars(entry)["space"]
            entry.stand_in = Space(entry.cls.__name__, space) if space else None
            entry.keeps_identity = vars(entry)["is_reference"]
        outline.append(entry)
    return tuple(outline)


class _Others:
    """What the treedef of a `rest` held."""

    plan: plan.Plan
    statics: list[Any]
    leaves: list[Any]
    arrays: tuple[int, ...]

    @property
    def paths(self) -> list[str]:
        return [self.plan.leaves[i].path for i in self.arrays]

    def filled(self, arrays: Sequence[Any]) -> Any:
        parts = Parts("params", self.plan, self.statics, self.leaves, self.arrays)
        return parts.with_buffers(arrays).tangents(), {}


def _unravel(parts: Parts, vector: Any) -> Any:
    return unravel.Unravel(parts, {})(vector)
