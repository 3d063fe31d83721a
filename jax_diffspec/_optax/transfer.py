"""Refitting an optimizer's state to parameters that were unfrozen, frozen or regrown.

`init` makes a fresh state for the new parameters. Each of its leaves is then replaced by the leaf
of the same name in the old state, wherever that one still means the same thing.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import TYPE_CHECKING, TypeAlias

import jax
import jax.numpy as jnp

from .._constraints.base import free_of, value_of
from .._constraints.only import Only
from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, is_tracer, kind_of, same_values, shape_of
from .._declare.types import AnyLeaf, Buffer, KeyPath, PyTree, Shape
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .._tree.entry_matching import sources
from .._tree.parts import Parts, take_apart
from .first_step import checked_by_a_trial, refuse_a_learned_step_size
from .optax_facts import (
    OptState,
    StatePath,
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

if TYPE_CHECKING:
    import optax

# An answer that depends on values is a traced boolean under `jit`. So code tests it with `is True`
# and `is False`, and leaves the third case to `jnp.where`.
_MaybeTraced: TypeAlias = bool | jax.Array

_CURE = "To start a buffer's state afresh, freeze that buffer in old; or call optimizer.init."


def transfer_state(
    optimizer: optax.GradientTransformation, state: OptState, old: PyTree, new: PyTree
) -> OptState:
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
    coordinates = _wrapper_of(optimizer).coordinates(new, "new")[0]
    free_tree = FreeTree(coordinates.parts)
    old_parts = take_apart(halves(old)[0], "old")
    old_buffers = dict(zip(old_parts.paths, old_parts.buffers, strict=True))
    _refuse_moved_buffers(old_buffers, coordinates.parts)
    old_slots = _old_slots(old_parts, coordinates.parts)

    refit = _Refit(state, optimizer.init(new), coordinates, free_tree, old_buffers, old_slots)
    new_state = without_stored_value(refit.new_state())

    newcomers = refit.newcomers()
    if newcomers:
        refuse_a_learned_step_size(new_state, min(newcomers))
    restarted = newcomers | refit.changed_paths()
    if not restarted:
        return new_state
    return checked_by_a_trial(optimizer, new_state, new, coordinates, restarted)


def _wrapper_of(optimizer: optax.GradientTransformation) -> Wrapper:
    """The object whose bound methods `wrap_optimizer` gave out."""
    init = getattr(optimizer, "init", None)
    wrapper = getattr(init, "__self__", None)
    if not isinstance(wrapper, Wrapper):
        raise TypeError(
            "transfer_state takes the result of jax_diffspec.wrap_optimizer. Put that outermost."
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
        free_tree: FreeTree,
        old_buffers: dict[str, Buffer],
        old_slots: dict[str, jax.Array],
    ) -> None:
        self.coordinates = coordinates
        self.paths = coordinates.parts.paths
        self.old_buffers = old_buffers
        self.old_slots = old_slots
        self.fresh_leaves, self.treedef = jax.tree_util.tree_flatten_with_path(fresh_state)
        self.same_coordinates = _same_coordinates(coordinates, free_tree, old_buffers, old_state)

        is_constrained = isinstance(fresh_state, ConstrainedState)
        self.old_leaves = _named_like(by_name(old_state), is_constrained)
        key_paths = [key_path for key_path, _ in self.fresh_leaves]
        self.owners = owners(key_paths, free_tree.key_paths())

        # The numbers of the buffers that have another pattern or other coordinates than before.
        self.changed: list[int] = []
        for number, path in enumerate(self.paths):
            if path in old_slots or self.same_coordinates[number] is False:
                self.changed.append(number)
        self.hidden = self._changed_without_a_leaf()

        self.options = names_of_options(fresh_state)
        self.history = names_of_history(fresh_state)
        self.history_stays = self._is_all_as_before()

    def _changed_without_a_leaf(self) -> list[int]:
        """The changed buffers whose state may be hidden in one vector, as `optax.flatten` makes."""
        with_a_leaf = set()
        for key_path, number in self.owners.items():
            if names(key_path)[:1] != ("free_coordinates",):
                with_a_leaf.add(number)
        return [number for number in self.changed if number not in with_a_leaf]

    def _is_all_as_before(self) -> _MaybeTraced:
        """Whether the same buffers train, in the same coordinates. A history needs them all."""
        fresh_names = {names(key_path) for key_path, _ in self.fresh_leaves}
        if self.changed or self.old_leaves.keys() != fresh_names:
            return False
        return functools.reduce(operator.and_, self.same_coordinates, True)

    def new_state(self) -> OptState:
        leaves = [self._new_leaf(key_path, fresh) for key_path, fresh in self.fresh_leaves]
        return jax.tree.unflatten(self.treedef, leaves)

    def _new_leaf(self, key_path: KeyPath, fresh: AnyLeaf) -> AnyLeaf:
        name = names(key_path)
        owner = self.owners.get(key_path)
        stays = self._stays(name, owner)
        if stays is False or name in self.options:
            return fresh

        leaf = self.old_leaves.get(name)
        if owner is None:
            if leaf is None:
                raise _refusal(key_path, "the given state has nothing there")
            _refuse_another_shape(key_path, leaf, fresh)
            self._refuse_hidden_entries(key_path, fresh)
        else:
            path = self.paths[owner]
            if leaf is None or path not in self.old_buffers:
                return fresh
            if path in self.old_slots:
                old_shape = shape_of(self.old_buffers[path])
                new_shape = shape_of(self.coordinates.buffer(owner))
                leaf = _moved(key_path, leaf, fresh, self.old_slots[path], old_shape, new_shape)
            else:
                _refuse_another_shape(key_path, leaf, fresh)

        if stays is True:
            return leaf
        return jnp.where(stays, leaf, fresh)

    def _stays(self, name: StatePath, owner: int | None) -> _MaybeTraced:
        """Whether the old leaf of this name was measured in the coordinates that now hold."""
        if name in self.history:
            return self.history_stays
        if owner is None:
            return True
        return self.same_coordinates[owner]

    def _refuse_hidden_entries(self, key_path: KeyPath, leaf: AnyLeaf) -> None:
        """Refuses a leaf with no owner that is large enough to hold a changed buffer's state."""
        if any(_could_hold(leaf, self.coordinates.free_shapes[number]) for number in self.hidden):
            path = self.paths[self.hidden[0]]
            raise _refusal(key_path, f"it does not show where the entries of {path!r} are")

    def newcomers(self) -> set[str]:
        """The paths of the buffers that did not train, or for which the old state has nothing."""
        newcomers = {path for path in self.paths if path not in self.old_buffers}
        for key_path, owner in self.owners.items():
            if names(key_path) not in self.old_leaves:
                newcomers.add(self.paths[owner])
        return newcomers

    def changed_paths(self) -> set[str]:
        return {self.paths[number] for number in self.changed}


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


def _same_coordinates(
    coordinates: Coordinates, tree: FreeTree, old_buffers: dict[str, Buffer], state: OptState
) -> list[_MaybeTraced]:
    """For each buffer, whether the state was made in the free coordinates that it now has."""
    old_leaves = by_name(state)
    paths = coordinates.parts.paths
    with_other_entries_or_ties = _with_other_entries_or_ties(coordinates, state)

    def is_same(key_path: KeyPath, number: int) -> _MaybeTraced:
        path = paths[number]
        stored = _stored_coordinates(old_leaves, key_path)
        was_in_a_set = stored is not None
        is_in_a_set = number in coordinates.sets
        if path in with_other_entries_or_ties or was_in_a_set != is_in_a_set:
            return False
        if not is_in_a_set:
            return True
        if path not in old_buffers:
            return False
        return _leads_to(coordinates.constrained[number], stored, old_buffers[path])

    answers: list[_MaybeTraced] = [True] * len(paths)
    for key_path, number in tree.key_paths().items():
        answers[number] = is_same(key_path, number)
    return answers


def _stored_coordinates(leaves: dict[StatePath, AnyLeaf], key_path: KeyPath) -> Buffer | None:
    """The free coordinates that a state has for a buffer; under `lookahead`, the fast ones."""
    for prefix in [("free_coordinates",), ("free_coordinates", "fast")]:
        name = (*prefix, *names(key_path))
        if name in leaves:
            return leaves[name]
    return None


def _with_other_entries_or_ties(coordinates: Coordinates, state: OptState) -> set[str]:
    """The paths of the buffers whose `only` or `shared` is not what the state was made for."""
    _, stamp = unstamped(state)
    stamp = stamp or UNKNOWN
    changed = set()
    if stamp.entries:
        other_entries = set(stamp.entries) ^ set(entries_of(coordinates))
        changed |= {path for path, _ in other_entries}
    if stamp.groups:
        other_groups = set(stamp.groups) ^ set(groups_of(coordinates))
        changed |= {group[0] for group in other_groups}

    # A state with no stamp, as from a checkpoint, still shows a tie that is new: beside the arrays
    # for the first buffer of a group, it has some for the second, which now only follows.
    leaf_paths = {".".join(name) for name in by_name(state)}
    for first, second, *_ in groups_of(coordinates):
        for leaf_path in leaf_paths:
            if leaf_path.endswith(first) and leaf_path.removesuffix(first) + second in leaf_paths:
                changed.add(first)
    return changed


def _leads_to(only: Only, stored: Buffer, buffer: Buffer) -> _MaybeTraced:
    """Whether stored coordinates give the buffer under this constraint, and so were made by it."""
    if only.misfit(shape_of(buffer)):
        return False
    value = only.of(jnp.asarray(buffer))
    if only.constraint._misfit(value.shape, value.dtype):
        return False
    free_like = jax.eval_shape(functools.partial(free_of, only.constraint), value)
    if free_like.shape != shape_of(stored):
        return False

    error = jnp.abs(value_of(only.constraint, jnp.asarray(stored), value.dtype) - value)
    tolerance = 1e-4 + 4 * float(jnp.finfo(value.dtype).eps)
    is_close = jnp.max(error, initial=0) <= tolerance * jnp.max(jnp.abs(value), initial=0)
    return is_close if is_tracer(is_close) else bool(is_close)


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


def _could_hold(leaf: AnyLeaf, buffer: Buffer) -> bool:
    """Whether a leaf of the state has room for a number for each entry of the buffer."""
    if kind_of(leaf) is not Kind.FLOAT or jnp.ndim(leaf) == 0:
        return False
    return bool(leaf.size >= math.prod(shape_of(buffer)))


def _old_slots(old: Parts, new: Parts) -> dict[str, jax.Array]:
    """For each buffer whose pattern may have changed, the old slot of each entry, or -1."""
    old_nodes = {node.path: node for node in old.plan.branches if node.role is Role.TANGENT}
    slots_by_path: dict[str, jax.Array] = {}
    for node in new.plan.branches:
        old_node = old_nodes.get(node.path)
        if old_node is None or node.spec is None or old_node.spec is None:
            continue
        trained = new.choosing(new.trained(node))
        if not trained.chosen or not old.trained(old_node):
            continue

        old_structure = old.choosing(old_node.structure).buffers
        new_structure = new.choosing(node.structure).buffers
        # An answer is neither true nor false where a buffer is traced.
        are_same = list(map(same_values, old_structure, new_structure))
        if all(are_same):
            continue

        place = new.place(node)
        if node.spec.coordinates and old_node.spec.coordinates:
            old_pattern = old_node.spec.coordinates(old.whole(old_node))
            new_pattern = node.spec.coordinates(new.whole(node))
            if old_pattern.shape[:-2] != new_pattern.shape[:-2]:
                raise ValueError(f"{place} has other batch axes than before. {_CURE}")
            match_entries = jnp.vectorize(sources, signature="(n,k),(m,k)->(m)")
            slots_by_path |= dict.fromkeys(trained.paths, match_entries(old_pattern, new_pattern))
        elif False in are_same:
            raise ValueError(
                f"{place} has other structure than before, and its entries cannot be matched, "
                f"since {node.cls.__name__} is registered with no coordinates=. {_CURE}"
            )
    return slots_by_path


def _moved(
    key_path: KeyPath,
    old_leaf: Buffer,
    fresh: Buffer,
    old_slots: jax.Array,
    old_shape: Shape,
    new_shape: Shape,
) -> Buffer:
    """A leaf of the state with each entry in its new slot, and fresh values for new entries.

    The shapes are those of the buffer. The leaf may have further axes in front.
    """
    leading = jnp.ndim(fresh) - len(new_shape)
    is_entrywise = (
        leading >= 0
        and shape_of(old_leaf)[leading:] == old_shape
        and shape_of(fresh)[leading:] == new_shape
    )
    if not is_entrywise:
        if jnp.size(old_leaf) == jnp.size(fresh) == 1:  # one number for the buffer as a whole
            return old_leaf
        raise _refusal(key_path, "it has no number for each entry, so it cannot follow them")
    if not jnp.size(old_leaf):
        return fresh

    entry_axis = leading + old_slots.ndim - 1
    trailing = len(new_shape) - old_slots.ndim
    slots = old_slots.reshape((1,) * leading + old_slots.shape + (1,) * trailing)
    existed = slots >= 0
    gathered = jnp.take_along_axis(old_leaf, slots, entry_axis, mode="clip")
    return jnp.where(existed, gathered, fresh)


def _refuse_another_shape(key_path: KeyPath, old_leaf: AnyLeaf, fresh: AnyLeaf) -> None:
    if shape_of(old_leaf) != shape_of(fresh):
        raise _refusal(key_path, f"it has shape {shape_of(old_leaf)}, and needs {shape_of(fresh)}")


def _refusal(key_path: KeyPath, cause: str) -> ValueError:
    name = jax.tree_util.keystr(key_path, simple=True, separator=".")
    return ValueError(f"the state at {name!r} cannot be transferred: {cause}. {_CURE}")
