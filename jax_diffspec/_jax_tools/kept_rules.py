"""Custom JVP rules that JAX cannot drop.

JAX 0.10 and earlier sometimes replace a call of a custom function by the function's body. They do
that inside the gradient of a `scan`, for one. Every further derivative then misses the rule, in
silence. JAX never drops a primitive, so `with_jvp` builds the body in three steps:

1. The arguments are detached, so that no derivative enters the body.
2. The function runs.
3. Its results pass through a primitive, whose derivative is that of the custom function.

None of this has an effect while JAX keeps the call, and none of it compiles to an operation.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import ad, batching

from .._declare.leaf_kinds import Kind, is_tracer, kind_of
from .._declare.types import Buffer, PyTree
from .pass_through import is_zero, pass_through_primitive, zero_tangents

Function = Callable[..., PyTree]
FlatFunction = Callable[..., Sequence[Buffer]]  # from the primitive's arguments to its results

# Its parameter `function` gives the results from the arguments, and has the rule.
_attach_p = pass_through_primitive("jax_diffspec_rule")
# Under `vmap`, its results get a batch axis if an argument has one, as their derivative will.
_follow_p = pass_through_primitive("jax_diffspec_batch")


def with_jvp(function: Function, rule: Function, symbolic_zeros: bool = False) -> Function:
    """`jax.custom_jvp(function)` with this rule, which holds under every transform."""

    @functools.wraps(function)
    def body(*args: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(args)
        if not any(map(is_tracer, leaves)):
            return function(*args)

        output = function(*jax.tree.unflatten(treedef, map(_detached, leaves)))
        output_leaves, output_treedef = jax.tree.flatten(output)
        floats = [n for n, leaf in enumerate(output_leaves) if kind_of(leaf) is Kind.FLOAT]

        def float_results(*leaves: Buffer) -> list[Buffer]:
            all_results = jax.tree.leaves(custom(*jax.tree.unflatten(treedef, leaves)))
            return [all_results[number] for number in floats]

        results = _attach([output_leaves[number] for number in floats], leaves, float_results)
        return jax.tree.unflatten(output_treedef, replaced(output_leaves, floats, results))

    custom = jax.custom_jvp(body)
    custom.defjvp(rule, symbolic_zeros=symbolic_zeros)
    return custom


def _attach(
    results: Sequence[Buffer], args: Sequence[Buffer], function: FlatFunction | None
) -> list[Buffer]:
    """The results, with the derivative of `function(*args)` in the place of their own."""
    return list(_attach_p.bind(*results, *args, count=len(results), function=function))


def _detached(leaf: Buffer) -> Buffer:
    """As `stop_gradient`, but JAX can transpose it, as it must if a rule passes in a tangent."""
    if not is_tracer(leaf) or kind_of(leaf) is not Kind.FLOAT:
        return leaf
    return _attach([leaf], [], None)[0]


def replaced(items: Sequence[Any], numbers: Sequence[int], new: Sequence[Any]) -> list[Any]:
    """A copy of the items, with the new ones at these numbers."""
    copy = list(items)
    for number, item in zip(numbers, new, strict=True):
        copy[number] = item
    return copy


def _jvp(
    primals: Sequence[Buffer], tangents: Sequence[Any], *, count: int, function: FlatFunction
) -> tuple[Sequence[Buffer], Sequence[Any]]:
    results, args = primals[:count], primals[count:]
    moving = [number for number, tangent in enumerate(tangents[count:]) if not is_zero(tangent)]
    if not moving:
        return _attach(results, args, function), zero_tangents(results)

    def of_moving(*values: Buffer) -> Sequence[Buffer]:
        return function(*replaced(args, moving, values))

    values = [args[number] for number in moving]
    changes = [tangents[count + number] for number in moving]
    pair: tuple[Sequence[Buffer], Sequence[Any]] = jax.jvp(of_moving, values, changes)
    return pair


def _vmap(
    axis: Any,
    operands: Sequence[Buffer],
    axes: Sequence[int | None],
    *,
    count: int,
    function: FlatFunction | None,
) -> tuple[list[Buffer], list[int | None]]:
    # Each result keeps its batch axis, since JAX expects the body's axes from the rule too.
    result_axes = list(axes[:count])
    if function is not None:
        function = jax.vmap(
            function,
            in_axes=tuple(axes[count:]),
            out_axes=result_axes,
            axis_name=axis.name,
            axis_size=axis.size,
            spmd_axis_name=axis.spmd_name,
        )
    return _attach(operands[:count], operands[count:], function), result_axes


def _transpose(
    cotangents: Sequence[Any], *operands: Any, count: int, function: FlatFunction
) -> list[Buffer | None]:
    """The backward pass where a rule has applied a custom function to tangents.

    The values come from transposing the body, as they do in JAX. But the body was detached, so they
    have no derivative. Each tangent among the arguments therefore also gets zeros that have it.
    """
    results, args = operands[:count], operands[count:]
    to_results = []
    for result, cotangent in zip(results, cotangents, strict=True):
        is_needed = ad.is_undefined_primal(result) and not is_zero(cotangent)
        to_results.append(_detached(cotangent) if is_needed else None)

    to_args: list[Buffer | None] = [None] * len(args)
    linear = [number for number, arg in enumerate(args) if ad.is_undefined_primal(arg)]
    known = replaced(args, linear, [None] * len(linear))
    if linear and any(map(is_tracer, [*known, *cotangents])):
        types = [args[number].aval for number in linear]
        transposed = _zeros_with_transposed_rule(function, linear, types)
        zeros = transposed(known, [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
        to_args = replaced(to_args, linear, zeros)
    return to_results + to_args


def _zeros_with_transposed_rule(
    function: FlatFunction, linear: list[int], types: list[Any]
) -> Function:
    """Zeros with the derivative of the transpose of a function, in the arguments at `linear`.

    The result takes the function's other arguments, and a cotangent for each of its results.
    """

    def zeros(*args: PyTree) -> list[Buffer]:
        arrays = [ad.zeros_like_aval(array_type) for array_type in types]
        return list(_follow_p.bind(*arrays, *jax.tree.leaves(args), count=len(arrays)))

    def rule(primals: PyTree, tangents: PyTree) -> tuple[list[Buffer], list[Buffer]]:
        known, cotangents = primals
        known_change, cotangent_changes = tangents

        def value_and_change(values: list[Buffer]) -> PyTree:
            def of_known(known: list[Buffer | None]) -> Sequence[Buffer]:
                return function(*replaced(known, linear, values))

            return jax.jvp(of_known, (known,), (known_change,))

        # This is the product rule: the transpose at the changed cotangents, plus the changed
        # transpose at the cotangents.
        _, pull_back = jax.vjp(value_and_change, zeros())
        (change,) = pull_back((cotangent_changes, cotangents))
        return transposed(*primals), change

    transposed = with_jvp(zeros, rule)
    return transposed


def _with_batch_axes(
    operands: Sequence[Buffer], axes: Sequence[int | None], *, count: int
) -> tuple[list[Buffer], list[int]]:
    results = jax.vmap(lambda *arrays: arrays[:count], tuple(axes))(*operands)
    return _follow_p.bind(*results, *operands[count:], count=count), [0] * count


batching.primitive_batchers[_follow_p] = _with_batch_axes
# Its results are zeros, whatever its arguments are.
ad.primitive_transposes[_follow_p] = lambda _, *operands, count: [None] * len(operands)
ad.primitive_jvps[_attach_p] = _jvp
ad.primitive_transposes[_attach_p] = _transpose
batching.fancy_primitive_batchers[_attach_p] = _vmap
