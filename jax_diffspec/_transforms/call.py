"""One call of a transform: take the arguments apart, let JAX differentiate, and put back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._core.kinds import shape_of
from .._core.node_forms import Shape
from .._core.roles import Role
from .._core.trees import Parts, take_apart
from .._interop import nnx_changes
from .arguments import (
    OUTPUT,
    Buffers,
    Mode,
    as_buffers,
    differentiable,
    jax_accepts,
    take_arguments_apart,
)
from .carrier import Carrier, carry
from .outputs import output_for_jax, split_aux


def transform_of(
    jax_transform: Callable[..., Callable[..., Any]],
    mode: Mode,
    fun: Callable[..., Any],
    argnums: Any,
    has_aux: bool,
    keep_structure: bool,
    wrt: Any,
    options: dict[str, Any],
) -> Callable[..., Any]:
    """`jax_transform(fun)`, such as `jax.grad(fun)`, on the tangent buffers alone."""

    # JAX checks the options now, and lends its name and docstring.
    @functools.wraps(jax_transform(fun, argnums, has_aux=has_aux, **options), updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, take_arguments_apart(args, argnums, wrt), mode, has_aux)
        by_jax = jax_transform(call.wrap(fun), argnums, has_aux=call.has_extras, **options)
        return call.put_back(by_jax(*call.for_jax), keep_structure)

    return transformed


class Call:
    """The arguments of one call. `inputs` has those that are differentiated, by position.

    Attributes:
        for_jax: `Buffers` for each input, and `None` for each other argument. If JAX accepts all
            the inputs as they are, it gets them as they are, so the result is its own.
        has_extras: whether more than a scalar comes out of the function: an aux, a tree, or
            changed NNX Variables. JAX then gets a `Carrier` of them as its aux.
    """

    def __init__(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        inputs: dict[int, Parts],
        mode: Mode,
        has_aux: bool,
        may_pass: bool = True,
    ) -> None:
        self.args, self.kwargs, self.inputs = args, kwargs, inputs
        self.mode, self.has_aux = mode, has_aux
        self.passes = may_pass and all(jax_accepts(x, mode.inputs) for x in inputs.values())
        self.for_jax: list[Any] = [None] * len(args)
        for i, parts in inputs.items():
            if self.passes:
                self.for_jax[i] = args[i]
            else:
                self.for_jax[i] = as_buffers(differentiable(parts, mode.inputs).buffers, i, mode)
        self.output: Parts  # set by `unpack`, where the function gives a tree
        self.variables = nnx_changes.Arguments(args, kwargs, inputs)
        self.has_extras = bool(has_aux or mode.outputs or self.variables.mutable)

    def wrap(self, fun: Callable[..., Any]) -> Callable[..., Any]:
        """The function of `for_jax` that JAX differentiates."""

        def wrapped(*from_jax: Any) -> Any:
            args = list(self.args)
            for i, parts in self.inputs.items():
                args[i] = from_jax[i] if self.passes else parts.perturbed(from_jax[i].of(parts))
            if self.has_extras:
                return self._run_with_extras(fun, args, from_jax)
            return fun(*args, **self.kwargs)

        for name in ("__name__", "__qualname__"):  # for JAX's messages and profiles
            setattr(wrapped, name, str(getattr(fun, name, "fun")))
        return wrapped

    def put_back(self, result: Any, keep_structure: bool, lead: Shape = ()) -> Any:
        """A result of JAX, with a derivative in the user's classes for each `Buffers`."""
        if type(result) is Buffers:
            parts = self.output if result.owner == OUTPUT else self.inputs[result.owner]
            blocks = result.of(parts)
            if self.mode.outputs:  # a Jacobian nests one tree in each buffer of another
                for n, primal in enumerate(parts.buffers):
                    blocks[n] = self.put_back(blocks[n], keep_structure, lead + shape_of(primal))
            return parts.derivative(blocks, keep_structure, lead)
        if type(result) is not tuple:
            return result
        # Extras go first, since they bring the form of the output.
        aux = [self.unpack(x) for x in result if type(x) is Carrier]
        items = []
        for item in result:
            if type(item) is not Carrier:
                items.append(self.put_back(item, keep_structure, lead))
            elif self.has_aux:
                items += aux
        return items[0] if aux and len(items) == 1 else tuple(items)

    def _run_with_extras(
        self, fun: Callable[..., Any], args: list[Any], from_jax: Any
    ) -> tuple[Any, Carrier]:
        result, changes = self.variables.run(fun, args)
        out, aux = split_aux(result) if self.has_aux else (result, None)
        extras = [take_apart(x, "the aux output", Role.CONSTANT) for x in (aux, changes)]
        if self.mode.outputs:
            out, form_of_output = output_for_jax(out, self.mode, self.passes, from_jax)
            extras.append(form_of_output)
        return out, carry(*extras)

    def unpack(self, extras: Carrier) -> Any:
        """Keeps the changes to Variables, notes the form of the output, and gives the aux."""
        aux, changes, *output = extras.unpack()
        self.variables.keep(changes.whole())
        if output:
            self.output = output[0]
        return aux.whole()
