"""The reference client: a sparse matrix built on the public names of `jax_diffspec`."""

from .linalg import solve
from .matrix import SparseMatrix

__all__ = ["SparseMatrix", "solve"]
