"""Declarations for the types of `jax.experimental.sparse`, made without importing it."""

from typing import Any

import jax
import jax.numpy as jnp

from .._classes.specs import Spec


def _in_range(indices: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    """A negative index counts from the end, and one past the end is padding."""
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
    return _in_range(places, sizes[::-1] if type(matrix).__name__ == "CSC" else sizes)


_COMPRESSED = Spec(("data",), ("indices", "indptr"), coordinates=_compressed_coordinates)
_SPECS = {
    "BCOO": Spec(("data",), ("indices",), coordinates=_bcoo_coordinates),
    "COO": Spec(("data",), ("row", "col"), coordinates=_coo_coordinates),
    "BCSR": _COMPRESSED,
    "CSR": _COMPRESSED,
    "CSC": _COMPRESSED,
}


def builtin_spec(cls: type) -> Spec | None:
    ours = str(cls.__module__).startswith("jax.experimental.sparse")
    return _SPECS.get(cls.__name__) if ours else None


def reshape_block(block: Any, lead: tuple[int, ...], data_rank: int) -> None:
    """Gives a new Jacobian block its shape: `BCOO` and `BCSR` keep batch and dense axes in it."""
    if type(block).__name__ in ("BCOO", "BCSR"):
        trailing = getattr(block.data, "shape", ())[len(lead) + data_rank :]
        block.shape = (*lead, *block.shape, *trailing)
