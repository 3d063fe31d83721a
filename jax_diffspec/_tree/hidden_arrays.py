"""Finding out whether static data keeps an array alive, by walking the garbage collector.

A cached plan holds the static data of its tree, where a closure may refer to a large array. Only
the garbage collector can say what any object refers to, so no plain rule will do: to cache only
strings and numbers would mean planning anew, on each call, every model with an activation function.

The answer is a guess, but no result depends on it. After a wrong yes, a tree is planned on each
call, which is slower. After a wrong no, an array lives until the cache is cleared.
"""

from __future__ import annotations

import builtins
import gc
import sys
import types
from collections.abc import Sequence

import jax
import numpy as np


def may_hold_arrays(static_data: Sequence[object]) -> bool:
    """Whether these objects lead to an array, or to too many other objects to search."""
    limit = 10_000 + 100 * len(static_data)
    pending = list(static_data)
    seen: dict[int, object] = {}  # Each object is held, so that no other gets its id.
    while pending:
        thing = pending.pop()
        if id(thing) in seen or _lives_on_anyway(thing):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, jax.Array | np.ndarray) or len(seen) > limit:
            return True
        pending += _referents(thing)
    return False


def _referents(thing: object) -> list[object]:
    """What an object refers to, but for a function's globals, which its module keeps alive."""
    referents = gc.get_referents(thing)
    if isinstance(thing, types.FunctionType):
        return [referent for referent in referents if referent is not thing.__globals__]
    return referents


def _lives_on_anyway(thing: object) -> bool:
    """Whether it is a class, a module, a plain value, or a function that its module holds."""
    if isinstance(thing, type | types.ModuleType | str | int | float):
        return True
    if thing is vars(builtins):
        return True
    if not callable(thing):
        return False
    module_name = str(getattr(thing, "__module__", None))
    name = str(getattr(thing, "__name__", None))
    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
    return namespace.get(name) is thing
