"""Reading a tangent, cotangent or update that a user gives, against the primal that it is for."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from .._classes import errors
from .._classes.no_tangent import NoTangent
from ..registry import spec_of
from .leaves import dtype_of, is_array, is_complex, is_placeholder, shape_of
from .parts import Parts
from .plan import Branch, Chart, Leaf, Node, Role
from .scan import is_leaf, open_node


class TreeMismatchError(TypeError, ValueError):
    """JAX raises a `TypeError` for this in some transforms, and a `ValueError` in others."""


def align(
    parts: Parts, given: Any, what: str, none_is_zero: bool = False, under: Node | None = None
) -> list[Any]:
    """What `given` holds at the position of each leaf; `NoTangent` where it holds nothing.

    Only the form of the tree is checked. Constant slots may hold anything, and are not read.
    """
    skeleton = parts.skeleton
    found: list[Any] = [NoTangent] * len((under or skeleton.root).span)
    offset = (under or skeleton.root).span.start
    pending = [(under or skeleton.root, given)]
    while pending:
        node, value = pending.pop()
        node = node.tangent if isinstance(node, Chart) else node
        if value is NoTangent or node.role is Role.CONSTANT:
            continue
        strict = node.role is Role.TANGENT
        if value is None and (none_is_zero or not skeleton.positions(under=node)):
            continue
        if isinstance(node, Branch):
            children = node.level.children_of(value) if type(value) is node.level.cls else None
            if children is not None:
                pending.extend(zip(node.children, children, strict=True))
            elif strict:
                raise _misfit(node, value, what)
        elif not strict or hasattr(value, "dtype") or isinstance(value, float | complex | int):
            if strict and not is_leaf(value):
                raise _misfit(node, value, what)
            found[node.span.start - offset] = NoTangent if is_placeholder(value) else value
        else:
            raise _misfit(node, value, what)
    return found


def read(parts: Parts, given: Any, what: str) -> list[Any]:
    """The tangent buffers of `given`, with their shapes checked; other slots may hold anything."""
    return check_shapes(parts, align(parts, given, what), what)


def check_shapes(parts: Parts, found: list[Any], what: str) -> list[Any]:
    for i in parts.positions:
        if found[i] is not NoTangent and shape_of(found[i]) != shape_of(parts.leaves[i]):
            raise ValueError(
                f"{errors.place(what, parts.skeleton.slots[i].path)} has shape "
                f"{shape_of(found[i])}, but {parts.skeleton.label} has {shape_of(parts.leaves[i])} "
                "there. Nothing is broadcast: give it that shape."
            )
    return [found[i] for i in parts.positions]


def check_dtypes(parts: Parts, buffers: list[Any], what: str, cast: bool) -> list[Any]:
    """The buffers in the primal's dtypes. Python numbers are converted, and arrays if `cast`."""
    checked = []
    for path, primal, buffer in zip(parts.paths, parts.buffers, buffers, strict=True):
        lossless = is_complex(primal) or not is_complex(buffer)
        if lossless and (type(buffer) in (int, float, complex) or (cast and is_array(buffer))):
            buffer = jnp.asarray(buffer, dtype_of(primal))
        if buffer is not NoTangent and dtype_of(buffer) != dtype_of(primal):
            raise TypeError(
                f"{errors.place(what, path)} has dtype {dtype_of(buffer)}, but "
                f"{parts.skeleton.label} has {dtype_of(primal)} there. Convert it with astype."
            )
        checked.append(buffer)
    return checked


def zeros_for_missing(parts: Parts, buffers: list[Any]) -> list[Any]:
    pairs = zip(parts.buffers, buffers, strict=True)
    return [jnp.zeros_like(primal) if buffer is NoTangent else buffer for primal, buffer in pairs]


def _misfit(node: Leaf | Branch, value: Any, what: str) -> TreeMismatchError:
    wanted = node.level.describe() if isinstance(node, Branch) else "an array"
    if value is None or is_leaf(value):
        held = "an array" if hasattr(value, "dtype") else repr(value)
    else:
        held = open_node(value, spec_of(type(value)))[0].describe()
    return TreeMismatchError(
        f"{errors.place(what, node.path)} is {held}, but the primal has {wanted} there. Give a "
        "tree with the structure of a gradient; jax_diffspec.zero_tangent(primal) makes one."
    )
