"""`flax.serialization` goes by exact type, so it must be told of each frozen subclass."""

import sys
from typing import Any

from .._core.attributes import recast


def register_like(subclass: type, base: type) -> None:
    serialization: Any = sys.modules.get("flax.serialization")
    if serialization is None:
        return

    def save(obj: Any) -> Any:
        return serialization.to_state_dict(recast(obj, base))

    def restore(obj: Any, state: Any) -> Any:
        restored = serialization.from_state_dict(recast(obj, base), state)
        return recast(restored, subclass) if type(restored) is base else restored

    serialization.register_serialization_state(subclass, save, restore, override=True)
