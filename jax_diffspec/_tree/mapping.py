"""`tree.map`: a function applied to the tangent buffers of some trees.

A *row* is what all the trees hold for one leaf, and so the arguments of one call of the function.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from .._declare.field_roles import Role
from .._declare.frameworks import sharing_state, traits_of
from .._declare.leaf_kinds import Kind, same_values
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, Buffer, PyTree
from .parts import Parts, take_apart
from .plans import Ignored, Plan
from .read_tangent import align, refuse_other_patterns
from .training import refuse_lost_marks

T = TypeVar("T")


def map(
    f: Callable[..., Buffer],
    tree: T,
    *rest: PyTree,
    frozen: bool | None = None,
    constants: bool | None = None,
) -> T:
    """Applies a function to the tangent buffers of some trees.

    Args:
        f: a function of one buffer from each tree.
        tree: the tree that gives the result its form, and its frozen marks.
        rest: further trees of that form, such as gradients.
        frozen: whether frozen buffers are mapped too, as an average or a cast needs, or stay, as
            a step needs. It must be given where every tree holds an array for one. With several
            trees it covers running statistics too: NNX's `BatchStat`, and Equinox's `State`,
            whose counters are then the last tree's.
        constants: whether the floats in constant fields are mapped too. It must be given where
            the trees may differ in one, unless `frozen=False`.

    Returns:
        `tree` with the results as its tangent buffers. All else is unchanged, as is a buffer for
        which one of `rest` holds `NoTangent`.

    Examples:
        >>> jds.tree.map(lambda w: 2 * w, {"steps": 3, "w": 1.5})
        {'steps': 3, 'w': 3.0}
        >>> jds.tree.map(max, jds.freeze({"w": 1.0}), {"w": 2.0}, frozen=True)
        dict[frozen w]({'w': 2.0})
    """
    ignored = Ignored.FROZEN_MARKS if frozen else Ignored.NO_MARKS
    parts = take_apart(tree, "the tree", ignored=ignored).checked()
    refuse_lost_marks(parts)
    fixed_rows = _fixed_floats_to_map(parts, rest, frozen, constants)

    results = []
    for row in _rows_of_buffers(parts, rest):
        if any(value is NoTangent for value in row):
            results.append(NoTangent)
        else:
            results.append(f(*row))

    leaves = list(parts.leaves)
    for position, row in fixed_rows.items():
        leaves[position] = f(*row)
    if frozen and rest:
        _take_counters(parts, rest[-1], leaves)
    mapped: T = parts.with_leaves(leaves).moved(results)
    return sharing_state(tree, mapped)


def _rows_of_buffers(parts: Parts, others: Sequence[PyTree]) -> list[list[Buffer]]:
    """The row of each tangent buffer, once the other trees are known to fit the first."""
    labels = [f"tree {number}" for number in range(2, len(others) + 2)]
    columns = [align(parts, other, label) for other, label in zip(others, labels, strict=True)]
    for column, label in zip(columns, labels, strict=True):
        refuse_other_patterns(parts, column, label)
    columns.insert(0, parts.leaves)
    rows = []
    for position in parts.chosen:
        rows.append([column[position] for column in columns])
    return rows


def _take_counters(parts: Parts, last_tree: PyTree, leaves: list[AnyLeaf]) -> None:
    """Puts the integers of each Equinox `State` of the last tree into `leaves`.

    Equinox corrects a running mean by its count of steps, which must not stay at the first tree's.
    """
    states = [node for node in parts.plan.branches if traits_of(node.cls).is_running_state]
    if not states:
        return
    last = take_apart(last_tree, "the tree", Role.CONSTANT)
    by_path = {leaf.path: value for leaf, value in zip(last.plan.leaves, last.leaves, strict=True)}
    for state in states:
        for position in state.span:
            leaf = parts.plan.leaves[position]
            counter = by_path.get(leaf.path, NoTangent)
            if leaf.kind is Kind.INTEGER and counter is not NoTangent:
                leaves[position] = counter


def _fixed_floats_to_map(
    parts: Parts, others: Sequence[PyTree], frozen: bool | None, constants: bool | None
) -> dict[int, list[Buffer]]:
    """By position, the row of each float that does not train but is to be mapped.

    Where the options leave it open whether the user wants a float mapped, this raises.
    """
    statistics, settings = _statistics_and_settings(parts.plan)
    has_others = bool(others)
    rows = {}
    for position, row in _fixed_floats_in_all(parts, others).items():
        if position in parts.plan.frozen:
            # With `frozen=True`, the marks were ignored, so a frozen buffer is a tangent by now.
            if frozen is None:
                raise _needs_the_frozen_option(parts.place(position), "frozen")
            is_mapped = False
        elif position in statistics:
            if has_others and frozen is None and constants is None:
                raise _needs_the_frozen_option(parts.place(position), "a running statistic")
            # With one tree, as in a cast, a statistic stays the Variable that the model updates.
            is_mapped = bool(constants or (frozen and has_others))
        elif position in settings:
            is_mapped = False
        else:
            if constants is None and frozen is not False and _may_differ(row):
                raise _needs_the_constants_option(parts.place(position))
            is_mapped = bool(constants)
        if is_mapped:
            rows[position] = row
    return rows


def _may_differ(row: list[Buffer]) -> bool:
    first, *others = row
    return not all(same_values(first, other) for other in others)


def _needs_the_frozen_option(place: str, description: str) -> ValueError:
    return ValueError(
        f"{place} is {description}, so it is unclear whether to map it. Pass frozen=True to map it "
        "too, as for an average or a cast, or frozen=False to leave it as it is, as for a step."
    )


def _needs_the_constants_option(place: str) -> ValueError:
    return ValueError(
        f"{place} is constant, but the trees may differ there, so it is unclear whether to map it. "
        "Pass constants=True to map it too, as for a running mean, or constants=False to keep the "
        "first tree's."
    )


def _fixed_floats_in_all(parts: Parts, others: Sequence[PyTree]) -> dict[int, list[Buffer]]:
    """By position, the row of each frozen or constant float for which every tree holds a float."""
    plan = parts.plan
    rows = {}
    for position in plan.fixed_floats:
        if plan.leaves[position].role is Role.CONSTANT:
            rows[position] = [parts.leaves[position]]
    for other in others:
        if not rows:
            break
        floats = _floats_by_path(other)
        for position in list(rows):
            path = plan.leaves[position].path
            if path in floats:
                rows[position].append(floats[path])
            else:
                del rows[position]
    return rows


def _floats_by_path(tree: PyTree) -> dict[str, Buffer]:
    parts = take_apart(tree, "the tree", Role.CONSTANT)
    pairs = zip(parts.plan.leaves, parts.leaves, strict=True)
    return {leaf.path: value for leaf, value in pairs if leaf.kind is Kind.FLOAT}


def _statistics_and_settings(plan: Plan) -> tuple[set[int], set[int]]:
    """The positions of other libraries' running statistics, and of settings like a dropout rate."""
    statistics: set[int] = set()
    settings: set[int] = set()
    for node in plan.branches:
        traits = traits_of(node.cls)
        if traits.is_running_variable or traits.is_running_state:
            statistics.update(node.span)
        elif traits.has_settings:
            settings.update(node.span)
    return statistics, settings
