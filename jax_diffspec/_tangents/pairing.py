"""Pairing the entries of two trees slot by slot, which is right only on one pattern."""

from __future__ import annotations

from typing import Any

import numpy as np

from .._classes import errors
from .._classes.no_tangent import NoTangent
from .._classes.roles import Role
from .._trees.forms import FieldsForm, Form
from .._trees.leaves import Kind, is_tracer, kind_of
from .._trees.parts import Parts, take_apart
from .reading import align, check_shapes, doubtful_structure


def read(parts: Parts, given: Any, what: str) -> list[Any]:
    """The tangent buffers of `given`, with their shapes checked; other slots may hold anything."""
    found = align(parts, given, what)
    buffers = check_shapes(parts, found, what)
    warn_of_other_patterns(parts, found, given, what)
    return buffers


def warn_of_other_patterns(parts: Parts, found: list[Any], given: Any, what: str) -> None:
    """`found` is `given`, aligned. Only concrete integers are compared, which adds no operation."""
    for node, positions, differs in doubtful_structure(parts, found):
        if not differs or all(found[i] is NoTangent for i in parts.plan.positions(under=node)):
            continue
        other = take_apart(given, what, Role.CONSTANT).plan.branches
        forms = [node.form, *(branch.form for branch in other if branch.path == node.path)]
        may_be_scaled = any(map(_may_be_a_derivative, forms))
        for i in positions:
            if _differ(parts.leaves[i], found[i], may_be_scaled):
                errors.warn(
                    f"{errors.place(what, parts.plan.leaves[i].path)} differs from that of "
                    f"{parts.label}, but their entries are paired by slot, so unrelated ones meet. "
                    "Put both on one pattern first, and do arithmetic on derivatives with "
                    "jax_diffspec.tree.map."
                )
                break


def _may_be_a_derivative(form: Form) -> bool:
    """Only a class that `register` flattens shows it, by its guards."""
    return not isinstance(form, FieldsForm) or bool(form.marks and form.marks.guarded)


def _differ(first: Any, second: Any, may_be_scaled: bool) -> bool:
    """`vmap` stacks the indices of a derivative, and `jax.tree.map` scales them with its values."""
    if not (_are_known_integers(first) and _are_known_integers(second)):
        return False
    a, b = sorted((np.asarray(first), np.asarray(second)), key=np.ndim)
    if a.shape != b.shape[b.ndim - a.ndim :]:
        return True
    a, b = (x.ravel().astype(float) for x in np.broadcast_arrays(a, b))
    if not may_be_scaled or not a.size:
        return not np.array_equal(a, b)
    largest = np.abs(a).argmax()
    return not np.array_equal(a * b[largest], b * a[largest])


def _are_known_integers(buffer: Any) -> bool:
    is_here = not is_tracer(buffer) and getattr(buffer, "is_fully_addressable", True)
    return is_here and kind_of(buffer) is Kind.INTEGER
