"""The reference client: a sparse matrix built on the public names of `jax_diffspec`."""

from ._assembly import block, kron
from ._diagonal import diags, eye
from ._eigen.eigsh import eigsh
from ._graphs import sampled_product, softmax
from ._matrix import SparseMatrix, _coordinates
from ._product.planned import ProductPlan, plan_product
from ._solve.implicit import solve
from ._triangles import tril, triu

__all__ = [
    "SparseMatrix",
    "block",
    "diags",
    "eigsh",
    "eye",
    "kron",
    "plan_product",
    "sampled_product",
    "softmax",
    "solve",
    "tril",
    "triu",
]

# Pickles name these after this package, so that its files are free to move.
for _thing in (*(globals()[name] for name in __all__), ProductPlan, _coordinates):
    _thing.__module__ = __name__


def __dir__() -> list[str]:
    return list(__all__)
