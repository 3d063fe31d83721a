"""What a fit is given: which arguments are traced, and what would be misread."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_PLAIN_KEYS = jax.tree_util.DictKey, jax.tree_util.SequenceKey


def refuse_tracers(*trees: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees)):
        raise TypeError(
            "least_squares got a traced value, but SciPy cannot run under jit, vmap or grad. Call "
            "it from a Python loop: it compiles the residuals itself, and only once."
        )


def refuse_integer_starts(params: Any) -> None:
    """In a dict or a list, nothing tells a count from a start that was typed as `1`."""
    for path, leaf in jax.tree.leaves_with_path(params):
        if type(leaf) is int and all(isinstance(key, _PLAIN_KEYS) for key in path):
            raise TypeError(
                f"params at {path_name(path)!r} is the integer {leaf}, which would not be fitted. "
                f"Write {leaf}.0; or, if it is fixed, np.int32({leaf})."
            )


def arrays_in(args: Sequence[Any]) -> dict[int, jax.Array]:
    """The leaves that are traced, by their position."""
    arrays = {}
    for n, (path, leaf) in enumerate(jax.tree.leaves_with_path(args)):
        if isinstance(leaf, jax.Array):
            arrays[n] = leaf
        elif hasattr(leaf, "dtype") and np.asarray(leaf).dtype.kind in "biufc":
            arrays[n] = _converted(leaf, f"args at {path_name(path)!r}")
    return arrays


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _converted(given: Any, place: str) -> jax.Array:
    if np.ma.is_masked(given):
        raise ValueError(
            f"{place} has masked entries, which JAX would fit too. Leave them out of each array, "
            "as x[~y.mask] does."
        )
    exact = np.asarray(given)
    with np.errstate(all="ignore"):
        rounded = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
        is_spoilt = rounded.dtype != exact.dtype and _is_spoilt(exact, rounded)
    if is_spoilt:
        raise ValueError(
            f"{place} loses its values in {rounded.dtype}, as times from a distant epoch do. Call "
            "jax.config.update('jax_enable_x64', True) first, or shift and scale that array."
        )
    return jnp.asarray(rounded)


def _is_spoilt(exact: np.ndarray, rounded: np.ndarray) -> bool:
    """Whether rounding moves an entry by more than a thousandth of the spread of them all."""
    is_finite = np.isfinite(exact)
    values = exact[is_finite].astype(np.result_type(exact, float))
    if not values.size:
        return False
    size, spread = abs(values).max(), abs(values - values[0]).max()
    scale = spread if spread > 1e-12 * size else size  # less is the rounding of a constant
    return bool(abs(rounded[is_finite] - values).max() > 1e-3 * scale)
