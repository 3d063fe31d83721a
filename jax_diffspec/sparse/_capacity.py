"""Making sure that `nse` slots hold all of a matrix's entries."""

from __future__ import annotations

import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from ._product import kernel


def entry_count(nse: int | None, needed: int | None, what: str) -> int:
    """The `nse` to use, given how many entries are `needed`, if that is known."""
    if nse is None:
        if needed is None:
            raise TypeError(f"{what} cannot count the entries of a traced array. Pass nse=.")
        return needed
    if operator.index(nse) < (needed or 0):
        raise ValueError(
            f"{what} got nse={nse}, but the matrix has {needed or 0} entries, and none is dropped. "
            f"Pass nse={needed or 0} or more."
        )
    return operator.index(nse)


def unless_dropped(data: jax.Array, needed: jax.Array, what: str) -> jax.Array:
    """The data of one matrix, refused if the traced count `needed` is more than it holds."""
    message = f"{what} got nse={len(data)}, which is too few for the entries. Raise nse."
    return only_if(needed <= len(data), data, message)


def only_if(fits: jax.Array, data: jax.Array, message: str) -> jax.Array:
    """The data, or NaN. Where NaN has no place, the program fails with the message when it runs."""
    if data.size and jnp.issubdtype(data.dtype, jnp.inexact):
        return data * jnp.where(fits, 1.0, jnp.nan).astype(data.dtype)
    if not data.size:  # nothing reads the result, so only an effect keeps the check alive
        jax.debug.callback(functools.partial(_raise_unless, message), fits)
        return data
    checked = kernel.while_lowering(functools.partial(_fail_unless, message), fits)
    return jnp.where(checked, data, jnp.zeros_like(data))


def _raise_unless(message: str, fits: Any = False) -> None:
    if not fits:
        raise ValueError(message)


def _fail_unless(message: str, fits: jax.Array, exported: bool) -> None:
    if exported:
        raise NotImplementedError(
            "an exported program cannot check that nse is enough, or that a plan or an index fits, "
            "for integers or bools. Export it with a float dtype, which gives NaN if not."
        )
    fail = functools.partial(_raise_unless, message)
    jax.lax.cond(fits.all(), lambda: None, lambda: jax.debug.callback(fail))
