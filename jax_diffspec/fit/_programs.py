"""Compiling a function once for all the fits that need the same program.

`jit` goes by the identity of a function, and would fit the old data again if the function reads a
global that has changed since. So each fit traces and lowers anew, and only the last step, which is
the slowest, is looked up: by the text that the compiler would get, and the devices it is for.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import functools
import hashlib
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_MAX_PROGRAMS = 64
# The families of custom calls that are known to do only what a program's text says. A callback does
# not, since the text names its Python function only by a number.
_TOLD_CALLS = ("lapack_", "cusolver_", "cublas_", "cu_", "cpu_csr_", "Sharding", "mhlo.")

_programs: collections.OrderedDict[Hashable, jax.stages.Compiled] = collections.OrderedDict()


# It gets a function to call as often as it likes, and that function's arguments.
Driver = Callable[..., Any]


class Program:
    """A function of trees of arrays, traced for arguments like the given ones.

    Attributes:
        jaxpr: the function's trace. The first inputs are the leaves of the arguments.
    """

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        with _settings():
            traced, result = jax.make_jaxpr(function, return_shape=True)(*args)
            self._constants = [jnp.asarray(constant) for constant in traced.consts]
        self.jaxpr = _with_constants_as_inputs(traced.jaxpr)
        self._result = jax.tree.structure(result)
        self._compiled: dict[Driver | None, jax.stages.Compiled] = {}
        self._lowered: jax.stages.Lowered | None = None
        self._key: Hashable = None

    def __call__(self, *args: Any, driver: Driver | None = None) -> Any:
        """With a `driver`, such as a loop, this gives `driver(function, *args)`.

        The driver is not traced to look a program up, so it must be hashable, and equal to another
        only if it does the same. Each call with one driver has arguments of the same shapes.
        """
        with jax.disable_jit(False):
            results = self.compile(*args, driver=driver)(*self._inputs(args))
        return results if driver else jax.tree.unflatten(self._result, results)

    def in_threads(self, calls: Sequence[Sequence[Any]], driver: Driver, threads: int) -> list[Any]:
        """The result for each of these lists of arguments.

        A program that may call back into the user's code never runs twice at once.
        """
        if self._key is None or min(threads, len(calls)) == 1:
            return [self(*args, driver=driver) for args in calls]
        program = self.compile(*calls[0], driver=driver)
        # Another thread would not see a precision that the user has set in a `with` block.
        inputs = jax.device_put([self._inputs(args) for args in calls])
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            return list(pool.map(lambda own: jax.block_until_ready(program(*own)), inputs))

    def lower(self, *args: Any) -> None:
        """Finds what tells this function from others. A rule that is missing may show only here."""
        inputs = self._inputs(args)
        with _settings():
            self._lowered = _lower(functools.partial(_evaluate, self.jaxpr), inputs)
        text = self._lowered.as_text()
        if _says_all_that_it_does(self._lowered, text, len(inputs)):
            types = tuple(variable.aval for variable in (*self.jaxpr.invars, *self.jaxpr.outvars))
            self._key = hashlib.sha256(text.encode()).digest(), types

    def compile(self, *args: Any, driver: Driver | None = None) -> jax.stages.Compiled:
        """The first call does this too. Before that of a driver, call `lower`."""
        if driver not in self._compiled:
            if self._lowered is None:
                self.lower(*args)
            with _settings():
                self._compiled[driver] = self._look_up_or_compile(args, driver)
        return self._compiled[driver]

    def _look_up_or_compile(
        self, args: Sequence[Any], driver: Driver | None
    ) -> jax.stages.Compiled:
        inputs = self._inputs(args)
        form = jax.tree.structure(args)
        key = (
            self._key,
            tuple(getattr(array, "sharding", None) for array in inputs),
            jax.config.values["jax_default_device"],
            driver and (driver, form, self._result, tuple(map(jax.typeof, inputs))),
        )
        program = _programs.pop(key, None)
        if program is None:
            lowered: Any = _lower(self._driven(driver, form), inputs) if driver else self._lowered
            program = lowered.compile()
        if self._key is not None:
            _programs[key] = program
        if len(_programs) > _MAX_PROGRAMS:
            _programs.popitem(last=False)
        return program

    def _driven(self, driver: Driver, form: Any) -> Callable[..., Any]:
        """The driver as a function of the flat inputs. It holds none of the user's arrays."""
        jaxpr = self.jaxpr
        result = self._result

        def driven(*inputs: Any) -> Any:
            constants = inputs[form.num_leaves :]

            def function(*args: Any) -> Any:
                outputs = _evaluate(jaxpr, *jax.tree.leaves(args), *constants)
                return jax.tree.unflatten(result, outputs)

            return driver(function, *jax.tree.unflatten(form, inputs[: form.num_leaves]))

        return driven

    def _inputs(self, args: Sequence[Any]) -> list[Any]:
        return [*jax.tree.leaves(args), *self._constants]


def _says_all_that_it_does(lowered: jax.stages.Lowered, text: str, input_count: int) -> bool:
    """Whether two programs with this text are sure to be the same. Only then is one kept."""
    calls = re.findall(r"custom_call @\"?([\w.]+)", text)
    if not all(call.startswith(_TOLD_CALLS) for call in calls):
        return False
    # JAX 0.12 passes a large constant as a further input, whose values the text leaves out.
    module: Any = lowered.compiler_ir()
    (main,) = [function for function in module.body if _is_main(function)]
    return len(main.type.inputs) == input_count


def _is_main(operation: Any) -> bool:
    return str(operation.attributes["sym_name"]) == '"main"'


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    # On a GPU or a TPU, a product is by default coarser than its dtype.
    with jax.disable_jit(False), jax.default_matmul_precision("highest"):
        yield


def _with_constants_as_inputs(jaxpr: Any) -> Any:
    """Data that a function closes over then stay out of the program, which can serve other data."""
    inputs = [*jaxpr.invars, *jaxpr.constvars]
    names = jaxpr.debug_info._replace(arg_names=("",) * len(inputs))
    return jaxpr.replace(constvars=[], invars=inputs, debug_info=names)


def _evaluate(jaxpr: Any, *inputs: Any) -> list[Any]:
    return jax.core.eval_jaxpr(jaxpr, [], *inputs)


def _lower(function: Callable[..., Any], inputs: list[Any]) -> jax.stages.Lowered:
    # Without `keep_unused`, functions that read different arguments could lower to the same text.
    return jax.jit(function, keep_unused=True).lower(*inputs)
