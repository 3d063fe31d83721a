"""What a fit refuses before it starts."""

from __future__ import annotations

import inspect
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_diffspec as jds

from ._model import Model

_TURN_ON_X64 = "jax.config.update('jax_enable_x64', True)"


def refuse_tracers(*trees: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees)):
        raise TypeError(
            "a fit got a traced value, but it cannot run under jit, vmap or grad. Call it from a "
            "Python loop; or for many fits at once, call least_squares_batch."
        )


# An annotation of these words alone, such as `tuple[int, ...] | None`, leaves no room for a float.
_INTEGER_WORDS = """int bool str None NoneType Optional Union tuple Tuple list List dict Dict
    Sequence class typing collections abc"""
_WORDS_FOR_INTEGERS = frozenset(_INTEGER_WORDS.split())


def refuse_integer_starts(params: Any, wrt: Any) -> None:
    """Refuses an integer scalar that would be fitted if it were a float."""
    if not any(map(_is_integer_scalar, jax.tree.leaves(params))):
        return
    fitted = jds.split(params, wrt=wrt)[0]
    with_floats = _with_floats_for_integers(params)
    would_be_fitted = jds.split(with_floats, wrt=True if wrt is None else wrt)[0]
    for path, value in would_be_fitted.items():
        if path not in fitted:
            raise TypeError(
                f"params at {path!r} is the integer {value:.0f}, which would not be fitted. Make "
                f"it a float; or, if it is fixed, call jax_diffspec.freeze(params, {path!r})."
            )


def _is_integer_scalar(leaf: Any) -> bool:
    if hasattr(leaf, "dtype"):
        return np.shape(leaf) == () and jnp.issubdtype(leaf.dtype, jnp.integer)
    return isinstance(leaf, int) and not isinstance(leaf, bool)


def _with_floats_for_integers(node: Any) -> Any:
    """A copy in which each integer scalar is a float, but for fields that are annotated `int`."""
    annotations: dict[str, Any] = {}
    for cls in reversed(type(node).__mro__):
        annotations |= inspect.get_annotations(cls)

    def convert(path: Any, child: Any) -> Any:
        if not path:  # the node itself is a leaf
            return float(child) if _is_integer_scalar(child) else child
        annotation = str(annotations.get(getattr(path[0], "name", ""), ""))
        words = set(re.findall(r"\w+", annotation))
        if "int" in words and words <= _WORDS_FOR_INTEGERS:
            return child
        return _with_floats_for_integers(child)

    return jax.tree.map_with_path(convert, node, is_leaf=lambda child: child is not node)


def require_x64() -> None:
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise ValueError(
            "a fit needs float64, but JAX is set to round all numbers to float32. Put "
            f"{_TURN_ON_X64} at the top of your program. For a model or a device that has no "
            "float64, pass allow_float32=True."
        )


def require_precision(model: Model, buffers: dict[str, jax.Array], allow_float32: bool) -> None:
    """Refuses a model in which something that depends on the parameters is too coarse."""
    if model.eps <= np.finfo(np.float32 if allow_float32 else np.float64).eps:
        return
    cause = f"the residuals are computed in {model.coarsest}. Remove that cast from the function"
    for path, buffer in buffers.items():
        if buffer.dtype == model.coarsest:
            cause = f"params at {path!r} is {buffer.dtype}. Convert it with astype"
            break
    if allow_float32:
        raise ValueError(f"a fit needs at least float32, but {cause}.")
    raise ValueError(
        f"a fit needs float64, but {cause}, and make all arrays after {_TURN_ON_X64}. For a model "
        "or a device that has no float64, pass allow_float32=True."
    )


def require_enough_residuals(model: Model, names: list[str], count: int) -> None:
    """`count` is the number of directions in which the parameters can move."""
    if not count:
        raise ValueError(
            "params has nothing to fit: no float in it moves. Write a start as 1.0, not 1; "
            "jax_diffspec.explain shows what is held fixed."
        )
    if model.size < count:
        raise ValueError(
            f"there are fewer residuals ({model.size}) than parameters ({count}, from "
            f"{names[0]!r} to {names[-1]!r}). Return each residual, and not a sum of their "
            "squares; add data; or freeze some parameters."
        )


def require_finite_start(model: Model, names: list[str], start: np.ndarray) -> None:
    if not np.isfinite(start).all():
        entry = np.argmin(np.isfinite(start))
        raise ValueError(f"params at {names[entry]!r} is {start[entry]}. Give a finite start.")

    residuals = model(start)
    if not np.isfinite(residuals @ residuals):
        row = int(np.argmax(abs(residuals)))
        fault = "too large to square" if np.isfinite(residuals[row]) else "not finite"
        raise ValueError(
            f"{model.name_of(row)} is {fault} at the start: it is {residuals[row]}. Remove NaN "
            "from the data, and zeros from what divides them, or start where the model is defined."
        )


def require_data(is_datum: np.ndarray) -> None:
    if not is_datum.any():
        raise ValueError(
            "there are no data to fit: at the start, every residual is zero and has no slope, as "
            "under a mask. Unmask some points, or give another start."
        )


def refuse_integer_overflow(model: Model, start: np.ndarray) -> None:
    """Even in int64, `hertz**2` wraps around in silence. That changes it far beyond rounding."""
    with_no_zeros = np.where(start != 0, start, 1)  # a factor of zero would hide it
    for place, with_floats in model.with_floats_for_integers(start):
        for vector in (start, np.clip(with_no_zeros, *model.unravel.bounds)):
            expected = with_floats(vector)
            if np.any(abs(model(vector) - expected) > 1e-2 * np.nanmax(abs(expected), initial=0)):
                raise ValueError(
                    f"{place} holds integers, and a product of them overflows in the function. "
                    "Convert it with astype(float), after subtracting any large offset."
                )
