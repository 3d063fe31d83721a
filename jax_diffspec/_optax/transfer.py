"""Refitting an optimizer's state to parameters that were unfrozen, frozen or regrown."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp

from .._constraints.base import free_of, value_of
from .._constraints.only import Only
from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_tracer, kind_of, same_values, shape_of
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .._tree.entry_matching import sources
from .._tree.parts import Parts, take_apart
from .first_step import checked_by_a_trial, refuse_a_learned_step_size
from .optax_facts import (
    by_name,
    halves,
    names,
    names_of_history,
    names_of_options,
    owners,
    without_stored_value,
)
from .stamps import UNKNOWN, unstamped
from .state import ConstrainedState, entries_of, groups_of
from .wrapper import Wrapper


def transfer_state(optimizer: Any, state: Any, old: Any, new: Any) -> Any:
    """The state of a wrapped optimizer, refitted from one set of parameters to another.

    Counters are kept, and so is the state of each buffer that both train. Where a class has
    `coordinates=`, that state follows each entry to its new slot. What is newly trained, regrown
    or under another constraint starts as `init` would start it, and so then does the history of
    L-BFGS. Injected hyperparameters are those of `optimizer`. It runs under `jit`.

    An optimizer whose first step for a new buffer would be far larger than a fresh one's is
    refused, or under `jit` gives NaN: `acprop`, and those that learn one step size for all buffers.

    Args:
        optimizer: the result of `wrap_optimizer` that will train `new`.
        state: the state for `old`, or a checkpoint of it that was restored with no target.
        old: the parameters that were trained so far.
        new: the parameters from now on.

    Returns:
        A state for `new`.

    Examples:
        >>> import optax
        >>> optimizer = jds.wrap_optimizer(optax.trace(0.9))
        >>> old = SparseMatrix([1.0, 2.0], [[0, 0], [0, 1]], (2, 2))
        >>> _, state = optimizer.update(old, optimizer.init(old))
        >>> new = SparseMatrix([2.0, 0.0], [[0, 1], [1, 1]], (2, 2))
        >>> print(jds.transfer_state(optimizer, state, old, new).trace["data"])
        [2. 0.]
    """
    wrapper = getattr(getattr(optimizer, "init", None), "__self__", None)
    if not isinstance(wrapper, Wrapper):
        raise TypeError(
            "transfer_state takes the result of jax_diffspec.wrap_optimizer. Put that outermost."
        )
    coordinates = wrapper.coordinates(new, "new")[0]
    free_tree, before = FreeTree(coordinates.parts), take_apart(halves(old)[0], "old")
    trained = dict(zip(before.paths, before.buffers, strict=True))
    _refuse_moved_buffers(trained, free_tree.parts)
    moves = _moves(before, free_tree.parts)

    initial = optimizer.init(new)
    fresh, treedef = jax.tree_util.tree_flatten_with_path(initial)
    alike = _same_coordinates(coordinates, free_tree, trained, state)
    held = _named_like(by_name(state), isinstance(initial, ConstrainedState))
    owner = owners([path for path, _ in fresh], free_tree.key_paths())
    paths, buffers = free_tree.parts.paths, free_tree.parts.buffers
    placed = {n for path, n in owner.items() if names(path)[:1] != ("free_coordinates",)}
    # With no leaf of their own, these may be hidden in a vector, as `optax.flatten` makes.
    changed = [n for n, path in enumerate(paths) if path in moves or alike[n] is False]
    hidden = [n for n in changed if n not in placed]

    options, history = names_of_options(initial), names_of_history(initial)
    has_same_leaves = held.keys() == {names(path) for path, _ in fresh}
    all_alike = not changed and has_same_leaves and functools.reduce(operator.and_, alike, True)

    def refitted(path: Any, start: Any) -> Any:
        value, number = held.get(names(path)), owner.get(path)
        stays = all_alike if names(path) in history else number is None or alike[number]
        if stays is False or names(path) in options:
            return start
        if number is not None and (value is None or paths[number] not in trained):
            return start
        if value is None:
            raise _refusal(path, "the given state has nothing there")
        if number is not None and paths[number] in moves:
            shapes = shape_of(trained[paths[number]]), shape_of(buffers[number])
            value = _moved(path, value, start, moves[paths[number]], *shapes)
        elif shape_of(value) != shape_of(start):
            raise _refusal(path, f"it has shape {shape_of(value)}, and needs {shape_of(start)}")
        if number is None and any(_could_hold(start, coordinates.likes[n]) for n in hidden):
            raise _refusal(path, f"it does not show where the entries of {paths[hidden[0]]!r} are")
        return value if stays is True else jnp.where(stays, value, start)

    leaves = [refitted(path, start) for path, start in fresh]
    result = without_stored_value(jax.tree.unflatten(treedef, leaves))

    # A buffer is new to the state if it did not train, or if the state has nothing for it.
    new_paths = {path for path in paths if path not in trained}
    new_paths |= {paths[n] for path, n in owner.items() if names(path) not in held}
    if new_paths:
        refuse_a_learned_step_size(result, min(new_paths))
    restarted = new_paths | {paths[n] for n in changed}
    if not restarted:
        return result
    return checked_by_a_trial(optimizer, result, new, coordinates, restarted)


def _refuse_moved_buffers(old: dict[str, Any], new: Parts) -> None:
    """State goes by path, so after a layer has been inserted it would land on other buffers."""
    now = dict(zip(new.paths, new.buffers, strict=True))
    left = {
        id(x): path for path, x in old.items() if hasattr(x, "shape") and now.get(path) is not x
    }
    for path, buffer in now.items():
        if id(buffer) in left and path in old and old[path] is not buffer:
            raise ValueError(
                f"the buffer at {left[id(buffer)]!r} has moved to {path!r}, but its state cannot "
                "follow it. Call optimizer.init for the new parameters."
            )


def _same_coordinates(
    coordinates: Coordinates, tree: FreeTree, old: dict[str, Any], state: Any
) -> list[Any]:
    """For each buffer, whether the state measured it as it is measured now; traced if need be."""
    held, paths = by_name(state), coordinates.parts.paths
    other_paths = _with_other_entries_or_ties(coordinates, state)
    alike: list[Any] = [True] * len(paths)
    for key_path, n in tree.key_paths().items():
        prefixes = ("free_coordinates",), ("free_coordinates", "fast")
        kept = next((held[x] for y in prefixes if (x := (*y, *names(key_path))) in held), None)
        if paths[n] in other_paths or (kept is None) != (n not in coordinates.sets):
            alike[n] = False
        elif kept is not None:
            alike[n] = paths[n] in old and _leads_to(
                coordinates.constrained[n], kept, old[paths[n]]
            )
    return alike


def _with_other_entries_or_ties(coordinates: Coordinates, state: Any) -> set[str]:
    """The paths of the buffers whose `only` or `shared` is not what the state was made for."""
    stamp = unstamped(state)[1] or UNKNOWN
    changed = set()
    if stamp.entries:
        changed |= {path for path, _ in set(stamp.entries) ^ set(entries_of(coordinates))}
    if stamp.groups:
        changed |= {group[0] for group in set(stamp.groups) ^ set(groups_of(coordinates))}

    # A state with no stamp, as from a checkpoint, still shows a tie that is new: it has arrays for
    # a buffer that now follows another.
    held = {".".join(name) for name in by_name(state)}
    for first, second, *_ in groups_of(coordinates):
        places = (name.removesuffix(first) for name in held if name.endswith(first))
        if any(place + second in held for place in places):
            changed.add(first)
    return changed


def _leads_to(only: Only, kept: Any, buffer: Any) -> Any:
    """Whether these coordinates give the buffer under this constraint, and so were made by it."""
    if only.misfit(shape_of(buffer)):
        return False
    value = only.of(jnp.asarray(buffer))
    if only.constraint._misfit(value.shape, value.dtype):
        return False
    if jax.eval_shape(functools.partial(free_of, only.constraint), value).shape != shape_of(kept):
        return False
    error = jnp.abs(value_of(only.constraint, jnp.asarray(kept), value.dtype) - value)
    allowed = 1e-4 + 4 * float(jnp.finfo(value.dtype).eps)
    same = jnp.max(error, initial=0) <= allowed * jnp.max(jnp.abs(value), initial=0)
    return same if is_tracer(same) else bool(same)


def _named_like(held: dict[Any, Any], is_constrained: bool) -> dict[Any, Any]:
    """The state has one more level while any buffer is kept in a set."""
    inner, coordinates = ConstrainedState._fields
    if any(name[:1] == (coordinates,) for name in held) == is_constrained:
        return held
    if is_constrained:
        return {(inner, *name): leaf for name, leaf in held.items()}
    return {name[1:]: leaf for name, leaf in held.items() if name[0] == inner}


def _could_hold(leaf: Any, buffer: Any) -> bool:
    return (
        kind_of(leaf) is Kind.FLOAT
        and jnp.ndim(leaf) > 0
        and leaf.size >= math.prod(shape_of(buffer))
    )


def _moves(old: Parts, new: Parts) -> dict[str, jax.Array]:
    """For each buffer whose pattern may have changed, the old slot of each entry, or -1."""
    earlier = {node.path: node for node in old.plan.branches if node.role is Role.TANGENT}
    moves: dict[str, jax.Array] = {}
    for node in new.plan.branches:
        twin, buffers = earlier.get(node.path), new.choosing(new.trained(node))
        if twin is None or node.spec is None or twin.spec is None:
            continue
        if not buffers.chosen or not old.trained(twin):
            continue
        was, now = old.choosing(twin.structure).buffers, new.choosing(node.structure).buffers
        same = [same_values(a, b) for a, b in zip(was, now, strict=False)]
        if all(same):
            continue
        place = new.place(node)
        if node.spec.coordinates and twin.spec.coordinates:
            ends = twin.spec.coordinates(old.whole(twin)), node.spec.coordinates(new.whole(node))
            if ends[0].shape[:-2] != ends[1].shape[:-2]:
                raise ValueError(f"{place} has other batch axes than before. {_CURE}")
            found = jnp.vectorize(sources, signature="(n,k),(m,k)->(m)")(*ends)
            moves |= dict.fromkeys(buffers.paths, found)
        elif False in same:
            raise ValueError(
                f"{place} has other structure than before, and its entries cannot be matched, "
                f"since {node.cls.__name__} is registered with no coordinates=. {_CURE}"
            )
    return moves


def _moved(
    path: Any, held: Any, start: Any, slots: jax.Array, old: tuple[int, ...], new: tuple[int, ...]
) -> Any:
    """`old` and `new` are the shapes of the buffer. The state may have further axes in front."""
    lead = jnp.ndim(start) - len(new)
    if lead < 0 or (shape_of(held)[lead:], shape_of(start)[lead:]) != (old, new):
        if jnp.size(held) == jnp.size(start) == 1:  # it is about the buffer as a whole
            return held
        raise _refusal(path, "it has no number for each entry, so it cannot follow them")
    if not jnp.size(held):
        return start
    axis = lead + slots.ndim - 1
    slots = slots.reshape((1,) * lead + slots.shape + (1,) * (len(new) - slots.ndim))
    return jnp.where(slots >= 0, jnp.take_along_axis(held, slots, axis, mode="clip"), start)


_CURE = "To start a buffer's state afresh, freeze that buffer in old; or call optimizer.init."


def _refusal(path: Any, cause: str) -> ValueError:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return ValueError(f"the state at {name!r} cannot be transferred: {cause}. {_CURE}")
