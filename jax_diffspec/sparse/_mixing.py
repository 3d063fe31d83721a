"""Refusing a function for `A.map` that combines values, since padding would be among them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from ._types import AnyArray, Shape

# These combine values, and yet give as many as they take.
_RUNNING = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "sort", "rev", "fft"}


def applied_to_each(function: Callable[[jax.Array], AnyArray], values: jax.Array) -> AnyArray:
    """`function(values)`, unless its program shows that it combines them."""
    try:
        # JAX would remember the trace of the function itself, and miss a change in what it reads.
        program, form = jax.make_jaxpr(lambda x: function(x), return_shape=True)(values)
    except Exception:
        # A function of NumPy's, or a layer that counts its random draws, has no program to read.
        return function(values)

    if isinstance(form, jax.ShapeDtypeStruct) and form.shape == values.shape and values.size:
        (argument,) = program.jaxpr.invars
        for step in _combining_steps(program.jaxpr, {id(argument)}, values.shape):
            raise ValueError(
                f"the function of A.map combines the values, by {step}, but must treat each by "
                "itself, since it also gets one for each slot of padding. Work out a total "
                "outside it, as in A / A.sum(), or write A.with_data(f(A.data))."
            )
    return jax.tree.unflatten(jax.tree.structure(form), jaxpr_as_fun(program)(values))


def _combining_steps(jaxpr: Any, dependent: set[int], shape: Shape) -> Iterator[str]:
    """The steps that take something for each slot, and leave less than that or run along it.

    `dependent` has the ids of the variables that depend on the values, which have this `shape`.
    """
    for step in jaxpr.eqns:
        if dependent.isdisjoint(map(id, step.invars)):
            continue
        dependent.update(map(id, step.outvars))
        called = step.params.get("call_jaxpr", step.params.get("jaxpr"))
        bodies = step.params.get("branches", () if called is None else (called,))
        if bodies and step.primitive.name != "scan":
            for body in bodies:
                inner = getattr(body, "jaxpr", body)
                pairs = zip(reversed(inner.invars), reversed(step.invars), strict=False)
                inputs = {id(new) for new, old in pairs if id(old) in dependent}
                yield from _combining_steps(inner, inputs, shape)
            continue
        results = [getattr(result.aval, "shape", ()) for result in step.outvars]
        # An array that has something for each slot has a multiple of their number as its size.
        loses_slots = all(math.prod(result) % shape[-1] != 0 for result in results)
        runs_along = step.primitive.name in _RUNNING and shape in results
        if results and (loses_slots or runs_along):
            yield step.primitive.name
