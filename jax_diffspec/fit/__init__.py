"""Least squares with error bars. It is a client, built on the public names of `jax_diffspec`."""

from ._batch.api import least_squares_batch
from ._batch.result import Fits
from ._least_squares import least_squares
from ._result import Fit
from ._search import ConvergenceError
from ._uncertainty import Uncertainty

__all__ = ["ConvergenceError", "Fit", "Fits", "least_squares", "least_squares_batch"]

# Pickles name these after this package, so that its files are free to move.
for _thing in (*(globals()[name] for name in __all__), Uncertainty):
    _thing.__module__ = __name__


def __dir__() -> list[str]:
    return list(__all__)
