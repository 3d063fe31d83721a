"""One module for each outside library. None imports its library before it is in use."""

from .._classes.specs import Spec
from . import equinox, jax_sparse, nnx


def stock_spec(cls: type) -> Spec | None:
    """The declaration that a class of another library comes with."""
    return jax_sparse.builtin_spec(cls) or equinox.builtin_spec(cls) or nnx.builtin_spec(cls)
