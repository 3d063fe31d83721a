"""Cutting the flow of derivatives."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from .._declare.libraries import nnx
from .._tree.nnx_copies import sharing_state, stop_statistics
from .._tree.selectors import parameters
from .carrier import take_all_apart
from .nnx_changes import Changes

P = ParamSpec("P")
T = TypeVar("T")


def stop_gradient(tree: T) -> T:
    """`jax.lax.stop_gradient` for any tree, whatever its leaves are.

    Args:
        tree: a value inside a differentiated function.

    Returns:
        The same value, through which no derivative flows.

    Examples:
        >>> print(jds.grad(lambda x: x * jds.stop_gradient(("label", x))[1])(3.0))
        3.0
    """
    parts = take_all_apart(tree, "the tree")
    return parts.stopped(range(len(parts.leaves))).whole()  # type: ignore[no-any-return]


def stop_constants(tree: T) -> T:
    """Stops derivatives at constant, frozen and structure leaves.

    Call it inside a function so that a plain `jax.grad` honours the declarations.

    Args:
        tree: a value inside a differentiated function.

    Returns:
        The same value, through which derivatives flow at tangent buffers only.

    Examples:
        >>> A = jds.freeze(SparseMatrix.fromdense(jnp.eye(2)))
        >>> print(jax.grad(lambda A: jds.stop_constants(A).sum(), allow_int=True)(A).data)
        [0. 0.]
    """
    stop_statistics(tree)
    parts = parameters(tree, "the tree")
    statistics = {i for x in parts.plan.branches if nnx.is_statistic(x.cls) for i in x.span}
    stopped = parts.stopped(set(parts.plan.fixed_floats) - statistics).whole()
    return sharing_state(tree, stopped)  # type: ignore[no-any-return]


def nondifferentiable(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, run on values that carry no derivative, to every order.

    It may then hold operations that have no rule, such as a host callback. Pass such operations
    their inputs as arguments: a value that `fn` closes over still carries its derivative.

    Args:
        fn: a function of any trees.

    Returns:
        A function with the same values, and derivatives of zero.

    Examples:
        >>> print(jds.grad(lambda x: x * jds.nondifferentiable(jnp.square)(x))(3.0))
        9.0
    """

    @functools.wraps(fn)
    def stopped(*args: Any, **kwargs: Any) -> T:
        given = {"all": (args, kwargs)}
        changes = Changes(given if take_all_apart(given, "the arguments").plan.has_nnx else {})
        with changes.watching():
            given = stop_gradient(given)
            positional, keywords = (given | changes.enter(given))["all"]
            result = fn(*positional, **{name: keywords[name] for name in kwargs})
            changes.keep(stop_gradient(changes.leave()))
        return stop_gradient(result)

    return stopped
