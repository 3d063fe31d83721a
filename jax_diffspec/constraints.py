"""Where a buffer may move.

The model keeps its natural array. An optimizer, a solver or a sampler sees free coordinates, in
which every point is allowed. Give a constraint to `field(constraint=)`, or in the `constraints=`
of `wrap_optimizer`, `partition`, `ravel` or a fit.
"""

from __future__ import annotations

from collections.abc import Callable

from ._constraints import bounds, matrices, vectors
from ._constraints.base import Constraint
from ._constraints.bounds import Bound
from ._constraints.numpyro import TheirConstraint
from ._constraints.only import Index, Only
from ._declare.types import Buffer, PyTree
from ._free import ties

__all__ = [
    "Constraint",
    "between",
    "derived",
    "only",
    "ordered",
    "orthogonal",
    "positive",
    "positive_definite",
    "shared",
    "simplex",
    "unit_norm",
]


def between(low: Bound, high: Bound) -> Constraint:
    """Keeps each entry strictly between two bounds.

    The free coordinate is a logit, or with one bound the logarithm of the distance to it.

    Args:
        low: a number, or an array that broadcasts to the buffer. `None` or an infinity is no bound.
        high: the same.

    Returns:
        The constraint. The bounds are checked where it meets a buffer.

    Examples:
        >>> within = {"share": jds.constraints.between(0, 1)}
        >>> vector, unravel = jds.ravel({"share": 0.5}, constraints=within)
        >>> print(vector, unravel(vector + 100)["share"] < 1)
        [0.] True
    """
    return bounds.Between(low, high)


def only(index: Index, constraint: Constraint | TheirConstraint | None = None) -> Only:
    """Lets just `buffer[index]` move. An optimizer keeps state for those entries alone.

    Args:
        index: as NumPy reads it: an int, a slice, an array, a mask of bools, or a tuple of those.
            It is concrete, and names no entry twice.
        constraint: where `buffer[index]`, in its own shape, may move. By default, wherever its
            field lets it.

    Returns:
        The constraint. The index is checked where it meets a buffer.

    Examples:
        >>> within = {"w": jds.constraints.only(slice(-1, None))}
        >>> vector, unravel = jds.ravel({"w": jnp.arange(3.0)}, constraints=within)
        >>> print(unravel.names, unravel(vector + 5)["w"])
        ['w[2]'] [0. 1. 7.]
    """
    return Only(index, constraint)


def shared(constraint: Constraint | Only | TheirConstraint | None = None) -> ties.Shared:
    """Makes all the buffers that a pattern matches one parameter. They must start equal.

    Each key of `constraints=` is a tie of its own, so its pattern must match at least two buffers.

    Args:
        constraint: where that parameter may move. By default, wherever its fields and other
            patterns let it.

    Returns:
        The tie, for `constraints=`.

    Examples:
        >>> within = {"widths.*": jds.constraints.shared()}
        >>> vector, unravel = jds.ravel({"widths": [1.0, 1.0]}, constraints=within)
        >>> print(unravel.names, unravel(vector + 2)["widths"][1])
        ['widths.0'] 3.0
    """
    return ties.Shared(constraint)


def derived(fn: Callable[[PyTree], Buffer]) -> ties.Derived:
    """Makes a buffer a function of the others. Its given value is not used.

    Args:
        fn: from the parameters to the buffer's value, written with JAX. It may read other derived
            buffers, but none that reads this one.

    Returns:
        The tie, for `constraints=`.

    Examples:
        >>> within = {"end": jds.constraints.derived(lambda p: p["start"] + 10)}
        >>> vector, unravel = jds.ravel({"end": 0.0, "start": 1.0}, constraints=within)
        >>> print(unravel.names, unravel(vector)["end"])
        ['start'] 11.0
    """
    if not callable(fn):
        raise TypeError(
            f"derived got {fn!r}. Give a function of the parameters, such as lambda p: 2 * p.width."
        )
    return ties.Derived(fn)


positive: Constraint = between(0, None)
"""Entries above zero. The free coordinate is the logarithm.

Examples:
    >>> print(jds.ravel({"tau": 1.0}, constraints={"tau": jds.constraints.positive})[0])
    [0.]
"""

simplex: Constraint = vectors.Simplex()
"""Positive entries that sum to 1, along the last axis.

The free coordinates are the logarithms of the entries over the last one, so there is one fewer.

Examples:
    >>> vector, unravel = jds.ravel(jnp.ones(2) / 2, constraints={"**": jds.constraints.simplex})
    >>> print(vector, unravel(vector + jnp.log(3)).round(2))
    [0.] [0.75 0.25]
"""

ordered: Constraint = vectors.Ordered()
"""Strictly increasing entries, along the last axis.

The free coordinates are the first entry, and the logarithm of each gap.

Examples:
    >>> _, unravel = jds.ravel(jnp.arange(3.0), constraints={"**": jds.constraints.ordered})
    >>> print(unravel(jnp.array([5.0, 0.0, 0.0])))
    [5. 6. 7.]
"""

unit_norm: Constraint = vectors.UnitNorm()
"""Length 1, along the last axis.

The free coordinates are a vector of any length, which is scaled. `log_jacobian` makes that vector
standard normal, so a flat density gives uniform directions.

Examples:
    >>> _, unravel = jds.ravel(jnp.eye(2)[0], constraints={"**": jds.constraints.unit_norm})
    >>> print(unravel(jnp.array([0.0, -3.0])))
    [ 0. -1.]
"""

orthogonal: Constraint = matrices.Orthogonal()
"""Orthonormal columns in the last two axes, or orthonormal rows if the matrix is wide.

The free coordinates are any matrix of that shape, and the value is the Q of its QR factorisation. A
square matrix keeps the determinant of its start: it is the nearest such matrix to the coordinates.
`log_jacobian` makes those standard normal, so a flat density gives uniform draws.

Examples:
    >>> _, unravel = jds.ravel(jnp.eye(2), constraints={"**": jds.constraints.orthogonal})
    >>> Q = unravel(jnp.array([3.0, 1.0, 4.0, 1.0]))
    >>> print(jnp.allclose(Q.T @ Q, jnp.eye(2), atol=1e-6))
    True
"""

positive_definite: Constraint = matrices.PositiveDefinite()
"""Symmetric and positive definite, in the last two axes.

The free coordinates are the lower triangle of the Cholesky factor, row by row, with the logarithm
of its diagonal.

Examples:
    >>> _, unravel = jds.ravel(jnp.eye(2), constraints={"**": jds.constraints.positive_definite})
    >>> print(unravel(jnp.array([0.0, 2.0, 0.0])).tolist())
    [[1.0, 2.0], [2.0, 5.0]]
"""


def __dir__() -> list[str]:
    return list(__all__)
