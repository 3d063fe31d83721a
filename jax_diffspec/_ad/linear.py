"""What `jvp`, `vjp` and `linearize` do with the tangents and cotangents that they are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._declare.field_roles import Role
from .._declare.leaf_kinds import dtype_of, is_array, same_values, shape_of
from .._tree.parts import Parts, take_apart
from .._tree.read_tangent import read_derivative
from .call import JAX_TYPES, OUTPUT, Buffers, Call, Mode, take_arguments_apart
from .carrier import Carrier, carry
from .linear_options import for_buffers, refuse_unsaved_arguments

_MODE = Mode(JAX_TYPES, JAX_TYPES)


def push(
    fun: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool,
    keep_structure: bool,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    inputs = take_arguments_apart(primals, range(len(primals)))
    may_pass = all(map(_is_in_jaxs_form, inputs.values(), tangents))
    call = Call(primals, {}, inputs, _MODE, has_aux, may_pass)
    for_jax = call.for_jax if isinstance(primals, list) else tuple(call.for_jax)
    if not call.passes:
        tangents = _tangents_for_jax(list(inputs.values()), tangents, jax.tree.structure(for_jax))
    with call.changes.watching():
        out, dot, extras = jax.jvp(call.wrap(fun), for_jax, tangents, has_aux=True, **options)
        aux = call.unpack(extras)
    if type(out) is Buffers:
        dot = call.output.derivative(dot.arrays, keep_structure)
        out = call.output.with_buffers(out.arrays).whole()
    return (out, dot, aux) if has_aux else (out, dot)


def linearized(
    transform: Callable[..., Any],
    fun: Callable[..., Any],
    primals: Sequence[Any],
    has_aux: bool,
    keep_structure: bool,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    """`transform` is `jax.vjp` or `jax.linearize`."""
    call = Call(primals, {}, take_arguments_apart(primals, range(len(primals))), _MODE, has_aux)
    wrapped = call.wrap(fun) if callable(fun) else fun
    if not call.passes:
        options = for_buffers(options, primals, call.inputs.values())
    with call.changes.watching():
        out, linear, extras = transform(wrapped, *call.for_jax, has_aux=True, **options)
        aux = call.unpack(extras)
    if type(out) is Buffers:
        refuse_unsaved_arguments(options)
        out = call.output.with_buffers(out.arrays).whole()
        if transform is jax.linearize:
            treedef = jax.tree.structure(call.for_jax)
            apply = functools.partial(_push_forward, keep_structure, treedef)
        else:
            apply = functools.partial(_pull_back, keep_structure)
        trees = [parts.without_values() for parts in (call.output, *call.inputs.values())]
        linear = jax.tree_util.Partial(apply, linear, carry(*trees))
    return (out, linear, aux) if has_aux else (out, linear)


def _pull_back(keep_structure: bool, pullback: Any, trees: Carrier, *cotangents: Any) -> Any:
    if len(cotangents) != 1:
        raise TypeError(
            f"a pullback takes one cotangent, shaped like the output, but got {len(cotangents)}. "
            "If the function returns a tuple, pass one tuple."
        )
    output, *inputs = trees.unpack()
    results = pullback(Buffers(read_derivative(output, cotangents[0], "the cotangent"), OUTPUT))
    derivatives = []
    for parts, result in zip(inputs, results, strict=True):
        floats = [x for x in jax.tree.leaves(result) if x.dtype != jax.float0]
        derivatives.append(parts.derivative(floats, keep_structure))
    return tuple(derivatives)


def _push_forward(
    keep_structure: bool, treedef: Any, linear: Any, trees: Carrier, *tangents: Any
) -> Any:
    output, *inputs = trees.unpack()
    result = linear(*_tangents_for_jax(inputs, tangents, treedef))
    return output.derivative(result.arrays, keep_structure)


def _tangents_for_jax(inputs: list[Parts], tangents: Sequence[Any], treedef: Any) -> Any:
    """The tangents in the treedef of JAX's primals, with `float0` for any integer among those."""
    if len(tangents) != len(inputs):
        raise TypeError(
            f"got {len(tangents)} tangents for {len(inputs)} primals. Give one for each primal, "
            "and NoTangent for one that does not move."
        )
    leaves = []
    for i, (parts, argument) in enumerate(zip(inputs, treedef.children(), strict=True)):
        buffers = read_derivative(parts, tangents[i], f"tangent {i}")
        if argument.num_leaves > len(buffers):
            zeros = [np.zeros(shape_of(leaf), jax.float0) for leaf in parts.leaves]
            buffers = parts.with_leaves(zeros).with_buffers(buffers).leaves
        leaves += buffers
    return treedef.unflatten(leaves)


def _is_in_jaxs_form(parts: Parts, tangent: Any) -> bool:
    """Whether a tangent uses none of the forms that only we accept."""
    if not parts.plan.plain:
        return False
    given = take_apart(tangent, "the tangent", Role.CONSTANT)
    held = {node.path: leaf for node, leaf in zip(given.plan.leaves, given.leaves, strict=True)}

    def stands_for(primal: Any, slot: Any) -> bool:
        alike = is_array(slot) and dtype_of(slot) == dtype_of(primal) != jax.float0
        return slot is None or (alike and same_values(primal, slot) is not False)

    return given.plan.plain and not any(
        stands_for(parts.leaves[i], held.get(parts.plan.leaves[i].path))
        for i in parts.plan.positions(Role.CONSTANT)
    )
