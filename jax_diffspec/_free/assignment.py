"""Which constraint each buffer has: from its field, and then from `constraints=`.

`assign` collects what the user wrote, checks it against the buffers, and sorts it into two things:
the sets that single buffers stay in, and the ties by which some buffers follow others. Throughout,
a buffer goes by its position in the list of all the tree's leaves.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import jax.numpy as jnp

from .._constraints import numpyro
from .._constraints.base import Constraint
from .._constraints.only import Only
from .._declare.field_roles import CONSTRAINT, MARKER
from .._declare.leaf_kinds import Kind, dtype_of, is_complex, shape_of
from .._declare.libraries.equinox import hides_its_value
from .._declare.types import Constraints
from .._tree.parts import Parts
from .._tree.path_patterns import PathIndex
from .._tree.plans import Branch, Plan
from .._tree.selectors import by_path
from .ties import NO_TIES, Derived, Shared, Ties, find_ties

Unchecked: TypeAlias = Any
"""Whatever the user gave as a constraint. `_normalised` refuses it if it is not one."""

# The kinds of leaf that a pattern may constrain. A derivative holds `NoTangent` in some places
# where its parameters hold a float.
_CONSTRAINABLE = (Kind.FLOAT, Kind.NO_TANGENT)

# The keys are weak, since a plan that is not cached may hold the user's arrays in its static data.
_declared_by_plan: weakref.WeakKeyDictionary[Plan, Mapping[int, Unchecked]] = (
    weakref.WeakKeyDictionary()
)


@dataclasses.dataclass(frozen=True)
class _Group:
    """Stands for the buffers that one key of `constraints=` ties together with `shared`."""

    pattern: str

    def __repr__(self) -> str:
        return "shared()"


def assign(
    parts: Parts, constraints: Constraints | Literal[False] | None
) -> tuple[dict[int, Only], Ties]:
    """The constraint of each buffer that has one, by the position of its leaf, and the ties."""
    if constraints is False:
        return {}, NO_TIES
    from_fields = _declared_by_fields(parts.plan)
    if constraints is None:
        if not from_fields:
            return {}, NO_TIES
        constraints = {}

    from_patterns, ties_by_position = _by_patterns(parts, constraints)
    _refuse_integers(parts, from_patterns | ties_by_position)
    # A pattern wins over a field, and one that gives `None` lifts the field's constraint.
    merged = {**from_fields, **from_patterns}
    requested = {position: entry for position, entry in merged.items() if entry is not None}
    _refuse_inside_tangent_spaces(parts, requested | ties_by_position)
    _refuse_hidden_values(parts, requested | ties_by_position)

    for position in set(parts.chosen).intersection(from_patterns):
        requested[position] = _within_the_fields_set(
            parts, position, from_fields.get(position), from_patterns[position]
        )
    groups, derived = _groups_and_formulas(parts, ties_by_position)
    constrained = {}
    for position in parts.chosen:
        if position not in derived and requested.get(position) is not None:
            constrained[position] = _checked_against_buffer(parts, position, requested[position])

    ties = find_ties(parts, groups, derived)
    for group in groups:
        _share_one_constraint(parts, group, constrained)
    return constrained, ties


def names_a_set(constraints: Constraints | Literal[False] | None) -> bool:
    """Whether `constraints=` keeps some buffer in a set."""
    if not isinstance(constraints, Mapping):
        return False
    for constraint in constraints.values():
        while isinstance(constraint, Shared | Only):
            constraint = constraint.constraint
        if constraint is not None and not isinstance(constraint, Derived):
            return True
    return False


def names_entries_or_groups(constraints: Constraints | Literal[False] | None) -> bool:
    """Whether `constraints=` has an `only` or a `shared`."""
    if not isinstance(constraints, Mapping):
        return False
    return any(isinstance(constraint, Shared | Only) for constraint in constraints.values())


# Collecting what the user wrote.


def _declared_by_fields(plan: Plan) -> Mapping[int, Unchecked]:
    """What fields declare for the leaves under them, by position."""
    if plan in _declared_by_plan:
        return _declared_by_plan[plan]
    declared: dict[int, Unchecked] = {}
    # A branch is listed before those inside it, so an inner field wins over an outer one.
    for branch in plan.branches:
        if not branch.declaration:
            continue
        by_name = _field_constraints(branch.cls)
        if not by_name:
            continue
        for name, field in branch.fields:
            if name in by_name:
                declared |= dict.fromkeys(field.span, by_name[name])
    _declared_by_plan[plan] = declared
    return declared


def _field_constraints(cls: type) -> dict[str, Unchecked]:
    """The constraints that a dataclass and its bases give to `field`, by the field's name.

    A subclass that only gives a field a new default keeps its base's constraint, as it keeps the
    role. That is why every base is read, and only the fields that our `field` made.
    """
    by_name = {}
    for owner in reversed(cls.__mro__):
        if not dataclasses.is_dataclass(owner):
            continue
        for field in dataclasses.fields(owner):
            if MARKER in field.metadata:
                by_name[field.name] = field.metadata.get(CONSTRAINT)
    return {name: constraint for name, constraint in by_name.items() if constraint is not None}


def _by_patterns(
    parts: Parts, constraints: Constraints
) -> tuple[dict[int, Unchecked], dict[int, _Group | Derived]]:
    """The sets and the ties that `constraints=` gives, each by position.

    A later set replaces an earlier set, and a later tie an earlier tie. `None` lifts both.
    """
    if not isinstance(constraints, Mapping) or not all(isinstance(key, str) for key in constraints):
        raise TypeError(
            f"constraints= is {constraints!r}. Give a dict from path patterns to constraints, such "
            'as {"layers.*.scale": positive}, or {"**": positive} for every buffer.'
        )
    leaves = parts.plan.leaves
    paths = PathIndex(leaf.path for leaf in leaves)
    sets: dict[int, Unchecked] = {}
    ties: dict[int, _Group | Derived] = {}
    for pattern, constraint in constraints.items():
        matched = by_path(paths, leaves, pattern, "constraints")
        # An NNX object that stands in several places trains in the first of them.
        positions = sorted(map(parts.plan.first_position, matched))
        if constraint is None:
            for position in positions:
                sets[position] = None
                ties.pop(position, None)
            continue
        if all(leaves[position].kind not in _CONSTRAINABLE for position in positions):
            raise TypeError(
                f"{parts.place(positions[0])} has the constraint {constraint!r}, but is "
                f"{leaves[positions[0]].kind}. Only real floats move: convert it (3.0, not 3), "
                f"or drop the pattern {pattern!r}."
            )
        if isinstance(constraint, Derived):
            ties |= dict.fromkeys(positions, constraint)
            continue
        if isinstance(constraint, Shared):
            ties |= dict.fromkeys(positions, _Group(pattern))
            constraint = constraint.constraint
        if constraint is not None:
            # This refuses what is no constraint, even if every buffer that it matches is fixed.
            _normalised(constraint, parts.place(positions[0]))
            sets |= dict.fromkeys(positions, constraint)
    return sets, ties


def _within_the_fields_set(
    parts: Parts, position: int, from_field: Unchecked, from_pattern: Unchecked
) -> Unchecked:
    """A pattern's constraint. If that is an `only` that names no set, it gets the field's set."""
    names_only_entries = isinstance(from_pattern, Only) and from_pattern.constraint is None
    if from_field is None or not names_only_entries:
        return from_pattern
    declared = _checked_against_buffer(parts, position, from_field)
    if declared.constraint is None:
        return from_pattern

    _checked_against_buffer(parts, position, from_pattern)  # `_at` needs an index that fits
    set_of_entries = None
    if not declared.index:
        shape = shape_of(parts.leaves[position])
        set_of_entries = declared.constraint._at(from_pattern.index, shape)
    if set_of_entries is None:
        raise ValueError(
            f"{parts.place(position)} is declared {declared!r}, which {from_pattern!r} might not "
            "keep. Choose whole vectors or matrices, or name the entries' set: only(index, "
            "constraint)."
        )
    return from_pattern.within(set_of_entries)


# Ties.


def _groups_and_formulas(
    parts: Parts, ties: Mapping[int, _Group | Derived]
) -> tuple[list[list[int]], dict[int, Derived]]:
    """The positions of the buffers of each `shared`, and the `derived` ones by position."""
    groups: dict[_Group, list[int]] = {}
    derived = {}
    for position, tie in sorted(ties.items()):
        kind = parts.plan.leaves[position].kind
        if kind not in _CONSTRAINABLE:
            continue
        if isinstance(tie, _Group):
            groups.setdefault(tie, []).append(position)
        elif kind is Kind.FLOAT:
            derived[position] = tie
    for group, positions in groups.items():
        if len(positions) < 2:
            raise ValueError(
                f"shared under {group.pattern!r} ties nothing: {parts.place(positions[0])} is its "
                "only buffer, and each key is a tie of its own. Give one pattern that matches them "
                "all, or use derived. To make an array's entries equal, hold one scalar instead."
            )
    return list(groups.values()), derived


def _share_one_constraint(parts: Parts, group: list[int], constrained: dict[int, Only]) -> None:
    """Shared buffers have one value, so this gives them all the constraint that any of them has."""
    with_constraint = [position for position in group if position in constrained]
    if not with_constraint:
        return
    first, *others = with_constraint
    for position in others:
        if constrained[position] != constrained[first]:
            raise ValueError(
                f"{parts.place(position)} is shared with "
                f"{parts.plan.leaves[first].path!r}, but they have different constraints. "
                "Name the one to use, in the last entry that matches them: shared(constraint)."
            )
    constrained.update(dict.fromkeys(group, constrained[first]))


# Checks.


def _normalised(constraint: Unchecked, place: str) -> Only:
    """The user's constraint as an `Only`, which holds one of our `Constraint`s or `None`."""
    only = constraint if isinstance(constraint, Only) else Only((), constraint)
    if numpyro.is_theirs(only.constraint):
        return only.within(numpyro.NumPyroConstraint(only.constraint))
    if only.constraint is None or isinstance(only.constraint, Constraint):
        return only
    if isinstance(only.constraint, Shared | Derived):
        raise TypeError(
            f"{place} has shared or derived on a field, or inside another constraint. Give it in "
            "constraints=, outermost, with a pattern for whole buffers."
        )
    if isinstance(only.constraint, Only):
        raise TypeError(f"{place} has one only inside another. Join the two indices into one.")
    raise TypeError(
        f"{place} has the constraint {only.constraint!r}, which is none. Give one from "
        "jax_diffspec.constraints, such as between(0, 1), or an instance of a Constraint subclass."
    )


def _checked_against_buffer(parts: Parts, position: int, constraint: Unchecked) -> Only:
    """The constraint as an `Only`, once it is known to suit the buffer's shape and dtype."""
    buffer = parts.leaves[position]
    place = parts.place(position)
    only = _normalised(constraint, place)
    if is_complex(buffer) and only.constraint is not None:
        raise TypeError(
            f"{place} has the constraint {only!r}, but is complex. Sets are for real "
            "buffers: store its real and imaginary parts, or give its class a tangent space."
        )
    shape = shape_of(buffer)
    misfit = only.misfit(shape)
    if not misfit and only.constraint is not None:
        misfit = only.constraint._misfit(only.shape(shape), dtype_of(buffer))
    if misfit:
        raise ValueError(f"{place} cannot have the constraint {only!r}: {misfit}")
    return only


def _refuse_inside_tangent_spaces(parts: Parts, constraints: Mapping[int, Unchecked]) -> None:
    for point in parts.plan.points:
        constrained = [position for position in point.span if position in constraints]
        if constrained and parts.trained(point):
            position = constrained[0]
            raise TypeError(
                f"{parts.place(position)} has the constraint {constraints[position]!r}, but "
                f"{point.cls.__name__} has a tangent space, which already says where it moves. "
                "Narrow the pattern, or lift the constraint there with None."
            )


def _refuse_hidden_values(parts: Parts, constraints: Mapping[int, Unchecked]) -> None:
    """Refuses a constraint inside a wrapper that transforms its array before the model reads it."""
    for wrapper in parts.plan.branches:
        if not hides_its_value(wrapper.cls):
            continue
        for position in parts.trained(wrapper):
            if position in constraints:
                raise TypeError(
                    f"{parts.place(position)} has the constraint {constraints[position]!r}, but is "
                    f"the raw value inside a {wrapper.cls.__name__}, and not what the model reads. "
                    "Put the plain array in the wrapper's place, or lift the constraint there with "
                    "None."
                )


def _would_move_as_a_float(parts: Parts, position: int) -> bool:
    """Whether a leaf is an integer that no declaration, frozen mark or `wrt=` holds fixed.

    The user may have written 10 for 10.0 there, and would not notice that it never moves.
    """
    return parts.plan.leaves[position].is_fixed_by_its_dtype and position not in parts.left_out


def _refuse_integers(parts: Parts, constraints: Mapping[int, Unchecked]) -> None:
    """Refuses a pattern that constrains a signed integer, which was probably meant as a float."""
    for position, constraint in constraints.items():
        if constraint is None or not _would_move_as_a_float(parts, position):
            continue
        if jnp.issubdtype(dtype_of(parts.leaves[position]), jnp.signedinteger):
            raise TypeError(
                f"{parts.place(position)} has the constraint {constraint!r}, but is an integer. "
                "Only real floats move: convert it (10.0, not 10), or if it is fixed, add "
                f"{{{parts.plan.leaves[position].path!r}: None}} to the constraints."
            )


def refuse_floats_typed_as_ints(parts: Parts) -> None:
    """Refuses a Python int in a field of a declared dataclass that is annotated `float`."""
    for branch in parts.plan.branches:
        if not branch.is_declared_by_user or not dataclasses.is_dataclass(branch.cls):
            continue
        for position in _leaves_annotated_float(branch):
            leaf = parts.leaves[position]
            if type(leaf) is int and _would_move_as_a_float(parts, position):
                raise TypeError(
                    f"{parts.place(position)} is annotated float, but holds an int, which would "
                    f"not move. Write {float(leaf)}, or declare the field constant."
                )


def _leaves_annotated_float(branch: Branch) -> list[int]:
    """The positions of the leaves in the `float` fields of a dataclass."""
    fields = dataclasses.fields(branch.cls)
    # Under `from __future__ import annotations`, an annotation is a string.
    float_names = {field.name for field in fields if field.type in (float, "float")}
    positions: list[int] = []
    for name, child in branch.fields:
        if name in float_names:
            positions.extend(child.span)
    return positions
