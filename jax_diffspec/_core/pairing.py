"""Pairing the entries of two trees slot by slot, which is right only on one pattern."""

from __future__ import annotations

from typing import Any

import numpy as np

from . import errors
from .kinds import Kind, is_tracer, kind_of
from .no_tangent import NoTangent
from .reading import align, check_shapes, doubtful_structure
from .trees import Parts


def read(parts: Parts, given: Any, what: str) -> list[Any]:
    """The tangent buffers of `given`, with their shapes checked; other slots may hold anything."""
    found = align(parts, given, what)
    buffers = check_shapes(parts, found, what)
    warn_of_other_patterns(parts, found, what)
    return buffers


def warn_of_other_patterns(parts: Parts, found: list[Any], what: str) -> None:
    """Only concrete integers are compared, which adds no operation."""
    for node, positions, differs in doubtful_structure(parts, found):
        if not differs or all(found[i] is NoTangent for i in parts.plan.positions(under=node)):
            continue
        for i in positions:
            if _differ(parts.leaves[i], found[i]):
                errors.warn(
                    f"{errors.place(what, parts.plan.leaves[i].path)} differs from that of "
                    f"{parts.label}, but their entries are paired by slot, so unrelated ones meet. "
                    "Put both on one pattern first, and do arithmetic on derivatives with "
                    "jax_diffspec.tree.map."
                )
                break


def _differ(first: Any, second: Any) -> bool:
    """`vmap` stacks the indices of a derivative that keeps them."""
    if not (_are_known_integers(first) and _are_known_integers(second)):
        return False
    a, b = sorted((np.asarray(first), np.asarray(second)), key=np.ndim)
    return a.shape != b.shape[b.ndim - a.ndim :] or bool(np.any(a != b))


def _are_known_integers(buffer: Any) -> bool:
    is_here = not is_tracer(buffer) and getattr(buffer, "is_fully_addressable", True)
    return is_here and kind_of(buffer) is Kind.INTEGER
