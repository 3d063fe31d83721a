"""The two products behind `@`, as primitives that are each other's derivative.

`product` is `A @ x`, and `sampled` is `left @ right.T` on A's pattern. Left to itself, autodiff
would keep an `nse x k` array for the backward pass; with these rules no order of derivative does.

Every operand has the same leading batch axes, except that those of `indices` may have size 1.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._layout import vary_together
from . import loops
from .tuning import Target

_product_p = Primitive("sparse_product")
_sampled_p = Primitive("sparse_sampled_product")
_hook_p = Primitive("sparse_lowering_hook")


def product(data: Any, indices: Any, x: Any, size: int, transpose: bool) -> jax.Array:
    """`A @ x`, or `A.T @ x`, with `size` rows: `(nse,), (nse, 2), (n, k) -> (size, k)`."""
    data, indices, x = vary_together(data, indices, x)
    out: jax.Array = _product_p.bind(data, x, indices, size=size, transpose=transpose)
    return out


def _product_type(data: Any, x: Any, indices: Any, size: int, transpose: bool) -> Any:
    return x.update(shape=(*x.shape[:-2], size, x.shape[-1]), weak_type=False)


def _sampled_type(left: Any, right: Any, indices: Any, transpose: bool) -> Any:
    sharding = left.sharding.update(spec=jax.sharding.PartitionSpec())
    shape = (*left.shape[:-2], indices.shape[-2])
    return left.update(shape=shape, weak_type=False, sharding=sharding)


def _transpose_product(ct: Any, data: Any, x: Any, indices: Any, size: int, transpose: bool) -> Any:
    ct = ad.instantiate_zeros(ct)
    if ad.is_undefined_primal(data):
        return _sampled_p.bind(ct, x, indices, transpose=transpose), None, None
    rows = x.aval.shape[-2]
    return None, _product_p.bind(data, ct, indices, size=rows, transpose=not transpose), None


def _transpose_sampled(ct: Any, left: Any, right: Any, indices: Any, transpose: bool) -> Any:
    ct = ad.instantiate_zeros(ct)
    if ad.is_undefined_primal(left):
        rows = left.aval.shape[-2]
        return _product_p.bind(ct, right, indices, size=rows, transpose=transpose), None, None
    rows = right.aval.shape[-2]
    return None, _product_p.bind(ct, left, indices, size=rows, transpose=not transpose), None


def _vmap(primitive: Primitive, args: Any, axes: Any, **params: Any) -> tuple[Any, int]:
    a, b, indices = args
    if primitive is _product_p and axes[0] is None and axes[2] is None:
        b = jnp.moveaxis(b, axes[1], -2)  # more vectors for one matrix are more columns
        out = primitive.bind(a, lax.collapse(b, b.ndim - 2), indices, **params)
        return out.reshape(*out.shape[:-1], *b.shape[-2:]), out.ndim - 1
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    stacked = (
        jnp.broadcast_to(arg, (count, *arg.shape)) if axis is None else jnp.moveaxis(arg, axis, 0)
        for arg, axis, count in zip(args, axes, (size, size, 1), strict=True)
    )
    return primitive.bind(*stacked, **params), 0


def _is_exported(context: Any) -> bool:
    return bool(context.module_context.lowering_parameters.for_export)


def _lower(one: Any, on_cpu: bool, context: Any, *args: Any, **params: Any) -> Any:
    # The attribute is optional here: without it, the portable loops are used.
    module = context.module_context
    alone = getattr(getattr(module, "axis_context", None), "num_devices", None) == 1
    target = Target(on_cpu, tuned=on_cpu and alone and not _is_exported(context))
    lowering = mlir.lower_fun(functools.partial(loops.batched, one, target), multiple_results=False)
    return lowering(context, *args, **params)


def _define(p: Primitive, one: Any, result_type: Any, transpose: Any) -> None:
    @functools.partial(jax.jit, static_argnames="params")
    def eager(*args: Any, params: Any) -> Any:
        return p.bind(*args, **dict(params))

    def run(*args: Any, **params: Any) -> Any:
        with jax.disable_jit(False):
            return eager(*args, params=tuple(params.items()))

    p.def_impl(run)
    p.def_abstract_eval(result_type)
    mlir.register_lowering(p, functools.partial(_lower, one, False))
    mlir.register_lowering(p, functools.partial(_lower, one, True), "cpu")
    ad.defjvp(
        p,
        lambda dot, a, b, indices, **params: p.bind(dot, b, indices, **params),
        lambda dot, a, b, indices, **params: p.bind(a, dot, indices, **params),
        None,
    )
    ad.primitive_transposes[p] = transpose
    batching.primitive_batchers[p] = functools.partial(_vmap, p)


_define(_product_p, loops.product, _product_type, _transpose_product)
_define(_sampled_p, loops.sampled, _sampled_type, _transpose_sampled)


def while_lowering(hook: Callable[[jax.Array, bool], None], x: jax.Array) -> jax.Array:
    """`x`, which has no derivative. `hook(x, exported)` is traced when the program is compiled.

    Only then is it known whether `jax.export` must store the program, and so allows no callback.
    Under `vmap`, the hook gets the whole batch.
    """
    return _hook_p.bind(x, hook=hook)  # type: ignore[no-any-return]


def _lower_hook(context: Any, x: Any, hook: Any) -> Any:
    def traced(x: jax.Array) -> jax.Array:
        hook(x, _is_exported(context))
        return x

    return mlir.lower_fun(traced, multiple_results=False)(context, x)


def _run_hook(x: jax.Array, hook: Any) -> jax.Array:
    hook(x, False)
    return x


_hook_p.def_impl(_run_hook)
_hook_p.def_abstract_eval(lambda x, hook: x)
mlir.register_lowering(_hook_p, _lower_hook)
batching.defvectorized(_hook_p)
