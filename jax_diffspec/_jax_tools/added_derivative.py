"""A term that is zero, and is computed only when its derivative is asked for."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from .._declare.types import Buffer
from .kept_rules import replaced, with_jvp

Arrays = list[Buffer]


def plus_a_zero(values: Arrays, term: Callable[[Arrays], Arrays], args: Arrays) -> Arrays:
    """`values + term(args)`, for a term that is zero at `args`. It must close over no tracer."""

    def rule(primals: tuple[Arrays, Arrays], tangents: tuple[Any, Any]) -> tuple[Arrays, Arrays]:
        _, args = primals
        changes, arg_changes = tangents
        # An explicit zero could meet an infinite slope, such as that of a square root at zero.
        moving = [n for n, change in enumerate(arg_changes) if type(change) is not SymbolicZero]
        _, added = jax.jvp(
            lambda *moved: term(replaced(args, moving, moved)),
            [args[number] for number in moving],
            [arg_changes[number] for number in moving],
        )
        sums = []
        for change, more in zip(changes, added, strict=True):
            sums.append(more if type(change) is SymbolicZero else change + more)
        return add(*primals), sums

    add = with_jvp(lambda values, _: values, rule, symbolic_zeros=True)
    total: Arrays = add(values, args)
    return total
