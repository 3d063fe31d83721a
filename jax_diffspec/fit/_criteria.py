"""The measures by which a point is judged, for one fit and for a batch alike.

Each takes arrays of NumPy or of JAX, with any axes of a batch in front. The cost is counted in
*shares*: one share is what one residual adds to it, so a step that gains `g` shares is `sqrt(g)`
standard errors long.
"""

from __future__ import annotations

from ._types import Array

# The most shares that a step may still gain. A smooth minimum is found far more closely. The margin
# is for a kink, as of `abs` or `interp`, where no slope is zero.
ALLOWED_GAIN = 0.05
# A solver goes on while a step would gain more shares than this.
WORTH_GOING_ON = 1e-6
# An error of this many times its value says nothing, not even the order of size.
_DWARFING = 100


def share_of(weights: Array, residuals: Array, data_count: Array) -> Array:
    """The mean square of the weighted residuals, in which an outlier counts only as it pulls."""
    return ((weights * residuals) ** 2).sum(-1) / (data_count + (data_count == 0))


def size_of_terms(sizes: Array, norms: Array) -> Array:
    """How much the parameters add to the residuals, by their sizes and their slopes."""
    return ((sizes * norms) ** 2).sum(-1) ** 0.5


def gains_little(gain: Array, share: Array, rounding: Array, shares: float) -> Array:
    """Whether a step would gain at most so many shares, or no more than rounding. NaN does not."""
    return gain <= shares * share + rounding**2


def is_loose(errors: Array, sizes: Array) -> Array:
    """For each entry, whether its error dwarfs its value."""
    return errors > _DWARFING * sizes


def are_several(is_marked: Array) -> Array:
    """Whether more than one entry is marked. One loose entry is only an offset near zero."""
    return is_marked.sum(-1) > 1


def third_of_an_error(root: Array, entry: int, share: Array) -> Array:
    """A move of one entry by a third of its standard error, with the others following.

    `root @ root.T` is the inverse of `J.T @ J`. At a minimum, the move costs a ninth of a share.
    """
    row = root[..., entry, :]
    following = (root * row[..., None, :]).sum(-1)
    return following * ((share / (row**2).sum(-1)) ** 0.5 / 3)[..., None]
