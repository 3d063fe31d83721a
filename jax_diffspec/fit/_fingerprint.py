"""Telling whether two traces are one program, so that it is compiled once.

`jit` goes by the identity of a function. It would fit the old data again if the function reads a
global that has changed since, so each fit traces anew.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def fingerprint(traced: Any, function: Any) -> Hashable:
    """Equal for two results of `make_jaxpr` that differ only in their constants' values."""
    hidden: list[Any] = []
    steps = _of_jaxpr(traced.jaxpr, hidden)
    if not hidden:
        return steps
    # A custom rule or a callback shows no code, and may have closed over the constants.
    code, owner = getattr(function, "__func__", function), getattr(function, "__self__", None)
    return steps, _Identity(code), _Identity(owner), _of_value(traced.consts, hidden)


class _Identity:
    """Unlike an `id`, it keeps the object alive, so that no other can take its place."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.thing is other.thing

    def __hash__(self) -> int:
        return id(self.thing)


def _of_jaxpr(jaxpr: Any, hidden: list[Any]) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(variable: Any) -> Hashable:
        if hasattr(variable, "val"):
            return variable.aval, _of_value(np.asarray(variable.val), hidden)
        return numbers.setdefault(variable, len(numbers))

    steps: list[Hashable] = [(name(x), x.aval) for x in (*jaxpr.constvars, *jaxpr.invars)]
    for step in jaxpr.eqns:
        variables = tuple(map(name, (*step.invars, *step.outvars)))
        steps.append((step.primitive, variables, _of_value(step.params, hidden)))
    return (*steps, *map(name, jaxpr.outvars))


def _of_value(value: Any, hidden: list[Any]) -> Hashable:
    if value is None or isinstance(value, int | str | np.dtype | jax.sharding.Mesh):
        return value
    if isinstance(value, tuple | list | dict):
        items = value.items() if isinstance(value, dict) else value
        return tuple([_of_value(item, hidden) for item in items])
    if hasattr(value, "eqns"):
        constants = _of_value(getattr(value, "consts", ()), hidden)
        return _of_jaxpr(getattr(value, "jaxpr", value), hidden), constants
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
    if _compares_by_value(value):
        return value  # type: ignore[no-any-return]
    hidden.append(value)
    return None


def _compares_by_value(value: Any) -> bool:
    if callable(value) or hasattr(value, "call_wrapped"):
        return False
    try:
        hash(value)
    except TypeError:
        return False
    return True
