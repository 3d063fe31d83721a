"""What to write for each method of SciPy's sparse arrays that `SparseMatrix` does not have."""

from __future__ import annotations

_ENTRYWISE = (
    "arcsin arcsinh arctan arctanh ceil deg2rad expm1 floor log1p rad2deg rint sign sin sinh sqrt "
    "tan tanh trunc"
)
_FORMATS = "asformat tobsr tocoo tocsc tocsr todia todok tolil"
_ON_THE_HOST = "argmax argmin maximum minimum nanmax nanmin nonzero reshape resize tensordot"

INSTEAD = {
    **{name: f"A.map(jnp.{name})" for name in _ENTRYWISE.split()},
    **{name: f"A.to_scipy().{name}(), for a matrix of SciPy's" for name in _FORMATS.split()},
    **{
        name: f"A.to_scipy().{name}, which works outside jit and has no derivative"
        for name in _ON_THE_HOST.split()
    },
    "A": "A.todense()",
    "H": "A.T.conj()",
    "asfptype": "A.astype(float)",
    "conjugate": "A.conj()",
    "coords": "(A.row, A.col)",
    "copy": "A itself, since no operation changes it",
    "count_nonzero": "A.astype(bool).sum()",
    "dot": "A @ x",
    "eliminate_zeros": "M = A.to_scipy(); M.eliminate_zeros(); SparseMatrix.from_scipy(M)",
    "format": '"coo", the only format that it has',
    "getH": "A.T.conj()",
    "getcol": "A[:, j]",
    "getnnz": "A.nse, which counts padding too; or for each row, A.map(jnp.ones_like).sum(1)",
    "getrow": "A[i]",
    "has_canonical_format": "A.sum_duplicates(), which has that format",
    "has_sorted_indices": "A.sum_duplicates(), which is in row order",
    "indptr": "A.row, which has the row of each entry; or A.to_scipy().indptr",
    "mT": "A.T, which transposes each matrix of a batch",
    "multiply": "A * B",
    "nnz": "A.nse, which counts padding too",
    "power": "A ** p",
    "prune": "A.sum_duplicates(), which drops the padding",
    "setdiag": "A + diags(values - A.diagonal())",
    "size": "A.nse, which counts padding too",
    "sort_indices": "A = A.sum_duplicates()",
    "sorted_indices": "A.sum_duplicates()",
    "toarray": "A.todense()",
    "transpose": "A.T",
}
