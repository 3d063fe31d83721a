"""Names for the kinds of things that the signatures of this package take and return."""

from __future__ import annotations

from typing import Any, TypeAlias

import jax
import numpy as np

Shape: TypeAlias = tuple[int, ...]

MatrixShape: TypeAlias = tuple[int, int]
"""The numbers of rows and of columns, without any batch axes."""

DType: TypeAlias = jax.typing.DTypeLike

AnyArray: TypeAlias = Any
"""An array of NumPy or of JAX, where the same code serves both."""

Buffer: TypeAlias = Any
"""The `data` or `indices` of a matrix: an array, or in a derivative perhaps a placeholder."""

Matrix: TypeAlias = Any
"""A `SparseMatrix`, in the modules that its own methods call and that so cannot import it."""

MatrixParts: TypeAlias = tuple[jax.Array, jax.Array, MatrixShape]
"""The `data`, `indices` and `shape` of a matrix that is yet to be made."""

ScipyMatrix: TypeAlias = Any
"""A matrix or array of `scipy.sparse`."""

JaxSparseMatrix: TypeAlias = Any
"""A `BCOO` or `BCSR` of `jax.experimental.sparse`."""

AxisKey: TypeAlias = Any
"""What indexes one axis in `A[key]`: a slice, an integer, or an array of integers or bools."""

ChosenLines: TypeAlias = np.ndarray | range
"""The numbers of some rows or of some columns, in the order in which a selection lists them."""

ShardingSpec: TypeAlias = tuple[Any, ...]
"""For each axis of an array, the mesh axes over which it is explicitly sharded, or `None`."""
