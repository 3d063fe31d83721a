"""One call of a transform: what JAX is shown of its arguments, and what the user gets back."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._classes import errors
from .._classes.roles import Role
from .._integrations import nnx_changes as changes
from .._selecting.selectors import narrow
from .._spaces.conversion import output_buffers
from .._trees.forms import Shape
from .._trees.leaves import Kind, is_tracer, shape_and_dtype, shape_of
from .._trees.liveness import when_differentiated
from .._trees.parts import Parts, carried, carry, take_apart

FLOATS = frozenset({Kind.FLOAT, Kind.OTHER_JAX_TYPE})
NUMBERS = FLOATS | {Kind.INTEGER, Kind.FLOAT0}
JAX_TYPES = NUMBERS | {Kind.KEY}

OUTPUT = -1


@dataclasses.dataclass(frozen=True)
class Shown:
    """What JAX sees in place of a tree. It nests these by its own rules for each transform."""

    buffers: list[Any]
    owner: int  # the position of an argument, or OUTPUT


jax.tree_util.register_dataclass(Shown, ["buffers"], ["owner"])


class Mode(NamedTuple):
    """How one transform differs from the others."""

    inputs: frozenset[Kind]  # the leaves that JAX's own transform accepts
    outputs: frozenset[Kind] | None = None  # `None` for a scalar, which is left to JAX
    order: int = 1
    filler_dtype: Any = None  # Jacobians refuse an empty list, so it gets an empty array


def take_arguments_apart(
    args: Sequence[Any], positions: Sequence[int], wrt: Any = None, several: bool = False
) -> dict[int, Parts]:
    if len(set(positions)) < len(positions):
        raise TypeError(f"argnums gives {list(positions)}, with a repeat. Name each only once.")
    inputs = [take_apart(args[i], f"argument {i}") for i in positions]
    for parts in inputs if wrt is None else ():
        _warn_of_callables_with_floats(parts)
    return dict(zip(positions, narrow(inputs, wrt, one_mask_each=several), strict=True))


class Call:
    """`shown` is the arguments for JAX. Those that are not differentiated are withheld."""

    def __init__(
        self, args: Sequence[Any], inputs: dict[int, Parts], mode: Mode, may_pass: bool = True
    ) -> None:
        self.args, self.inputs, self.mode = args, inputs, mode
        # The door: where JAX accepts all the arguments as they are, it gets them as they are, and
        # so too an output that it accepts.
        passes = may_pass and all(_accepts(mode.inputs, parts) for parts in inputs.values())
        self._outputs_that_pass = mode.outputs if passes else None
        self._watched: dict[str, Any] = {}  # the arguments that the function may change in place
        self.shown: list[Any] = [None] * len(args)
        for i, parts in inputs.items():
            self.shown[i] = (
                args[i] if passes else self._show(_usable(parts, mode.inputs).buffers, i)
            )

    def wrap(
        self, fun: Callable[..., Any], kwargs: Mapping[str, Any], has_aux: bool
    ) -> Callable[..., tuple[Any, Parts]]:
        """`fun` for JAX. Its aux is a carrier, which `unload` reads."""

        given: dict[Any, Any] = {**dict(enumerate(self.args)), **kwargs}
        watched = [key for key, value in given.items() if self._may_change(key, value)]
        self._watched = {f"argument {key}": given[key] for key in watched}

        def wrapped(*shown: Any) -> tuple[Any, Parts]:
            received = {i: _received(parts, shown[i]) for i, parts in self.inputs.items()}
            copies = {x: changes.copy_in_this_trace(given[x]) for x in watched if x not in received}
            args = given | received | copies
            watch = changes.Watch({f"argument {key}": args[key] for key in watched})
            result = fun(*(args[i] for i in range(len(shown))), **{x: args[x] for x in kwargs})
            out, aux = _split_aux(result, has_aux)
            out, *output = self._show_output(out, shown)
            extras = (
                take_apart(x, "the aux output", Role.CONSTANT) for x in (aux, watch.changes(result))
            )
            return out, carry(*extras, *output)

        for name in ("__name__", "__qualname__"):  # for JAX's messages and profiles
            setattr(wrapped, name, str(getattr(fun, name, "fun")))
        return wrapped

    def unload(self, carrier: Parts) -> tuple[Any, Parts | None]:
        """The user's aux, and the output if JAX saw a `Shown`. Changes in place are now kept."""
        aux, changed, *output = carried(carrier)
        changes.keep(changed.whole(), self._watched)
        return aux.whole(), output[0] if output else None

    def put_back(self, result: Any, has_aux: bool, keep_structure: bool) -> Any:
        """A result of JAX, with a derivative for each `Shown`, and the aux if there is one."""
        items = jax.tree.leaves(result, is_leaf=lambda item: type(item) is not tuple)
        aux, output = self.unload(next(item for item in items if type(item) is Parts))
        owners = self.inputs | {OUTPUT: output} if output else self.inputs

        def restore(item: Any, lead: Shape = ()) -> Any:
            if type(item) is Parts:
                return aux
            if type(item) is tuple:
                kept = [restore(x, lead) for x in item if has_aux or type(x) is not Parts]
                return kept[0] if len(kept) == 1 < len(item) else tuple(kept)
            if type(item) is not Shown:
                return item
            parts = owners[item.owner]
            blocks = item.buffers[: len(parts.chosen)]  # drops a filler
            if self.mode.outputs is not None:  # in a Jacobian, a block may be a further `Shown`
                pairs = zip(blocks, parts.buffers, strict=True)
                blocks = [restore(block, lead + shape_of(primal)) for block, primal in pairs]
            return parts.derivative(blocks, keep_structure, lead)

        return restore(result)

    def _may_change(self, key: int | str, value: Any) -> bool:
        if isinstance(key, int) and key in self.inputs:
            return bool(self.inputs[key].plan.references)
        return changes.can_be_copied(value)

    def _show_output(self, out: Any, shown: Any) -> tuple[Any, ...]:
        if self.mode.outputs is None:
            return (out,)
        parts = take_apart(out, "the output")
        if self._outputs_that_pass and _accepts(self._outputs_that_pass, parts):
            return (out,)
        buffers = output_buffers(_usable(parts, self.mode.outputs), self.mode.order)
        _warn_of_dropped_derivatives(parts, shown)
        return self._show(buffers, OUTPUT), parts.with_buffers(map(shape_and_dtype, parts.buffers))

    def _show(self, buffers: list[Any], owner: int) -> Shown:
        if not buffers and self.mode.filler_dtype is not None:
            buffers = [jnp.zeros(0, self.mode.filler_dtype)]
        return Shown(buffers, owner)


def _accepts(kinds: frozenset[Kind], parts: Parts) -> bool:
    return parts.plan.plain and parts.plan.kinds <= kinds


def _warn_of_callables_with_floats(parts: Parts) -> None:
    if Kind.CALLABLE_WITH_FLOATS in parts.plan.kinds:
        position = [x.kind for x in parts.plan.leaves].index(Kind.CALLABLE_WITH_FLOATS)
        name = type(parts.leaves[position]).__name__
        errors.warn(
            f"{parts.place(position)} is a {name}, a callable that is no pytree, so the floats in "
            f"it get no derivative. Declare it with jax_diffspec.register({name}); or, if they are "
            "fixed, keep it in a constant field or wrap it in a lambda."
        )


def _warn_of_dropped_derivatives(output: Parts, shown: Any) -> None:
    fixed = [i for i in output.plan.fixed_floats if is_tracer(output.leaves[i])]
    if not fixed:
        return

    def report(_: list[Any], moves: list[bool]) -> None:
        if any(moves[len(fixed) :]):  # else this is an outer transform, which loses nothing
            for position in itertools.compress(fixed, moves):
                named.warn_of_dropped_derivative(position)

    named = output.with_leaves([])
    when_differentiated([*output.choosing(fixed).buffers, *jax.tree.leaves(shown)], report)


def _received(parts: Parts, shown: Any) -> Any:
    return parts.perturbed(shown.buffers[: len(parts.chosen)]) if type(shown) is Shown else shown


def _usable(parts: Parts, accepted: frozenset[Kind]) -> Parts:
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


def _split_aux(result: Any, has_aux: bool) -> tuple[Any, Any]:
    if not has_aux:
        return result, None
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            "with has_aux=True the function must return a two-element tuple (output, aux), but "
            f"it returned a {type(result).__name__}. Return a pair, or drop has_aux."
        )
    return result[0], result[1]
