"""`flax.serialization` goes by exact type, so it must be told of each subclass that we make."""

import sys
from collections.abc import Callable
from typing import Any

from ..types import PyTree


def register_like(
    subclass: type,
    base: type,
    plain: Callable[[PyTree], PyTree],
    like: Callable[[PyTree, PyTree], PyTree],
) -> None:
    """Has Flax save and restore the subclass as it does the base, if Flax has been imported.

    Args:
        subclass: the class that Flax does not know.
        base: the class that it derives from.
        plain: `plain(node)` copies an instance of the subclass as one of the base.
        like: `like(restored, node)` copies an instance of the base as one of the class of `node`.
    """
    serialization = sys.modules.get("flax.serialization")
    if serialization is None:
        return

    def save(node: PyTree) -> Any:
        return serialization.to_state_dict(plain(node))

    def restore(node: PyTree, state: Any) -> PyTree:
        restored = serialization.from_state_dict(plain(node), state)
        if type(restored) is not base:
            return restored
        return like(restored, node)

    serialization.register_serialization_state(subclass, save, restore, override=True)
