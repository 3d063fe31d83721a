"""Which leaves of an optimizer's state belong to which buffer."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax

from .._trees.free_tree import BareTree
from .._trees.plan import Plan

KeyPath = tuple[Any, ...]


def owners(paths: list[KeyPath], bare: BareTree) -> dict[KeyPath, int]:
    """The number of the buffer for each of these paths that lies in a copy of the bare tree."""
    return _owners(paths, bare.key_paths(), depth=0)


def _owners(paths: list[KeyPath], buffers: dict[KeyPath, int], depth: int) -> dict[KeyPath, int]:
    def owner(path: KeyPath) -> int | None:
        # `sm3` keeps a list for each buffer.
        in_list = 0 < depth < len(path) and isinstance(path[-1], jax.tree_util.SequenceKey)
        return buffers.get(path[depth:], buffers.get(path[depth:-1]) if in_list else None)

    found = {path: number for path in paths if (number := owner(path)) is not None}
    if len(found) == len(paths):
        return found
    found = {}
    deeper = (path for path in paths if len(path) > depth)
    for _, group in itertools.groupby(deeper, key=lambda path: path[depth]):
        found |= _owners(list(group), buffers, depth + 1)
    return found


def by_name(state: Any) -> dict[tuple[str, ...], Any]:
    """The leaves by the names of their steps, which a checkpoint keeps where it loses types."""
    return {names(path): leaf for path, leaf in jax.tree_util.tree_leaves_with_path(state)}


def names(path: KeyPath) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def without_former_parameters(
    state: Any, plan: Plan, init: Callable[[Any], Any], params: Any
) -> Any:
    """Stored state may have entries for what other libraries hold fixed, or share."""
    if not plan.repeats and not plan.stock_layers:
        return state
    form = jax.eval_shape(init, params)  # JAX caches this
    if len(jax.tree.leaves(form)) >= len(jax.tree.leaves(state)):
        return state
    held = by_name(state)
    if not by_name(form).keys() <= held.keys():
        return state
    return jax.tree_util.tree_map_with_path(lambda path, _: held[names(path)], form)
