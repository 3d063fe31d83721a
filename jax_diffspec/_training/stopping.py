"""Cutting the flow of derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

import jax

from .._core.forms import Role
from .._core.leaves import Kind, is_array, is_tracer
from .._core.parts import Parts, take_apart
from .._core.selection import parameters

P = ParamSpec("P")
T = TypeVar("T")


def stop_gradient(tree: T) -> T:
    """The tree with no derivative flowing through any leaf, whatever its leaves are."""
    parts = take_apart(tree, "the tree", Role.CONSTANT)
    return _stop(parts, range(len(parts.leaves)))  # type: ignore[no-any-return]


def stop_constants(tree: T) -> T:
    """The tree with no derivative flowing through its constant, frozen and structure leaves.

    Call it inside a function so that a plain `jax.grad` honours the declarations.
    """
    parts = parameters(tree, "the tree")
    plan = parts.plan
    fixed = {*plan.positions(Role.CONSTANT), *plan.positions(Role.STRUCTURE)}
    # A class with a tangent space moves through its raw buffers.
    fixed -= {i for chart in plan.charts for i in chart.span}
    return _stop(parts, (i for i in fixed if plan.leaves[i].kind is Kind.FLOAT))  # type: ignore[no-any-return]


def nondifferentiable(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, run on values that carry no derivative, to every order.

    It may then hold operations that have no rule, such as a host callback. Pass such operations
    their inputs as arguments: a value that `fn` closes over still carries its derivative.
    """

    @functools.wraps(fn)
    def stopped(*args: Any, **kwargs: Any) -> T:
        positional, keywords = stop_gradient((args, kwargs))
        return stop_gradient(fn(*positional, **{name: keywords[name] for name in kwargs}))

    return stopped


def _stop(parts: Parts, positions: Iterable[int]) -> Any:
    leaves = list(parts.leaves)
    for i in positions:
        # Only a tracer can carry a derivative, so every other leaf stays the same object.
        if is_tracer(leaves[i]) and is_array(leaves[i]):
            leaves[i] = jax.lax.stop_gradient(leaves[i])
    return parts.with_leaves(leaves).whole()
