"""Flax linen: the boxes, such as `Partitioned`, that `unbox` takes arrays out of."""

import sys


def is_box(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ()))
