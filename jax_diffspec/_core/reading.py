"""Reading a tangent, cotangent or update that a user gives, against the primal that it is for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp

from . import errors
from .kinds import dtype_of, is_array, is_complex, is_placeholder, same_values, shape_of
from .no_tangent import NoTangent
from .plans import Branch, Node
from .roles import Role
from .scan import is_leaf, open_node
from .trees import Parts


class TreeMismatchError(TypeError, ValueError):
    """JAX raises a `TypeError` for this in some transforms, and a `ValueError` in others."""


def align(
    parts: Parts, given: Any, what: str, none_is_zero: bool = False, under: Node | None = None
) -> list[Any]:
    """What `given` holds at the position of each leaf; `NoTangent` where it holds nothing.

    Only the form of the tree is checked. Constant slots may hold anything, and are not read.
    """
    plan = parts.plan
    found: list[Any] = [NoTangent] * len((under or plan.root).span)
    offset = (under or plan.root).span.start
    pending = [(under or plan.root, given)]
    while pending:
        node, value = pending.pop()
        node = node.stand_in or node
        if value is NoTangent or node.role is Role.CONSTANT:
            continue
        strict = node.role is Role.TANGENT
        if value is None and (none_is_zero or not plan.positions(under=node)):
            continue
        if isinstance(node, Branch):
            children = node.form.match(parts.statics[node.number], value)
            if children is not None:
                pending.extend(zip(node.children, children, strict=True))
            elif strict:
                raise _misfit(parts, node, value, what)
        elif not strict or hasattr(value, "dtype") or isinstance(value, float | complex | int):
            if strict and not is_leaf(value):
                raise _misfit(parts, node, value, what)
            found[node.span.start - offset] = NoTangent if is_placeholder(value) else value
        else:
            raise _misfit(parts, node, value, what)
    return found


def read_derivative(parts: Parts, given: Any, what: str) -> list[Any]:
    """The buffers of a tangent or cotangent, with zeros for `NoTangent`.

    Structure is compared only where it is concrete, which adds no operation.
    """
    found = align(parts, given, what)
    for doubt in doubtful_structure(parts, found):
        if doubt.differs:
            raise ValueError(other_structure(parts, doubt, what))
    buffers = check_dtypes(parts, check_shapes(parts, found, what), what, cast=False)
    return zeros_for_missing(parts, buffers)


class Doubt(NamedTuple):
    """A node whose given structure is not known to be the primal's."""

    node: Branch
    positions: list[int]  # of the structure buffers in doubt
    differs: bool  # false if they are traced, so that only running the program tells


def doubtful_structure(parts: Parts, found: list[Any]) -> Iterator[Doubt]:
    if not parts.plan.structure:
        return
    for node in parts.plan.branches:
        if node.spec and node.role is Role.TANGENT:
            given = [i for i in node.structure if found[i] is not NoTangent]
            same = {i: same_values(parts.leaves[i], found[i]) for i in given}
            if differing := [i for i in given if same[i] is False]:
                yield Doubt(node, differing, differs=True)
            elif traced := [i for i in given if same[i] is None]:
                yield Doubt(node, traced, differs=False)


def other_structure(parts: Parts, doubt: Doubt, what: str) -> str:
    return (
        f"{errors.place(what, parts.plan.leaves[doubt.positions[0]].path)} differs from the "
        f"structure of the primal {doubt.node.form.cls.__name__}, so its entries would land in the "
        "wrong places. Build it on the primal's own structure buffers, and do arithmetic on "
        "derivatives with jax_diffspec.tree.map."
    )


def check_shapes(parts: Parts, found: list[Any], what: str) -> list[Any]:
    for i in parts.chosen:
        if found[i] is not NoTangent and shape_of(found[i]) != shape_of(parts.leaves[i]):
            raise ValueError(
                f"{errors.place(what, parts.plan.leaves[i].path)} has shape "
                f"{shape_of(found[i])}, but {parts.label} has {shape_of(parts.leaves[i])} "
                "there. Nothing is broadcast: give it that shape."
            )
    return [found[i] for i in parts.chosen]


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
                f"{parts.label} has {dtype_of(primal)} there. Convert it with astype."
            )
        checked.append(buffer)
    return checked


def zeros_for_missing(parts: Parts, buffers: list[Any]) -> list[Any]:
    pairs = zip(parts.buffers, buffers, strict=True)
    return [jnp.zeros_like(primal) if buffer is NoTangent else buffer for primal, buffer in pairs]


def _misfit(parts: Parts, node: Node, value: Any, what: str) -> TreeMismatchError:
    wanted = (
        node.form.describe(parts.statics[node.number]) if isinstance(node, Branch) else "an array"
    )
    if value is None or is_leaf(value):
        held = "an array" if hasattr(value, "dtype") else repr(value)
    else:
        form, static, _ = open_node(value)
        held = form.describe(static)
    return TreeMismatchError(
        f"{errors.place(what, node.path)} is {held}, but the primal has {wanted} there. Give a "
        "tree with the structure of a gradient; jax_diffspec.zero_tangent(primal) makes one."
    )
