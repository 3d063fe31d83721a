"""What `jvp`, `vjp` and `linearize` do with the tangents and cotangents that they are given."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .._classes.roles import Role
from .._tangents.reading import read_derivative
from .._trees.leaves import dtype_of, is_array, same_values, shape_of
from .._trees.parts import Parts, carried, carry, take_apart
from .call import JAX_TYPES, OUTPUT, Call, Mode, Shown, take_arguments_apart
from .options import for_buffers, refuse_unsaved_arguments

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
    call = Call(primals, inputs, _MODE, all(map(_is_in_jaxs_form, inputs.values(), tangents)))
    shown = call.shown if isinstance(primals, list) else tuple(call.shown)
    if any(type(x) is Shown for x in shown):
        tangents = _show_tangents(list(inputs.values()), tangents, jax.tree.structure(shown))
    out, dot, carrier = jax.jvp(
        call.wrap(fun, {}, has_aux), shown, tangents, has_aux=True, **options
    )
    aux, output = call.unload(carrier)
    if output:
        dot = output.derivative(dot.buffers, keep_structure)
        out = output.with_buffers(out.buffers).whole()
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
    call = Call(primals, take_arguments_apart(primals, range(len(primals))), _MODE)
    wrapped = call.wrap(fun, {}, has_aux) if callable(fun) else fun
    if any(type(x) is Shown for x in call.shown):
        options = for_buffers(options, primals, call.inputs.values())
    out, linear, carrier = transform(wrapped, *call.shown, has_aux=True, **options)
    aux, output = call.unload(carrier)
    if output:
        refuse_unsaved_arguments(options)
        out = output.with_buffers(out.buffers).whole()
        apply = functools.partial(_pull_back, keep_structure)
        if transform is jax.linearize:
            apply = functools.partial(_push_forward, keep_structure, jax.tree.structure(call.shown))
        trees = (parts.without_values() for parts in (output, *call.inputs.values()))
        linear = jax.tree_util.Partial(apply, linear, carry(*trees))
    return (out, linear, aux) if has_aux else (out, linear)


def _pull_back(keep_structure: bool, pullback: Any, trees: Parts, *cotangents: Any) -> Any:
    if len(cotangents) != 1:
        raise TypeError(
            f"a pullback takes one cotangent, shaped like the output, but got {len(cotangents)}. "
            "If the function returns a tuple, pass one tuple."
        )
    output, *inputs = carried(trees)
    results = pullback(Shown(read_derivative(output, cotangents[0], "the cotangent"), OUTPUT))
    floats = ([x for x in jax.tree.leaves(r) if x.dtype != jax.float0] for r in results)
    return tuple(p.derivative(x, keep_structure) for p, x in zip(inputs, floats, strict=True))


def _push_forward(
    keep_structure: bool, shown: Any, linear: Any, trees: Parts, *tangents: Any
) -> Any:
    output, *inputs = carried(trees)
    return output.derivative(
        linear(*_show_tangents(inputs, tangents, shown)).buffers, keep_structure
    )


def _show_tangents(inputs: list[Parts], tangents: Sequence[Any], shown: Any) -> Any:
    """The tangents in the treedef `shown`, with `float0` for any integer that JAX was shown."""
    if len(tangents) != len(inputs):
        raise TypeError(
            f"got {len(tangents)} tangents for {len(inputs)} primals. Give one for each primal, "
            "and NoTangent for one that does not move."
        )
    leaves = []
    for i, (parts, treedef) in enumerate(zip(inputs, shown.children(), strict=True)):
        buffers = read_derivative(parts, tangents[i], f"tangent {i}")
        if treedef.num_leaves > len(buffers):
            zeros = [np.zeros(shape_of(leaf), jax.float0) for leaf in parts.leaves]
            buffers = parts.with_leaves(zeros).with_buffers(buffers).leaves
        leaves += buffers
    return shown.unflatten(leaves)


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
