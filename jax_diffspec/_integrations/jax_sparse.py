"""Declarations for the types of `jax.experimental.sparse`, made without importing it."""

from typing import Any

import jax
import jax.numpy as jnp

from .._classes.specs import Spec


def _in_range(indices: jax.Array, sizes: tuple[int, ...]) -> jax.Array:
    bounds = jnp.broadcast_to(jnp.asarray(sizes, indices.dtype), indices.shape)
    return jnp.where(indices < bounds, indices.astype(int), -1)


def _bcoo_coordinates(matrix: Any) -> jax.Array:
    return _in_range(matrix.indices, matrix.shape[matrix.n_batch :][: matrix.n_sparse])


def _coo_coordinates(matrix: Any) -> jax.Array:
    return jnp.stack([matrix.row, matrix.col], axis=-1)


def _compressed_coordinates(matrix: Any) -> jax.Array:
    def of_one(indices: jax.Array, indptr: jax.Array) -> jax.Array:
        entries = jnp.arange(indices.size, dtype=indptr.dtype)
        major = jnp.searchsorted(indptr, entries, side="right") - 1
        major = jnp.where(entries < indptr[-1], major, -1)
        return jnp.stack([major, indices.astype(major.dtype)], axis=-1)

    batched = jnp.vectorize(of_one, signature="(n),(m)->(n,k)")
    return jnp.asarray(batched(matrix.indices, matrix.indptr))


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
