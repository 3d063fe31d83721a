"""Running a function written for one matrix on batches, Jacobian blocks and sharded arrays."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from . import _memory as memory


def batch_of(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return tuple(jnp.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(
            f"the batch shapes {shapes[0]} and {shapes[-1]} do not broadcast. Give both operands "
            "the same batch axes, or give one of them none."
        ) from None


def over_batch(fn: Callable[..., Any], args: Sequence[Any], ranks: Sequence[int]) -> Any:
    """Maps `fn` over the axes in front of each argument's last `rank`, which broadcast."""
    leads = [arg.shape[: arg.ndim - rank] for arg, rank in zip(args, ranks, strict=True)]
    batch = batch_of(*leads)
    for back in range(1, len(batch) + 1):
        mapped = [len(lead) >= back and lead[-back] == batch[-back] for lead in leads]
        fn = jax.vmap(fn, [0 if yes else None for yes in mapped])
    spread = (
        tuple(i for i, size in enumerate(lead) if size != batch[i - len(lead)]) for lead in leads
    )
    return fn(*map(jnp.squeeze, args, spread))


def over_sharded_batch(
    fn: Callable[..., Any], args: Sequence[Any], ranks: Sequence[int], spec: Sequence[Any] = ()
) -> Any:
    """`over_batch`, inside `auto_sharded`."""
    return auto_sharded(lambda *each: over_batch(fn, each, ranks), *args, spec=spec)


def over_blocks(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Maps `fn` over the last `count` axes of its first argument, which trail in its result."""

    def once(inner: Callable[..., Any]) -> Callable[..., Any]:
        return lambda data, *rest: jax.vmap(lambda d: inner(d, *rest), -1, -1)(data)

    return over_blocks(once(fn), count - 1) if count else fn


def joined(arrays: Sequence[jax.Array], rank: int) -> Any:
    """Concatenated along the first of their last `rank` axes. Those in front broadcast."""

    def join(*each: jax.Array) -> jax.Array:
        return jnp.concatenate(each)

    return over_sharded_batch(join, arrays, [rank] * len(arrays))


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def keeping_concrete(*arrays: Any) -> Iterator[None]:
    """Inside it, what is computed from these arrays is concrete if they are, even under `jit`."""
    if is_traced(arrays):
        yield
        return
    with jax.ensure_compile_time_eval(), memory.own_transfers():
        yield


def vary_together(*arrays: Any) -> list[jax.Array]:
    """Under `shard_map`, makes all vary over the same devices, so shared gradients are summed."""
    own = [_varying_axes(array) for array in arrays]
    every = frozenset[Any]().union(*own)
    missing = (tuple(sorted(every - axes, key=str)) for axes in own)
    pcast = getattr(jax.lax, "pcast", None)
    vary = functools.partial(pcast, to="varying") if pcast else vars(jax.lax)["pvary"]
    return [vary(x, axes) if axes else x for x, axes in zip(arrays, missing, strict=True)]


def zeros_varying(like: Any, shape: tuple[int, ...], dtype: Any = None) -> jax.Array:
    """Zeros that vary as `like` does, which `zeros_like` does not give in JAX 0.6.2."""
    return vary_together(jnp.zeros(shape, dtype or like.dtype), like)[0]


def _varying_axes(array: Any) -> frozenset[Any]:
    aval = jax.typeof(array)
    return frozenset(
        aval.manual_axis_type.varying if hasattr(aval, "manual_axis_type") else aval.vma
    )


def sharding_of(array: Any) -> tuple[Any, ...]:
    """The explicit sharding of each axis; `None` where there is none."""
    spec: tuple[Any, ...] = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (int(array.ndim) - len(spec))


def auto_sharded(
    fn: Callable[..., Any], *args: Any, spec: Sequence[Any] = (), extras: int = 0
) -> Any:
    """`fn(*args)`, partitioned by the compiler even where the mesh has explicit axes.

    JAX cannot infer the explicit sharding of a gather or scatter. Results get `spec`, but for the
    `extras` that follow the first, which are replicated.
    """
    meshes = [
        jax.sharding.get_abstract_mesh(),
        *(jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args)),
    ]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    if mesh is None or not mesh.explicit_axes:
        return fn(*args)
    home = jax.sharding if hasattr(jax.sharding, "auto_axes") else None
    auto_axes = (home or importlib.import_module("jax.experimental.shard")).auto_axes
    sharding: Any = NamedSharding(mesh, PartitionSpec(*spec))
    if extras:
        sharding = sharding, *[NamedSharding(mesh, PartitionSpec())] * extras
    return jax.jit(auto_axes(fn, axes=mesh.explicit_axes, out_sharding=sharding))(*args)
