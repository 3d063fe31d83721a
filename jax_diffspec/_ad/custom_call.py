"""One call of a function with a custom rule: what JAX's rule gets, and what the user's does.

JAX sees a list of arrays for each argument, and one for the output. These are the *passed* leaves.
They differ from the tangent buffers in two ways. A node with a tangent space passes the arrays of
its point. And every tracer is passed, since a rule may not close over one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import jax
from jax.custom_derivatives import zero_from_primal

from .._declare.frameworks import Snapshot
from .._declare.leaf_kinds import is_array, is_ref, is_tracer
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, Buffer, PyTree
from .._tree.parts import Parts, take_apart
from .._tree.plans import Ignored
from .._tree.spaces.conversion import convert, moving
from .carrier import take_all_apart
from .liveness import FixedLeaf, fixed_floats
from .rule_guard import RuleGuard

Passed = list[list[Buffer]]  # the passed leaves of each argument
FlatFunction = Callable[[Passed], list[Buffer]]


class Invocation:
    """What one call of a custom function shares with its rules.

    It keeps no tracer: JAX may run a rule long after the trace that called the function.

    Attributes:
        takes_refs: whether an argument may hold a mutable JAX reference, as for `custom_vjp`.
        diff: the positions of the arguments that have a derivative.
        nondiff: the positions of the other arguments.
        rests: each argument, taken apart, with its passed leaves chosen and removed.
        fixed: for each argument that has a derivative, the positions of its fixed floats.
        untraced: the `nondiff` arguments that hold no tracer. Rules get these as the same objects.
        output: the output in the form of `rests`, once the function or a rule has run.
        handed_through: the positions of the output's leaves that are fixed leaves of an input.
        has_returned: whether the call is over. A rule that runs after that is for a traced call.
    """

    def __init__(self, fun: Callable[..., PyTree], name: str, takes_refs: bool) -> None:
        self.fun = fun
        self.name = name
        self.takes_refs = takes_refs
        self.diff: list[int] = []
        self.nondiff: list[int] = []
        self.rests: list[Parts] = []
        self.fixed: dict[int, list[int]] = {}
        self.untraced: dict[int, PyTree] = {}
        self.output: Parts | None = None
        self.handed_through: set[int] = set()
        self.has_returned = False

    def through(self, flat: FlatFunction, args: Sequence[PyTree], nondiff: Sequence[int]) -> PyTree:
        """Makes the call, and gives its result. `flat` is `primal()` with JAX's rules set on it."""
        self._sort_arguments(len(args), nondiff)
        inputs = [self._enter(number, argument) for number, argument in enumerate(args)]
        self.rests = [parts.without_buffers() for parts in inputs]
        self.fixed = {number: fixed_floats(inputs[number]) for number in self.diff}
        passed = [parts.buffers for parts in inputs]
        results = flat(self._with_inputs_guarded(passed))
        self.has_returned = True

        assert self.output is not None
        plan = self.output.plan
        output = self.output.with_buffers(results)
        fixed_outputs = fixed_floats(output)
        if not fixed_outputs:
            return output.whole()
        frozen_outputs = plan.frozen.intersection(fixed_outputs)
        if frozen_outputs - self.handed_through and any(map(is_tracer, results)):
            # Perhaps only a rule has run, whose output does not show which leaves the function
            # hands through. Tracing the function adds those to `handed_through`.
            with contextlib.suppress(Exception):  # the function need not be traceable
                jax.eval_shape(self.primal(), passed)
        constants = set(fixed_outputs) - plan.frozen - self.handed_through
        # A rule gives zeros for the fixed leaves, which would look like a derivative to the next.
        results = output.stopped(constants | self.handed_through).buffers
        if constants:
            fixed = _fixed_among_passed(self.output, constants, start=0)
            results = RuleGuard(self.primal(), passed).outputs(results, passed, fixed)
        return self.output.with_buffers(results).whole()

    def _sort_arguments(self, count: int, nondiff_argnums: Sequence[int]) -> None:
        """Sets `diff` and `nondiff`, for a call with `count` arguments."""
        for number in nondiff_argnums:
            if not -count <= number < count:
                raise TypeError(
                    f"nondiff_argnums of {self.name} has {number}, but the call has "
                    f"{count} arguments. Correct nondiff_argnums, or pass the argument."
                )
        self.nondiff = sorted(number % count for number in nondiff_argnums)
        self.diff = [number for number in range(count) if number not in self.nondiff]

    def _enter(self, number: int, argument: PyTree) -> Parts:
        """An argument, taken apart, with its passed leaves chosen."""
        label = f"argument {number} of {self.name}"
        if number in self.nondiff:
            parts = take_all_apart(argument, label)
            if not any(map(is_tracer, parts.leaves)):
                self.untraced[number] = argument
            return _choosing_passed(parts.stopped(range(len(parts.leaves))), is_tracer)
        # A rule is written for the class. So it gets zeros for a frozen field, and not `NoTangent`,
        # and it knows nothing of a constant that trains in one instance.
        parts = take_apart(argument, label, ignored=Ignored.ALL_MARKS)
        if self.takes_refs and parts.plan.not_floats:
            refs = [position for position in parts.chosen if is_ref(parts.leaves[position])]
            parts = parts.leaving_out(refs)
        return _choosing_passed(parts.checked(), lambda leaf: is_tracer(leaf) or is_ref(leaf))

    def _with_inputs_guarded(self, passed: Passed) -> Passed:
        """The passed leaves, with a check that no derivative is lost in a fixed one."""
        fixed: dict[int, FixedLeaf] = {}
        tangents = []
        start = 0
        for number, rest in enumerate(self.rests):
            fixed.update(_fixed_among_passed(rest, set(self.fixed.get(number, ())), start))
            positions = set(moving(rest)) - rest.plan.frozen.union(self.fixed.get(number, ()))
            tangents += [n for n, at in enumerate(rest.chosen, start) if at in positions]
            start += len(rest.chosen)
        if not fixed:
            return passed
        return RuleGuard(self.primal(), passed).inputs(passed, fixed, tangents)

    # The methods below run inside JAX's call, in the function itself or in a rule.

    def primal(self) -> FlatFunction:
        """The user's function, as one from passed leaves to passed leaves."""

        def primal(values: Passed) -> list[Buffer]:
            inputs = self.inputs(values)
            output = self.run(self.fun, *self.arguments(inputs))
            return self.leave(output, inputs).buffers

        primal.__name__ = primal.__qualname__ = self.name
        return primal

    def inputs(self, passed: Passed) -> list[Parts]:
        """Each argument around the leaves that JAX passes, with its tangent buffers chosen."""
        pairs = zip(self.rests, passed, strict=True)
        return [rest.with_buffers(leaves).tangents() for rest, leaves in pairs]

    def arguments(self, inputs: list[Parts], numbers: Sequence[int] | None = None) -> list[PyTree]:
        """The arguments at `numbers`, or all of them, as the user's code takes them."""
        if numbers is None:
            numbers = range(len(inputs))
        arguments = []
        for number in numbers:
            if number in self.untraced:
                arguments.append(self.untraced[number])
            else:
                arguments.append(inputs[number].whole())
        return arguments

    def run(self, function: Callable[..., PyTree], *args: PyTree) -> PyTree:
        """Runs the user's function or rule, and refuses any change to a mutable object."""
        has_mutables = any(rest.plan.has_mutables for rest in self.rests)
        snapshot = Snapshot(args if has_mutables else ())
        result = function(*args)
        snapshot.refuse_changes(by=f"the custom function {self.name}")
        return result

    def pair(self, returned: PyTree, rule: str, second: str) -> tuple[PyTree, PyTree]:
        """The two things that a rule returned. The error names the `rule` and the `second` one."""
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"the {rule} rule of {self.name} returned a {type(returned).__name__} "
                f"that is no pair. Return (output, {second})."
            )
        return returned[0], returned[1]

    def leave(self, output: PyTree, inputs: list[Parts]) -> Parts:
        """The output of the function or of a rule, taken apart, with its passed leaves chosen."""
        label = f"the output of {self.name}"
        parts = take_apart(output, label, ignored=Ignored.ALL_MARKS).checked()
        parts = _choosing_passed(parts, is_array)
        if self.output is None:
            self.output = parts.without_buffers()
        if parts.paths != self.output.paths or moving(parts) != moving(self.output):
            raise TypeError(
                f"{self.name} returns arrays at {self.output.paths}, but its rule returns them at "
                f"{parts.paths}. Make the rule call {self.name} itself."
            )
        fixed_ids = self._ids_of_fixed_leaves(inputs)
        for position in fixed_floats(parts):
            if id(parts.leaves[position]) in fixed_ids:
                self.handed_through.add(position)
        return parts

    def _ids_of_fixed_leaves(self, inputs: list[Parts]) -> set[int]:
        """The `id` of each fixed float in the inputs, unless that array also moves elsewhere."""
        ids: set[int] = set()
        for number in self.diff:
            for position in self.fixed[number]:
                ids.add(id(inputs[number].leaves[position]))
        for number, parts in enumerate(inputs):
            fixed = parts.plan.frozen.union(self.fixed.get(number, ()))
            for position in set(moving(parts)) - fixed:
                ids.discard(id(parts.leaves[position]))
        return ids


def _choosing_passed(parts: Parts, is_also_passed: Callable[[AnyLeaf], bool]) -> Parts:
    """Chooses the leaves that a derivative moves, and those for which `is_also_passed` holds."""
    positions = set(moving(parts))
    for position, leaf in enumerate(parts.leaves):
        if is_also_passed(leaf):
            positions.add(position)
    return parts.choosing(sorted(positions))


def _fixed_among_passed(rest: Parts, fixed: set[int], start: int) -> dict[int, FixedLeaf]:
    """The passed leaves at the positions `fixed`, by their indices counted from `start`."""
    fixed_leaves = {}
    for index, position in enumerate(rest.chosen, start):
        if position in fixed:
            fixed_leaves[index] = FixedLeaf(rest, position)
    return fixed_leaves


def from_jax(
    parts: Parts, passed: Sequence[int], arrays: Sequence[Buffer], cotangent: bool
) -> PyTree:
    """A derivative in the user's classes, from JAX's `arrays` for the leaves at `passed`."""
    array_by_position = dict(zip(passed, arrays, strict=True))
    vector = [array_by_position[position] for position in moving(parts)]
    buffers = convert(parts, vector, to_tangents=not cotangent, transpose=cotangent)
    return parts.derivative(buffers, keep_structure=True)


def to_jax(
    parts: Parts, passed: Sequence[int], buffers: list[Buffer], cotangent: bool
) -> list[Buffer]:
    """JAX's array for each leaf at `passed`, from the buffers of a derivative that a rule gave."""
    vector = convert(parts, buffers, to_tangents=cotangent, transpose=cotangent)
    array_by_position = dict(zip(moving(parts), vector, strict=True))
    arrays = []
    for position in passed:
        array = array_by_position.get(position, NoTangent)
        if array is NoTangent:
            # JAX takes `None` for a zero cotangent, but not for a zero tangent.
            array = None if cotangent else zero_from_primal(parts.leaves[position])
        arrays.append(array)
    return arrays
