"""One call of a custom function: what JAX's rule gets, and what the user's does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import zero_from_primal

from .._declare.leaf_kinds import is_array, is_ref, is_tracer
from .._declare.no_tangent import NoTangent
from .._tree.parts import Parts, take_apart
from .._tree.spaces.conversion import convert, moving
from .carrier import take_all_apart
from .liveness import refuse_dropped_by_a_rule
from .nnx_changes import Snapshot
from .stopping import stop_gradient


class Invocation:
    """JAX sees a list of arrays for each argument, its *passed* leaves.

    Those differ from its tangent buffers in that a tangent space passes its point, and in that
    every tracer is among them.

    It keeps no tracer: JAX may run a rule long after the trace that called the function.
    """

    def __init__(self, fun: Callable[..., Any], name: str, takes_refs: bool) -> None:
        self.fun, self.name, self.takes_refs = fun, name, takes_refs
        self.rests: list[Parts] = []
        self.untraced: dict[int, Any] = {}
        self.output: Parts | None = None
        self.handed_through: set[int] = set()  # the output's leaves that are fixed inputs

    def through(self, flat: Callable[..., Any], args: Sequence[Any], nondiff: Sequence[int]) -> Any:
        """The function's result. `flat` is `primal()` with JAX's rules on it."""
        if outside := [n for n in nondiff if not -len(args) <= n < len(args)]:
            raise TypeError(
                f"nondiff_argnums of {self.name} has {outside[0]}, but the call has "
                f"{len(args)} arguments. Correct nondiff_argnums, or pass the argument."
            )
        self.nondiff = sorted(n % len(args) for n in nondiff)
        self.diff = [i for i in range(len(args)) if i not in self.nondiff]
        inputs = [self._enter(i, arg) for i, arg in enumerate(args)]
        self.rests = [parts.without_buffers() for parts in inputs]
        values = [parts.stopped(self._fixed(i)).buffers for i, parts in enumerate(inputs)]
        results = flat(values)

        assert self.output is not None
        plan = self.output.plan
        unsure = plan.frozen.intersection(plan.fixed_floats) - self.handed_through
        if unsure and any(map(is_tracer, results)):
            with contextlib.suppress(Exception):  # the function need not be traceable
                jax.eval_shape(self.primal(), values)  # only a rule may have run, which hides them
        constants = set(plan.fixed_floats) - plan.frozen - self.handed_through
        self._refuse_dropped_derivatives([parts.buffers for parts in inputs], constants)
        # A rule's zeros would look like a derivative to the next rule.
        return self.output.with_buffers(results).stopped(constants | self.handed_through).whole()

    def _enter(self, number: int, arg: Any) -> Parts:
        """An argument, with its passed leaves chosen."""
        label = f"argument {number} of {self.name}"
        if number in self.nondiff:
            parts = take_all_apart(stop_gradient(arg), label)
            if not any(map(is_tracer, parts.leaves)):
                self.untraced[number] = arg
            return passing(parts, is_tracer)
        # A rule is written for the class, so it gets zeros for a frozen field.
        parts = take_apart(arg, label, ignore_marks=True)
        if self.takes_refs and parts.plan.not_floats:
            parts = parts.leaving_out(i for i in parts.chosen if is_ref(parts.leaves[i]))
        return passing(parts.checked(), lambda leaf: is_tracer(leaf) or is_ref(leaf))

    def _fixed(self, number: int) -> list[int]:
        return self.rests[number].plan.fixed_floats if number in self.diff else []

    def _refuse_dropped_derivatives(self, given: list[list[Any]], constants: set[int]) -> None:
        assert self.output is not None
        inputs: list[tuple[Parts, int] | None] = []
        for number, rest in enumerate(self.rests):
            fixed = set(self._fixed(number))
            inputs += [(rest, i) if i in fixed else None for i in rest.chosen]
        outputs = [(self.output, i) if i in constants else None for i in self.output.chosen]
        refuse_dropped_by_a_rule(self.primal(), given, inputs, outputs)

    def inputs(self, values: Sequence[Sequence[Any]]) -> list[Parts]:
        return [rest.with_buffers(x).tangents() for rest, x in zip(self.rests, values, strict=True)]

    def arguments(self, inputs: list[Parts], numbers: Sequence[int] | None = None) -> list[Any]:
        numbers = range(len(inputs)) if numbers is None else numbers
        return [self.untraced[i] if i in self.untraced else inputs[i].whole() for i in numbers]

    def leave(self, out: Any, inputs: list[Parts]) -> Parts:
        """The output of the function or of a rule, with its passed leaves chosen."""
        parts = take_apart(out, f"the output of {self.name}", ignore_marks=True).checked()
        passed = passing(parts, is_array)
        first = self.output = self.output or passed.without_buffers()
        if (passed.paths, moving(passed)) != (first.paths, moving(first)):
            raise TypeError(
                f"{self.name} returns arrays at {first.paths}, but its rule returns them at "
                f"{passed.paths}. Make the rule call {self.name} itself."
            )
        fixed = {id(inputs[n].leaves[i]) for n in self.diff for i in self._fixed(n)}
        fixed -= {id(x.leaves[i]) for x in inputs for i in moving(x) if i not in x.plan.frozen}
        self.handed_through |= {i for i in parts.plan.fixed_floats if id(parts.leaves[i]) in fixed}
        return passed

    def primal(self) -> Callable[[list[list[Any]]], list[Any]]:
        def primal(values: list[list[Any]]) -> list[Any]:
            inputs = self.inputs(values)
            return self.leave(self.run(self.fun, *self.arguments(inputs)), inputs).buffers

        primal.__name__ = primal.__qualname__ = self.name
        return primal

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        snapshot = Snapshot(args if any(rest.plan.has_nnx for rest in self.rests) else ())
        result = function(*args)
        if snapshot.has_changed():
            raise ValueError(
                f"the custom function {self.name} changed an NNX Variable or module, which it "
                "cannot keep. Return the new value, and assign it outside."
            )
        return result

    def pair(self, returned: Any, rule: str, second: str) -> tuple[Any, Any]:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"the {rule} rule of {self.name} returned a {type(returned).__name__} "
                f"that is no pair. Return (output, {second})."
            )
        return returned[0], returned[1]


def passing(parts: Parts, passes: Callable[[Any], bool]) -> Parts:
    passed = (i for i, leaf in enumerate(parts.leaves) if passes(leaf))
    return parts.choosing(sorted({*moving(parts), *passed}))


def from_jax(parts: Parts, passed: Sequence[int], raw: Sequence[Any], cotangent: bool) -> Any:
    """JAX's derivative of the passed leaves, as a derivative in the user's classes."""
    by_position = dict(zip(passed, raw, strict=True))
    vector = [by_position[i] for i in moving(parts)]
    buffers = convert(parts, vector, to_tangents=not cotangent, transpose=cotangent)
    return parts.derivative(buffers, keep_structure=True)


def to_jax(parts: Parts, passed: Sequence[int], buffers: list[Any], cotangent: bool) -> list[Any]:
    """The other way. JAX takes `None` for a zero cotangent, but not for a zero tangent."""
    vector = convert(parts, buffers, to_tangents=cotangent, transpose=cotangent)
    raw = {i: x for i, x in zip(moving(parts), vector, strict=True) if x is not NoTangent}
    return [
        raw[i] if i in raw else None if cotangent else zero_from_primal(parts.leaves[i])
        for i in passed
    ]
