"""The reference client: a sparse matrix built on the public names of `jax_diffspec`."""

from ._assembly import block, kron
from ._diagonal import diags, eye
from ._matrix import SparseMatrix
from ._product.planned import plan_product
from ._solve.implicit import solve

__all__ = ["SparseMatrix", "block", "diags", "eye", "kron", "plan_product", "solve"]


def __dir__() -> list[str]:
    return list(__all__)
