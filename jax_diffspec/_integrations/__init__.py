"""One module for each outside library. None imports its library before it is in use."""

from .._classes.specs import Spec
from . import jax_sparse


def stock_spec(cls: type) -> Spec | None:
    """The declaration that a class of another library comes with."""
    return jax_sparse.builtin_spec(cls)
