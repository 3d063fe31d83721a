"""Telling which values carry a derivative, so that none is dropped in silence.

Being a tracer does not show that, since `jit` makes tracers too. So the values are passed to a
custom rule that computes nothing, and JAX tells that rule which of their tangents are not zero.
Such a value is said to *move*. None of this leaves an operation in the compiled program.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.custom_derivatives import SymbolicZero

from .._declare.leaf_kinds import Kind, is_tracer, kind_of
from .._declare.types import Buffer, PyTree
from .._jax_tools.watching import Report
from .._tree.parts import Parts
from .._tree.plans import own_span
from .._tree.spaces.conversion import buffers_around, leaves_at


class FixedLeaf(NamedTuple):
    """A float that a declaration or a frozen mark keeps from carrying a derivative."""

    tree: Parts
    position: int

    def refusal(self) -> ValueError:
        """The error for when a derivative reaches this leaf all the same."""
        plan = self.tree.plan
        why = "frozen" if self.position in plan.frozen else plan.leaves[self.position].why
        place = self.tree.place(self.position)
        if any(self.position in point.span for point in plan.points):
            return ValueError(
                f"{place} carries a derivative, which would be dropped here, since the tangent "
                "space of its class does not move it. Pass that float beside the point; or, if "
                "that is meant, pass the tree through jax_diffspec.stop_constants."
            )
        if self.position in plan.thawed:
            return ValueError(
                f"{place} was unfrozen, but a custom rule is written for the class, in which it is "
                "constant, and would drop its derivative. Freeze it again; or declare the field "
                "tangent, and give the rule a term for it."
            )
        return ValueError(
            f"{place} carries a derivative, which would be dropped here, since it is "
            f"not a tangent ({why}). Declare the field tangent, or unfreeze it; or, if that is "
            "meant, pass the tree through jax_diffspec.stop_constants."
        )


def when_differentiated(values: list[Buffer], report: Report) -> None:
    """Has the innermost transform that moves any of the values tell `report` which it moves.

    Inside `jit` that call comes later, once the traced function is differentiated.
    """

    @jax.custom_jvp
    def probe(values: list[Buffer]) -> tuple[()]:
        return ()

    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        report([_is_nonzero(tangent) for tangent in tangents[0]])
        return (), ()

    probe.defjvp(rule, symbolic_zeros=True)
    probe(values)


def _is_nonzero(tangent: Buffer) -> bool:
    return not isinstance(tangent, SymbolicZero) and kind_of(tangent) is Kind.FLOAT


def reached(
    function: Callable[[list[Buffer]], list[Buffer]], values: list[Buffer], moved: Sequence[int]
) -> set[int]:
    """The indices of the results to which a derivative flows from the values at `moved`.

    The function is only traced, so nothing is computed.
    """
    moving_results: set[int] = set()

    def note(moves: list[bool]) -> None:
        for number, result_moves in enumerate(moves[len(moved) :]):
            if result_moves:
                moving_results.add(number)

    def run(*varied: Buffer) -> None:
        arguments = list(values)
        for number, value in zip(moved, varied, strict=True):
            arguments[number] = value
        results = function(arguments)
        # The varied values go along, so that this `jvp` reports, and not an outer transform.
        when_differentiated([*varied, *results], note)

    def differentiate(*varied: Buffer) -> PyTree:
        return jax.jvp(run, varied, varied)

    jax.eval_shape(differentiate, *[values[number] for number in moved])
    return moving_results


def fixed_floats(parts: Parts) -> list[int]:
    """The positions of the floats for which a derivative of this tree has no place."""
    if not parts.plan.points:
        return parts.plan.fixed_floats
    return sorted({*parts.plan.fixed_floats, *_outside_their_spaces(parts.tangents())})


def _outside_their_spaces(parts: Parts) -> list[int]:
    """The floats of points, such as a fixed length, that `perturb` and `local` both ignore."""
    candidates = []
    for point in parts.plan.points:
        floats = [at for at in own_span(point) if parts.plan.leaves[at].kind is Kind.FLOAT]
        if len(floats) > 1 and point.space and point.space.declared.local:
            candidates += floats
    if not any(is_tracer(parts.leaves[position]) for position in candidates):
        return []

    def perturbed(buffers: list[Buffer]) -> list[Buffer]:
        return leaves_at(parts, buffers).choosing(candidates).buffers

    def is_read(position: int) -> bool:
        one = parts.choosing([position])

        def as_tangents(values: list[Buffer]) -> list[Buffer]:
            return buffers_around(parts, one.with_buffers(values).tangents())

        return bool(reached(as_tangents, one.buffers, [0]))

    moved = reached(perturbed, parts.buffers, range(len(parts.chosen)))
    unmoved = [position for number, position in enumerate(candidates) if number not in moved]
    return [position for position in unmoved if not is_read(position)]


def refuse_dropped_outputs(output: Parts, inputs: PyTree) -> None:
    """Raises if a derivative flows from `inputs` into a fixed leaf of a function's output."""
    fixed = [i for i in fixed_floats(output) if is_tracer(output.leaves[i])]
    if not fixed:
        return
    # JAX may keep `report` after this trace has ended, so it must hold no tracer.
    without_tracers = output.with_leaves([])

    def report(moves: list[bool]) -> None:
        inputs_move = any(moves[len(fixed) :])
        if not inputs_move:  # an outer transform reports, and its derivative is not dropped
            return
        moving = list(itertools.compress(fixed, moves))
        if moving:
            raise FixedLeaf(without_tracers, moving[0]).refusal()

    fixed_leaves = output.choosing(fixed).buffers
    when_differentiated([*fixed_leaves, *jax.tree.leaves(inputs)], report)
