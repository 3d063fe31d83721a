"""`jvp`, `vjp` and `linearize`: the transforms that are given tangents or cotangents.

They use `Call` as `grad` does. What they add is reading the user's tangents, which come in the
user's classes, into the arrays that JAX expects.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import jax
import numpy as np

from .._declare import errors
from .._declare.field_roles import Role
from .._declare.leaf_kinds import dtype_of, is_array, same_values, shape_of
from .._declare.subclasses import frozen_names
from .._declare.types import AnyLeaf, PyTree, PyTreeDef
from .._tree.marks import fields_named
from .._tree.parts import Parts, take_apart
from .._tree.plans import Branch, Node
from .._tree.read_tangent import children_like, read_derivative
from .call import (
    JAX_TYPES,
    OUTPUT,
    Buffers,
    Call,
    Function,
    Mode,
    Options,
    all_tangents_of,
    take_arguments_apart,
)
from .carrier import Carrier, carry
from .linear_options import options_for_buffers, refuse_unsaved_arguments

_MODE = Mode(inputs=JAX_TYPES, outputs=JAX_TYPES)


def jvp(
    fun: Function,
    primals: Sequence[PyTree],
    tangents: Sequence[PyTree],
    has_aux: bool,
    keep_structure: bool,
    options: Options,
) -> tuple[PyTree, ...]:
    """The output and its tangent, and the aux if there is one."""
    inputs = all_tangents_of(primals, range(len(primals)))
    may_pass_as_is = all(map(_is_in_jaxs_form, inputs.values(), tangents))
    call = Call(primals, {}, inputs, _MODE, has_aux, may_pass_as_is)
    # JAX wants the primals and the tangents in the same kind of sequence.
    for_jax = call.for_jax if isinstance(primals, list) else tuple(call.for_jax)
    if not call.passes_as_is:
        tangents = _tangents_for_jax(list(inputs.values()), tangents, jax.tree.structure(for_jax))

    wrapped = call.wrap(fun)
    with call.changes.watching():
        output, tangent, extras = jax.jvp(wrapped, for_jax, tangents, has_aux=True, **options)
        aux = call.unpack(extras)
    if type(output) is Buffers:
        tangent = call.output.derivative(tangent.arrays, keep_structure)
        output = call.output.with_buffers(output.arrays).whole()
    return (output, tangent, aux) if has_aux else (output, tangent)


def linearized(
    transform: Function,
    fun: Function,
    primals: Sequence[PyTree],
    has_aux: bool,
    keep_structure: bool,
    options: Options,
) -> tuple[PyTree, ...]:
    """The output, a linear function, and any aux. `transform` is `jax.vjp` or `jax.linearize`."""
    take_primals_apart = take_arguments_apart if transform is jax.vjp else all_tangents_of
    inputs = take_primals_apart(primals, range(len(primals)))
    call = Call(primals, {}, inputs, _MODE, has_aux)
    # What cannot be called is passed on as it is, for JAX to refuse.
    wrapped = call.wrap(fun) if callable(fun) else fun
    if not call.passes_as_is:
        options = options_for_buffers(options, primals, inputs.values())

    with call.changes.watching():
        output, linear, extras = transform(wrapped, *call.for_jax, has_aux=True, **options)
        aux = call.unpack(extras)
    if type(output) is Buffers:
        refuse_unsaved_arguments(options)
        output = call.output.with_buffers(output.arrays).whole()
        linear = _in_users_classes(linear, transform, call, keep_structure)
    return (output, linear, aux) if has_aux else (output, linear)


def _in_users_classes(
    linear: Function, transform: Function, call: Call, keep_structure: bool
) -> Function:
    """JAX's linear function of `Buffers`, made to take and give derivatives of the user's trees.

    The result is a pytree, as JAX's is, so that it can be passed into `jit` and out of it.
    """
    if transform is jax.linearize:
        treedef = jax.tree.structure(call.for_jax)
        apply = functools.partial(_push_forward, keep_structure, treedef)
    else:
        apply = functools.partial(_pull_back, keep_structure)
    trees = [parts.without_values() for parts in (call.output, *call.inputs.values())]
    return jax.tree_util.Partial(apply, linear, carry(*trees))


def _pull_back(
    keep_structure: bool, pullback: Function, trees: Carrier, *cotangents: PyTree
) -> PyTree:
    """The function that `vjp` returns. `trees` has the output, and then each input."""
    if len(cotangents) != 1:
        raise TypeError(
            f"a pullback takes one cotangent, shaped like the output, but got {len(cotangents)}. "
            "If the function returns a tuple, pass one tuple."
        )
    output, *inputs = trees.unpack()
    buffers = read_derivative(output, cotangents[0], "the cotangent")
    results = pullback(Buffers(buffers, OUTPUT))
    derivatives = []
    for parts, result in zip(inputs, results, strict=True):
        # An input that JAX got as it is may hold integers, for which JAX gives `float0`.
        floats = [leaf for leaf in jax.tree.leaves(result) if leaf.dtype != jax.float0]
        derivatives.append(parts.derivative(floats, keep_structure))
    return tuple(derivatives)


def _push_forward(
    keep_structure: bool, treedef: PyTreeDef, linear: Function, trees: Carrier, *tangents: PyTree
) -> PyTree:
    """The function that `linearize` returns. `trees` has the output, and then each input."""
    output, *inputs = trees.unpack()
    result = linear(*_tangents_for_jax(inputs, tangents, treedef))
    return output.derivative(result.arrays, keep_structure)


def _tangents_for_jax(
    inputs: list[Parts], tangents: Sequence[PyTree], treedef: PyTreeDef
) -> PyTree:
    """The user's tangents, rebuilt in `treedef`, which is that of the primals that JAX got."""
    if len(tangents) != len(inputs):
        raise TypeError(
            f"got {len(tangents)} tangents for {len(inputs)} primals. Give one for each primal, "
            "and NoTangent for one that does not move."
        )
    leaves = []
    for number, (parts, argument) in enumerate(zip(inputs, treedef.children(), strict=True)):
        buffers = read_derivative(parts, tangents[number], f"tangent {number}")
        if parts.plan.frozen:
            _refuse_frozen_moves(parts, parts.plan.root, tangents[number], f"tangent {number}")
        if argument.num_leaves > len(buffers):
            # JAX got this primal as it is, with its integers, and wants a `float0` for each.
            zeros = [np.zeros(shape_of(leaf), jax.float0) for leaf in parts.leaves]
            buffers = parts.with_leaves(zeros).with_buffers(buffers).leaves
        leaves += buffers
    return treedef.unflatten(leaves)


def _refuse_frozen_moves(primal: Parts, node: Node, tangent: PyTree, what: str) -> None:
    """Refuses a value for a frozen buffer under a node, unless the tangent has that mark too.

    A tangent that was made by mapping over the primal has its marks, and an array for every leaf.
    """
    if not isinstance(node, Branch) or node.role is not Role.TANGENT:
        return
    children = children_like(node, tangent)
    if children is None:
        return
    frozen_here = node.frozen
    frozen_in_tangent = fields_named(frozen_names(type(tangent)))
    for (name, field), child in zip(node.fields, children, strict=True):
        if name in frozen_in_tangent or primal.plan.frozen.isdisjoint(field.span):
            continue
        if name not in frozen_here:
            _refuse_frozen_moves(primal, field, child, what)
        elif primal.plan.holds_floats(field) and _holds_a_change(child):
            raise ValueError(
                f"{errors.place(what, field.path)} holds a value, but {primal.place(field)} is "
                "frozen, so that part of the derivative would be dropped. Pass "
                "jax_diffspec.unfreeze(primal) to move it, or give NoTangent there."
            )


def _holds_a_change(tangent: PyTree) -> bool:
    return type(tangent) is int or bool(take_apart(tangent, "the tangent").chosen)


def _is_in_jaxs_form(primal: Parts, tangent: PyTree) -> bool:
    """Whether a tangent uses none of the forms that this package accepts and JAX does not."""
    if not primal.plan.is_plain:
        return False
    parts = take_apart(tangent, "the tangent", Role.CONSTANT)
    if not parts.plan.is_plain:
        return False
    pairs = zip(parts.plan.leaves, parts.leaves, strict=True)
    leaf_by_path = {node.path: leaf for node, leaf in pairs}
    for position in primal.plan.positions(Role.CONSTANT):
        in_tangent = leaf_by_path.get(primal.plan.leaves[position].path)
        if _is_placeholder(in_tangent, primal.leaves[position]):
            return False
    return True


def _is_placeholder(in_tangent: AnyLeaf, constant: AnyLeaf) -> bool:
    """Whether a tangent has `None` or the primal's own constant, where JAX would want `float0`."""
    if in_tangent is None:
        return True
    if not is_array(in_tangent):
        return False
    dtype = dtype_of(in_tangent)
    if dtype != dtype_of(constant) or dtype == jax.float0:
        return False
    # Traced values cannot be compared, and count as the same.
    return same_values(constant, in_tangent) is not False
