"""Declarations for the types of `jax.experimental.sparse`, made without importing it.

These types may have more slots than entries. A slot that holds no entry is called padding.
"""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from ..leaf_kinds import is_array, is_tracer, shape_of
from ..no_tangent import NoTangent
from ..specs import Spec
from ..subclasses import original_type
from ..types import Buffer, PyTreeDef, Shape

JaxSparse: TypeAlias = Any
"""A `BCOO`, `BCSR`, `COO`, `CSR` or `CSC`."""


def _format_of(matrix: JaxSparse) -> str:
    return original_type(type(matrix)).__name__


def _as_coordinates(indices: jax.Array, sizes: Shape) -> jax.Array:
    """JAX's indices in the form that `coordinates=` asks for, where padding is negative.

    For JAX, a negative index counts from the end, and an index past the end is padding.
    """
    signed = indices.astype(int)  # A narrow dtype may be unable to hold the sizes.
    if jnp.issubdtype(indices.dtype, jnp.unsignedinteger):
        # A large index has just turned negative, but it is padding and must stay past the end.
        signed = jnp.where(signed < 0, max(sizes, default=0), signed)
    bounds = jnp.broadcast_to(jnp.asarray(sizes, int), signed.shape)
    from_start = jnp.where(signed < 0, signed + bounds, signed)
    return jnp.where(from_start < bounds, from_start, -1)


def _bcoo_coordinates(matrix: JaxSparse) -> jax.Array:
    sizes = matrix.shape[matrix.n_batch : matrix.n_batch + matrix.n_sparse]
    return _as_coordinates(matrix.indices, sizes)


def _coo_coordinates(matrix: JaxSparse) -> jax.Array:
    indices = jnp.stack([matrix.row, matrix.col], axis=-1)
    return _as_coordinates(indices, matrix.shape)


def _compressed_coordinates(matrix: JaxSparse) -> jax.Array:
    """The coordinates with the compressed axis first: (row, column), or the reverse for `CSC`."""

    def decompress(indices: jax.Array, indptr: jax.Array) -> jax.Array:
        major = jnp.searchsorted(indptr, jnp.arange(indices.size), side="right") - 1
        return jnp.stack([major.astype(int), indices], axis=-1)

    decompress_batch = jnp.vectorize(decompress, signature="(n),(m)->(n,k)")
    pairs = decompress_batch(matrix.indices.astype(int), matrix.indptr.astype(int))
    batch_ndim = matrix.indices.ndim - 1
    sizes = matrix.shape[batch_ndim:][:2]
    if _format_of(matrix) == "CSC":
        sizes = sizes[::-1]
    return _as_coordinates(pairs, sizes)


_COMPRESSED = Spec(("data",), structure=("indices", "indptr"), coordinates=_compressed_coordinates)
_SPECS = {
    "BCOO": Spec(("data",), structure=("indices",), coordinates=_bcoo_coordinates),
    "COO": Spec(("data",), structure=("row", "col"), coordinates=_coo_coordinates),
    "BCSR": _COMPRESSED,
    "CSR": _COMPRESSED,
    "CSC": _COMPRESSED,
}


def spec(cls: type) -> Spec | None:
    """The declaration that the class comes with, if it is one of JAX's sparse types."""
    if not str(cls.__module__).startswith("jax.experimental.sparse"):
        return None
    return _SPECS.get(cls.__name__)


def has_live_padding(cls: type) -> bool:
    """Whether JAX's own rules give a derivative to the padding of this type."""
    return spec(cls) is not None and cls.__name__ in ("COO", "CSR", "CSC")


def data_with_padding_stopped(matrix: JaxSparse) -> Buffer:
    """The data of a `COO`, `CSR` or `CSC`, with the derivative of its padding stopped."""
    # Only a `COO` has these flags. In an unsorted one, padding cannot be told from entries.
    is_sorted = getattr(matrix, "_rows_sorted", True) or getattr(matrix, "_cols_sorted", True)
    if not is_sorted or jnp.ndim(matrix.data) != 1 or not is_tracer(matrix.data):
        return matrix.data
    leaves = jax.tree.leaves(matrix, is_leaf=lambda leaf: leaf is NoTangent)
    if not all(is_array(leaf) for leaf in leaves):
        return matrix.data  # The matrix is itself a derivative, and has no indices.
    return jnp.where(_is_padding(matrix), jax.lax.stop_gradient(matrix.data), matrix.data)


def _is_padding(matrix: JaxSparse) -> jax.Array:
    """For each slot of a `COO`, `CSR` or `CSC`, whether it is padding."""
    slots = jnp.arange(len(matrix.data))
    if _format_of(matrix) != "COO":
        return jnp.asarray(slots >= matrix.indptr[-1])
    # `fromdense` pads a `COO` with zeros at (0, 0), which come after its sorted entries.
    is_entry = (matrix.row != 0) | (matrix.col != 0) | (matrix.data != 0)
    last_entry = jnp.max(jnp.where(is_entry, slots, 0), initial=0)
    return slots > last_entry


def as_block(block: JaxSparse, primal: JaxSparse, lead: Shape) -> JaxSparse:
    """Corrects, in place, the shape of a block of a Jacobian that was built like `primal`.

    The block's data has the axes `lead` before those of the primal's data, and may have more after
    them. The shape of a `BCOO` or `BCSR` must list these, as batch axes and dense axes.
    """
    if has_live_padding(original_type(type(block))):
        return block  # A `COO`, `CSR` or `CSC` has neither kind of axis.
    first_trailing_axis = len(lead) + len(shape_of(primal.data))
    trailing = shape_of(block.data)[first_trailing_axis:]
    block.shape = (*lead, *block.shape, *trailing)
    return block


def has_the_shape(treedef: PyTreeDef, other: JaxSparse) -> bool:
    """Whether the shape of `other` ends with the shape in the treedef of a sparse matrix.

    Whole treedefs cannot be compared: they also hold flags about the indices, such as whether they
    are sorted, and those may differ in a derivative.
    """
    _, aux_data = treedef.node_data()
    shape = tuple(aux_data["shape"])
    extra_axes = len(other.shape) - len(shape)
    return tuple(other.shape[extra_axes:]) == shape
