"""One LU factorisation by SciPy's SuperLU, in double precision."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.csgraph
import scipy.sparse.linalg

from .outcome import Outcome

_EPS = float(np.finfo(np.float64).eps)
_SMALLEST_PIVOT = 1e-3  # of the largest entry in its column

# On a symmetric pattern, pivots on the diagonal halve the fill. Narrow panels and no padding of
# supernodes take off another quarter of the time.
_SYMMETRIC: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": _SMALLEST_PIVOT,
    "relax": 1,
    "panel_size": 4,
    "options": {"SymmetricMode": True},
}


@dataclasses.dataclass
class Factors:
    matrix: Any  # diag(rows) @ A @ diag(cols)
    rows: np.ndarray
    cols: np.ndarray
    lu: Any
    refine: bool = False  # whether small pivots cost digits, which a second solve wins back
    condition: float = np.inf

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        first, last = (self.cols, self.rows) if transpose else (self.rows, self.cols)
        return np.asarray(last[:, None] * self.solve_scaled(first[:, None] * b, transpose))

    def solve_scaled(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        matrix, mode = (self.matrix.T, "T") if transpose else (self.matrix, "N")
        x: np.ndarray = self.lu.solve(b, mode)
        if self.refine:
            x += self.lu.solve(b - matrix @ x, mode)
        return x

    @property
    def nbytes(self) -> int:
        entry = self.matrix.dtype.itemsize + 4
        return int(entry * (self.lu.nnz + self.matrix.nnz) + 64 * len(self.rows))


def factorise(matrix: scipy.sparse.csr_array) -> Factors | Outcome:
    """The factors of a matrix, which it scales in place, or the reason why there are none."""
    if not np.isfinite(matrix.data).all():
        return Outcome.BROKE_DOWN
    # Scaling first keeps a badly scaled matrix from passing for a singular one.
    rows = _scale_lines(matrix)
    scaled = matrix.tocsc()
    cols = _scale_lines(scaled)
    scaled.eliminate_zeros()
    diagonal = abs(scaled.diagonal())
    # SuperLU writes out of bounds on a structurally singular matrix.
    if not diagonal.all() and _structural_rank(scaled) < len(rows):
        return Outcome.STRUCTURALLY_SINGULAR

    pattern = scaled.astype(bool)
    symmetric = diagonal.min() >= _SMALLEST_PIVOT and not (pattern != pattern.T).nnz
    for options in (_SYMMETRIC, {}) if symmetric else ({},):
        try:
            factors = Factors(scaled, rows, cols, scipy.sparse.linalg.splu(scaled, **options))
        except RuntimeError as error:
            if "singular" not in str(error):
                raise
            continue
        if _probe(factors) or not options:
            return factors
    return Outcome.SINGULAR


def _structural_rank(matrix: scipy.sparse.csc_array) -> int:
    """As a flow from a source, through columns and rows, to a sink.

    SciPy's `structural_rank` can take minutes on a Laplacian whose rows are shuffled.
    """
    size = matrix.shape[0]
    source, sink = 2 * size, 2 * size + 1
    # In an order that keeps neighbours together, few paths of the flow need to be mended.
    pattern = matrix.astype(bool)
    both = scipy.sparse.block_array([[None, pattern], [pattern.T, None]], format="csr")
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(both, symmetric_mode=True)
    banded = pattern[order[order < size]][:, order[order >= size] - size]
    banded.sort_indices()

    targets = np.concatenate([banded.indices + size, np.full(size, sink), np.arange(size)])
    starts = np.concatenate(
        [banded.indptr, banded.nnz + np.arange(1, size + 1), [len(targets)] * 2]
    )
    edges = np.ones(len(targets), np.int32), targets.astype(np.int32), starts.astype(np.int32)
    network = scipy.sparse.csr_array(edges, shape=(sink + 1, sink + 1))
    return int(scipy.sparse.csgraph.maximum_flow(network, source, sink).flow_value)


def _scale_lines(matrix: Any) -> np.ndarray:
    """Scales each row of a CSR matrix, or column of a CSC one, to entries of at most 1.

    Gives the scales. They are powers of two, which round nothing.
    """
    counts = np.diff(matrix.indptr)
    largest = np.zeros(len(counts))
    largest[counts > 0] = np.maximum.reduceat(abs(matrix.data), matrix.indptr[:-1][counts > 0])
    scales = np.ldexp(1.0, -np.frexp(largest)[1].clip(-1000))
    matrix.data *= np.repeat(scales, counts)
    return np.asarray(scales)


def _probe(factors: Factors) -> bool:
    """Sets `refine` and `condition` from a trial solve. False if the factors stay inaccurate."""
    # SciPy's `onenormest` would draw from the user's global random generator.
    b = np.random.default_rng(0).standard_normal(len(factors.rows)).astype(factors.matrix.dtype)
    sizes = abs(factors.matrix)
    for refine in (False, True):
        factors.refine = refine
        x = factors.solve_scaled(b, transpose=False)
        accurate = abs(factors.matrix @ x - b).max() <= 50 * _EPS * (sizes @ abs(x)).max()
        if accurate:
            break
    # One step of the power method estimates the norm of the inverse.
    inverse_norm = np.linalg.norm(factors.lu.solve(x / np.linalg.norm(x), "H"))
    factors.condition = float(sizes.sum(axis=0).max() * inverse_norm)
    return bool(accurate)
