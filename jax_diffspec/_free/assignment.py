"""Which constraint each buffer has: from its field, and then from `constraints=`."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from .._constraints import numpyro
from .._constraints.base import Constraint
from .._constraints.only import Only
from .._declare.field_roles import CONSTRAINT, MARKER
from .._declare.leaf_kinds import Kind, dtype_of, is_complex, shape_of
from .._declare.libraries.equinox import hides_its_value
from .._tree.parts import Parts
from .._tree.path_patterns import PathIndex
from .._tree.plans import Plan
from .._tree.selectors import by_path
from .ties import NO_TIES, Derived, Shared, Ties, find_ties

# Weak, since a plan that is not cached may hold the user's arrays in its static data.
_declared_by_plan: weakref.WeakKeyDictionary[Plan, Mapping[int, Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class _Group:
    """One key's `shared`."""

    pattern: str

    def __repr__(self) -> str:
        return "shared()"


def assign(parts: Parts, constraints: Any) -> tuple[dict[int, Only], Ties]:
    """The constraint of each buffer that has one, by the position of its leaf, and the ties."""
    if constraints is False:
        return {}, NO_TIES
    declared = _declared(parts.plan)
    if constraints is None and not declared:
        return {}, NO_TIES
    sets, ties_by_position = _by_patterns(parts, {} if constraints is None else constraints)
    _refuse_integers(parts, sets | ties_by_position)
    given = {i: x for i, x in {**declared, **sets}.items() if x is not None}
    _refuse_hidden_values(parts, given | ties_by_position)

    chosen = set(parts.chosen)
    for i in chosen.intersection(sets):
        given[i] = _within_the_fields_set(parts, i, declared.get(i), sets[i])
    groups, derived = _groups_and_formulas(parts, ties_by_position)
    own = [i for i in parts.chosen if i not in derived and given.get(i) is not None]
    fitted = {i: _fitted(parts, i, given[i]) for i in own}
    ties = find_ties(parts, groups, derived)
    for group in groups:
        _share_one_constraint(parts, group, fitted)
    return fitted, ties


def names_a_set(constraints: Any) -> bool:
    """Whether `constraints=` keeps some buffer in a set."""
    given = constraints.values() if isinstance(constraints, Mapping) else ()
    for constraint in given:
        while isinstance(constraint, Shared | Only):
            constraint = constraint.constraint
        if constraint is not None and not isinstance(constraint, Derived):
            return True
    return False


def names_entries_or_groups(constraints: Any) -> bool:
    """Whether `constraints=` has an `only` or a `shared`."""
    given = constraints.values() if isinstance(constraints, Mapping) else ()
    return any(isinstance(constraint, Shared | Only) for constraint in given)


def _groups_and_formulas(
    parts: Parts, ties: Mapping[int, _Group | Derived]
) -> tuple[list[list[int]], dict[int, Derived]]:
    """The positions of the buffers of each `shared`, and the `derived` ones by position."""
    groups: dict[_Group, list[int]] = {}
    derived = {}
    for position, tie in sorted(ties.items()):
        if parts.plan.leaves[position].kind not in (Kind.FLOAT, Kind.NO_TANGENT):
            continue
        if isinstance(tie, _Group):
            groups.setdefault(tie, []).append(position)
        elif parts.plan.leaves[position].kind is Kind.FLOAT:
            derived[position] = tie
    for group, positions in groups.items():
        if len(positions) < 2:
            raise ValueError(
                f"shared under {group.pattern!r} ties nothing: {parts.place(positions[0])} is its "
                "only buffer, and each key is a tie of its own. Give one pattern that matches them "
                "all, or use derived. To make an array's entries equal, hold one scalar instead."
            )
    return list(groups.values()), derived


def _share_one_constraint(parts: Parts, group: list[int], fitted: dict[int, Only]) -> None:
    """Shared buffers have one value, so a constraint on any of them holds for all."""
    constrained = [position for position in group if position in fitted]
    for position in constrained[1:]:
        if fitted[position] != fitted[constrained[0]]:
            raise ValueError(
                f"{parts.place(position)} is shared with "
                f"{parts.plan.leaves[constrained[0]].path!r}, but they have different constraints. "
                "Name the one to use, in the last entry that matches them: shared(constraint)."
            )
    if constrained:
        fitted |= dict.fromkeys(group, fitted[constrained[0]])


def _refuse_hidden_values(parts: Parts, given: Mapping[int, Any]) -> None:
    for node in parts.plan.points:
        found = [i for i in node.span if i in given]
        if found and parts.trained(node):
            raise TypeError(
                f"{parts.place(found[0])} has the constraint {given[found[0]]!r}, but "
                f"{node.cls.__name__} has a tangent space, which already says where it moves. "
                "Narrow the pattern, or lift the constraint there with None."
            )
    for node in parts.plan.branches:
        if hides_its_value(node.cls):
            for i in filter(given.__contains__, parts.trained(node)):
                raise TypeError(
                    f"{parts.place(i)} has the constraint {given[i]!r}, but is the raw value "
                    f"inside a {node.cls.__name__}, and not what the model reads. Put the "
                    "plain array in the wrapper's place, or lift the constraint there with None."
                )


def _within_the_fields_set(parts: Parts, position: int, declared: Any, given: Any) -> Any:
    """An `only` that names no set keeps the field's."""
    if declared is None or not isinstance(given, Only) or given.constraint is not None:
        return given
    field = _fitted(parts, position, declared)
    if field.constraint is None:
        return given
    shape = shape_of(parts.leaves[position])
    _fitted(parts, position, given)
    within = None if field.index else field.constraint._at(given.index, shape)
    if within is None:
        raise ValueError(
            f"{parts.place(position)} is declared {field!r}, which {given!r} might not keep. "
            "Choose whole vectors or matrices, or name the entries' set: only(index, constraint)."
        )
    return given.within(within)


def _is_an_integer_by_chance(parts: Parts, position: int) -> bool:
    """Whether only its type holds it fixed."""
    return parts.plan.leaves[position].why == Kind.INTEGER and position not in parts.left_out


def _refuse_integers(parts: Parts, constraints: Mapping[int, Any]) -> None:
    for i, constraint in constraints.items():
        if constraint is None or not _is_an_integer_by_chance(parts, i):
            continue
        if jnp.issubdtype(dtype_of(parts.leaves[i]), jnp.signedinteger):
            raise TypeError(
                f"{parts.place(i)} has the constraint {constraint!r}, but is an integer. Only real "
                "floats move: convert it (10.0, not 10), or if it is fixed, add "
                f"{{{parts.plan.leaves[i].path!r}: None}} to the constraints."
            )


def refuse_floats_typed_as_ints(parts: Parts) -> None:
    for node in parts.plan.branches:
        if node.is_declared_by_user and dataclasses.is_dataclass(node.cls):
            floats = {x.name for x in dataclasses.fields(node.cls) if x.type in (float, "float")}
            for i in (i for name, field in node.fields if name in floats for i in field.span):
                if type(parts.leaves[i]) is int and _is_an_integer_by_chance(parts, i):
                    raise TypeError(
                        f"{parts.place(i)} is annotated float, but holds an int, which would not "
                        f"move. Write {float(parts.leaves[i])}, or declare the field constant."
                    )


def _declared(plan: Plan) -> Mapping[int, Any]:
    """What fields declare for the leaves under them. An inner field wins over an outer one."""
    if plan in _declared_by_plan:
        return _declared_by_plan[plan]
    found: dict[int, Any] = {}
    for branch in plan.branches:
        if branch.declaration and (of_field := _field_constraints(branch.cls)):
            for name, field in branch.fields:
                if name in of_field:
                    found |= dict.fromkeys(field.span, of_field[name])
    _declared_by_plan[plan] = found
    return found


def _field_constraints(cls: type) -> dict[str, Any]:
    """As with a role, a field that is only given a new default keeps what its base declared."""
    found = {}
    for owner in filter(dataclasses.is_dataclass, reversed(cls.__mro__)):
        for field in dataclasses.fields(owner):
            if MARKER in field.metadata:
                found[field.name] = field.metadata.get(CONSTRAINT)
    return {name: constraint for name, constraint in found.items() if constraint is not None}


def _by_patterns(
    parts: Parts, constraints: Any
) -> tuple[dict[int, Any], dict[int, _Group | Derived]]:
    """By position, the sets and the ties. A later entry replaces an earlier one of its kind."""
    if not isinstance(constraints, Mapping) or not all(isinstance(x, str) for x in constraints):
        raise TypeError(
            f"constraints= is {constraints!r}. Give a dict from path patterns to constraints, such "
            'as {"layers.*.scale": positive}, or {"**": positive} for every buffer.'
        )
    leaves = parts.plan.leaves
    paths = PathIndex(leaf.path for leaf in leaves)
    sets: dict[int, Any] = {}
    ties: dict[int, _Group | Derived] = {}
    for pattern, constraint in constraints.items():
        matches = sorted(
            map(parts.plan.first_position, by_path(paths, leaves, pattern, "constraints"))
        )
        if constraint is None:
            sets |= dict.fromkeys(matches)
            for position in matches:
                ties.pop(position, None)
            continue
        if all(leaves[i].kind not in (Kind.FLOAT, Kind.NO_TANGENT) for i in matches):
            raise TypeError(
                f"{parts.place(matches[0])} has the constraint {constraint!r}, but is "
                f"{leaves[matches[0]].kind}. Only real floats move: convert it (3.0, not 3), "
                f"or drop the pattern {pattern!r}."
            )
        if isinstance(constraint, Derived):
            ties |= dict.fromkeys(matches, constraint)
            continue
        if isinstance(constraint, Shared):
            ties |= dict.fromkeys(matches, _Group(pattern))
            constraint = constraint.constraint
        if constraint is not None:
            _normalised(constraint, parts.place(matches[0]))  # even where it is idle
            sets |= dict.fromkeys(matches, constraint)
    return sets, ties


def _normalised(given: Any, place: str) -> Only:
    only = given if isinstance(given, Only) else Only((), given)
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


def _fitted(parts: Parts, position: int, given: Any) -> Only:
    """The constraint, once it is known to suit the buffer."""
    buffer, place = parts.leaves[position], parts.place(position)
    only = _normalised(given, place)
    if is_complex(buffer) and only.constraint is not None:
        raise TypeError(
            f"{place} has the constraint {only!r}, but is complex. Sets are for real "
            "buffers: store its real and imaginary parts, or give its class a tangent space."
        )
    misfit = only.misfit(shape_of(buffer))
    if not misfit and only.constraint is not None:
        misfit = only.constraint._misfit(only.shape(shape_of(buffer)), dtype_of(buffer))
    if misfit:
        raise ValueError(f"{place} cannot have the constraint {only!r}: {misfit}")
    return only
