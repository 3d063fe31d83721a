"""Telling which values carry a derivative. A tracer alone does not show that: `jit` makes them too.

None of this leaves an operation in the compiled program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._core import errors
from .._core.kinds import Kind, kind_of
from .._core.trees import Parts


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


def warn_of_dropped_derivative(parts: Parts, position: int) -> None:
    why = "frozen" if position in parts.plan.frozen else parts.plan.leaves[position].why
    errors.warn(
        f"{parts.place(position)} carries a derivative, which is dropped here, since it is "
        f"not a tangent ({why}). Declare the field tangent, or unfreeze it; or, if that is "
        "meant, pass the tree through jax_diffspec.stop_constants."
    )


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and kind_of(tangent) is Kind.FLOAT
