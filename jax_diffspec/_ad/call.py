"""One call of a transform: take the arguments apart, let JAX differentiate, and put back."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_complex, shape_and_dtype, shape_of
from .._declare.libraries import nnx
from .._declare.types import Shape
from .._tree.parts import Parts, take_apart
from .._tree.selectors import narrow, refuse_lost_marks
from .._tree.spaces.conversion import output_buffers
from .carrier import Carrier, carry
from .liveness import refuse_dropped_outputs
from .nnx_changes import Changes, refuse_diff_state, refuse_shared_parameters

FLOATS = frozenset({Kind.FLOAT, Kind.OTHER_JAX_TYPE})
NUMBERS = FLOATS | {Kind.INTEGER, Kind.FLOAT0}
JAX_TYPES = NUMBERS | {Kind.KEY}

OUTPUT = -1


class Mode(NamedTuple):
    """How one transform differs from the others."""

    inputs: frozenset[Kind]  # the leaves that JAX's own transform accepts
    outputs: frozenset[Kind] = frozenset()  # none for a scalar, which is left to JAX
    order: int = 1
    filler_dtype: Any = None  # Jacobians refuse an empty list, so it gets an empty array


@dataclasses.dataclass(frozen=True)
class Buffers:
    """What JAX sees in place of a tree. It nests these by its own rules for each transform."""

    arrays: list[Any]
    owner: int  # the position of an argument, or OUTPUT

    def of(self, parts: Parts) -> list[Any]:
        """The arrays for the buffers of this tree, without a filler."""
        return self.arrays[: len(parts.chosen)]


jax.tree_util.register_dataclass(Buffers, ["arrays"], ["owner"])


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
    refuse_diff_state(argnums)

    # JAX checks the options now, and lends its name and docstring.
    @functools.wraps(jax_transform(fun, argnums, has_aux=has_aux, **options), updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        call = Call(args, kwargs, take_arguments_apart(args, argnums, wrt), mode, has_aux)
        if jax_transform in (jax.jacfwd, jax.hessian):
            _refuse_complex_inputs(call.inputs.values(), options["holomorphic"])
        by_jax = jax_transform(call.wrap(fun), argnums, has_aux=call.has_extras, **options)
        with call.changes.watching():
            return call.put_back(by_jax(*call.for_jax), keep_structure)

    return transformed


def _refuse_complex_inputs(inputs: Iterable[Parts], holomorphic: bool) -> None:
    """JAX refuses them too, but its cure fails beside a real buffer, or for a real loss."""
    buffers = [(parts, i) for parts in inputs for i in parts.chosen]
    complex_ones = [(parts, i) for parts, i in buffers if is_complex(parts.leaves[i])]
    if complex_ones and (not holomorphic or len(complex_ones) < len(buffers)):
        parts, position = complex_ones[0]
        raise TypeError(
            f"{parts.place(position)} is complex, and forward mode takes that only with "
            "holomorphic=True, for a holomorphic function whose inputs are all complex. Otherwise "
            "differentiate by the real vector of jax_diffspec.ravel, through its unravel."
        )


def is_several(argnums: Any) -> bool:
    return isinstance(argnums, Iterable) and getattr(argnums, "ndim", 1) > 0


def take_arguments_apart(args: Sequence[Any], argnums: Any, wrt: Any = None) -> dict[int, Parts]:
    several = is_several(argnums)
    numbers = map(operator.index, argnums if several else [argnums])
    # A number out of range is left for JAX to refuse.
    positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
    if len(set(positions)) < len(positions):
        raise TypeError(f"argnums gives {positions}, with a repeat. Name each only once.")
    inputs = [take_apart(args[i], f"argument {i}") for i in positions]
    for parts in inputs:
        refuse_lost_marks(parts)
    if wrt is not None:
        inputs = narrow(inputs, wrt, one_mask_each=several)
    return dict(zip(positions, inputs, strict=True))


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
        self.passes = may_pass and all(_jax_accepts(x, mode.inputs) for x in inputs.values())
        self.for_jax: list[Any] = [None] * len(args)
        for i, parts in inputs.items():
            if self.passes:
                self.for_jax[i] = args[i]
            else:
                self.for_jax[i] = _as_buffers(_differentiable(parts, mode.inputs).buffers, i, mode)
        self.output: Parts  # set by `unpack`, where the function gives a tree
        mutable = {
            key: value
            for key, value in (*enumerate(args), *kwargs.items())
            if (inputs[key].plan.has_nnx if key in inputs else nnx.is_object(type(value)))
        }
        refuse_shared_parameters(mutable, inputs)
        self.changes = Changes(mutable)
        self.has_extras = bool(has_aux or mode.outputs or mutable)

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
            return parts.derivative(blocks, keep_structure, lead if self.mode.outputs else None)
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
        given: dict[Any, Any] = {**dict(enumerate(args)), **self.kwargs}
        given |= self.changes.enter(given)
        result = fun(*(given[i] for i in range(len(args))), **{x: given[x] for x in self.kwargs})
        if self.has_aux and (not isinstance(result, tuple | list) or len(result) != 2):
            raise TypeError(
                "with has_aux=True the function must return a two-element tuple (output, aux), but "
                f"it returned a {type(result).__name__}. Return a pair, or drop has_aux."
            )
        out, aux = result if self.has_aux else (result, None)
        extras = [
            take_apart(x, "the aux output", Role.CONSTANT) for x in (aux, self.changes.leave())
        ]
        if self.mode.outputs:
            parts = take_apart(out, "the output")
            if not (self.passes and _jax_accepts(parts, self.mode.outputs)):
                arrays = output_buffers(_differentiable(parts, self.mode.outputs), self.mode.order)
                refuse_dropped_outputs(parts, from_jax)
                out = _as_buffers(arrays, OUTPUT, self.mode)
                extras.append(parts.with_buffers(map(shape_and_dtype, parts.buffers)))
        return out, carry(*extras)

    def unpack(self, extras: Carrier) -> Any:
        """Keeps the changes to NNX objects, notes the form of the output, and gives the aux."""
        aux, changes, *output = extras.unpack()
        self.changes.keep(changes.whole())
        if output:
            self.output = output[0]
        return aux.whole()


def _jax_accepts(parts: Parts, kinds: frozenset[Kind]) -> bool:
    return parts.plan.plain and not parts.left_out and parts.plan.kinds <= kinds


def _as_buffers(arrays: list[Any], owner: int, mode: Mode) -> Buffers:
    if not arrays and mode.filler_dtype is not None:
        arrays = [jnp.zeros(0, mode.filler_dtype)]
    return Buffers(arrays, owner)


def _differentiable(parts: Parts, accepted: frozenset[Kind]) -> Parts:
    """Refuses, as JAX would, a tree in which nothing could be differentiated."""
    kinds = parts.checked().plan.kinds
    if Kind.FLOAT in kinds or Kind.NO_TANGENT in kinds or kinds <= accepted:
        return parts
    position = next(i for i, node in enumerate(parts.plan.leaves) if node.kind not in accepted)
    leaf, kind = parts.leaves[position], parts.plan.leaves[position].kind
    raise TypeError(
        f"{parts.label} has no tangent buffer: {parts.place(position)} is "
        f"{getattr(leaf, 'dtype', type(leaf).__name__)} ({kind}), and no leaf is float or complex. "
        "Convert it to a float (3.0, not 3), or leave it out of what is differentiated."
    )
