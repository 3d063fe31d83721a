"""Arithmetic on tangent buffers alone, whatever stands in the other slots."""

from ._tree.inner_product import norm, vdot
from ._tree.mapping import map

__all__ = ["map", "norm", "vdot"]


def __dir__() -> list[str]:
    return list(__all__)
