"""Refitting an optimizer's state to parameters that were unfrozen, frozen, pruned or regrown.

1. `init` makes a fresh state for the new parameters.
2. `Past` tells what has changed for each buffer.
3. If anything has, the optimizer must be one of those that are known to bear it.
4. Each leaf of the fresh state takes what still holds from the old leaf of the same name.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, kind_of, shape_of
from .._declare.types import AnyLeaf, Buffer, KeyPath, PyTree
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .._tree.parts import Parts, take_apart
from .._tree.training import parameters
from . import hyperparameters, nnx_optimizer
from .changes import Change, Fate, Past, Unrecorded
from .known_optimizers import refuse_unless_known
from .lazy import optax
from .moves import Move
from .nnx_view import refuse_hidden_buffers
from .optax_facts import (
    OptState,
    StatePath,
    by_name,
    fixed_hyperparameters,
    halves,
    names,
    names_of_history,
    names_of_options,
    owners,
    without_stored_value,
)
from .patterns import AFRESH, compare_patterns
from .state import ConstrainedState
from .wrapper import Wrapper

_NAME_THE_OPTIMIZER = (
    "Give the optimizer that trained old as made_by=, which is optimizer itself if that has not "
    "changed."
)

_KEEP_THE_FORM = (
    "Keep its label and its place: use the same partition and chain from the first stage on, and "
    "change only their options."
)


def transfer_state(
    optimizer: optax.GradientTransformation,
    state: OptState,
    old: PyTree,
    new: PyTree,
    *,
    made_by: optax.GradientTransformation | None = None,
) -> OptState:
    """The state of a wrapped optimizer, refitted from one set of parameters to another.

    Counters are kept, and so is the state of each entry that trained before and trains now. It
    follows that entry when `only` changes, or the pattern of a class that has `coordinates=`. What
    is newly trained, regrown or in another set starts as `init` would start it, and so then does
    the history of L-BFGS. It runs under `jit`.

    Where an injected hyperparameter differs between `state` and `optimizer`, it needs `made_by`.
    It then keeps a value that was set by hand in the state, or takes one that `optimizer` changes.

    If anything has changed, it takes only those optimizers of optax that are known to bear that.

    Args:
        optimizer: the result of `wrap_optimizer` that will train `new`.
        state: the state for `old`, a checkpoint of it that was restored with no target, or an
            `nnx.Optimizer`.
        old: the parameters that were trained so far.
        new: the parameters from now on.
        made_by: the result of `wrap_optimizer` that trained `old`. An error asks for it where the
            state has no record of its constraints, as such a checkpoint has none.

    Returns:
        A state for `new`; or for an `nnx.Optimizer`, a new one.

    Examples:
        >>> import optax
        >>> optimizer = jds.wrap_optimizer(optax.trace(0.9))
        >>> old = SparseMatrix([1.0, 2.0], [[0, 0], [0, 1]], (2, 2))
        >>> _, state = optimizer.update(old, optimizer.init(old))
        >>> new = SparseMatrix([2.0, 0.0], [[0, 1], [1, 1]], (2, 2))
        >>> print(jds.transfer_state(optimizer, state, old, new).trace["data"])
        [2. 0.]
    """
    if not nnx_optimizer.is_optimizer(state):
        return _transferred(optimizer, made_by, made_by, state, old, new)
    _refuse_a_narrow_filter(_wrapper_of(optimizer, "optimizer"), state, old, new)
    transfer = functools.partial(_transferred, optimizer, made_by, made_by or state.tx)
    return nnx_optimizer.refitted(state, optimizer, old, new, transfer)


def _transferred(
    optimizer: optax.GradientTransformation,
    made_by: optax.GradientTransformation | None,
    with_old_options: optax.GradientTransformation | None,
    state: OptState,
    old: PyTree,
    new: PyTree,
) -> OptState:
    """`transfer_state` for a plain state. `with_old_options` has its first hyperparameters."""
    wrapper = _wrapper_of(optimizer, "optimizer")
    coordinates = wrapper.coordinates(new, "new")[0]
    if made_by is None:
        old_coordinates = None
        old_parts = take_apart(halves(old)[0], "old")
    else:
        old_coordinates = _wrapper_of(made_by, "made_by").coordinates(old, "old")[0]
        old_parts = old_coordinates.parts
    past = Past(state, old_parts, old_coordinates)
    _refuse_moved_buffers(past.buffers, coordinates.parts)
    patterns = compare_patterns(old_parts, coordinates.parts)

    fresh = optimizer.init(new)
    refit = _Refit(state, fresh, coordinates, past, patterns.slots)
    if not refit.is_all_as_before:
        free_tree = FreeTree(coordinates.parts, attributes=True).holding(coordinates.free_shapes)
        refuse_unless_known(wrapper.inner, free_tree, refit.first_change())

    @functools.cache
    def as_made() -> dict[StatePath, AnyLeaf]:
        if with_old_options is None:
            return {}
        return _named_like(by_name(with_old_options.init(old)), isinstance(fresh, ConstrainedState))

    options, conditions = hyperparameters.reconciled(
        refit.old_leaves, fixed_hyperparameters(fresh), as_made
    )
    new_state = without_stored_value(refit.new_state(options))
    return _nan_unless([*patterns.conditions, *conditions], new_state)


def _refuse_a_narrow_filter(wrapper: Wrapper, optimizer: Any, old: PyTree, new: PyTree) -> None:
    """The filter of an `nnx.Optimizer` may go on hiding what it hid, but nothing newly chosen."""
    before = getattr(optimizer.tx.init, "__self__", None)
    is_as_before = wrapper.wrt is None or wrapper.wrt is getattr(before, "wrt", None)
    try:
        wanted = parameters(new, "new", wrapper.wrt)
    except (TypeError, ValueError):  # The selectors were written for the `State`.
        return
    excused = set(take_apart(old, "old").paths) if is_as_before else set()
    refuse_hidden_buffers(wanted, nnx_optimizer.state_for(optimizer, new), excused)


def _wrapper_of(optimizer: optax.GradientTransformation, argument: str) -> Wrapper:
    """The object whose bound methods `wrap_optimizer` gave out."""
    init = getattr(optimizer, "init", None)
    wrapper = getattr(init, "__self__", None)
    if not isinstance(wrapper, Wrapper):
        raise TypeError(
            f"as {argument}, transfer_state takes the result of jax_diffspec.wrap_optimizer. Put "
            "that outermost."
        )
    return wrapper


class _Refit:
    """Decides, for each leaf of a fresh state, what it takes over from the old state.

    A buffer's `number` counts among the new buffers that train. The owner of a leaf is the buffer
    that it is about, as a moment is. A leaf such as the step count has no owner.
    """

    def __init__(
        self,
        old_state: OptState,
        fresh_state: OptState,
        coordinates: Coordinates,
        past: Past,
        slots: dict[str, jax.Array],
    ) -> None:
        self.paths = coordinates.parts.paths
        self.past = past
        self.fresh_leaves, self.treedef = jax.tree_util.tree_flatten_with_path(fresh_state)
        self.options = names_of_options(fresh_state)
        self.history = names_of_history(fresh_state)

        key_paths = [key_path for key_path, _ in self.fresh_leaves]
        buffers = FreeTree(coordinates.parts).key_paths()
        self.owners = owners(key_paths, buffers)
        as_given = by_name(old_state)
        self.old_leaves = _named_like(as_given, isinstance(fresh_state, ConstrainedState))

        # For each buffer, the names of its leaves that the old state has too.
        known_names: list[list[StatePath]] = [[] for _ in self.paths]
        self.without_state: set[str] = set()
        for key_path, number in self.owners.items():
            if names(key_path) in self.old_leaves:
                known_names[number].append(names(key_path))
            elif self.paths[number] in past.buffers and names(key_path)[0] != "free_coordinates":
                self.without_state.add(self.paths[number])

        ties = past.changed_ties(coordinates, known_names, set(self.old_leaves))
        self.changes: dict[int, Change] = {}
        for key_path, number in buffers.items():
            path = self.paths[number]
            was_in_a_set = _has_stored_coordinates(as_given, key_path)
            change = past.change(coordinates, number, was_in_a_set, slots.get(path))
            self.changes[number] = change if change is Fate.FRESH else ties.get(path, change)

        new_names = set(map(names, key_paths))
        has_its_leaves = self.old_leaves.keys() == new_names
        self.is_related = not new_names.isdisjoint(self.old_leaves)
        self.dropped = self.old_leaves.keys() - new_names
        self.is_all_as_before = has_its_leaves and self.first_change() is None
        self._refuse_unrecorded(known_names)
        self._refuse_regrouped(buffers)

    def first_change(self) -> str | None:
        """The path of a buffer whose state does not stay as it is."""
        for number, change in self.changes.items():
            if change is not Fate.KEPT or self.paths[number] in self.without_state:
                return self.paths[number]
        return None

    def _refuse_unrecorded(self, known_names: list[list[StatePath]]) -> None:
        """Asks for what the state does not record, wherever there are numbers that depend on it."""
        for number, change in self.changes.items():
            if isinstance(change, Unrecorded) and known_names[number]:
                raise _unrecorded(self.paths[number], change.fact)
        if self.without_state and self.past.is_from_a_checkpoint and not self.past.record.is_known:
            # If it followed another buffer, the state of that one is for both of their gradients.
            raise _unrecorded(min(self.without_state), "whether it was shared, or left out by wrt=")

    def _refuse_regrouped(self, buffers: dict[KeyPath, int]) -> None:
        """Refuses a buffer that has its state elsewhere, where it may have another meaning."""
        for key_path, number in buffers.items():
            path, ending = self.paths[number], names(key_path)
            if path not in self.without_state or self.changes[number] is Fate.FRESH:
                continue
            if any(name[len(name) - len(ending) :] == ending for name in self.dropped):
                raise ValueError(
                    f"the state of {path!r} is in another part of the optimizer than before, as "
                    f"under another label, and cannot follow it. {_KEEP_THE_FORM} To start its "
                    "state afresh, freeze it in old."
                )

    def new_state(self, options: dict[StatePath, AnyLeaf]) -> OptState:
        """The refitted state, with these options in the place of the fresh ones."""
        leaves = [
            self._new_leaf(key_path, options.get(names(key_path), fresh))
            for key_path, fresh in self.fresh_leaves
        ]
        return jax.tree.unflatten(self.treedef, leaves)

    def _new_leaf(self, key_path: KeyPath, fresh: AnyLeaf) -> AnyLeaf:
        name = names(key_path)
        # A history describes the loss as a function of all the coordinates together.
        if name in self.options or (name in self.history and not self.is_all_as_before):
            return fresh

        old = self.old_leaves.get(name)
        if key_path not in self.owners:
            if old is not None:
                return self._kept(key_path, old, fresh)
            # A whole transformation may be new, as a group or a schedule is.
            is_added = all(other[: len(name) - 1] != name[:-1] for other in self.old_leaves)
            if any(other[-1:] == name[-1:] for other in self.dropped):
                raise ValueError(
                    f"the state at {'.'.join(name)!r} is new, and another {name[-1]!r} is gone, so "
                    f"it may have moved. {_KEEP_THE_FORM}"
                )
            if is_added and self.is_related:
                return fresh
            raise self._refusal(key_path, "the given state has nothing there")

        change = self.changes[self.owners[key_path]]
        if old is None or change is Fate.FRESH:
            return fresh
        if isinstance(change, Move):
            return self._moved(key_path, old, fresh, change)
        return self._kept(key_path, old, fresh)

    def _kept(self, key_path: KeyPath, old: AnyLeaf, fresh: AnyLeaf) -> AnyLeaf:
        if shape_of(old) != shape_of(fresh):
            cause = f"it has shape {shape_of(old)}, and needs {shape_of(fresh)}"
            raise self._refusal(key_path, cause)
        return old

    def _moved(self, key_path: KeyPath, old: Buffer, fresh: Buffer, move: Move) -> Buffer:
        moved = move.leaf(old, fresh)
        if moved is not None:
            return moved
        # With no record, a single number could also be the state of a single entry.
        may_be_an_entry = move.new_only.picks_entries and not self.past.record.is_known
        if jnp.size(old) == jnp.size(fresh) == 1 and not may_be_an_entry:
            return self._kept(key_path, old, fresh)  # it is about the buffer as a whole
        raise self._refusal(key_path, "it has no number for each entry, so it cannot follow them")

    def _refusal(self, key_path: KeyPath, cause: str) -> ValueError:
        name = ".".join(names(key_path))
        message = f"the state at {name!r} cannot be transferred: {cause}. {AFRESH}"
        if key_path in self.owners and not self.past.record.is_known:
            message += f" If only chose entries there, they are not recorded. {_NAME_THE_OPTIMIZER}"
        return ValueError(message)


def _unrecorded(path: str, fact: str) -> ValueError:
    return ValueError(
        f"the state of {path!r} cannot be transferred, since it does not record {fact}. "
        f"{_NAME_THE_OPTIMIZER} {AFRESH}"
    )


def _refuse_moved_buffers(old_buffers: dict[str, Buffer], new: Parts) -> None:
    """State goes by path, so after a layer has been inserted it would land on other buffers."""
    new_buffers = dict(zip(new.paths, new.buffers, strict=True))
    former_paths = {}  # by the identity of each array that is no longer at its path
    for path, buffer in old_buffers.items():
        if hasattr(buffer, "shape") and new_buffers.get(path) is not buffer:
            former_paths[id(buffer)] = path

    for path, buffer in new_buffers.items():
        if id(buffer) not in former_paths or old_buffers.get(path) is buffer:
            continue
        replaces_another = path in old_buffers
        is_replaced = former_paths[id(buffer)] in new_buffers
        if replaces_another or is_replaced:
            raise ValueError(
                f"the buffer at {former_paths[id(buffer)]!r} has moved to {path!r}, but its state "
                "cannot follow it. Call optimizer.init for the new parameters."
            )


def _has_stored_coordinates(leaves: dict[StatePath, AnyLeaf], key_path: KeyPath) -> bool:
    """Whether a state has free coordinates for a buffer; under `lookahead`, the fast ones."""
    prefixes = [("free_coordinates",), ("free_coordinates", "fast")]
    return any((*prefix, *names(key_path)) in leaves for prefix in prefixes)


def _named_like(leaves: dict[StatePath, AnyLeaf], is_constrained: bool) -> dict[StatePath, AnyLeaf]:
    """The old state's leaves, under the names that they would have in the new state.

    While any buffer is kept in a set, a state has one more level: that of `ConstrainedState`.
    """
    inner, free_coordinates = ConstrainedState._fields
    was_constrained = any(name[:1] == (free_coordinates,) for name in leaves)
    if was_constrained == is_constrained:
        return leaves
    if is_constrained:
        return {(inner, *name): leaf for name, leaf in leaves.items()}
    return {name[1:]: leaf for name, leaf in leaves.items() if name[0] == inner}


def _nan_unless(conditions: list[jax.Array], state: OptState) -> OptState:
    """A traced condition cannot raise an error, so where one fails the floats become NaN."""
    if not conditions:
        return state
    is_valid = functools.reduce(jnp.logical_and, conditions)

    def checked(leaf: AnyLeaf) -> AnyLeaf:
        return jnp.where(is_valid, leaf, jnp.nan) if kind_of(leaf) is Kind.FLOAT else leaf

    return jax.tree.map(checked, state)
