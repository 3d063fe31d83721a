"""`flax.serialization` goes by exact type, so it must be told of each subclass that we make."""

import sys
from collections.abc import Callable
from typing import Any


def register_like(
    subclass: type, base: type, plain: Callable[[Any], Any], like: Callable[[Any, Any], Any]
) -> None:
    """`plain(node)` is an instance of the base, and `like(that, node)` one of the subclass."""
    serialization: Any = sys.modules.get("flax.serialization")
    if serialization is None:
        return

    def save(obj: Any) -> Any:
        return serialization.to_state_dict(plain(obj))

    def restore(obj: Any, state: Any) -> Any:
        restored = serialization.from_state_dict(plain(obj), state)
        return like(restored, obj) if type(restored) is base else restored

    serialization.register_serialization_state(subclass, save, restore, override=True)
