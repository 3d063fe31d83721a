"""Products of tall dense arrays, by SciPy's BLAS.

NumPy ships another BLAS, whose threads spin for a while after each call. Beside ARPACK, which uses
SciPy's, they made a search up to three times as slow on two cores.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import scipy.linalg


def times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b`, for two matrices."""
    if not (a.size and b.size):
        return np.zeros((a.shape[0], b.shape[1]), np.result_type(a, b))
    gemm: Any = scipy.linalg.get_blas_funcs("gemm", (a, b))
    # BLAS reads by columns. An array that is stored by rows goes as its transpose, with no copy.
    flip_a, flip_b = not a.flags.f_contiguous, not b.flags.f_contiguous
    product = gemm(1, a.T if flip_a else a, b.T if flip_b else b, trans_a=flip_a, trans_b=flip_b)
    return np.asarray(product)


def inner(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The inner product of each column of `a` with each of `b`."""
    return times(a.T.conj() if np.iscomplexobj(a) else a.T, b)


def norm(x: np.ndarray) -> float:
    """The norm of a vector, even where the squares of its entries would overflow."""
    return float(scipy.linalg.norm(x, check_finite=False))
