"""Making tangent buffers of one tree constant."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from .._core import errors
from .._core.instance_marks import FROM_ABOVE
from .._core.kinds import is_tracer
from .._core.plans import Branch, own_span
from .._core.selectors import select
from .._core.trees import Parts, take_apart
from .marking import (
    Marks,
    build_marked,
    cannot_hold,
    covered_by,
    keeps_its_type,
    place_marks,
    present_marks,
)

T = TypeVar("T")


def freeze(obj: T, *names: Any) -> T:
    """Makes tangent buffers of a tree constant. The mark is part of the treedef.

    Args:
        obj: any tree but a bare array.
        names: selectors, as for `wrt=`. With none, every buffer is frozen.

    Returns:
        A copy with the same attributes, key paths and leaf order. Its treedef no longer matches a
        plain tree's, and a node may become an instance of a subclass. Code that builds new
        containers drops the marks, so freeze last.

    Examples:
        >>> params = jds.freeze({"encoder": {"w": 2.0}, "head": {"w": 3.0}}, "encoder")
        >>> jds.grad(lambda p: p["encoder"]["w"] * p["head"]["w"])(params)["encoder"]
        {'w': NoTangent}
    """
    parts = _without_marks(obj)
    kept, frozen = _marks_and_buffers(parts)
    fields = _own_fields(parts, names)
    if fields is None:
        frozen |= _selected(parts, names, "freeze")
    elif isinstance(parts.plan.root, Branch):
        kept.setdefault(parts.plan.root, set()).update(fields)
    return _rebuild(obj, parts, kept, frozen)


def unfreeze(obj: T, *names: Any) -> T:
    """Undoes `freeze`.

    Args:
        obj: any tree.
        names: selectors, as for `wrt=`. With none, every buffer is unfrozen. On a class that
            `register` flattens, field names, or none, spare an instance inside it that was frozen
            by itself; `"**"` spares nothing.

    Returns:
        A copy in which those buffers are tangent again. A node with no mark left has its own type.

    Examples:
        >>> params = jds.unfreeze(jds.freeze({"base": 2.0, "lora_a": 3.0}), "lora_*")
        >>> list(jds.split(params)[0])
        ['lora_a']
    """
    parts = _without_marks(obj)
    kept, frozen = _marks_and_buffers(parts)
    fields, root = _own_fields(parts, names), parts.plan.root
    if fields is not None and isinstance(root, Branch):
        kept[root] = kept.get(root, set()) - fields
        under = {i for name, field in root.fields if name in fields for i in field.span}
        return _rebuild(obj, parts, kept, frozen - under)
    chosen = _selected(parts, names, "unfreeze")
    for branch, its_names in kept.items():
        its_names -= {name for name, field in branch.fields if not chosen.isdisjoint(field.span)}
    if not names or root.stand_in:
        kept = {}
    return _rebuild(obj, parts, kept, frozen - chosen)


def freeze_numpy(tree: T) -> T:
    """Freezes each tangent buffer that is now a NumPy array or scalar. Call it outside `jit`.

    Args:
        tree: any tree. An object with a tangent space is frozen if all its arrays are NumPy's.

    Returns:
        A copy with those buffers frozen.

    Examples:
        >>> import numpy as np
        >>> list(jds.split(jds.freeze_numpy({"field": np.ones(3), "rate": jnp.ones(())}))[0])
        ['rate']
    """
    parts = _without_marks(tree)
    kept, frozen = _marks_and_buffers(parts)
    free = set(parts.chosen) - frozen
    for node in parts.plan.movers:
        buffers = free.intersection(node.span)
        arrays = [parts.leaves[i] for i in own_span(node) if hasattr(parts.leaves[i], "dtype")]
        if buffers and any(map(is_tracer, arrays)):
            raise TypeError(
                f"{parts.place(min(buffers))} is a tracer, which no longer shows whether it was a "
                "NumPy array. Call freeze_numpy once, outside jit and the other transforms."
            )
        if arrays and all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            frozen |= buffers
    return _rebuild(tree, parts, kept, frozen, prefix="")


def _without_marks(tree: Any) -> Parts:
    return take_apart(tree, "the tree", ignore_marks=True)


def _marks_and_buffers(parts: Parts) -> tuple[Marks, set[int]]:
    """The marks that stay where they are, and the frozen buffers. Other marks are placed anew."""
    present = present_marks(parts)
    kept = {
        branch: {name for name in names if not name.startswith(FROM_ABOVE)}
        for branch, names in present.items()
        if keeps_its_type(branch.form)
    }
    return kept, covered_by(parts, present)


def _own_fields(parts: Parts, selectors: tuple[Any, ...]) -> set[str] | None:
    """Plain names, or none, on a class that `register` flattens mean whole fields of it."""
    root = parts.plan.root
    plain = all(isinstance(x, str) and x.isidentifier() for x in selectors)
    if not plain or not isinstance(root, Branch) or root.stand_in or not keeps_its_type(root.form):
        return None
    tangent = [x for x, free in zip(root.form.names, root.form.is_tangent, strict=True) if free]
    unknown = [name for name in selectors if name not in tangent]
    if unknown:
        raise ValueError(
            f"{unknown[0]!r} is not a tangent field of {root.form.cls.__name__}, and only those "
            f"can be frozen or unfrozen. {errors.suggest(unknown[0], tangent)}"
        )
    return set(selectors or tangent)


def _selected(parts: Parts, selectors: tuple[Any, ...], what: str) -> set[int]:
    (chosen,) = select([parts], selectors or [True], what)
    return {i for i in parts.chosen if parts.plan.leaves[i] in chosen}


def _rebuild(tree: T, parts: Parts, kept: Marks, frozen: set[int], prefix: str | None = None) -> T:
    root = parts.plan.root
    if prefix is None:
        prefix = FROM_ABOVE if isinstance(root, Branch) and keeps_its_type(root.form) else ""
    covered = covered_by(parts, kept)
    placed = place_marks(parts, frozen | covered, frozen - covered, prefix)
    both = {node: kept.get(node, set()) | placed.get(node, set()) for node in kept | placed}
    tree = build_marked(parts, root, tree, both, {})
    if placed:
        # A class's unflatten may copy a marked child into a plain container.
        lost = (frozen - covered) - _marks_and_buffers(_without_marks(tree))[1]
        if lost:
            raise cannot_hold(parts, min(lost), "the class around it drops the mark")
    return tree
