"""One call of a transform: what JAX is shown of its arguments, and what the user gets back.

JAX sees a `Flat` for each differentiated argument and for the output. It arranges them by its own
rules for `argnums`, `has_aux` and Jacobians, and `restore` swaps each for the user's classes. Where
JAX accepts the user's trees as they are, it is given those instead.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._classes.no_tangent import NoTangent
from .carrier import Carrier, carry, outline
from .coordinates import output_buffers
from .forms import Shape
from .leaves import Kind, shape_of
from .parts import Parts, take_apart_anything
from .plan import Role
from .scan import walk
from .selection import narrow

FLOATS = (Kind.FLOAT, Kind.OTHER_JAX_TYPE)
NUMBERS = (*FLOATS, Kind.INTEGER)
JAX_TYPES = (*NUMBERS, Kind.KEY)

OUTPUT = -1


@dataclasses.dataclass(frozen=True)
class Flat:
    buffers: list[Any]
    owner: int  # the position of an argument, or OUTPUT


jax.tree_util.register_dataclass(Flat, ["buffers"], ["owner"])
_NESTED = (tuple, Flat)  # what stands for a buffer in a Jacobian


@dataclasses.dataclass(frozen=True)
class Mode:
    """How one transform differs from the others."""

    inputs: tuple[Kind, ...]  # the leaves that JAX's own transform accepts
    outputs: tuple[Kind, ...] | None  # `None` for a scalar, which is left to JAX
    order: int = 1
    filler_dtype: Any = None  # Jacobians refuse an empty list, so it gets an empty array


class Call:
    def __init__(
        self,
        args: Sequence[Any],
        positions: Sequence[int],
        mode: Mode,
        wrt: Any = None,
        several: bool = False,
    ) -> None:
        self.args, self.mode = args, mode
        walks = {i: walk(args[i], f"argument {i}", Role.TANGENT) for i in positions}
        if len(walks) < len(positions):
            raise TypeError(f"argnums gives {list(positions)}, with a repeat. Name each only once.")
        if wrt is not None:
            narrow([skeleton for skeleton, _ in walks.values()], wrt, one_mask_each=several)
        self.inputs = {i: Parts(*walked) for i, walked in walks.items()}
        self.native = all(_is_native(parts, mode.inputs) for parts in self.inputs.values())

    def shown(self) -> list[Any]:
        """The arguments for JAX. Those that are not differentiated are withheld."""
        shown: list[Any] = [None] * len(self.args)
        for i, parts in self.inputs.items():
            if not self.native:
                _refuse_if_idle(parts.raise_refusals(), self.mode.inputs)
            shown[i] = self.args[i] if self.native else self._flat(parts.buffers, i)
        return shown

    def wrap(
        self, fun: Callable[..., Any], kwargs: Mapping[str, Any], has_aux: bool
    ) -> Callable[..., tuple[Any, Carrier]]:
        """`fun` for JAX. Its aux carries the user's aux, then the output if that went flat."""

        def wrapped(*shown: Any) -> tuple[Any, Carrier]:
            args = list(self.args)
            for i, parts in self.inputs.items():
                given = shown[i] if self.native else shown[i].buffers[: len(parts.positions)]
                args[i] = given if self.native else parts.perturbed(given)
            out, aux = _split_aux(fun(*args, **kwargs), has_aux)
            carried = [take_apart_anything(aux, "the aux output")]
            if self.mode.outputs is not None:
                parts = Parts(*walk(out, "the output", Role.TANGENT))
                if not (self.native and _is_native(parts, self.mode.outputs)):
                    _refuse_if_idle(parts.raise_refusals(), self.mode.outputs)
                    out = self._flat(output_buffers(parts, self.mode.order), OUTPUT)
                    carried.append(parts.with_buffers([*map(outline, parts.buffers)]))
            return out, carry(*carried)

        for name in ("__name__", "__qualname__"):  # for JAX's messages and profiles
            setattr(wrapped, name, str(getattr(fun, name, "fun")))
        return wrapped

    def _flat(self, buffers: list[Any], owner: int) -> Flat:
        if not buffers and self.mode.filler_dtype is not None:
            buffers = [jnp.zeros(0, self.mode.filler_dtype)]
        return Flat(buffers, owner)


def restore(result: Any, owners: Mapping[int, Parts], keep: bool, lead: Shape = ()) -> Any:
    """Swaps each `Flat` in a result of JAX for a derivative, and the `Carrier` for the aux."""
    if type(result) is tuple:
        return tuple(restore(item, owners, keep, lead) for item in result)
    if isinstance(result, Carrier):
        return result.open()[0].whole()
    if not isinstance(result, Flat):
        return result
    parts = owners[result.owner]
    pairs = zip(parts.buffers, result.buffers, strict=False)  # drops a filler
    blocks = [
        restore(block, owners, keep, lead + shape_of(primal)) if type(block) in _NESTED else block
        for primal, block in pairs
    ]
    return parts.derivative(blocks, keep, lead)


def output_of(carrier: Carrier) -> Parts | None:
    """The parts of the output, with no values in its buffers; `None` if JAX had the output."""
    _, *output = carrier.open()
    return output[0] if output else None


def as_jax_tangent(parts: Parts, buffers: list[Any]) -> Any:
    """A tangent of a plain tree in JAX's form, with `float0` for its integers."""
    leaves = [np.zeros(shape_of(leaf), jax.float0) for leaf in parts.leaves]
    return Parts(parts.skeleton, leaves).with_buffers(buffers).whole()


def _is_native(parts: Parts, accepted: tuple[Kind, ...]) -> bool:
    return parts.skeleton.plain and parts.only_holds(*accepted)


def _refuse_if_idle(parts: Parts, accepted: tuple[Kind, ...]) -> None:
    slots = parts.skeleton.slots
    pairs = zip(slots, parts.leaves, strict=True)
    if any(slot.kind is Kind.FLOAT or leaf is NoTangent for slot, leaf in pairs):
        return
    for position in (i for i, slot in enumerate(slots) if slot.kind not in accepted):
        leaf = parts.leaves[position]
        raise TypeError(
            f"{parts.skeleton.label} has no tangent buffer: {parts.place(position)} is "
            f"{getattr(leaf, 'dtype', type(leaf).__name__)} ({slots[position].kind.value}), and no "
            "leaf is float or complex. Convert it to a float (3.0, not 3), or leave it out of "
            "what is differentiated."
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
