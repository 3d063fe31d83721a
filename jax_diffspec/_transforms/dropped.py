"""Warning of a derivative that a custom rule cannot see, since it lies in a field with none."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from .._core.kinds import is_tracer
from .._core.trees import Parts
from .liveness import reached, warn_of_dropped_derivative, when_differentiated

Spot = tuple[Parts, int]  # a tree, for its names, and the position of a leaf


def warn_of_dropped_derivatives(
    function: Callable[[Any], list[Any]],
    arguments: list[list[Any]],
    inputs: Sequence[Spot | None],
    outputs: Sequence[Spot | None],
) -> None:
    """Warns where the function, without its rule, would pass a derivative through a fixed leaf.

    `inputs` and `outputs` have the spot of each fixed leaf, and `None` for each other one.
    """
    values, treedef = jax.tree.flatten(arguments)
    fixed_inputs = {n: spot for n, spot in enumerate(inputs) if spot and is_tracer(values[n])}
    fixed_outputs = {n: spot for n, spot in enumerate(outputs) if spot}

    def flat(values: list[Any]) -> list[Any]:
        return function(jax.tree.unflatten(treedef, values))

    def reach(values: list[Any], moved: list[int]) -> set[int] | None:
        try:
            return reached(flat, values, moved)
        except Exception:  # a function often has a rule because JAX cannot differentiate it
            return None

    def report(values: list[Any], moves: list[bool]) -> None:
        for number, spot in fixed_inputs.items():
            if moves[number] and reach(values, [number]) != set():
                warn_of_dropped_derivative(*spot)
        moved = [n for n, flag in enumerate(moves) if flag and n not in fixed_inputs]
        if fixed_outputs and moved:
            for number in sorted(fixed_outputs.keys() & (reach(values, moved) or ())):
                warn_of_dropped_derivative(*fixed_outputs[number])
        watch(values)  # for an outer transform

    def watch(values: list[Any]) -> None:
        if any(map(is_tracer, values)):
            when_differentiated(values, report)

    if fixed_inputs or fixed_outputs:
        watch(values)
