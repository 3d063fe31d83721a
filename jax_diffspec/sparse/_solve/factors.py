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
SYMMETRIC: dict[str, Any] = {
    "permc_spec": "MMD_AT_PLUS_A",
    "diag_pivot_thresh": _SMALLEST_PIVOT,
    "relax": 1,
    "panel_size": 4,
    "options": {"SymmetricMode": True},
}


@dataclasses.dataclass
class Factors:
    """The LU factors of a matrix `A`, after its rows and columns have been scaled."""

    matrix: scipy.sparse.csc_array  # diag(rows) @ A @ diag(cols)
    rows: np.ndarray
    cols: np.ndarray
    lu: Any  # SciPy's `SuperLU`, whose stub lacks the second argument of `solve`
    refine: bool = False  # whether small pivots cost digits, which a second solve wins back
    condition: float = np.inf  # an estimate of the condition number of `matrix`

    def solve(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        """Solves `A @ x = b`, or `A.T @ x = b`, for each column of `b`."""
        b_scales = self.cols if transpose else self.rows
        x_scales = self.rows if transpose else self.cols
        scaled_x = self.solve_scaled(b_scales[:, None] * b, transpose)
        return np.asarray(x_scales[:, None] * scaled_x)

    def solve_scaled(self, b: np.ndarray, transpose: bool) -> np.ndarray:
        """Solves with `matrix`, the scaled one."""
        matrix = self.matrix.T if transpose else self.matrix
        mode = "T" if transpose else "N"
        x: np.ndarray = self.lu.solve(b, mode)
        if self.refine:
            x += self.lu.solve(b - matrix @ x, mode)
        return x

    @property
    def nbytes(self) -> int:
        """Roughly how much memory the factors hold."""
        bytes_per_entry = self.matrix.dtype.itemsize + 4  # a value and an index
        return int(bytes_per_entry * (self.lu.nnz + self.matrix.nnz) + 64 * len(self.rows))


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
    suits_symmetric_mode = diagonal.min() >= _SMALLEST_PIVOT and not (pattern != pattern.T).nnz
    if suits_symmetric_mode:
        lu = lu_or_none(scaled, SYMMETRIC)
        if lu is not None:
            factors = Factors(scaled, rows, cols, lu)
            if _calibrate(factors):
                return factors

    # SuperLU's default pivots are the last resort, so they are kept even if they are inaccurate.
    lu = lu_or_none(scaled, {})
    if lu is None:
        return Outcome.SINGULAR
    factors = Factors(scaled, rows, cols, lu)
    _calibrate(factors)
    return factors


def lu_or_none(
    matrix: scipy.sparse.csc_array, options: dict[str, Any]
) -> scipy.sparse.linalg.SuperLU | None:
    """SuperLU's factors, or `None` if it meets a pivot of zero."""
    try:
        return scipy.sparse.linalg.splu(matrix, **options)
    except RuntimeError as error:
        # SciPy has no class for this error, so only its text tells. Any other is raised.
        if "singular" not in str(error):
            raise
        return None


def _structural_rank(matrix: scipy.sparse.csc_array) -> int:
    """The highest rank that any values on this pattern could have.

    It is the greatest flow from a source, through columns and rows, to a sink.
    SciPy's `structural_rank` can take minutes on a Laplacian whose rows are shuffled.
    """
    size = matrix.shape[0]
    source = 2 * size
    sink = source + 1

    # In an order that keeps neighbours together, few paths of the flow need to be mended.
    pattern = matrix.astype(bool)
    both = scipy.sparse.block_array([[None, pattern], [pattern.T, None]], format="csr")
    order = scipy.sparse.csgraph.reverse_cuthill_mckee(both, symmetric_mode=True)
    row_order = order[order < size]
    column_order = order[order >= size] - size
    banded = pattern[row_order][:, column_order]
    banded.sort_indices()

    # The network, in CSR form. Its nodes are the columns, the rows, the source and the sink. Each
    # column leads to its rows, each row to the sink, and the source to every column.
    targets = np.concatenate([banded.indices + size, np.full(size, sink), np.arange(size)])
    ends_of_rows = banded.nnz + np.arange(1, size + 1)
    ends_of_source_and_sink = [len(targets)] * 2
    starts = np.concatenate([banded.indptr, ends_of_rows, ends_of_source_and_sink])
    edges = np.ones(len(targets), np.int32), targets.astype(np.int32), starts.astype(np.int32)
    network = scipy.sparse.csr_array(edges, shape=(sink + 1, sink + 1))
    return int(scipy.sparse.csgraph.maximum_flow(network, source, sink).flow_value)


def _scale_lines(matrix: scipy.sparse.csr_array | scipy.sparse.csc_array) -> np.ndarray:
    """Scales each row of a CSR matrix, or column of a CSC one, to entries of at most 1.

    Gives the scales. They are powers of two, which round nothing.
    """
    counts = np.diff(matrix.indptr)
    has_entries = counts > 0
    largest = np.zeros(len(counts))
    largest[has_entries] = np.maximum.reduceat(abs(matrix.data), matrix.indptr[:-1][has_entries])
    _, exponents = np.frexp(largest)
    scales = np.ldexp(1.0, -exponents.clip(-1000))  # clipped, so that no scale overflows
    matrix.data *= np.repeat(scales, counts)
    return np.asarray(scales)


def _calibrate(factors: Factors) -> bool:
    """Sets `refine` and `condition` from a trial solve. False if the factors stay inaccurate."""
    # SciPy's `onenormest` would draw from the user's global random generator.
    b = np.random.default_rng(0).standard_normal(len(factors.rows)).astype(factors.matrix.dtype)
    sizes = abs(factors.matrix)
    for refine in (False, True):
        factors.refine = refine
        x = factors.solve_scaled(b, transpose=False)
        residual = abs(factors.matrix @ x - b).max()
        accurate = residual <= 50 * _EPS * (sizes @ abs(x)).max()
        if accurate:
            break
    # One step of the power method estimates the norm of the inverse.
    inverse_norm = np.linalg.norm(factors.lu.solve(x / np.linalg.norm(x), "H"))
    factors.condition = float(sizes.sum(axis=0).max() * inverse_norm)
    return bool(accurate)
