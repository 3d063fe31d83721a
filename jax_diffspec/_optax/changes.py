"""What has changed for each buffer since a state was made.

That is read from the state's record, or from the optimizer that made it if the caller names that.
A state with neither still shows by its leaves which buffers had state, and which were in a set.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import TypeAlias

import jax
import numpy as np

from .._constraints.bounds import Between
from .._constraints.matrices import SquareOrthogonal
from .._constraints.only import Only
from .._declare.leaf_kinds import shape_of
from .._declare.types import Buffer
from .._free.coordinates import Coordinates
from .._free.free_tree import FreeTree
from .._tree.parts import Parts
from .moves import Move
from .optax_facts import OptState, StatePath, has_its_classes, names
from .patterns import AFRESH
from .record import digest_of, groups_of, record_of
from .stamps import UNKNOWN, Stamp, Texts, unstamped

_WHOLE = Only((), None)


class Fate(enum.Enum):
    """What becomes of the state of a buffer, if it does not move."""

    KEPT = enum.auto()
    FRESH = enum.auto()


@dataclasses.dataclass(frozen=True)
class Unrecorded:
    """The fate of a buffer depends on a fact that only the caller knows."""

    fact: str


Change: TypeAlias = Fate | Move | Unrecorded


class Past:
    """What is known of the coordinates in which a state was made.

    Attributes:
        buffers: the old buffers that may have state, by path.
        record: the state's stamp, or that of `made_by` with its very constraints.
        is_from_a_checkpoint: whether the state has lost its classes, and so any stamp too.
    """

    def __init__(self, state: OptState, old: Parts, made_by: Coordinates | None) -> None:
        self.buffers: dict[str, Buffer] = dict(zip(old.paths, old.buffers, strict=True))
        self.record = unstamped(state)[1] or UNKNOWN
        self.is_from_a_checkpoint = not has_its_classes(state)
        if made_by is not None:
            self.record = _record_from(made_by, self.record)

    def change(
        self, new: Coordinates, number: int, was_in_a_set: bool, slots: jax.Array | None
    ) -> Change:
        """What has changed for the entries and the set of a buffer. `slots` is as in `Move`."""
        path = new.parts.paths[number]
        only = new.constrained.get(number, _WHOLE)
        if path not in self.buffers or was_in_a_set != (only.constraint is not None):
            return Fate.FRESH
        if number in new.constrained and self._may_be_outdated(only):
            return Fate.FRESH

        old_only = self._old_only(path, only)
        if old_only is None:
            return Unrecorded("which entries only chose")
        move = Move(old_only, only, self.buffers[path], new.buffer(number), slots)
        if was_in_a_set:
            has_its_set = self._has_its_set(path, move)
            if has_its_set is None:
                return Unrecorded("in which set it was kept")
            if not has_its_set:
                return Fate.FRESH
        if _moves_nothing(move):
            return Fate.KEPT
        _refuse_what_cannot_move(move, new.place(number))
        return move

    def _may_be_outdated(self, only: Only) -> bool:
        """A square orthogonal matrix once had other coordinates. With no record, any may be one."""
        if not self.record.is_outdated:
            return False
        return not self.record.is_known or isinstance(only.constraint, SquareOrthogonal)

    def _old_only(self, path: str, only: Only) -> Only | None:
        """The entries of a buffer that trained, if that is known."""
        shape = shape_of(self.buffers[path])
        fits = only.picks_entries and not only.misfit(shape)
        if not self.record.is_known:
            # The shapes of the leaves will have to confirm that the whole buffer trained. They
            # cannot do so for an index that only puts the entries in another order.
            may_reorder = fits and only.shape(shape) == shape
            return None if may_reorder and self.is_from_a_checkpoint else _WHOLE
        if self.record.details is not None:
            return self.record.details.get(path, _WHOLE)

        # An earlier release recorded just a checksum.
        checksum = dict(self.record.entries).get(path)
        if checksum is None:
            return _WHOLE
        return only.within(None) if fits and only.checksum(shape) == checksum else None

    def _has_its_set(self, path: str, move: Move) -> bool | None:
        """Whether a buffer is kept in the set that it had, if that is known."""
        before, now = move.old_only.constraint, move.new_only.constraint
        old_digest, digest = dict(self.record.sets or ()).get(path), digest_of(now)
        if old_digest is None or digest is None:
            if before is None:
                return None
            # A traced bound equals only itself, and may still have the value of another.
            is_same = bool(before == now)
            return None if not is_same and type(before) is type(now) else is_same
        if type(before) is Between and type(now) is Between and move.slots is None:
            return _has_its_bounds(before, now, move)
        return old_digest == digest

    def changed_ties(
        self, new: Coordinates, known_names: list[list[StatePath]], all_names: set[StatePath]
    ) -> dict[str, Change]:
        """By its path, each buffer that has the state of another `shared` group than before.

        The old state has `all_names`, of which `known_names` are those of each new buffer.
        """
        if self.record.is_known and self.record.groups is not None:
            other_groups = set(self.record.groups) ^ set(groups_of(new))
            return {group[0]: Fate.FRESH for group in other_groups}

        # A buffer that has leaves of its own followed no other, so a tie of such buffers is new.
        parts = new.ties.with_followers(new.parts)
        paths = parts.paths
        name_of = {paths[n]: names(key) for key, n in FreeTree(parts).key_paths().items()}
        leaves_of = dict(zip(new.parts.paths, known_names, strict=True))
        changes: dict[str, Change] = {}
        for first, *others in groups_of(new):
            # The state has a copy of the free tree for each moment.
            copies = [leaf[: -len(name_of[first])] for leaf in leaves_of[first]]
            is_new = any(copy + name_of[other] in all_names for copy in copies for other in others)
            changes[first] = Fate.FRESH if is_new else Unrecorded("which buffers were shared")
        return changes


def _record_from(made_by: Coordinates, own: Stamp) -> Stamp:
    """The record that an optimizer gives its states, unless the state's own contradicts it."""
    record = record_of(made_by)
    paths = made_by.parts.paths
    recorded: list[tuple[Texts, Texts]] = []
    if own.is_known:
        recorded.append((own.entries, record.entries))
    if own.sets is not None:
        recorded.append((own.sets, record.sets or ()))
    for in_state, in_optimizer in recorded:
        of_state, of_optimizer = dict(in_state), dict(in_optimizer)
        for path in paths:
            texts = of_state.get(path, ""), of_optimizer.get(path, "")
            if None not in texts and texts[0] != texts[1]:
                raise ValueError(
                    f"the state records another constraint on {path!r} than made_by has. Give the "
                    "optimizer that trained old, or leave made_by out."
                )
    details = {paths[number]: only for number, only in made_by.constrained.items()}
    return dataclasses.replace(record, details=details, is_outdated=own.is_outdated)


def _moves_nothing(move: Move) -> bool:
    if move.slots is not None:
        return False
    old, new = move.old_only, move.new_only
    if not old.picks_entries and not new.picks_entries:
        return True
    if not old.picks_entries or not new.picks_entries or move.old_shape != move.new_shape:
        return False
    return old.checksum(shape_of(move.old_buffer)) == new.checksum(shape_of(move.new_buffer))


def _has_its_bounds(before: Between, now: Between, move: Move) -> bool:
    """Whether each entry that goes on training has the bounds that it had."""
    pairs = [(before.low, now.low), (before.high, now.high)]
    if not any(old.ndim or new.ndim for old, new in pairs):
        return all(old == new for old, new in pairs)
    if shape_of(move.old_buffer) != shape_of(move.new_buffer):
        return False

    # NumPy carries the bounds, so that the answer is known under `jit`. NaN marks a newcomer.
    for old, new in pairs:
        whole = np.full(shape_of(move.old_buffer), np.nan)
        whole[move.old_only.index] = old
        carried = whole[move.new_only.index]
        if not np.all((carried == new) | np.isnan(carried)):
            return False
    return True


def _refuse_what_cannot_move(move: Move, place: str) -> None:
    old_shape, new_shape = shape_of(move.old_buffer), shape_of(move.new_buffer)
    if move.slots is None and old_shape != new_shape:
        raise ValueError(
            f"{place} has shape {new_shape}, and had {old_shape}, so the entries that only chooses "
            f"cannot be matched. {AFRESH}"
        )
    constraint = move.new_only.constraint
    is_the_users = constraint is not None and constraint._free_rank is None
    if is_the_users and move.element_rank == len(move.new_shape) > 0:
        raise ValueError(
            f"{place} has other entries than before, and {constraint!r} does not say which free "
            "coordinates belong to which. Let its contains give one bool for each entry, or for "
            f"each vector. {AFRESH}"
        )
