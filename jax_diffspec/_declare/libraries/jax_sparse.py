"""Declarations for the types of `jax.experimental.sparse`, made without importing it."""

from typing import Any

import jax
import jax.numpy as jnp

from ..leaf_kinds import is_array, is_tracer, shape_of
from ..no_tangent import NoTangent
from ..specs import Spec
from ..subclasses import original_type


def _in_range(indices: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """A negative index counts from the end, and one past the end is padding."""
    if jnp.issubdtype(indices.dtype, jnp.unsignedinteger):  # a large one must not turn negative
        indices = jnp.where(indices.astype(int) < 0, max(sizes, default=0), indices.astype(int))
    indices = indices.astype(int)  # a narrow dtype need not hold the sizes
    bounds = jnp.broadcast_to(jnp.asarray(sizes, int), indices.shape)
    indices = jnp.where(indices < 0, indices + bounds, indices)
    return jnp.where(indices < bounds, indices, -1)


def _bcoo_coordinates(matrix: Any) -> jax.Array:
    return _in_range(matrix.indices, matrix.shape[matrix.n_batch :][: matrix.n_sparse])


def _coo_coordinates(matrix: Any) -> jax.Array:
    return _in_range(jnp.stack([matrix.row, matrix.col], axis=-1), matrix.shape)


def _compressed_coordinates(matrix: Any) -> jax.Array:
    def of_one(indices: jax.Array, indptr: jax.Array) -> jax.Array:
        major = jnp.searchsorted(indptr, jnp.arange(indices.size), side="right") - 1
        return jnp.stack([major.astype(int), indices], axis=-1)

    batched = jnp.vectorize(of_one, signature="(n),(m)->(n,k)")
    sizes = matrix.shape[matrix.indices.ndim - 1 :][:2]
    places = batched(matrix.indices.astype(int), matrix.indptr.astype(int))
    return _in_range(
        places, sizes[::-1] if original_type(type(matrix)).__name__ == "CSC" else sizes
    )


_COMPRESSED = Spec(("data",), ("indices", "indptr"), coordinates=_compressed_coordinates)
_SPECS = {
    "BCOO": Spec(("data",), ("indices",), coordinates=_bcoo_coordinates),
    "COO": Spec(("data",), ("row", "col"), coordinates=_coo_coordinates),
    "BCSR": _COMPRESSED,
    "CSR": _COMPRESSED,
    "CSC": _COMPRESSED,
}


def _is_padding(matrix: Any) -> jax.Array:
    """`fromdense` pads a `COO` with zeros at (0, 0), which come after its sorted entries."""
    slots = jnp.arange(len(matrix.data))
    if original_type(type(matrix)).__name__ != "COO":
        return jnp.asarray(slots >= matrix.indptr[-1])
    is_entry = (matrix.row != 0) | (matrix.col != 0) | (matrix.data != 0)
    return slots > jnp.max(jnp.where(is_entry, slots, 0), initial=0)


def live_data(matrix: Any) -> Any:
    """The data of a `COO`, `CSR` or `CSC`, to whose padding JAX's own rules give a derivative."""
    is_sorted = getattr(matrix, "_rows_sorted", True) or getattr(matrix, "_cols_sorted", True)
    if not is_sorted or jnp.ndim(matrix.data) != 1 or not is_tracer(matrix.data):
        return matrix.data
    if not all(map(is_array, jax.tree.leaves(matrix, lambda x: x is NoTangent))):
        return matrix.data  # a derivative, with no indices
    return jnp.where(_is_padding(matrix), jax.lax.stop_gradient(matrix.data), matrix.data)


def spec(cls: type) -> Spec | None:
    is_theirs = str(cls.__module__).startswith("jax.experimental.sparse")
    return _SPECS.get(cls.__name__) if is_theirs else None


def has_live_padding(cls: type) -> bool:
    return spec(cls) is not None and cls.__name__ in ("COO", "CSR", "CSC")


def as_block(block: Any, primal: Any, lead: tuple[int, ...]) -> Any:
    """A block of a Jacobian. The shape of a `BCOO` or `BCSR` has its batch and dense axes too."""
    if not has_live_padding(original_type(type(block))):
        trailing = shape_of(block.data)[len(lead) + len(shape_of(primal.data)) :]
        block.shape = (*lead, *block.shape, *trailing)
    return block


def has_the_shape(treedef: Any, other: Any) -> bool:
    """Their treedefs hold flags about the indices too, which may differ in a derivative."""
    shape = tuple(treedef.node_data()[1]["shape"])
    return tuple(other.shape[len(other.shape) - len(shape) :]) == shape
