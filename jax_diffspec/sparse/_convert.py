"""The buffers of SciPy's and JAX's sparse matrices, and back."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from . import _checks as checks
from . import _eager as eager
from . import _entries as entries
from . import _sums as sums
from ._layout import keeping_concrete
from ._types import Buffer, JaxSparseMatrix, MatrixParts, MatrixShape, ScipyMatrix


def from_scipy(matrix: ScipyMatrix) -> tuple[np.ndarray, np.ndarray, MatrixShape]:
    """The data, indices and shape, with one entry for each coordinate."""
    if not hasattr(matrix, "tocoo") or len(matrix.shape) != 2:
        raise TypeError(
            f"from_scipy takes a 2-D SciPy sparse matrix, not a {type(matrix).__name__} of shape "
            f"{getattr(matrix, 'shape', ())}. For a dense array, use SparseMatrix.fromdense."
        )
    data, rows, cols = _entries_of(matrix)
    data, indices = eager.merged(data, rows, cols, matrix.shape, np.int64)
    return data, indices, matrix.shape


def _entries_of(matrix: ScipyMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The values, rows and columns of all that the matrix stores, zeros included."""
    if matrix.format != "dia":
        coo = matrix.tocoo()
        return coo.data, coo.row, coo.col
    # SciPy's own conversion drops the zeros on a stored diagonal.
    rows = np.arange(matrix.data.shape[1]) - matrix.offsets[:, None]
    cols = np.broadcast_to(np.arange(matrix.data.shape[1]), rows.shape)
    inside = (rows >= 0) & (rows < matrix.shape[0]) & (cols < matrix.shape[1])
    return matrix.data[inside], rows[inside], cols[inside]


def to_scipy(data: Buffer, indices: Buffer, shape: MatrixShape) -> ScipyMatrix:
    import scipy.sparse

    values = checks.concrete(data)
    coordinates = checks.concrete(indices)
    if values is None or coordinates is None:
        raise TypeError(
            "to_scipy needs concrete buffers. Call it outside jit and other transforms."
        )
    if values.ndim != 1:
        raise ValueError(
            f"SciPy holds one matrix, but data has shape {values.shape}. Pick one from the batch, "
            "as in jax.tree.map(lambda x: x[0], A), or use to_bcoo."
        )
    values = values.astype(sums.accumulator(values.dtype))
    stored = ((coordinates >= 0) & (coordinates < shape)).all(axis=-1)
    rows, cols = coordinates[stored].T
    return scipy.sparse.csr_array((values[stored], (rows, cols)), shape=shape)


def from_bcoo(matrix: JaxSparseMatrix) -> MatrixParts:
    if hasattr(matrix, "to_bcoo"):
        matrix = matrix.to_bcoo()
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
    # A buffer of a BCOO may have size 1 in a batch axis, which stands for the whole axis.
    data = jnp.broadcast_to(matrix.data, (*batch, matrix.nse))
    with keeping_concrete(matrix.indices):
        indices = jnp.broadcast_to(matrix.indices, (*batch, matrix.nse, 2))
        return data, _from_bcoo_indices(indices, rows, cols), (rows, cols)


def _from_bcoo_indices(indices: jax.Array, rows: int, cols: int) -> jax.Array:
    if indices.dtype != np.int64:
        indices = checks.signed(indices, np.int32)
    # In a BCOO a negative index counts from the end, and any index past the end is padding.
    sizes = jnp.broadcast_to(jnp.asarray([rows, cols], indices.dtype), indices.shape)
    indices = jnp.where(indices < 0, indices + sizes, indices)
    padded: jax.Array = entries.plainly_padded(indices, (rows, cols))
    return padded


def to_bcoo(data: Buffer, indices: Buffer, shape: MatrixShape) -> JaxSparseMatrix:
    """A BCOO whose padding holds zeros. The trailing axes of a Jacobian become dense axes."""
    from jax.experimental.sparse import BCOO

    stored = entries.is_stored(indices, shape)
    trailing = data.shape[stored.ndim :]
    stored = stored.reshape(stored.shape + (1,) * len(trailing))
    data = jnp.where(stored, data, jnp.zeros_like(data))
    with keeping_concrete(indices):
        indices = entries.plainly_padded(indices, shape)
        return BCOO((data, indices), shape=(*indices.shape[:-2], *shape, *trailing))
