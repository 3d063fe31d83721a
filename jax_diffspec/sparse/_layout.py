"""Running a function written for one matrix on batches, Jacobian blocks and sharded arrays.

Batch axes come before the axes of one matrix. Block axes come after those of its `data`: the
Jacobian of a sparse output has the axes of the input there.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from . import _memory as memory
from ._types import AnyArray, DType, Shape, ShardingSpec


def batch_of(*shapes: Shape) -> Shape:
    """The shape to which these batch shapes broadcast."""
    try:
        return tuple(jnp.broadcast_shapes(*shapes))
    except ValueError:
        raise ValueError(
            f"the batch shapes {shapes[0]} and {shapes[-1]} do not broadcast. Give both operands "
            "the same batch axes, or give one of them none."
        ) from None


def over_batch(fn: Callable[..., Any], args: Sequence[AnyArray], ranks: Sequence[int]) -> Any:
    """Maps `fn` over the batch axes of its arguments, which broadcast.

    `ranks` says how many trailing axes of each argument `fn` takes. The others are batch axes.
    """
    own_batches = [arg.shape[: arg.ndim - rank] for arg, rank in zip(args, ranks, strict=True)]
    batch = batch_of(*own_batches)

    # Nothing is copied to broadcast it. An argument that lacks an axis, or has size 1 where the
    # batch has more, is not mapped over that axis, and the axis of size 1 is squeezed out.
    for from_end in range(1, len(batch) + 1):
        in_axes = []
        for own in own_batches:
            is_mapped = len(own) >= from_end and own[-from_end] == batch[-from_end]
            in_axes.append(0 if is_mapped else None)
        fn = jax.vmap(fn, in_axes)
    squeezed = []
    for arg, own in zip(args, own_batches, strict=True):
        full = batch[len(batch) - len(own) :]
        unmapped = [axis for axis in range(len(own)) if own[axis] != full[axis]]
        squeezed.append(jnp.squeeze(arg, tuple(unmapped)))
    return fn(*squeezed)


def over_sharded_batch(
    fn: Callable[..., Any],
    args: Sequence[AnyArray],
    ranks: Sequence[int],
    spec: Sequence[Any] = (),
) -> Any:
    """`over_batch`, inside `auto_sharded`."""
    return auto_sharded(lambda *arrays: over_batch(fn, arrays, ranks), *args, spec=spec)


def over_blocks(fn: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Maps `fn` over the last `count` axes of its first argument, which trail in its result."""
    for _ in range(count):
        fn = _over_last_axis(fn)
    return fn


def _over_last_axis(fn: Callable[..., Any]) -> Callable[..., Any]:
    def mapped(data: jax.Array, *rest: jax.Array) -> Any:
        return jax.vmap(lambda part: fn(part, *rest), in_axes=-1, out_axes=-1)(data)

    return mapped


def joined(arrays: Sequence[jax.Array], rank: int) -> jax.Array:
    """The arrays concatenated along the first of their last `rank` axes. Batch axes broadcast."""

    def join(*parts: jax.Array) -> jax.Array:
        return jnp.concatenate(parts)

    result: jax.Array = over_sharded_batch(join, arrays, [rank] * len(arrays))
    return result


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_staging() -> bool:
    """Whether `jit` or a loop is tracing, so that even an operation on constants is recorded."""
    with memory.own_transfers():
        return is_traced(jnp.invert(0))


@contextlib.contextmanager
def keeping_concrete(*arrays: object) -> Iterator[None]:
    """Inside it, what is computed from these arrays is concrete if they are, even under `jit`."""
    if is_traced(arrays):
        yield
        return
    with jax.ensure_compile_time_eval(), memory.own_transfers():
        yield


def vary_together(*arrays: AnyArray) -> list[jax.Array]:
    """Under `shard_map`, makes all vary over the same devices, so shared gradients are summed."""
    own_axes = [_varying_axes(array) for array in arrays]
    all_axes = frozenset[Hashable]().union(*own_axes)
    varied = []
    for array, axes in zip(arrays, own_axes, strict=True):
        missing = tuple(sorted(all_axes - axes, key=str))
        if missing:
            array = _vary_over(array, missing)
        varied.append(array)
    return varied


def _vary_over(array: AnyArray, axes: tuple[Hashable, ...]) -> AnyArray:
    pcast = getattr(jax.lax, "pcast", None)
    if pcast is None:  # older releases of JAX have `pvary` in its place
        return vars(jax.lax)["pvary"](array, axes)
    return pcast(array, axes, to="varying")


def zeros_varying(like: AnyArray, shape: Shape, dtype: DType | None = None) -> jax.Array:
    """Zeros that vary over the same devices as `like`. In JAX 0.6.2, `zeros_like` does not."""
    zeros = jnp.zeros(shape, dtype or like.dtype)
    zeros, _ = vary_together(zeros, like)
    return zeros


def _varying_axes(array: AnyArray) -> frozenset[Hashable]:
    """The mesh axes of an enclosing `shard_map` along which the array's value differs."""
    array_type = jax.typeof(array)
    if hasattr(array_type, "manual_axis_type"):
        return frozenset(array_type.manual_axis_type.varying)
    return frozenset(array_type.vma)  # its name in older releases of JAX


def sharding_of(array: AnyArray) -> ShardingSpec:
    """The explicit sharding of each axis; `None` where there is none."""
    spec: ShardingSpec = tuple(jax.typeof(array).sharding.spec)
    return spec + (None,) * (int(array.ndim) - len(spec))


def auto_sharded(
    fn: Callable[..., Any], *args: Any, spec: Sequence[Any] = (), extras: int = 0
) -> Any:
    """`fn(*args)`, partitioned by the compiler even where the mesh has explicit axes.

    JAX cannot infer the explicit sharding of a gather or scatter, so the caller states it: the
    results get `spec`. If `extras` is not 0, only the first result does, and that many more follow
    it, which are replicated.
    """
    mesh = _mesh_in_use(args)
    if mesh is None or not mesh.explicit_axes:
        return fn(*args)
    out_sharding: Any = NamedSharding(mesh, PartitionSpec(*spec))
    if extras:
        replicated = NamedSharding(mesh, PartitionSpec())
        out_sharding = (out_sharding,) + (replicated,) * extras
    auto_axes = getattr(jax.sharding, "auto_axes", None)
    if auto_axes is None:  # it is experimental in older releases of JAX
        auto_axes = importlib.import_module("jax.experimental.shard").auto_axes
    partitioned = auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out_sharding)
    return jax.jit(partitioned)(*args)


def _mesh_in_use(args: object) -> AbstractMesh | None:
    """The mesh that the caller has set, or else that of the first argument that has one."""
    meshes: list[AbstractMesh] = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(args)]
    for mesh in meshes:
        if not mesh.empty:
            return mesh
    return None
