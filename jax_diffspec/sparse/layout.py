"""Running a function written for one matrix on batches, Jacobian blocks and sharded arrays."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec


def over_batch(fn: Callable[..., Any], args: Sequence[Any], ranks: Sequence[int]) -> Any:
    """Maps `fn` over the axes in front of each argument's last `rank`, which broadcast."""
    leads = [arg.shape[: arg.ndim - rank] for arg, rank in zip(args, ranks, strict=True)]
    try:
        batch = jnp.broadcast_shapes(*leads)
    except ValueError:
        raise ValueError(
            f"the batch shapes {leads[0]} and {leads[-1]} do not broadcast. Give both operands the "
            "same batch axes, or give one of them none."
        ) from None
    for back in range(1, len(batch) + 1):
        mapped = [len(lead) >= back and lead[-back] == batch[-back] for lead in leads]
        fn = jax.vmap(fn, [0 if yes else None for yes in mapped])
    spread = (
        tuple(i for i, size in enumerate(lead) if size != batch[i - len(lead)]) for lead in leads
    )
    return fn(*map(jnp.squeeze, args, spread))


def over_blocks(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Maps `fn` over the last `count` axes of its first argument, which trail in its result."""

    def once(inner: Callable[..., Any]) -> Callable[..., Any]:
        return lambda data, *rest: jax.vmap(lambda d: inner(d, *rest), -1, -1)(data)

    return over_blocks(once(fn), count - 1) if count else fn


def spec_of(array: Any) -> tuple[Any, ...]:
    """The explicit sharding of each axis; `None` where there is none."""
    spec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def auto_sharded(fn: Callable[..., Any], *args: Any, spec: Sequence[Any] = ()) -> Any:
    """`fn(*args)`, partitioned by the compiler even where the mesh has explicit axes.

    JAX cannot infer the explicit sharding of a gather or scatter. Results get `spec`.
    """
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(arg).sharding.mesh for arg in args)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not mesh.explicit_axes:
        return fn(*args)
    home = jax.sharding if hasattr(jax.sharding, "auto_axes") else None
    auto_axes = (home or importlib.import_module("jax.experimental.shard")).auto_axes
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.jit(auto_axes(fn, axes=mesh.explicit_axes, out_sharding=sharding))(*args)
