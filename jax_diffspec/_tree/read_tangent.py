"""Reading a tangent, cotangent or update that a user gives, against the primal that it is for.

Throughout, `parts` is the primal, `given` is the user's tree, and `what` is its name in errors.
`found` is the result of `align`: what `given` holds at the position of each leaf of the primal.
"""

from __future__ import annotations

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.frameworks import traits_of
from .._declare.generated_flatten import Layout
from .._declare.leaf_kinds import (
    Kind,
    dtype_of,
    is_array,
    is_complex,
    is_placeholder,
    is_tracer,
    kind_of,
    same_values,
    shape_of,
)
from .._declare.libraries import jax_sparse
from .._declare.no_tangent import NoTangent
from .._declare.nodes import is_leaf, one_level
from .._declare.types import AnyLeaf, Buffer, Names, PyTree, PyTreeDef
from .._jax_tools.varying import varying_like, zeros_like
from .marks import unmarked
from .parts import Parts
from .plans import Branch, Node


class TreeMismatchError(TypeError, ValueError):
    """JAX raises a `TypeError` for this in some transforms, and a `ValueError` in others."""


def read(parts: Parts, given: PyTree, what: str) -> list[Buffer]:
    """The tangent buffers of `given`, once they are known to pair with those of `parts`."""
    found = align(parts, given, what)
    refuse_other_patterns(parts, found, what)
    return check_shapes(parts, found, what)


def read_derivative(parts: Parts, given: PyTree, what: str) -> list[Buffer]:
    """The buffers of a tangent or cotangent, with zeros for `NoTangent`."""
    buffers = read(parts, given, what)
    buffers = check_dtypes(parts, buffers, what, cast=False)
    for number, primal in enumerate(parts.buffers):
        if buffers[number] is not NoTangent:
            buffers[number] = varying_like(buffers[number], primal)
    return zeros_for_missing(parts, buffers)


# The form of the tree


def align(
    parts: Parts, given: PyTree, what: str, none_is_zero: bool = False, under: Node | None = None
) -> list[AnyLeaf]:
    """What `given` holds at the position of each leaf; `NoTangent` where it holds nothing.

    Only the form of the tree is checked, and only where the primal is tangent. Structure is read
    where it fits. Constant slots may hold anything, and are not read. With `under`, both `given`
    and the result are for that node alone.
    """
    top = under or parts.plan.root
    found: list[AnyLeaf] = [NoTangent] * len(top.span)
    pending = [(top, given)]
    # Each eager update runs this loop for every node, so the tests stand here and not in helpers.
    while pending:
        node, value = pending.pop()
        node = node.tangent or node  # For a point, a derivative holds a tangent.
        if value is NoTangent or node.role is Role.CONSTANT:
            continue
        if value is None and (none_is_zero or not parts.trained(node)):
            continue
        must_fit = node.role is Role.TANGENT

        if isinstance(node, Branch):
            if node.first:  # A shared NNX object is read where it first stands.
                continue
            children = children_like(node, value)
            if children is not None:
                pending.extend(zip(node.children, children, strict=True))
            elif must_fit:
                raise _misfit(node, value, what)
            continue

        position = node.span.start
        if must_fit:
            if position in parts.left_out:
                continue
            is_numeric = hasattr(value, "dtype") or isinstance(value, float | complex | int)
            if not is_numeric or not is_leaf(value):
                raise _misfit(node, value, what)
        if not is_placeholder(value):
            found[position - top.span.start] = value
    return found


def children_like(node: Branch, other: PyTree) -> list[PyTree] | None:
    """The children of another node, frozen or not; `None` if it is not like this one."""
    other = unmarked(other)
    if type(other) is not node.cls:
        return None
    if traits_of(node.cls).is_mutable_module:
        return _attributes_like(node, other)
    if jax_sparse.spec(node.cls):
        if not jax_sparse.has_the_shape(node.treedef, other):
            return None
        return one_level(other)[1]
    try:
        children: list[PyTree] = node.treedef.flatten_up_to(other)
    except ValueError:
        return None
    return children


def _attributes_like(node: Branch, module: PyTree) -> list[PyTree] | None:
    """The children of an NNX module, matched by name; `None` if it has further leaves.

    The treedefs may differ, since `sow` and `eval` change a module after its gradient was taken.
    """
    names, children, _ = one_level(module)
    by_name = dict(zip(names, children, strict=True))
    further_names = by_name.keys() - set(node.names)
    if any(jax.tree.leaves(by_name[name]) for name in further_names):
        return None
    return [by_name.get(name, NoTangent) for name in node.names]


def describe(cls: type, names: Names, treedef: PyTreeDef) -> str:
    """A node, for an error that sets it beside another."""
    if issubclass(cls, list | tuple):
        return f"a {cls.__name__} of length {len(names)}"
    description = f"a {cls.__name__} of {list(names)}"
    if issubclass(cls, dict | type(None)):
        return description
    _, static = treedef.node_data()
    if isinstance(static, tuple) and static and isinstance(static[0], Layout):
        # A class that `register` flattens has the names of its static fields, then their values.
        static = dict(zip(static[0].static, static[1], strict=True))
    return f"{description} with {static}" if static else description


def _describe_value(value: PyTree) -> str:
    if value is None or is_leaf(value):
        return "an array" if hasattr(value, "dtype") else repr(value)
    plain = unmarked(value)
    names, _, treedef = one_level(plain)
    return describe(type(plain), names, treedef)


def _misfit(node: Node, value: PyTree, what: str) -> TreeMismatchError:
    wanted = "an array"
    if isinstance(node, Branch):
        wanted = describe(node.cls, node.names, node.treedef)
    held = _describe_value(value)
    return TreeMismatchError(
        f"{errors.place(what, node.path)} is {held}, but the primal has {wanted} there. Give a "
        "tree with the structure of a gradient; jax_diffspec.zero_tangent(primal) makes one."
    )


# Structure, such as the indices of a sparse matrix


def refuse_other_patterns(parts: Parts, found: list[AnyLeaf], what: str) -> None:
    """Refuses values that come with other structure than the primal's, since entries pair by slot.

    Where that depends on tracers, those values in `found` become NaN instead. A tree that holds no
    structure, as a gradient does by default, adds no operation.
    """
    for node, positions in unproven_structure(parts, found):
        buffers = [position for position in parts.trained(node) if found[position] is not NoTangent]
        if not buffers:
            continue
        for position in positions:
            agrees = _agrees(parts.leaves[position], found[position])
            refuse_unless(agrees, other_structure(parts, node, position, what), found, buffers)


def refuse_unless(
    is_valid: bool | jax.Array, message: str, found: list[AnyLeaf], buffers: list[int]
) -> None:
    """Raises the message. If `is_valid` is traced, the buffers become NaN where it is false.

    Only a host callback could raise then, and a program that has one cannot be exported.
    """
    if is_tracer(is_valid):
        one_or_nan = jnp.where(is_valid, 1.0, jnp.nan)
        for position in buffers:
            dtype = jnp.result_type(dtype_of(found[position]), float)
            found[position] = found[position] * one_or_nan.astype(dtype)
    elif not is_valid:
        raise ValueError(message)


def unproven_structure(parts: Parts, found: list[AnyLeaf]) -> Iterator[tuple[Branch, list[int]]]:
    """Each tangent node whose given structure may not be the primal's, with those positions."""
    if not parts.plan.structure:
        return
    for node in parts.plan.branches:
        positions = []
        for position in node.structure:
            if found[position] is NoTangent:
                continue
            if not same_values(parts.leaves[position], found[position]):
                positions.append(position)
        if node.role is Role.TANGENT and positions:
            yield node, positions


def _agrees(primal: AnyLeaf, given: AnyLeaf) -> bool | jax.Array:
    """Whether two structure buffers are the same. The answer is traced if one of them is.

    Two differences do not count: `vmap` may have stacked copies of one buffer, and the product of a
    gradient and a learning rate has floats for its indices.
    """
    if kind_of(primal) is not kind_of(given):
        return True
    if not is_array(primal):
        return bool(same_values(primal, given))
    single, stack = sorted((primal, given), key=lambda buffer: len(shape_of(buffer)))
    batch_axes = len(shape_of(stack)) - len(shape_of(single))
    if shape_of(stack)[batch_axes:] != shape_of(single):
        return False
    if is_tracer(primal) or is_tracer(given):
        copies = jnp.expand_dims(single, range(batch_axes))
        with jax.numpy_dtype_promotion("standard"):
            are_equal = copies == stack
        if kind_of(primal) is Kind.FLOAT:
            are_equal |= jnp.isnan(copies) & jnp.isnan(stack)
        return jnp.all(are_equal)
    if batch_axes:
        return not np.any(np.asarray(single) != np.asarray(stack))
    return bool(same_values(primal, given))


def other_structure(parts: Parts, node: Branch, position: int, what: str) -> str:
    """The message for a structure buffer of a node that differs from the primal's."""
    return (
        f"{errors.place(what, parts.plan.leaves[position].path)} differs from the structure of the "
        f"{node.cls.__name__} in {parts.label}, so its entries would land in the wrong places. Put "
        "both on one pattern. For arithmetic on derivatives, leave out keep_structure, and start a "
        "sum from jax_diffspec.zero_tangent."
    )


# Shapes and dtypes


def check_shapes(parts: Parts, found: list[AnyLeaf], what: str) -> list[Buffer]:
    """What was found for each buffer of the primal, which must have its shape or be `NoTangent`."""
    buffers = []
    for position in parts.chosen:
        buffer = found[position]
        primal = parts.leaves[position]
        if buffer is not NoTangent and shape_of(buffer) != shape_of(primal):
            raise ValueError(
                f"{errors.place(what, parts.plan.leaves[position].path)} has shape "
                f"{shape_of(buffer)}, but {parts.label} has {shape_of(primal)} "
                "there. Nothing is broadcast: give it that shape."
            )
        buffers.append(buffer)
    return buffers


def check_dtypes(parts: Parts, buffers: list[Buffer], what: str, cast: bool) -> list[Buffer]:
    """The buffers in the primal's types. Python numbers are converted, and arrays if `cast`."""
    checked = []
    for path, primal, buffer in zip(parts.paths, parts.buffers, buffers, strict=True):
        may_convert = type(buffer) in (int, float, complex) or (cast and is_array(buffer))
        # To convert a complex buffer to a real dtype would drop its imaginary part.
        if may_convert and (is_complex(primal) or not is_complex(buffer)):
            buffer = jnp.asarray(buffer, dtype_of(primal))
        if buffer is not NoTangent and dtype_of(buffer) != dtype_of(primal):
            raise TypeError(
                f"{errors.place(what, path)} has dtype {dtype_of(buffer)}, but "
                f"{parts.label} has {dtype_of(primal)} there. Convert it with astype."
            )
        checked.append(buffer)
    return checked


def zeros_for_missing(parts: Parts, buffers: list[Buffer]) -> list[Buffer]:
    """The buffers, with zeros like the primal's in the place of each `NoTangent`."""
    filled = []
    for primal, buffer in zip(parts.buffers, buffers, strict=True):
        if buffer is NoTangent:
            buffer = zeros_like(primal)
        filled.append(buffer)
    return filled
