"""Making tangent fields of one instance constant."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from .._classes import errors, marks
from .._classes.specs import Spec, tangent_names
from .._core.forms import FieldLevel, open_fields
from .._core.leaves import is_tracer
from .._core.parts import take_apart
from .._core.plan import Branch, Node, Role, Skeleton
from ..registry import flattener_of, spec_of

T = TypeVar("T")

_OTHER_WAYS = (
    "Leave the buffer out with wrt=, or register its class with tangent= as a function of static "
    "data."
)


def freeze(obj: T, *names: str) -> T:
    """A copy in which these tangent fields are constant; all of them, if none is named.

    The mark is part of the treedef, and the fields read as before.
    """
    chosen = _tangent_fields(obj, names)
    return _with_frozen(obj, chosen.union(marks.marks_of(obj).frozen))


def unfreeze(obj: T, *names: str) -> T:
    """A copy in which these frozen fields are tangent again; all of them, if none is named."""
    chosen = _tangent_fields(obj, names)
    return _with_frozen(obj, set(marks.marks_of(obj).frozen) - chosen)


def freeze_numpy(tree: T) -> T:
    """Freezes each tangent field that now holds a NumPy array. Call it outside `jit`."""
    parts = take_apart(tree, "the tree")
    for position in (i for i in parts.positions if is_tracer(parts.leaves[i])):
        raise TypeError(
            f"{parts.place(position)} is a tracer, which no longer shows whether it was a NumPy "
            "array. Call freeze_numpy once, outside jit and the other transforms."
        )
    stand_ins = {i for chart in parts.skeleton.charts for i in chart.tangent.span}
    numpy = {i for i in parts.positions if isinstance(parts.leaves[i], np.ndarray)} - stand_ins
    pending = set(numpy)
    # Children come first, so the innermost class that can hold a mark gets it.
    for node in reversed(list(parts.skeleton.nodes())):
        if isinstance(node, Branch) and node.spec and isinstance(node.level, FieldLevel):
            for name, child in zip(node.level.names, node.children, strict=True):
                if _can_freeze(parts.skeleton, child, numpy, pending):
                    node.level = node.level.with_frozen((*node.level.frozen, name))
                    pending.difference_update(child.span)
    if pending:
        raise TypeError(
            f"{parts.place(min(pending))} is a NumPy array, but it cannot be frozen: a mark covers "
            f"a whole field, of a class that register flattens. {_OTHER_WAYS} To train it, "
            "convert it with jnp.asarray."
        )
    return parts.whole()  # type: ignore[no-any-return]


def _can_freeze(skeleton: Skeleton, field: Node, numpy: set[int], pending: set[int]) -> bool:
    buffers = skeleton.positions(Role.TANGENT, under=field)
    return not pending.isdisjoint(buffers) and numpy.issuperset(buffers)


def _tangent_fields(obj: Any, names: tuple[str, ...]) -> set[str]:
    cls = type(obj)
    spec = spec_of(cls)
    if not isinstance(spec, Spec) or flattener_of(cls) is None:
        cause = "brings its own flatten" if isinstance(spec, Spec) else "declares no tangent fields"
        raise TypeError(
            f"{cls.__name__} {cause}, so it has no place for a frozen mark: that needs a class "
            f"that register flattens. {_OTHER_WAYS}"
        )
    tangent = tangent_names(spec, obj)
    for name in (name for name in names if name not in tangent):
        raise ValueError(
            f"{name!r} is not a tangent field of {cls.__name__}, and only those can be frozen or "
            f"unfrozen. {errors.suggest(str(name), tangent)}"
        )
    return set(names or tangent)


def _with_frozen(obj: T, frozen: Iterable[str]) -> T:
    flattener = flattener_of(type(obj))
    assert flattener is not None
    level, children = open_fields(obj, flattener)
    return level.with_frozen(frozen).build(children)  # type: ignore[no-any-return]
