"""The transforms that take their primals directly: `jvp`, `vjp` and `linearize`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, overload

import jax

from .call import JAX_TYPES, OUTPUT, Call, Flat, Mode, as_jax_tangent, output_of, restore
from .carrier import Carrier, carry, hollow
from .given import read, zeros_for_missing
from .leaves import dtype_of, is_array, same_values
from .parts import Parts, take_apart_anything
from .patterns import read_derivative
from .plan import Role

T = TypeVar("T")
Aux = TypeVar("Aux")

_MODE = Mode(JAX_TYPES, JAX_TYPES)


@overload
def jvp(
    fun: Callable[..., T],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: Literal[False] = False,
    *,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[T, Any]: ...
@overload
def jvp(
    fun: Callable[..., tuple[T, Aux]],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: Literal[True],
    *,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[T, Any, Aux]: ...
def jvp(
    fun: Callable[..., Any],
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
    *,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[Any, ...]:
    """`jax.jvp`, along tangent buffers only.

    Tangents go in as derivatives come out. A slot with no tangent may hold `NoTangent`, `None`,
    `float0` or the primal's buffer.
    """
    if not callable(fun) or not all(isinstance(x, tuple | list) for x in (primals, tangents)):
        return jax.jvp(fun, primals, tangents)  # raises JAX's own error
    call = Call(primals, range(len(primals)), _MODE)
    call.native = call.native and all(map(_is_for_jax, call.inputs.values(), tangents))
    shown = call.shown()
    if call.native:
        shown = shown if isinstance(primals, list) else tuple(shown)  # type: ignore[assignment]
    else:
        tangents = _show_tangents([*call.inputs.values()], tangents, native=False)
    wrapped = call.wrap(fun, {}, has_aux)
    out, out_dot, carrier = jax.jvp(wrapped, shown, tangents, has_aux=True, **options)
    if (output := output_of(carrier)) is not None:
        out_dot = output.derivative(out_dot.buffers, keep_structure)
    return _results(out, out_dot, carrier, has_aux)


@overload
def vjp(
    fun: Callable[..., T],
    *primals: Any,
    has_aux: Literal[False] = False,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[T, Callable[..., Any]]: ...
@overload
def vjp(
    fun: Callable[..., tuple[T, Aux]],
    *primals: Any,
    has_aux: Literal[True],
    keep_structure: bool = True,
    **options: Any,
) -> tuple[T, Callable[..., Any], Aux]: ...
def vjp(
    fun: Callable[..., Any],
    *primals: Any,
    has_aux: bool = False,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[Any, ...]:
    """`jax.vjp`, with respect to tangent buffers only. The pullback is a pytree, as JAX's is."""
    return _linearized(jax.vjp, _pull_back, fun, primals, has_aux, keep_structure, options)


@overload
def linearize(
    fun: Callable[..., T],
    *primals: Any,
    has_aux: Literal[False] = False,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[T, Callable[..., Any]]: ...
@overload
def linearize(
    fun: Callable[..., tuple[T, Aux]],
    *primals: Any,
    has_aux: Literal[True],
    keep_structure: bool = True,
    **options: Any,
) -> tuple[T, Callable[..., Any], Aux]: ...
def linearize(
    fun: Callable[..., Any],
    *primals: Any,
    has_aux: bool = False,
    keep_structure: bool = True,
    **options: Any,
) -> tuple[Any, ...]:
    """`jax.linearize`, along tangent buffers only. Tangents are as for `jvp`."""
    return _linearized(jax.linearize, _push_forward, fun, primals, has_aux, keep_structure, options)


def _linearized(
    transform: Callable[..., Any],
    apply: Callable[..., Any],
    fun: Callable[..., Any],
    primals: Sequence[Any],
    has_aux: bool,
    keep_structure: bool,
    options: dict[str, Any],
) -> tuple[Any, ...]:
    call = Call(primals, range(len(primals)), _MODE)
    wrapped = call.wrap(fun, {}, has_aux) if callable(fun) else fun
    out, linear, carrier = transform(wrapped, *call.shown(), has_aux=True, **options)
    if (output := output_of(carrier)) is not None:
        forms = carry(hollow(output), *map(hollow, call.inputs.values()))
        apply = functools.partial(apply, call.native, keep_structure)
        linear = jax.tree_util.Partial(apply, linear, forms)
    return _results(out, linear, carrier, has_aux)


def _results(out: Any, second: Any, carrier: Carrier, has_aux: bool) -> tuple[Any, ...]:
    aux, *output = carrier.open()
    if output:
        out = output[0].with_buffers(out.buffers).whole()
    return (out, second, aux.whole()) if has_aux else (out, second)


def _pull_back(native: bool, keep: bool, pullback: Any, forms: Carrier, *cotangents: Any) -> Any:
    if len(cotangents) != 1:
        raise TypeError(
            f"a pullback takes one cotangent, shaped like the output, but got {len(cotangents)}. "
            "If the function returns a tuple, pass one tuple."
        )
    output, *inputs = forms.open()
    buffers = zeros_for_missing(output, read_derivative(output, cotangents[0], "the cotangent"))
    result = pullback(Flat(buffers, OUTPUT))
    if native:
        pairs = enumerate(zip(inputs, result, strict=True))
        result = tuple(Flat(read(parts, ct, "the cotangent"), i) for i, (parts, ct) in pairs)
    return restore(result, dict(enumerate(inputs)), keep)


def _push_forward(native: bool, keep: bool, linear: Any, forms: Carrier, *tangents: Any) -> Any:
    output, *inputs = forms.open()
    return output.derivative(linear(*_show_tangents(inputs, tangents, native)).buffers, keep)


def _show_tangents(inputs: list[Parts], tangents: Sequence[Any], native: bool) -> list[Any]:
    if len(tangents) != len(inputs):
        raise TypeError(
            f"got {len(tangents)} tangents for {len(inputs)} primals. Give one for each primal, "
            "and NoTangent for one that does not move."
        )
    shown = []
    for i, (parts, tangent) in enumerate(zip(inputs, tangents, strict=True)):
        buffers = zeros_for_missing(parts, read_derivative(parts, tangent, f"tangent {i}"))
        shown.append(as_jax_tangent(parts, buffers) if native else Flat(buffers, i))
    return shown


def _is_for_jax(parts: Parts, tangent: Any) -> bool:
    """Whether the tangent of a plain tree uses none of the forms that only we accept."""
    given = take_apart_anything(tangent, "the tangent")
    held = {slot.path: leaf for slot, leaf in zip(given.skeleton.slots, given.leaves, strict=True)}

    def stands_for(primal: Any, slot: Any) -> bool:
        alike = is_array(slot) and dtype_of(slot) == dtype_of(primal) != jax.float0
        return slot is None or (alike and same_values(primal, slot) is not False)

    return given.skeleton.plain and not any(
        stands_for(parts.leaves[i], held.get(parts.skeleton.slots[i].path))
        for i in parts.skeleton.positions(Role.CONSTANT)
    )
