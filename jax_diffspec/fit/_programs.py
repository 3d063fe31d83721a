"""Compiling a function once for all the fits that need the same program.

`jit` goes by the identity of a function, and would fit the old data again if the function reads a
global that has changed since. So each fit traces and lowers anew, and only the last step, which is
the slowest, is looked up: by the text that the compiler would get, and the devices it is for.
"""

from __future__ import annotations

import collections
import hashlib
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_MAX_PROGRAMS = 64
# The text names a callback only by a number, so it does not say which Python function will run.
_CALLBACK = re.compile(r"custom_call @\w*callback")

_programs: collections.OrderedDict[Hashable, jax.stages.Compiled] = collections.OrderedDict()


class Program:
    """A function of trees of arrays, compiled for arguments like the given ones.

    Attributes:
        jaxpr: its trace. The first inputs are the leaves of the arguments.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        # On a GPU or a TPU, a product is by default coarser than its dtype.
        with jax.disable_jit(False), jax.default_matmul_precision("highest"):
            traced, result = jax.make_jaxpr(function, return_shape=True)(*args)
            self.jaxpr = _with_constants_as_inputs(traced.jaxpr)
            self._constants = [jnp.asarray(constant) for constant in traced.consts]
        self._result = jax.tree.structure(result)
        self._compiled: jax.stages.Compiled | None = None

    def compile(self, *args: Any) -> jax.stages.Compiled:
        """The first call does this too. A rule that is missing may show only here."""
        if self._compiled is None:
            with jax.disable_jit(False), jax.default_matmul_precision("highest"):
                self._compiled = _compile(self.jaxpr, self._inputs(args))
        return self._compiled

    def __call__(self, *args: Any) -> Any:
        with jax.disable_jit(False):
            results = self.compile(*args)(*self._inputs(args))
        return jax.tree.unflatten(self._result, results)

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        return [*jax.tree.leaves(args), *self._constants]


def _with_constants_as_inputs(jaxpr: Any) -> Any:
    """Data that a function closes over then stay out of the program, which can serve other data."""
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    names = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
    return jaxpr.replace(constvars=[], invars=inputs, debug_info=names)


def _compile(jaxpr: Any, inputs: list[Any]) -> jax.stages.Compiled:
    def run(*arrays: Any) -> list[Any]:
        return jax.core.eval_jaxpr(jaxpr, [], *arrays)

    # Without `keep_unused`, functions that read different arguments could lower to the same text.
    lowered = jax.jit(run, keep_unused=True).lower(*inputs)
    text = lowered.as_text()
    if _CALLBACK.search(text):
        return lowered.compile()

    key = (
        hashlib.sha256(text.encode()).digest(),
        tuple(variable.aval for variable in (*jaxpr.invars, *jaxpr.outvars)),
        tuple(getattr(array, "sharding", None) for array in inputs),
        jax.config.values["jax_default_device"],
    )
    program = _programs.pop(key, None) or lowered.compile()
    _programs[key] = program
    if len(_programs) > _MAX_PROGRAMS:
        _programs.popitem(last=False)
    return program
