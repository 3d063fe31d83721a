"""`flax.serialization` goes by exact type, so it must be told of each marked subclass."""

import sys
from collections.abc import Callable
from typing import Any


def register_like(
    subclass: type, base: type, unmarked: Callable[[Any], Any], convert: Callable[[Any, type], Any]
) -> None:
    serialization: Any = sys.modules.get("flax.serialization")
    if serialization is None:
        return

    def save(obj: Any) -> Any:
        return serialization.to_state_dict(unmarked(obj))

    def restore(obj: Any, state: Any) -> Any:
        restored = serialization.from_state_dict(unmarked(obj), state)
        return convert(restored, subclass) if type(restored) is base else restored

    serialization.register_serialization_state(subclass, save, restore, override=True)
