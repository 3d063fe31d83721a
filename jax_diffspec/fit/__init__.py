"""Least squares with error bars. It is a client, built on the public names of `jax_diffspec`."""

from ._least_squares import least_squares
from ._result import Fit
from ._search import ConvergenceError
from ._uncertainty import Uncertainty

__all__ = ["ConvergenceError", "Fit", "least_squares"]

# Pickles name these after this package, so that its files are free to move.
for _thing in (*(globals()[name] for name in __all__), Uncertainty):
    _thing.__module__ = __name__


def __dir__() -> list[str]:
    return list(__all__)
