"""Telling which values carry a derivative. A tracer alone does not show that: `jit` makes them too.

None of this leaves an operation in the compiled program.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._declare.leaf_kinds import Kind, is_tracer, kind_of
from .._tree.parts import Parts


def when_differentiated(values: list[Any], report: Callable[[list[Any], list[bool]], None]) -> None:
    """The innermost transform that moves any of the values calls `report(values, which_move)`.

    Inside `jit` that comes later, once the traced function is differentiated.
    """

    @jax.custom_jvp
    def probe(values: list[Any]) -> tuple[()]:
        return ()

    def rule(primals: Any, tangents: Any) -> Any:
        report(primals[0], [_moves(tangent) for tangent in tangents[0]])
        return (), ()

    probe.defjvp(rule, symbolic_zeros=True)
    probe(values)


def reached(
    function: Callable[[list[Any]], list[Any]], values: list[Any], moved: Sequence[int]
) -> set[int]:
    """The results to which a derivative flows from the values at `moved`. Nothing is computed."""
    found: set[int] = set()

    def note(_: list[Any], moves: list[bool]) -> None:
        found.update(n for n, flag in enumerate(moves[len(moved) :]) if flag)

    def run(*varied: Any) -> None:
        given = dict(zip(moved, varied, strict=True))
        results = function([given.get(n, value) for n, value in enumerate(values)])
        when_differentiated([*varied, *results], note)

    jax.eval_shape(lambda *varied: jax.jvp(run, varied, varied), *(values[n] for n in moved))
    return found


def _dropped(parts: Parts, position: int) -> ValueError:
    why = "frozen" if position in parts.plan.frozen else parts.plan.leaves[position].why
    return ValueError(
        f"{parts.place(position)} carries a derivative, which would be dropped here, since it is "
        f"not a tangent ({why}). Declare the field tangent, or unfreeze it; or, if that is "
        "meant, pass the tree through jax_diffspec.stop_constants."
    )


def refuse_dropped_outputs(output: Parts, inputs: Any) -> None:
    fixed = [i for i in output.plan.fixed_floats if is_tracer(output.leaves[i])]
    if not fixed:
        return
    without_tracers = output.with_leaves([])

    def report(_: list[Any], moves: list[bool]) -> None:
        if any(moves[len(fixed) :]):  # else this is an outer transform, which loses nothing
            for position in itertools.compress(fixed, moves):
                raise _dropped(without_tracers, position)

    when_differentiated([*output.choosing(fixed).buffers, *jax.tree.leaves(inputs)], report)


def refuse_dropped_by_a_rule(
    function: Callable[[Any], list[Any]],
    arguments: list[list[Any]],
    inputs: Sequence[tuple[Parts, int] | None],
    outputs: Sequence[tuple[Parts, int] | None],
) -> None:
    """Raises where the function, without its rule, would pass a derivative through a fixed leaf.

    `inputs` and `outputs` have the tree and position of each fixed leaf, and else `None`.
    """
    values, treedef = jax.tree.flatten(arguments)
    fixed_inputs = {n: place for n, place in enumerate(inputs) if place and is_tracer(values[n])}
    fixed_outputs = {n: place for n, place in enumerate(outputs) if place}

    def flat(values: list[Any]) -> list[Any]:
        return function(jax.tree.unflatten(treedef, values))

    def reach(values: list[Any], moved: list[int]) -> set[int] | None:
        try:
            return reached(flat, values, moved)
        except Exception:  # a function often has a rule because JAX cannot differentiate it
            return None

    def report(values: list[Any], moves: list[bool]) -> None:
        for number, place in fixed_inputs.items():
            if moves[number] and reach(values, [number]) != set():
                raise _dropped(*place)
        moved = [n for n, flag in enumerate(moves) if flag and n not in fixed_inputs]
        if fixed_outputs and moved:
            for number in sorted(fixed_outputs.keys() & (reach(values, moved) or ())):
                raise _dropped(*fixed_outputs[number])
        watch(values)  # for an outer transform

    def watch(values: list[Any]) -> None:
        if any(map(is_tracer, values)):
            when_differentiated(values, report)

    if fixed_inputs or fixed_outputs:
        watch(values)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and kind_of(tangent) is Kind.FLOAT
