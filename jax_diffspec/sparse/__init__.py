"""The reference client: a sparse matrix built on the public names of `jax_diffspec`."""

from typing import Any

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


class _PublicModule(str):
    """This package's name, which as a key of `sys.modules` finds `home`, as `inspect` needs."""

    home: str

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.home)

    def __hash__(self) -> int:
        return hash(self.home)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _rename(thing: Any) -> None:
    if not isinstance(thing, type):
        thing.__module__ = __name__
        return
    public = _PublicModule(__name__)
    public.home = thing.__module__
    # From Python 3.13 on, `inspect` needs this attribute, which a change of `__module__` deletes.
    first_line = vars(thing).get("__firstlineno__")
    thing.__module__ = public
    if first_line is not None:
        type.__setattr__(thing, "__firstlineno__", first_line)


# Pickles name these after this package, so that its files are free to move.
for _thing in (*(globals()[name] for name in __all__), ProductPlan, _coordinates):
    _rename(_thing)


def __dir__() -> list[str]:
    return list(__all__)
