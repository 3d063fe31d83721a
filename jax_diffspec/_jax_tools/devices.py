"""Indexing an array that may be split over the devices of a mesh.

On a mesh with explicit axes, which is `jax.make_mesh`'s default, JAX cannot infer the sharding of a
gather, a scatter or a sort. So those run with automatic axes, and the caller names the result's.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._declare.leaf_kinds import is_tracer
from .._declare.types import Buffer, PyTree

REPLICATED = PartitionSpec()


def partitioned(
    function: Callable[..., PyTree],
    *args: PyTree,
    spec: PartitionSpec = REPLICATED,
    beside: Buffer | None = None,
) -> PyTree:
    """`function(*args)`, as the compiler partitions it.

    Where axes are explicit, each result has the sharding `spec`. The mesh is that of the arguments,
    or of the array `beside`.
    """
    meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves((beside, args))]
    meshes.append(jax.sharding.get_abstract_mesh())
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    if not explicit:
        return function(*args)
    mesh = explicit[0]
    # JAX 0.6 has `auto_axes` only among its experiments.
    home = "jax.sharding" if hasattr(jax.sharding, "auto_axes") else "jax.experimental.shard"
    auto_axes = importlib.import_module(home).auto_axes
    # An array from the backward pass of a lookup has automatic axes already, and JAX 0.6 would
    # refuse to convert it again. So only the others are passed in.
    leaves, treedef = jax.tree.flatten(args)
    to_convert = {}
    for number, leaf in enumerate(leaves):
        if jax.typeof(leaf).sharding.mesh.explicit_axes:
            to_convert[number] = leaf

    def call(converted: dict[int, jax.Array]) -> PyTree:
        all_leaves = [converted.get(number, leaf) for number, leaf in enumerate(leaves)]
        return function(*jax.tree.unflatten(treedef, all_leaves))

    sharding = NamedSharding(mesh, spec)
    return auto_axes(call, axes=mesh.explicit_axes, out_sharding=sharding)(to_convert)


def spec_of(array: Buffer) -> PartitionSpec:
    """How an array is split along explicit axes."""
    spec: PartitionSpec = jax.typeof(array).sharding.spec
    return spec


def replicated(array: jax.Array) -> jax.Array:
    """Has the compiler keep all of a small array on each device, where axes are automatic.

    If the rows for a scatter were split, each device would add its own into a copy of the whole
    table, and the copies would then be summed.
    """
    mesh = jax.typeof(array).sharding.mesh
    if not is_tracer(array) or mesh.empty or mesh.explicit_axes or mesh.manual_axes:
        return array
    constrained: jax.Array = jax.lax.with_sharding_constraint(
        array, NamedSharding(mesh, REPLICATED)
    )
    return constrained


def sharded_like(array: jax.Array, other: Buffer) -> jax.Array:
    """Has the compiler split an array as it does another, where axes are automatic."""
    mesh = jax.typeof(other).sharding.mesh
    if not is_tracer(array) or mesh.empty or mesh.explicit_axes or mesh.manual_axes:
        return array
    module = "jax.experimental.shard_alike"
    if importlib.util.find_spec(module) is None:  # JAX 0.12 has no way to ask for this
        return array
    pair: tuple[jax.Array, jax.Array] = importlib.import_module(module).shard_alike(array, other)
    return pair[0]
