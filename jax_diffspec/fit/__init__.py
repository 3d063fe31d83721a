"""Least squares with error bars. It is a client, built on the public names of `jax_diffspec`.

Its files use these words:

- An *entry* is one number of the vector from `ravel`, and a *point* is a whole vector.
- A *stack* is some fits of one problem. Each array about them has a row for each.
- *Slopes* are derivatives of the residuals, and *norms* their lengths for each entry.
- A *share* is what one residual adds to the cost, and a *gain* is how much a step lowers the cost.
- A *slight* change of the residuals is too small to matter, but is more than rounding.
- A direction in which the residuals do not change is *blind*.
- An entry is *saturated* if no step can use its slope, *loose* if its error dwarfs its value, and
  *held* if the data keep it at a bound or at zero.
"""

from ._batch.api import least_squares_batch
from ._batch.result import Fits, Status
from ._least_squares import least_squares
from ._result import Fit
from ._search import ConvergenceError
from ._uncertainty import Uncertainty

__all__ = ["ConvergenceError", "Fit", "Fits", "Status", "least_squares", "least_squares_batch"]

# Pickles name these after this package, so that its files are free to move.
for _thing in (*(globals()[name] for name in __all__), Uncertainty):
    _thing.__module__ = __name__


def __dir__() -> list[str]:
    return list(__all__)
