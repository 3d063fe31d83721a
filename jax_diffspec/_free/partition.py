"""Handing the tangent buffers to code that calls `jax.grad` itself."""

from __future__ import annotations

from typing import Literal

import jax

from .._declare.frameworks import with_read_only_state
from .._declare.types import BoolTree, Buffer, Constraints, KeyPath, PyTree, Selector
from .._tree.parts import Parts
from .._tree.selectors import select
from .._tree.training import parameters
from .coordinates import Coordinates
from .free_tree import FreeTree
from .rest import Rest


def partition(
    params: PyTree,
    *,
    wrt: Selector | None = None,
    constraints: Constraints | Literal[False] | None = None,
) -> tuple[PyTree, Rest]:
    """Splits parameters into their tangent buffers and the rest, for other people's solvers.

    Where a buffer has a constraint, `free` holds its free coordinates. So the gradient of `free`
    comes from differentiating through `combine`, and not from partitioning a gradient.

    Args:
        params: the parameters, or their shapes from `jax.eval_shape`.
        wrt: as for `grad`.
        constraints: as for `ravel`.

    Returns:
        `(free, rest)`. `free` is the tree that the inner optimizer of `wrap_optimizer` sees. `rest`
        is a pytree whose leaves are the other arrays. Python numbers, strings and callables are in
        its treedef, so `jit` takes it as an argument, and traces again if they change.

    Examples:
        >>> free, rest = jds.partition({"A": SparseMatrix.fromdense(jnp.eye(2)), "name": "model"})
        >>> free
        {'A': {'data': Array([1., 1.], dtype=float32)}, 'name': None}
    """
    parts = parameters(params, "params", wrt)
    abstract_positions = []
    for position, leaf in enumerate(parts.leaves):
        if isinstance(leaf, jax.ShapeDtypeStruct):
            abstract_positions.append(position)
    if not abstract_positions:
        return _partition(parts, constraints)

    # Constraints compute with arrays, so a tracer stands in for each leaf that is only a shape.
    abstract = parts.choosing(abstract_positions)

    def partition_arrays(arrays: list[Buffer]) -> tuple[PyTree, Rest]:
        leaves = abstract.with_buffers(arrays).leaves
        return _partition(parts.with_leaves(leaves), constraints)

    shapes: tuple[PyTree, Rest] = jax.eval_shape(partition_arrays, abstract.buffers)
    return shapes


def _partition(
    parts: Parts, constraints: Constraints | Literal[False] | None
) -> tuple[PyTree, Rest]:
    coordinates = Coordinates.of_a_point(parts, constraints)
    free = FreeTree(coordinates.parts).of_arrays(coordinates.start())
    rest = Rest.of(coordinates.parts, coordinates.constrained, coordinates.ties)
    return free, rest


def combine(free: PyTree, rest: Rest) -> PyTree:
    """Undoes `partition`.

    Args:
        free: a tree in the form of the one that `partition` gave.
        rest: the other result of `partition`.

    Returns:
        The parameters, as a differentiable function of `free`. Inside a transform, a change to the
        state of an NNX model in them is an error, since it could not get back to `rest`.

    Examples:
        >>> free, rest = jds.partition(jds.freeze({"a": 2.0, "b": 3.0}, "b"))
        >>> def loss(params):
        ...     return params["a"] * params["b"]
        >>> jax.grad(lambda free: loss(jds.combine(free, rest)))(free)["b"] is None
        True
    """
    coordinates, arrays = _read(free, rest)
    return with_read_only_state(coordinates.params(arrays))


def log_jacobian(free: PyTree, rest: Rest) -> jax.Array:
    """What a sampler of `free` adds to a log-density that is written in natural units.

    It covers constraints and tangent spaces. For a tangent space it builds the Jacobian of each
    element densely, and the map must be one-to-one where the sampler goes.

    Args:
        free: a tree in the form of the one that `partition` gave.
        rest: the other result of `partition`.

    Returns:
        A scalar.

    Examples:
        >>> free, rest = jds.partition({"tau": 1.0}, constraints={"tau": jds.constraints.positive})
        >>> print(jds.log_jacobian({"tau": 2.0}, rest))  # the logarithm of the slope of exp
        2.0
    """
    coordinates, arrays = _read(free, rest)
    return coordinates.log_jacobian(arrays)


def _read(free: PyTree, rest: Rest) -> tuple[Coordinates, list[Buffer]]:
    """The coordinates that `rest` remembers, and the arrays of `free` in their order."""
    if not isinstance(rest, Rest):
        raise TypeError(
            f"got a {type(rest).__name__} as rest. Pass the two results of partition, in that "
            "order."
        )
    parts, constrained = rest.template.filled(rest.arrays)
    free_tree = FreeTree(parts)
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(free)]
    expected_paths = list(free_tree.key_paths())
    if paths != expected_paths:
        raise ValueError(
            f"free differs at {_first_difference(paths, expected_paths)} from the tree that "
            "partition gave with this rest. Use the two from one call."
        )
    return Coordinates(parts, constrained, rest.template.ties), free_tree.buffers(free)


def _first_difference(paths: list[KeyPath], expected_paths: list[KeyPath]) -> str:
    """A path that is in only one of two lists, as an error names it."""
    in_only_one = set(paths) ^ set(expected_paths)
    first = min(map(jax.tree_util.keystr, in_only_one), default="")
    return first or "its root"


def mask(
    params: PyTree,
    *selectors: Selector,
    wrt: Selector | None = None,
    constraints: Constraints | Literal[False] | None = None,
) -> BoolTree:
    """Bools for the `mask=` or the labels of an optimizer inside `wrap_optimizer`.

    For an unwrapped optimizer on the `free` tree of `partition`, give that tree as `params`.

    Args:
        params: the parameters.
        selectors: as for `wrt=`. With none, every buffer is chosen.
        wrt: the one that `wrap_optimizer` is given.
        constraints: the same. A buffer that `shared` or `derived` ties to another has no bool.

    Returns:
        A tree that holds `True` for each chosen buffer, and `False` for each other one that trains.

    Examples:
        >>> jds.mask({"A": SparseMatrix.fromdense(jnp.eye(2)), "bias": 1.0}, "!bias")
        {'A': {'data': True}, 'bias': False}
    """
    parts = parameters(params, "params", wrt)
    (selected_leaves,) = select([parts], selectors or [True], "mask")
    if constraints is not None:
        parts = Coordinates.at(parts, constraints).parts
    flags = [parts.plan.leaves[position] in selected_leaves for position in parts.chosen]
    return FreeTree(parts, attributes=True).holding(flags)
