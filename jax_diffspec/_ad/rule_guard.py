"""Refusing a derivative that a custom rule would drop.

A rule neither gets nor gives a derivative for a fixed leaf, which is a constant or a frozen float.
If the function without its rule would pass one through such a leaf, that term would be lost.

The function takes a list of arrays for each argument. Here an array goes by its *number* among the
arrays of all the arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, is_tracer, kind_of
from .._declare.types import Buffer
from .._jax_tools.program import Program, needed_for
from .._jax_tools.watching import watched
from .liveness import FixedLeaf, reached

Arguments = list[list[Buffer]]


class RuleGuard:
    """The checks for one call. It keeps no tracer, since they may run after the trace has ended."""

    def __init__(self, function: Callable[[Arguments], list[Buffer]], arguments: Arguments) -> None:
        """`function` is the custom function without its rule."""
        self._function = function
        values, self._treedef = jax.tree.flatten(arguments)
        self._types = {n: jax.typeof(value) for n, value in enumerate(values) if is_tracer(value)}
        self._untraced = {n: value for n, value in enumerate(values) if not is_tracer(value)}
        self._floats = [n for n in self._types if kind_of(values[n]) is Kind.FLOAT]

    def inputs(
        self, arguments: Arguments, fixed: Mapping[int, FixedLeaf], tangents: Sequence[int]
    ) -> Arguments:
        """The arguments, with a check on each fixed leaf. `tangents` are the leaves that train."""
        values = jax.tree.leaves(arguments)
        for number in fixed.keys() & self._floats:

            def report(_: list[bool], number: int = number) -> None:
                if not self._is_known_to_pass_nothing(number, tangents):
                    raise fixed[number].refusal()

            (values[number],) = watched([values[number]], [], report)
        guarded: Arguments = jax.tree.unflatten(self._treedef, values)
        return guarded

    def outputs(
        self, results: list[Buffer], arguments: Arguments, fixed: Mapping[int, FixedLeaf]
    ) -> list[Buffer]:
        """The results, of which no fixed one may be known to have a derivative."""
        if not self._floats:
            return results

        def report(moves: list[bool]) -> None:
            pairs = zip(self._floats, moves[len(fixed) :], strict=True)
            moved = [number for number, does_move in pairs if does_move]
            dropped = fixed.keys() & (self._reached(moved) or set())
            if dropped:
                raise fixed[min(dropped)].refusal()

        values = jax.tree.leaves(arguments)
        floats = [values[number] for number in self._floats]
        guarded = list(results)
        fixed_results = watched([results[number] for number in fixed], floats, report)
        for number, result in zip(fixed, fixed_results, strict=True):
            guarded[number] = result
        return guarded

    def _is_known_to_pass_nothing(self, number: int, tangents: Sequence[int]) -> bool:
        """Whether the results have no derivative by one of the arrays."""
        if self._reached([number]) != set():
            return False
        # A solver may hide its derivatives, and leave them all to its rule. So a stop counts only
        # if it comes before the array meets a tangent.
        return self._traced(lambda values: self._met_by(number, tangents, values)) == set()

    def _reached(self, moved: Sequence[int]) -> set[int] | None:
        """The results to which a derivative flows from these arrays, or `None` if it is unknown."""
        return self._traced(lambda values: reached(self._of_values, values, moved))

    def _met_by(self, number: int, tangents: Sequence[int], values: list[Buffer]) -> set[int]:
        """The steps toward a float result that combine that array, unstopped, with a tangent."""
        numbers = [number, *tangents]

        def of_some(some: list[Buffer]) -> list[Buffer]:
            by_number = dict(enumerate(values)) | dict(zip(numbers, some, strict=True))
            results = self._of_values(list(by_number.values()))
            return [result for result in results if kind_of(result) is Kind.FLOAT]

        program = Program(of_some, [[values[each] for each in numbers]])
        needed = needed_for(program.outputs)
        unstopped, of_tangents = set(program.inputs[:1]), set(program.inputs[1:])
        meetings = set()
        for position, step in enumerate(program.steps):
            reads_a_tangent = not of_tangents.isdisjoint(step.inputs)
            if reads_a_tangent:
                of_tangents.update(step.outputs)
            if unstopped.isdisjoint(step.inputs) or needed.isdisjoint(step.outputs):
                continue
            if reads_a_tangent:
                meetings.add(position)
            elif step.name != "stop_gradient":
                floats = [v for v in step.outputs if jnp.issubdtype(v.dtype, jnp.inexact)]
                unstopped.update(floats)
        return meetings

    def _traced(self, question: Callable[[list[Buffer]], set[int]]) -> set[int] | None:
        """The answer for arrays like those of the call, or `None` if the function refuses them."""
        answer: set[int] = set()

        def ask(tracers: dict[int, Buffer]) -> None:
            by_number = self._untraced | tracers
            answer.update(question([by_number[number] for number in sorted(by_number)]))

        try:
            jax.eval_shape(ask, self._types)
        except Exception:  # a function often has a rule because JAX cannot differentiate it
            return None
        return answer

    def _of_values(self, values: list[Buffer]) -> list[Buffer]:
        return self._function(jax.tree.unflatten(self._treedef, values))
