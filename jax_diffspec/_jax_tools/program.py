"""A traced function as a flat list of steps, which can be read and run one at a time.

JAX traces a function into a *jaxpr*: a list of equations, each of which applies one primitive to
some variables. An equation such as an inner `jit` holds a jaxpr of its own. A `Program` *opens*
those, by putting their equations in the place of the call.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from .._declare.leaf_kinds import is_tracer
from .._declare.types import Buffer, PyTree, PyTreeDef, Shape

# JAX's classes for these move and change between its releases.
Jaxpr: TypeAlias = Any  # with its constants, which is a closed jaxpr, or without
Equation: TypeAlias = Any
Variable: TypeAlias = Any  # a variable of a jaxpr, or a literal

_CHECKPOINTS = {"checkpoint", "remat2"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", *_CHECKPOINTS}


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program. One with no `source` is an input, or has a `constant`."""

    shape: Shape
    dtype: Any
    source: Step | None = None
    constant: Buffer = None
    is_literal: bool = False


@dataclasses.dataclass(eq=False)
class Step:
    """One use of a primitive. `run` takes an array for each input, and gives the outputs'."""

    name: str
    run: Callable[[Sequence[Buffer]], Sequence[Buffer]]
    inputs: list[Value]
    equation: Equation
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def describe(self) -> str:
        """How an error names the step: its primitive, and the user's line if that is known."""
        line = source_info_util.summarize(self.equation.source_info)
        return f"{self.name!r} at {line}" if line else repr(self.name)

    def run_on_other_shapes(self, arrays: Sequence[Buffer]) -> Buffer:
        """Runs a step with one output on arrays of other shapes than those that were traced.

        `run` would refuse them under `jax.enable_checks`.
        """
        return self.equation.primitive.bind(*arrays, **self.equation.params)


class Program:
    """The steps of `function(*args)`, in which each inner `jit` or `checkpoint` is opened.

    If `shapes` is given, an inner call is opened only if it takes or gives an array of one of those
    shapes. Any other stays a single step.

    Attributes:
        inputs: a value for each leaf of the arguments.
        outputs: a value for each leaf of the result.
        treedef: that of the result.
        steps: in an order in which they can run.
    """

    def __init__(
        self,
        function: Callable[..., PyTree],
        args: Sequence[PyTree],
        shapes: Collection[Shape] = (),
    ) -> None:
        traced, result = jax.make_jaxpr(function, return_shape=True)(*args)
        self.treedef: PyTreeDef = jax.tree.structure(result)
        self._shapes = shapes
        self._read(traced)

    def take_tracers_as_inputs(self) -> list[Buffer]:
        """Makes further inputs of the tracers that the function closed over, and gives those."""
        read = [value for step in self.steps for value in step.inputs] + self.outputs
        tracers = []
        for value in read:
            if is_tracer(value.constant):
                tracers.append(value.constant)
                self.inputs.append(value)
                value.constant = None
        return tracers

    def _read(self, traced: Jaxpr) -> None:
        self.steps: list[Step] = []
        self.inputs = [_value(variable) for variable in traced.jaxpr.invars]
        self.outputs = self._open(traced, self.inputs)

    def branches(self, cond: Step) -> list[Program]:
        """The branches of a `cond`. Each takes the step's inputs after the first, which chooses."""
        programs = []
        for traced in cond.equation.params["branches"]:
            branch = copy.copy(self)
            branch._read(traced)
            programs.append(branch)
        return programs

    def evaluate(self, wanted: Sequence[Value]) -> dict[Value, Buffer]:
        """Computes the wanted values of a program that has no inputs.

        Only the steps that those need are run, and the steps with effects, such as a debug print.
        """
        needed = set(wanted)
        last_first = []
        for step in reversed(self.steps):
            if step.equation.effects or not needed.isdisjoint(step.outputs):
                # Each array is dropped after its last use, as JAX would drop it.
                used_up = set(step.inputs) - needed
                last_first.append((step, used_up))
                needed.update(step.inputs)
        known = {value: value.constant for value in needed}
        for step, used_up in reversed(last_first):
            arrays = [known[value] for value in step.inputs]
            known.update(zip(step.outputs, step.run(arrays), strict=True))
            for value in used_up:
                del known[value]
        return known

    def _open(self, called: Jaxpr, inputs: list[Value]) -> list[Value]:
        """Adds the steps of a jaxpr that is called on `inputs`, and gives its outputs."""
        jaxpr: Jaxpr = getattr(called, "jaxpr", called)
        constants = getattr(called, "consts", ())
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = _value(variable, constant=constant)

        def value_of(variable: Variable) -> Value:
            if isinstance(variable, Literal):
                return _value(variable, constant=variable.val, is_literal=True)
            return values[variable]

        for equation in jaxpr.eqns:
            operands = [value_of(variable) for variable in equation.invars]
            outputs = self._add(jaxpr, equation, operands)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [value_of(variable) for variable in jaxpr.outvars]

    def _add(self, jaxpr: Jaxpr, equation: Equation, inputs: list[Value]) -> list[Value]:
        """Adds an equation as one step, or as the steps that it calls, and gives its outputs."""
        name = equation.primitive.name
        if name not in _CALLS or not self._is_worth_opening(equation, inputs):
            step = Step(name, functools.partial(_run, jaxpr, equation), inputs, equation)
            return self._append(step, [_value(variable) for variable in equation.outvars])
        if name in _CHECKPOINTS and equation.params["prevent_cse"]:
            inputs = self._behind_a_barrier(equation, inputs)
        called = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        return self._open(called, inputs)

    def _is_worth_opening(self, call: Equation, inputs: list[Value]) -> bool:
        if not self._shapes:
            return True
        shapes = [_shape(variable) for variable in call.outvars]
        shapes += [value.shape for value in inputs]
        return any(shape in self._shapes for shape in shapes)

    def _behind_a_barrier(self, checkpoint: Equation, inputs: list[Value]) -> list[Value]:
        """The inputs of an opened `checkpoint`, after a step that the compiler cannot see through.

        Without that step the compiler would keep the forward pass's arrays after all, instead of
        computing them again. Literals and arrays of the given shapes stay visible to callers.
        """
        held = [value for value in inputs if not (value.is_literal or value.shape in self._shapes)]
        barrier = Step("barrier", jax.lax.optimization_barrier, held, checkpoint)
        copies = self._append(barrier, [Value(value.shape, value.dtype) for value in held])
        copy_of = dict(zip(held, copies, strict=True))
        return [copy_of.get(value, value) for value in inputs]

    def _append(self, step: Step, outputs: list[Value]) -> list[Value]:
        for value in outputs:
            value.source = step
        step.outputs = outputs
        self.steps.append(step)
        return outputs


def needed_for(outputs: Sequence[Value]) -> set[Value]:
    """Some values of a program, and all the values from which they are computed."""
    needed = set(outputs)
    pending = list(outputs)
    while pending:
        step = pending.pop().source
        if step:
            unseen = set(step.inputs) - needed
            needed |= unseen
            pending.extend(unseen)
    return needed


def _value(variable: Variable, **fields: Any) -> Value:
    return Value(_shape(variable), getattr(variable.aval, "dtype", None), **fields)


def _shape(variable: Variable) -> Shape:
    return tuple(getattr(variable.aval, "shape", ()))


def _run(jaxpr: Jaxpr, equation: Equation, arrays: Sequence[Buffer]) -> Sequence[Buffer]:
    """Runs one equation of a jaxpr.

    It is evaluated as a jaxpr of its own, since the way to bind a primitive changes with JAX's
    release.
    """
    arguments = {}
    for variable, array in zip(equation.invars, arrays, strict=True):
        if not isinstance(variable, Literal):
            arguments[variable] = array
    names = jaxpr.debug_info._replace(
        arg_names=("",) * len(arguments), result_paths=("",) * len(equation.outvars)
    )
    alone = jaxpr.replace(
        constvars=[],
        invars=list(arguments),
        outvars=equation.outvars,
        eqns=[equation],
        debug_info=names,
    )
    return jax.core.eval_jaxpr(alone, [], *arguments.values())
