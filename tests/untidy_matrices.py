"""Small matrices with everything that a pattern may have, and their dense arrays."""

import jax
import jax.numpy as jnp
import numpy as np

from jax_diffspec.sparse import SparseMatrix

SHAPE = (3, 4)


def untidy(seed, batch=(), dtype="float32"):
    """Unsorted, with duplicates, and padding that holds NaN."""
    random = np.random.default_rng(seed)
    indices = random.integers(0, SHAPE, (*batch, 9 + seed, 2))
    indices[..., 1, :], indices[..., 5, :] = indices[..., 8, :], SHAPE
    real, imaginary = random.normal(size=(2, *indices.shape[:-1]))
    data = (real + 1j * imaginary if dtype == "complex64" else real).astype(dtype)
    data[..., 5] = np.nan
    return SparseMatrix(data, indices, SHAPE)


def densified(A):
    """The dense matrix, made without the code under test."""
    hot = [jax.nn.one_hot(A.indices[..., axis], size) for axis, size in enumerate(A.shape)]
    data = jnp.where(A.indices[..., 0] < A.shape[0], A.data, 0)
    return jnp.einsum("...e,...er,...ec->...rc", data, *hot)


def dense(x):
    return densified(x) if isinstance(x, SparseMatrix) else x
