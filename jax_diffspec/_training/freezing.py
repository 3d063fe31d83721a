"""Making tangent fields of one instance constant."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from .._classes import errors, marks
from .._classes.specs import Spec, tangent_names
from .._core.forms import FieldsForm, Role
from .._core.leaves import is_tracer
from .._core.parts import Parts
from .._core.plan import Branch, Node, Plan
from .._core.selection import parameters
from ..registry import declaration_of, spec_of

T = TypeVar("T")

_OTHER_WAYS = (
    "Leave the buffer out with wrt=, or register its class with tangent= as a function of static "
    "data."
)


def freeze(obj: T, *names: str) -> T:
    """Makes tangent fields of one instance constant. The mark is part of the treedef.

    Args:
        obj: an instance of a class that `register` flattens.
        names: the fields; all of them, if none is named.

    Returns:
        A copy, whose fields read as before.

    Examples:
        >>> A = jds.freeze(SparseMatrix.fromdense(jnp.eye(2)), "data")
        >>> jds.grad(SparseMatrix.sum)(A).data
        NoTangent
    """
    chosen = _tangent_fields(obj, names)
    return _with_frozen(obj, chosen.union(marks.marks_of(obj).frozen))


def unfreeze(obj: T, *names: str) -> T:
    """Undoes `freeze`.

    Args:
        obj: an instance of a class that `register` flattens.
        names: the fields; all of them, if none is named.

    Returns:
        A copy in which those fields are tangent again.

    Examples:
        >>> A = jds.freeze(SparseMatrix.fromdense(jnp.eye(2)))
        >>> jds.explain(jds.unfreeze(A)).trainable_size
        2
    """
    chosen = _tangent_fields(obj, names)
    return _with_frozen(obj, set(marks.marks_of(obj).frozen) - chosen)


def freeze_numpy(tree: T) -> T:
    """Freezes each tangent field that now holds a NumPy array. Call it outside `jit`.

    Args:
        tree: the parameters.

    Returns:
        A copy with those fields frozen.

    Examples:
        >>> A = jax.device_get(SparseMatrix.fromdense(jnp.eye(2)))
        >>> jds.explain(jds.freeze_numpy(A)).trainable_size
        0
    """
    parts = parameters(tree, "the tree")
    if traced := [i for i in parts.chosen if is_tracer(parts.leaves[i])]:
        raise TypeError(
            f"{parts.place(traced[0])} is a tracer, which no longer shows whether it was a NumPy "
            "array. Call freeze_numpy once, outside jit and the other transforms."
        )
    stand_ins = {i for chart in parts.plan.charts for i in chart.tangent.span}
    numpy = {i for i in parts.chosen if isinstance(parts.leaves[i], np.ndarray)} - stand_ins
    pending = set(numpy)
    # Children come first, so the innermost class that can hold a mark gets it.
    names: dict[Branch, set[str]] = {}
    for node in reversed(parts.plan.branches):
        if node.spec and isinstance(node.form, FieldsForm):
            for name, child in zip(node.form.names, node.children, strict=True):
                if _can_freeze(parts.plan, child, numpy, pending):
                    names.setdefault(node, set(node.form.layout.frozen)).add(name)
                    pending.difference_update(child.span)
    if pending:
        raise TypeError(
            f"{parts.place(min(pending))} is a NumPy array, but it cannot be frozen: a mark covers "
            f"a whole field, of a class that register flattens. {_OTHER_WAYS} To train it, "
            "convert it with jnp.asarray."
        )
    return _marked(parts, parts.plan.root, names)  # type: ignore[no-any-return]


def _marked(parts: Parts, node: Node, names: dict[Branch, set[str]]) -> Any:
    if not isinstance(node, Branch):
        return parts.whole(node)
    children = []
    for child in node.children:
        children.append(_marked(parts, child, names))
    built = node.form.build(parts.statics[node.number], children)
    return _with_frozen(built, names[node]) if node in names else built


def _can_freeze(plan: Plan, field: Node, numpy: set[int], pending: set[int]) -> bool:
    buffers = plan.positions(Role.TANGENT, under=field)
    return not pending.isdisjoint(buffers) and numpy.issuperset(buffers)


def _tangent_fields(obj: Any, names: tuple[str, ...]) -> set[str]:
    cls = type(obj)
    spec = spec_of(cls)
    declaration = declaration_of(cls)
    if not (isinstance(spec, Spec) and declaration and declaration.flattener):
        cause = "brings its own flatten" if isinstance(spec, Spec) else "declares no tangent fields"
        raise TypeError(
            f"{cls.__name__} {cause}, so it has no place for a frozen mark: that needs a class "
            f"that register flattens. {_OTHER_WAYS}"
        )
    tangent = tangent_names(spec, obj)
    if unknown := [name for name in names if name not in tangent]:
        name = unknown[0]
        raise ValueError(
            f"{name!r} is not a tangent field of {cls.__name__}, and only those can be frozen or "
            f"unfrozen. {errors.suggest(str(name), tangent)}"
        )
    return set(names or tangent)


def _with_frozen(obj: T, frozen: Iterable[str]) -> T:
    declaration = declaration_of(type(obj))
    assert declaration is not None and declaration.flattener is not None
    children, (layout, static) = declaration.flattener.flatten(obj, guards=False)
    marked = marks.new_marks(frozen, marks.marks_of(obj).guarded)
    return declaration.flattener.build(layout, static, children, marked)  # type: ignore[no-any-return]
