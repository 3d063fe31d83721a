"""Reading a tangent, cotangent or update that a user gives, against the primal that it is for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.generated_flatten import Layout
from .._declare.leaf_kinds import (
    dtype_of,
    is_array,
    is_complex,
    is_placeholder,
    is_tracer,
    kind_of,
    same_values,
    shape_of,
)
from .._declare.libraries import jax_sparse, nnx
from .._declare.no_tangent import NoTangent
from .._declare.nodes import is_leaf, one_level
from .marks import unmarked
from .parts import Parts
from .plans import Branch, Node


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
        node = node.tangent or node
        if value is NoTangent or node.role is Role.CONSTANT:
            continue
        if isinstance(node, Branch) and node.first:  # it is read where it first stands
            continue
        strict = node.role is Role.TANGENT
        if value is None and (none_is_zero or not parts.trained(node)):
            continue
        if isinstance(node, Branch):
            children = children_like(node, value)
            if children is not None:
                pending.extend(zip(node.children, children, strict=True))
            elif strict:
                raise _misfit(node, value, what)
        elif node.span.start in parts.left_out and strict:
            continue
        elif not strict or hasattr(value, "dtype") or isinstance(value, float | complex | int):
            if strict and not is_leaf(value):
                raise _misfit(node, value, what)
            found[node.span.start - offset] = NoTangent if is_placeholder(value) else value
        else:
            raise _misfit(node, value, what)
    return found


def children_like(node: Branch, other: Any) -> list[Any] | None:
    """The children of another node, frozen or not; `None` if it is not like this one."""
    other = unmarked(other)
    if type(other) is not node.cls:
        return None
    if nnx.is_module(node.cls):
        return _attributes_like(node, other)
    if jax_sparse.spec(node.cls):
        return one_level(other)[1] if jax_sparse.has_the_shape(node.treedef, other) else None
    try:
        return node.treedef.flatten_up_to(other)  # type: ignore[no-any-return]
    except ValueError:
        return None


def _attributes_like(node: Branch, module: Any) -> list[Any] | None:
    """By name, since `sow` and `eval` change an NNX module after its gradient has been taken."""
    names, children, _ = one_level(module)
    by_name = dict(zip(names, children, strict=True))
    if any(jax.tree.leaves(by_name[name]) for name in by_name.keys() - set(node.names)):
        return None
    return [by_name.get(name, NoTangent) for name in node.names]


def read(parts: Parts, given: Any, what: str) -> list[Any]:
    """The tangent buffers of `given`, once they are known to pair with those of `parts`."""
    found = align(parts, given, what)
    refuse_other_patterns(parts, found, what)
    return check_shapes(parts, found, what)


def read_derivative(parts: Parts, given: Any, what: str) -> list[Any]:
    """The buffers of a tangent or cotangent, with zeros for `NoTangent`."""
    return zeros_for_missing(parts, check_dtypes(parts, read(parts, given, what), what, cast=False))


def unproven_structure(parts: Parts, found: list[Any]) -> Iterator[tuple[Branch, list[int]]]:
    """Each node with given structure buffers that are not known to be the primal's, and those."""
    for node in parts.plan.branches if parts.plan.structure else ():
        given = [i for i in node.structure if found[i] is not NoTangent]
        positions = [i for i in given if not same_values(parts.leaves[i], found[i])]
        if node.role is Role.TANGENT and positions:
            yield node, positions


def refuse_other_patterns(parts: Parts, found: list[Any], what: str) -> None:
    """Entries are paired by slot. Only concrete structure is compared, which adds no operation."""
    for node, positions in unproven_structure(parts, found):
        if any(found[i] is not NoTangent for i in parts.trained(node)):
            for i in positions:
                if differs(parts.leaves[i], found[i]):
                    raise ValueError(other_structure(parts, node, i, what))


def differs(primal: Any, given: Any) -> bool:
    """Whether they are known to differ, but for what `vmap` stacks or a rate turns to floats."""
    if is_tracer(primal) or is_tracer(given) or kind_of(primal) is not kind_of(given):
        return False
    one, many = sorted((primal, given), key=lambda buffer: len(shape_of(buffer)))
    if shape_of(one) != shape_of(many) and is_array(one) and is_array(many):
        ends = shape_of(many)[len(shape_of(many)) - len(shape_of(one)) :]
        return ends != shape_of(one) or bool(np.any(np.asarray(one) != np.asarray(many)))
    return same_values(primal, given) is False


def other_structure(parts: Parts, node: Branch, position: int, what: str) -> str:
    return (
        f"{errors.place(what, parts.plan.leaves[position].path)} differs from the structure of the "
        f"{node.cls.__name__} in {parts.label}, so its entries would land in the wrong places. Put "
        "both on one pattern. For arithmetic on derivatives, leave out keep_structure, and start a "
        "sum from jax_diffspec.zero_tangent."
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


def describe(cls: type, names: tuple[str, ...], treedef: Any) -> str:
    """A node, for an error that sets it beside another."""
    if issubclass(cls, list | tuple):
        return f"a {cls.__name__} of length {len(names)}"
    static = None if issubclass(cls, dict | type(None)) else treedef.node_data()[1]
    if isinstance(static, tuple) and static and isinstance(static[0], Layout):
        static = dict(zip(static[0].static, static[1], strict=True))
    return f"a {cls.__name__} of {list(names)}" + (f" with {static}" if static else "")


def _misfit(node: Node, value: Any, what: str) -> TreeMismatchError:
    wanted = (
        describe(node.cls, node.names, node.treedef) if isinstance(node, Branch) else "an array"
    )
    if value is None or is_leaf(value):
        held = "an array" if hasattr(value, "dtype") else repr(value)
    else:
        names, _, treedef = one_level(value := unmarked(value))
        held = describe(type(value), names, treedef)
    return TreeMismatchError(
        f"{errors.place(what, node.path)} is {held}, but the primal has {wanted} there. Give a "
        "tree with the structure of a gradient; jax_diffspec.zero_tangent(primal) makes one."
    )
