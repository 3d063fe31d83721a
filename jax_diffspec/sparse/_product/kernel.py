"""The two products behind `@`, as primitives that are each other's derivative.

`product` is `A @ x`, and `sampled` is `left @ right.T` on A's pattern. Left to itself, autodiff
would keep an `nse x k` array for the backward pass; with these rules no order of derivative does.

Every operand has the same leading batch axes, except that those of `indices` may have size 1.
Both primitives take two factors, in each of which they are linear, and then `indices`.

A third primitive, behind `while_lowering`, stands here since it too needs JAX's internals.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._layout import vary_together
from . import loops
from .bands import KnownPattern
from .tuning import Target

Aval: TypeAlias = Any
"""JAX's description of an array: its shape, dtype and sharding."""

Factor: TypeAlias = Any
"""In a transpose rule: an array, or JAX's stand-in for the operand whose cotangent is wanted."""

Cotangents: TypeAlias = tuple[jax.Array | None, jax.Array | None, None]

LoweringContext: TypeAlias = Any
"""What JAX tells a lowering rule about the program that is being compiled."""

Hook: TypeAlias = Callable[[jax.Array, bool], None]

_product_p = Primitive("sparse_product")
_sampled_p = Primitive("sparse_sampled_product")
_hook_p = Primitive("sparse_lowering_hook")


def product(
    data: jax.Array,
    indices: jax.Array,
    x: jax.Array,
    size: int,
    transpose: bool,
    known: KnownPattern | None = None,
) -> jax.Array:
    """`A @ x`, or `A.T @ x`, with `size` rows: `(nse,), (nse, 2), (n, k) -> (size, k)`.

    `known` stands for the indices where they are concrete, so that the code can be made for them.
    """
    data, indices, x = vary_together(data, indices, x)
    return _bind_product(data, x, indices, size, transpose, known)


def sampled(left: jax.Array, right: jax.Array, indices: jax.Array) -> jax.Array:
    """`left @ right.T` at each entry: `(m, k), (n, k), (nse, 2) -> (nse,)`."""
    left, right, indices = vary_together(left, right, indices)
    out: jax.Array = _sampled_p.bind(left, right, indices, transpose=False, known=None)
    return out


def _product_type(data: Aval, x: Aval, indices: Aval, size: int, **_: Any) -> Aval:
    return x.update(shape=(*x.shape[:-2], size, x.shape[-1]), weak_type=False)


def _sampled_type(left: Aval, right: Aval, indices: Aval, **_: Any) -> Aval:
    sharding = left.sharding.update(spec=jax.sharding.PartitionSpec())
    shape = (*left.shape[:-2], indices.shape[-2])
    return left.update(shape=shape, weak_type=False, sharding=sharding)


def _transpose_product(
    cotangent: Factor,
    data: Factor,
    x: Factor,
    indices: jax.Array,
    size: int,
    transpose: bool,
    known: KnownPattern | None,
) -> Cotangents:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(data):
        of_data = _sampled_p.bind(cotangent, x, indices, transpose=transpose, known=known)
        return of_data, None, None
    rows = x.aval.shape[-2]
    return None, _bind_product(data, cotangent, indices, rows, not transpose, known), None


def _transpose_sampled(
    cotangent: Factor,
    left: Factor,
    right: Factor,
    indices: jax.Array,
    transpose: bool,
    known: KnownPattern | None,
) -> Cotangents:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(left):
        rows = left.aval.shape[-2]
        return _bind_product(cotangent, right, indices, rows, transpose, known), None, None
    rows = right.aval.shape[-2]
    return None, _bind_product(cotangent, left, indices, rows, not transpose, known), None


def _bind_product(
    data: jax.Array,
    x: jax.Array,
    indices: jax.Array,
    size: int,
    transpose: bool,
    known: KnownPattern | None,
) -> jax.Array:
    out: jax.Array = _product_p.bind(data, x, indices, size=size, transpose=transpose, known=known)
    return out


def _vmap(
    primitive: Primitive, args: Sequence[jax.Array], axes: Sequence[Any], **params: Any
) -> tuple[jax.Array, int]:
    """The batching rule of both products: it gives the result and its mapped axis."""
    first, second, indices = args
    first_axis, second_axis, indices_axis = axes
    if indices_axis is not None:
        params["known"] = None
    if primitive is _product_p and first_axis is None and indices_axis is None:
        # Only the dense operand is mapped, and more vectors for one matrix are more columns.
        x = jnp.moveaxis(second, second_axis, -2)
        out = primitive.bind(first, lax.collapse(x, x.ndim - 2), indices, **params)
        return out.reshape(*out.shape[:-1], *x.shape[-2:]), out.ndim - 1

    mapped_sizes = [
        arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None
    ]
    first = _batch_axis_first(first, first_axis, mapped_sizes[0])
    second = _batch_axis_first(second, second_axis, mapped_sizes[0])
    indices = _batch_axis_first(indices, indices_axis, 1)  # a shared pattern is not copied
    return primitive.bind(first, second, indices, **params), 0


def _batch_axis_first(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    """Moves the mapped axis to the front. An array that has none gets one of this size."""
    if axis is None:
        return jnp.broadcast_to(array, (size, *array.shape))
    return jnp.moveaxis(array, axis, 0)


def _is_exported(context: LoweringContext) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def _lower(
    loop: Callable[..., jax.Array],
    on_cpu: bool,
    context: LoweringContext,
    *args: Any,
    **params: Any,
) -> Any:
    """Compiles a product as its function in `loops`, tuned if the program has one CPU device."""
    # Where JAX does not tell the number of devices, the portable loops are used.
    axis_context = getattr(context.module_context, "axis_context", None)
    on_one_device = getattr(axis_context, "num_devices", None) == 1
    target = Target(on_cpu, tuned=on_cpu and on_one_device and not _is_exported(context))
    batched_loop = functools.partial(loops.batched, loop, target)
    lowering = mlir.lower_fun(batched_loop, multiple_results=False)
    return lowering(context, *args, **params)


def _define(
    primitive: Primitive,
    loop: Callable[..., jax.Array],
    result_type: Callable[..., Aval],
    transpose: Callable[..., Cotangents],
) -> None:
    """Gives one of the two products all of its rules."""

    @functools.partial(jax.jit, static_argnames="params")
    def eager(*args: jax.Array, params: tuple[tuple[str, Any], ...]) -> Any:
        return primitive.bind(*args, **dict(params))

    def run_compiled(*args: jax.Array, **params: Any) -> Any:
        with jax.disable_jit(False):  # or `eager` would call this function again
            return eager(*args, params=tuple(params.items()))

    def jvp_of_first(
        tangent: jax.Array, first: jax.Array, second: jax.Array, indices: jax.Array, **params: Any
    ) -> Any:
        return primitive.bind(tangent, second, indices, **params)

    def jvp_of_second(
        tangent: jax.Array, first: jax.Array, second: jax.Array, indices: jax.Array, **params: Any
    ) -> Any:
        return primitive.bind(first, tangent, indices, **params)

    primitive.def_impl(run_compiled)
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, functools.partial(_lower, loop, False))
    mlir.register_lowering(primitive, functools.partial(_lower, loop, True), "cpu")
    ad.defjvp(primitive, jvp_of_first, jvp_of_second, None)
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = functools.partial(_vmap, primitive)


_define(_product_p, loops.product, _product_type, _transpose_product)
_define(_sampled_p, loops.sampled, _sampled_type, _transpose_sampled)


def while_lowering(hook: Hook, x: jax.Array) -> jax.Array:
    """Returns `x`, with no derivative, and traces `hook(x, exported)` when the program compiles.

    Only then is it known whether `jax.export` must store the program, and so allows no callback.
    Under `vmap`, the hook gets the whole batch.
    """
    same: jax.Array = _hook_p.bind(x, hook=hook)
    return same


def _lower_hook(context: LoweringContext, x: Any, hook: Hook) -> Any:
    def traced(x: jax.Array) -> jax.Array:
        hook(x, _is_exported(context))
        return x

    return mlir.lower_fun(traced, multiple_results=False)(context, x)


def _run_hook(x: jax.Array, hook: Hook) -> jax.Array:
    hook(x, False)
    return x


_hook_p.def_impl(_run_hook)
_hook_p.def_abstract_eval(lambda x, hook: x)
mlir.register_lowering(_hook_p, _lower_hook)
batching.defvectorized(_hook_p)
