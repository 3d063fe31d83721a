"""A traced function as a flat list of steps, which can be read and run one at a time."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

_CHECKPOINTS = {"checkpoint", "remat2"}
_CALLS = {"jit", "pjit", "closed_call", "core_call", *_CHECKPOINTS}


@dataclasses.dataclass(eq=False)
class Value:
    """An array in a program. One with no `source` is an input, or has a `constant`."""

    shape: tuple[int, ...]
    dtype: Any
    source: Step | None = None
    constant: Any = None
    is_literal: bool = False


@dataclasses.dataclass(eq=False)
class Step:
    """One primitive. `run` takes a list of arrays, and gives one."""

    name: str
    run: Callable[[Sequence[Any]], Sequence[Any]]
    inputs: list[Value]
    equation: Any
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def describe(self) -> str:
        line = source_info_util.summarize(self.equation.source_info)
        return f"{self.name!r} at {line}" if line else repr(self.name)

    def run_on_other_shapes(self, arrays: Sequence[Any]) -> Any:
        """For an entrywise step. `run` is held to the traced shapes under `jax.enable_checks`."""
        return self.equation.primitive.bind(*arrays, **self.equation.params)


class Program:
    """Each inner `jit` or `checkpoint` is opened; with `shapes`, only if it takes or gives one."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        shapes: Collection[tuple[int, ...]] = (),
    ) -> None:
        traced, result = jax.make_jaxpr(function, return_shape=True)(*args)
        self.treedef: Any = jax.tree.structure(result)
        self._shapes = shapes
        self._read(traced)

    def _read(self, traced: Any) -> None:
        self.steps: list[Step] = []
        self.inputs = [_value(variable) for variable in traced.jaxpr.invars]
        self.outputs = self._open(traced, self.inputs)

    def branches(self, cond: Step) -> list[Program]:
        """Those of a `cond`. Each takes the step's inputs, but for the first, which chooses."""
        programs = []
        for traced in cond.equation.params["branches"]:
            branch = copy.copy(self)
            branch._read(traced)
            programs.append(branch)
        return programs

    def evaluate(self, wanted: Sequence[Value]) -> dict[Value, Any]:
        """Of a program with no inputs, runs the steps that these need, and those with effects."""
        needed, steps = set(wanted), []
        for step in reversed(self.steps):
            if step.equation.effects or not needed.isdisjoint(step.outputs):
                # Each array is dropped after its last use, as JAX would drop it.
                steps.append((step, set(step.inputs) - needed))
                needed.update(step.inputs)
        known = {value: value.constant for value in needed}
        for step, used_up in reversed(steps):
            known.update(zip(step.outputs, step.run([known[x] for x in step.inputs]), strict=True))
            for value in used_up:
                del known[value]
        return known

    def _open(self, called: Any, inputs: list[Value]) -> list[Value]:
        jaxpr, constants = getattr(called, "jaxpr", called), getattr(called, "consts", ())
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, constant in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = _value(variable, constant=constant)

        def value_of(variable: Any) -> Value:
            if isinstance(variable, Literal):
                return _value(variable, constant=variable.val, is_literal=True)
            return values[variable]

        for equation in jaxpr.eqns:
            outputs = self._add(jaxpr, equation, [value_of(x) for x in equation.invars])
            values.update(zip(equation.outvars, outputs, strict=True))
        return [value_of(variable) for variable in jaxpr.outvars]

    def _add(self, jaxpr: Any, equation: Any, inputs: list[Value]) -> list[Value]:
        name, shapes = equation.primitive.name, [_shape(x) for x in equation.outvars]
        has_a_shape = any(x in self._shapes for x in (*shapes, *(x.shape for x in inputs)))
        if name not in _CALLS or (self._shapes and not has_a_shape):
            run = functools.partial(_run, jaxpr, equation)
            return self._append(
                Step(name, run, inputs, equation), [_value(x) for x in equation.outvars]
            )
        if name in _CHECKPOINTS and equation.params["prevent_cse"]:
            # Without it the compiler would keep the forward pass's arrays after all.
            held = [x for x in inputs if not x.is_literal and x.shape not in self._shapes]
            barrier = Step("barrier", jax.lax.optimization_barrier, held, equation)
            copies = self._append(barrier, [Value(x.shape, x.dtype) for x in held])
            behind = dict(zip(held, copies, strict=True))
            inputs = [behind.get(value, value) for value in inputs]
        return self._open(equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs)

    def _append(self, step: Step, outputs: list[Value]) -> list[Value]:
        for value in outputs:
            value.source = step
        step.outputs = outputs
        self.steps.append(step)
        return outputs


def _value(variable: Any, **fields: Any) -> Value:
    return Value(_shape(variable), getattr(variable.aval, "dtype", None), **fields)


def _shape(variable: Any) -> tuple[int, ...]:
    return tuple(getattr(variable.aval, "shape", ()))


def _run(jaxpr: Any, equation: Any, arrays: Sequence[Any]) -> Sequence[Any]:
    """As a jaxpr of one equation, since the way to bind a primitive changes with JAX's release."""
    pairs = zip(equation.invars, arrays, strict=True)
    given = {variable: array for variable, array in pairs if not isinstance(variable, Literal)}
    names = jaxpr.debug_info._replace(
        arg_names=("",) * len(given), result_paths=("",) * len(equation.outvars)
    )
    alone = jaxpr.replace(
        constvars=[], invars=[*given], outvars=equation.outvars, eqns=[equation], debug_info=names
    )
    return jax.core.eval_jaxpr(alone, [], *given.values())
