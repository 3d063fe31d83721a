"""Handing the tangent buffers to code that calls `jax.grad` itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from .._core.leaves import is_array
from .._core.parts import Parts
from .._core.plan import Plan
from .._core.selection import parameters, select
from .bare import BareTree


def partition(params: Any, *, wrt: Any = None) -> tuple[Any, Any]:
    """Splits parameters into their tangent buffers and the rest, for other people's solvers.

    Args:
        params: the parameters.
        wrt: as for `grad`.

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
    return BareTree(parts).of_arrays(), Rest(parts.rest)


def combine(free: Any, rest: Any) -> Any:
    """Undoes `partition`.

    Args:
        free: a tree in the form of the one that `partition` gave.
        rest: the other result of `partition`.

    Returns:
        The parameters, as a differentiable function of `free`.

    Examples:
        >>> free, rest = jds.partition(jds.freeze({"a": 2.0, "b": 3.0}, "b"))
        >>> def loss(params):
        ...     return params["a"] * params["b"]
        >>> jax.grad(lambda free: loss(jds.combine(free, rest)))(free)["b"] is None
        True
    """
    if not isinstance(rest, Rest):
        raise TypeError(
            f"combine got a {type(rest).__name__} as rest. Pass the two results of partition, in "
            "that order."
        )
    bare = BareTree(rest.parts)
    given = [path for path, _ in jax.tree_util.tree_leaves_with_path(free)]
    if given != list(bare.key_paths()):
        misfits = sorted(map(jax.tree_util.keystr, bare.key_paths().keys() ^ given)) or ["its root"]
        raise ValueError(
            f"free differs at {misfits[0] or 'its root'} from the tree that partition gave with "
            "this rest. Use the two from one call."
        )
    return rest.parts.perturbed(bare.buffers(free))


def mask(params: Any, *selectors: Any, wrt: Any = None) -> Any:
    """Bools in the form of `partition`'s `free`, for optax's `mask=` and labels.

    Args:
        params: the parameters.
        selectors: as for `wrt=`. With none, every buffer is chosen.
        wrt: the one that `wrap_optimizer` is given.

    Returns:
        A tree that holds `True` for each chosen buffer, and `False` for each other one that trains.

    Examples:
        >>> jds.mask({"A": SparseMatrix.fromdense(jnp.eye(2)), "bias": 1.0}, "!bias")
        {'A': {'data': True}, 'bias': False}
    """
    parts = parameters(params, "params", wrt)
    (chosen,) = select([parts], selectors or [True], "mask")
    return BareTree(parts).holding([parts.plan.leaves[i] in chosen for i in parts.chosen])


@jax.tree_util.register_pytree_with_keys_class
class Rest:
    """All of the parameters but their tangent buffers."""

    def __init__(self, parts: Parts, arrays: tuple[int, ...] | None = None) -> None:
        self.parts = parts
        held = (i for i, x in enumerate(parts.leaves) if hasattr(x, "dtype") and is_array(x))
        self.arrays = tuple(held) if arrays is None else arrays

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Others]:
        arrays = self.parts.choosing(self.arrays)
        keys = map(jax.tree_util.DictKey, arrays.paths)
        others = _Others(self.parts.plan, self.parts.statics, arrays.rest.leaves, self.arrays)
        return list(zip(keys, arrays.buffers, strict=True)), others

    @classmethod
    def tree_unflatten(cls, others: _Others, arrays: Iterable[Any]) -> Rest:
        parts = Parts("params", others.plan, others.statics, others.leaves, others.arrays)
        return cls(parts.with_buffers(arrays).tangents(), others.arrays)

    def __repr__(self) -> str:
        return f"Rest({', '.join(self.parts.choosing(self.arrays).paths)})"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Others:
    """What is no array. It compares by value, so that each new `partition` is not traced anew."""

    plan: Plan
    statics: list[Any]
    leaves: list[Any]
    arrays: tuple[int, ...]

    def _key(self) -> tuple[Any, ...]:
        leaves = [_comparable(leaf) for leaf in self.leaves]
        return self.plan.outline, self.plan.tangent, self.arrays, self.statics, leaves

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Others) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.arrays)


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)  # NaN equals itself, and -0.0 is not 0.0
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf
