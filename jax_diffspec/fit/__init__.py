"""Least squares with error bars. It is a client, built on the public names of `jax_diffspec`.

Its files use these words:

- An *entry* is one number of the vector from `ravel`, and a *point* is a whole vector. *Values* are
  the numbers of all the buffers there, tied ones too.
- A *stack* is some fits of one problem. Each array about them has a *row* for each. A fit's
  *number* is its place in the whole batch.
- A batch is searched in *blocks*, and evaluated in *pieces* of a block. A piece is some *chunks*,
  each of which is one call of a compiled program, and that works on one *group* at a time.
- *Slopes* are derivatives of the residuals, and *norms* their lengths for each entry.
- A *share* is what one residual adds to the cost, and a *gain* is how much a step lowers the cost.
- A *slight* change of the residuals is too small to matter, but is more than rounding.
- A direction in which the residuals do not change is *blind*. One in which not even the values
  do, as along a unit vector, is *idle*, and the *gauge* holds it still.
- An entry is *saturated* if no step can use its slope, *loose* if its error dwarfs its value, and
  *held* if the data keep it at a bound or at zero.
"""

from typing import Any

from ._batch.api import least_squares_batch
from ._batch.result import Fits, Status
from ._least_squares import least_squares
from ._result import Fit
from ._search import ConvergenceError
from ._uncertainty import Uncertainty

__all__ = ["ConvergenceError", "Fit", "Fits", "Status", "least_squares", "least_squares_batch"]


class _PublicModule(str):
    """This package's name, which as a key of `sys.modules` finds `home`, as `inspect` needs."""

    home: str

    def __eq__(self, other: object) -> bool:
        return other in (str(self), self.home)

    def __hash__(self) -> int:
        return hash(self.home)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def _rename(thing: Any) -> None:
    if not isinstance(thing, type):
        thing.__module__ = __name__
        return
    public = _PublicModule(__name__)
    public.home = thing.__module__
    # From Python 3.13 on, `inspect` needs this attribute, which a change of `__module__` deletes.
    first_line = vars(thing).get("__firstlineno__")
    thing.__module__ = public
    if first_line is not None:
        type.__setattr__(thing, "__firstlineno__", first_line)


# Pickles name these after this package, so that its files are free to move.
for _thing in (*(globals()[name] for name in __all__), Uncertainty):
    _rename(_thing)


def __dir__() -> list[str]:
    return list(__all__)
