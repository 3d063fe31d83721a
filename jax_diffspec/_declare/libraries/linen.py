"""Flax linen: the boxes, such as `Partitioned`, that `unbox` takes arrays out of."""

import sys


def is_box(cls: type) -> bool:
    # No box can exist before the user has imported this module of Flax.
    meta = sys.modules.get("flax.core.meta")
    box_class = getattr(meta, "AxisMetadata", None)
    return box_class is not None and issubclass(cls, box_class)
