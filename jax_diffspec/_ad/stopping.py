"""Cutting the flow of derivatives: at a whole tree, at its constants, or around a function."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._declare.frameworks import Arguments, Changes, sharing_state, stop_statistics, traits_of
from .._declare.types import PyTree
from .._tree.training import all_tangents
from .carrier import take_all_apart
from .liveness import fixed_floats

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
    every_position = range(len(parts.leaves))
    stopped: T = parts.stopped(every_position).whole()
    return stopped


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
    parts = all_tangents(tree, "the tree")
    if parts.plan.has_mutables:
        # Running statistics, such as a batch norm's, are stopped in place and stay the caller's own
        # variables, so that what the function then writes to them is kept.
        stop_statistics(tree)
        parts = all_tangents(tree, "the tree")
    positions = set(fixed_floats(parts))
    for branch in parts.plan.branches:
        if traits_of(branch.cls).is_running_variable:
            positions.difference_update(branch.span)
    stopped: T = sharing_state(tree, parts.stopped(positions).whole())
    return stopped


def nondifferentiable(fn: Callable[P, T]) -> Callable[P, T]:
    """`fn`, run on values that carry no derivative, to every order.

    It may then hold operations that have no rule, such as a host callback. Pass such operations
    their inputs as arguments: JAX still tries to differentiate a value that `fn` closes over.

    Args:
        fn: a function of any trees.

    Returns:
        A function with the same values, and derivatives of zero.

    Examples:
        >>> print(jds.grad(lambda x: x * jds.nondifferentiable(jnp.square)(x))(3.0))
        9.0
    """

    @functools.wraps(fn)
    def stopped(*args: PyTree, **kwargs: PyTree) -> T:
        # `Changes` takes arguments by name. Here all of them go as one.
        arguments: Arguments = {"all": (args, kwargs)}
        has_mutables = take_all_apart(arguments, "the arguments").plan.has_mutables
        changes = Changes(arguments if has_mutables else {})
        with changes.watching():
            arguments = stop_gradient(arguments)
            arguments |= changes.enter(arguments)
            positional, sorted_keywords = arguments["all"]
            # JAX sorts a dict that it rebuilds, and `fn` may depend on the caller's order.
            keywords = {name: sorted_keywords[name] for name in kwargs}
            result = fn(*positional, **keywords)
            changes.keep(stop_gradient(changes.leave()))
        return stop_gradient(result)

    return stopped
