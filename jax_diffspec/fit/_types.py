"""Names for what the signatures of a fit take. A client imports none of the core's own."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

PyTree: TypeAlias = Any
"""Any tree of containers and leaves, as JAX flattens it."""

Array: TypeAlias = Any
"""An array of NumPy or of JAX, for code that serves both."""

Unravel: TypeAlias = Any
"""The second result of `jax_diffspec.ravel`."""

BoolTree: TypeAlias = Any
"""A prefix of a tree, with `True` or `False` at its leaves."""

Selector: TypeAlias = str | Callable[[str, Any], object] | Collection[str] | BoolTree
"""What `wrt=` takes: a path pattern, a function of a path and a buffer, several, or bools."""

Constraints: TypeAlias = Mapping[str, Any]
"""From path patterns to members of `jax_diffspec.constraints`."""

Residuals: TypeAlias = Callable[..., PyTree]
"""A function of the parameters and the data."""
