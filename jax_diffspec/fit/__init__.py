"""Least squares with error bars. It is a client, built on the public names of `jax_diffspec`."""

from ._least_squares import least_squares
from ._result import Fit
from ._search import ConvergenceError

__all__ = ["ConvergenceError", "Fit", "least_squares"]


def __dir__() -> list[str]:
    return list(__all__)
