"""Being told when a derivative reaches some arrays, under any transform and at any order.

A check that stands beside a computation is removed as dead code once JAX has differentiated a `jit`
or a loop, so the next derivative would pass unseen. This one stands in the path of its results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax.interpreters import ad, batching

from .._declare.types import Buffer
from .pass_through import is_zero, pass_through_primitive

Report = Callable[[list[bool]], None]

_watch_p = pass_through_primitive("jax_diffspec_watch")


def watched(results: Sequence[Buffer], args: Sequence[Buffer], report: Report) -> list[Buffer]:
    """The results as they are, with their own derivatives.

    Each transform that moves one of the results or `args` calls `report`, with a bool for each that
    says whether it moves. JAX may keep `report` beyond the trace, so it must hold no tracer.
    """
    return list(_watch_p.bind(*results, *args, count=len(results), report=report))


def _jvp(
    primals: Sequence[Buffer], tangents: Sequence[Any], *, count: int, report: Report
) -> tuple[list[Buffer], list[Any]]:
    report([not is_zero(tangent) for tangent in tangents])
    return watched(primals[:count], primals[count:], report), list(tangents[:count])


def _vmap(
    operands: Sequence[Buffer], axes: Sequence[int | None], *, count: int, report: Report
) -> tuple[list[Buffer], list[int | None]]:
    return watched(operands[:count], operands[count:], report), list(axes[:count])


def _transpose(cotangents: Sequence[Any], *operands: Any, count: int, report: Report) -> list[Any]:
    passed_on: list[Any] = [None] * len(operands)
    for number, cotangent in enumerate(cotangents):
        if ad.is_undefined_primal(operands[number]):
            passed_on[number] = cotangent
    return passed_on


ad.primitive_jvps[_watch_p] = _jvp
ad.primitive_transposes[_watch_p] = _transpose
batching.primitive_batchers[_watch_p] = _vmap
