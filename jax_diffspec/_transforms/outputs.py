"""What JAX sees of a function's result, where that is more than a scalar."""

from __future__ import annotations

import itertools
from typing import Any

import jax

from .._core.kinds import is_tracer, shape_and_dtype
from .._core.trees import Parts, take_apart
from .._spaces.conversion import output_buffers
from .arguments import OUTPUT, Mode, as_buffers, differentiable, jax_accepts
from .liveness import warn_of_dropped_derivative, when_differentiated


def split_aux(result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "with has_aux=True the function must return a two-element tuple (output, aux), but "
            f"it returned a {type(result).__name__}. Return a pair, or drop has_aux."
        )
    return result[0], result[1]


def output_for_jax(out: Any, mode: Mode, may_pass: bool, inputs: Any) -> tuple[Any, Parts]:
    """The output itself or its `Buffers`, and the parts that put those back."""
    parts = take_apart(out, "the output")
    if may_pass and jax_accepts(parts, mode.outputs):
        return out, take_apart(None, "the output")
    arrays = output_buffers(differentiable(parts, mode.outputs), mode.order)
    _warn_of_dropped_derivatives(parts, inputs)
    return as_buffers(arrays, OUTPUT, mode), parts.with_buffers(map(shape_and_dtype, parts.buffers))


def _warn_of_dropped_derivatives(output: Parts, inputs: Any) -> None:
    fixed = [i for i in output.plan.fixed_floats if is_tracer(output.leaves[i])]
    if not fixed:
        return
    without_tracers = output.with_leaves([])

    def report(_: list[Any], moves: list[bool]) -> None:
        if any(moves[len(fixed) :]):  # else this is an outer transform, which loses nothing
            for position in itertools.compress(fixed, moves):
                warn_of_dropped_derivative(without_tracers, position)

    when_differentiated([*output.choosing(fixed).buffers, *jax.tree.leaves(inputs)], report)
