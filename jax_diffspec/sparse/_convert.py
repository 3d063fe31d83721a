"""The buffers of SciPy's and JAX's sparse matrices, and back."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _sums as sums
from ._entries import Shape
from ._layout import keeping_concrete


def from_scipy(matrix: Any) -> tuple[Any, Any, Shape]:
    if not hasattr(matrix, "tocoo") or len(matrix.shape) != 2:
        raise TypeError(
            f"from_scipy takes a 2-D SciPy sparse matrix, not a {type(matrix).__name__} of shape "
            f"{getattr(matrix, 'shape', ())}. For a dense array, use SparseMatrix.fromdense."
        )
    data, rows, cols = _entries_of(matrix)
    return *eager.merged(data, rows, cols, matrix.shape, np.int64), matrix.shape


def _entries_of(matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    if matrix.format != "dia":
        coo = matrix.tocoo()
        return coo.data, coo.row, coo.col
    # SciPy's own conversion drops the zeros on a stored diagonal.
    rows = np.arange(matrix.data.shape[1]) - matrix.offsets[:, None]
    cols = np.broadcast_to(np.arange(matrix.data.shape[1]), rows.shape)
    inside = (rows >= 0) & (rows < matrix.shape[0]) & (cols < matrix.shape[1])
    return matrix.data[inside], rows[inside], cols[inside]


def to_scipy(data: Any, indices: Any, shape: Shape) -> Any:
    import scipy.sparse

    values, places = checks.concrete(data), checks.concrete(indices)
    if values is None or places is None:
        raise TypeError(
            "to_scipy needs concrete buffers. Call it outside jit and other transforms."
        )
    if values.ndim != 1:
        raise ValueError(
            f"SciPy holds one matrix, but data has shape {values.shape}. Pick one from the batch, "
            "as in jax.tree.map(lambda x: x[0], A), or use to_bcoo."
        )
    values = values.astype(sums.accumulator(values.dtype))
    stored = ((places >= 0) & (places < shape)).all(axis=-1)
    return scipy.sparse.csr_array((values[stored], tuple(places[stored].T)), shape=shape)


def from_bcoo(matrix: Any) -> tuple[Any, Any, Shape]:
    matrix = matrix.to_bcoo() if hasattr(matrix, "to_bcoo") else matrix
    if not hasattr(matrix, "n_sparse"):
        raise TypeError(
            f"from_bcoo takes a BCOO or BCSR, not a {type(matrix).__name__}. Use fromdense or "
            "from_scipy."
        )
    if (matrix.n_sparse, matrix.n_dense) != (2, 0):
        raise ValueError(
            f"the BCOO has n_sparse={matrix.n_sparse} and n_dense={matrix.n_dense}, but a "
            "SparseMatrix has 2 and 0. Call update_layout(n_batch=ndim - 2, n_dense=0) on it first."
        )
    *batch, rows, cols = matrix.shape
    data = jnp.broadcast_to(matrix.data, (*batch, matrix.nse))
    with keeping_concrete(matrix.indices):
        indices = jnp.broadcast_to(matrix.indices, (*batch, matrix.nse, 2))
        return data, _from_bcoo_indices(indices, rows, cols), (rows, cols)


def _from_bcoo_indices(indices: Any, rows: int, cols: int) -> Any:
    indices = indices if indices.dtype == np.int64 else checks.signed(indices, np.int32)
    # In a BCOO a negative index counts from the end, and any index past the end is padding.
    sizes = jnp.broadcast_to(jnp.asarray([rows, cols], indices.dtype), indices.shape)
    indices = jnp.where(indices < 0, indices + sizes, indices)
    return entries.plainly_padded(indices, (rows, cols))


def to_bcoo(data: Any, indices: Any, shape: Shape) -> Any:
    from jax.experimental.sparse import BCOO

    stored = entries.is_stored(indices, shape)
    trailing = data.shape[stored.ndim :]
    data = jnp.where(
        stored.reshape(stored.shape + (1,) * len(trailing)), data, jnp.zeros_like(data)
    )
    with keeping_concrete(indices):
        indices = entries.plainly_padded(indices, shape)
        return BCOO((data, indices), shape=(*indices.shape[:-2], *shape, *trailing))
