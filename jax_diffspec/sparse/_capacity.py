"""Making sure that `nse` slots hold all of a matrix's entries."""

from __future__ import annotations

import functools
import operator

import jax
import jax.numpy as jnp

from ._product import kernel
from ._types import AnyArray


def entry_count(nse: int | None, needed: int | None, operation: str) -> int:
    """The `nse` to use, given how many entries are `needed`, if that is known."""
    if nse is None:
        if needed is None:
            raise TypeError(f"{operation} cannot count the entries of a traced array. Pass nse=.")
        return needed
    least = 0 if needed is None else needed
    if operator.index(nse) < least:
        raise ValueError(
            f"{operation} got nse={nse}, but the matrix has {least} entries, and none is dropped. "
            f"Pass nse={least} or more."
        )
    return operator.index(nse)


def unless_dropped(data: jax.Array, needed: jax.Array, operation: str) -> jax.Array:
    """The data of one matrix, refused if the traced count `needed` is more than it holds."""
    message = f"{operation} got nse={len(data)}, which is too few for the entries. Raise nse."
    return only_if(needed <= len(data), data, message)


def only_if(fits: jax.Array, data: jax.Array, message: str) -> jax.Array:
    """The data if the traced condition `fits` holds, and else NaN.

    Data that is empty, or of integers or bools, cannot show NaN. There the program fails with the
    message when it runs.
    """
    if not data.size:  # nothing reads the result, so only an effect keeps the check alive
        jax.debug.callback(functools.partial(_raise_unless, message), fits)
        return data
    if jnp.issubdtype(data.dtype, jnp.inexact):
        return data * jnp.where(fits, 1.0, jnp.nan).astype(data.dtype)
    checked = kernel.while_lowering(functools.partial(_fail_unless, message), fits)
    return jnp.where(checked, data, jnp.zeros_like(data))


def _raise_unless(message: str, fits: AnyArray | bool = False) -> None:
    if not fits:
        raise ValueError(message)


def _fail_unless(message: str, fits: jax.Array, exported: bool) -> None:
    """Adds the check to a program that is being compiled. It calls Python only to fail."""
    if exported:
        raise NotImplementedError(
            "an exported program cannot check that nse is enough, or that a plan or an index fits, "
            "for integers or bools. Export it with a float dtype, which gives NaN if not."
        )
    fail = functools.partial(_raise_unless, message)
    jax.lax.cond(fits.all(), lambda: None, lambda: jax.debug.callback(fail))
