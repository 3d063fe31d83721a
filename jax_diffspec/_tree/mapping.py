"""`tree.map`: a function applied to the tangent buffers of some trees."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, same_values
from .._declare.libraries import equinox, nnx
from .._declare.no_tangent import NoTangent
from .nnx_copies import sharing_state
from .parts import Parts, take_apart
from .plans import Plan
from .read_tangent import align, refuse_other_patterns
from .selectors import refuse_lost_marks

T = TypeVar("T")


def map(
    f: Callable[..., Any],
    tree: T,
    *rest: Any,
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
        {'w': 2.0}
    """
    parts = take_apart(tree, "the tree", ignore_marks=bool(frozen)).checked()
    refuse_lost_marks(parts)
    fixed = _fixed_floats_to_map(parts, rest, frozen, constants)
    columns = [align(parts, other, f"tree {n}") for n, other in enumerate(rest, start=2)]
    for n, column in enumerate(columns, start=2):
        refuse_other_patterns(parts, column, f"tree {n}")
    rows = ([parts.leaves[i], *(column[i] for column in columns)] for i in parts.chosen)
    results = [NoTangent if any(x is NoTangent for x in row) else f(*row) for row in rows]

    leaves = list(parts.leaves)
    for position, row in fixed.items():
        leaves[position] = f(*row)
    if frozen and rest:
        _take_counters(parts, rest[-1], leaves)
    result = parts.with_leaves(leaves).moved(results)
    return sharing_state(tree, result)  # type: ignore[no-any-return]


def _take_counters(parts: Parts, last: Any, leaves: list[Any]) -> None:
    """Equinox corrects a running mean by its count of steps, which must not stay at the first."""
    states = [node for node in parts.plan.branches if equinox.is_state(node.cls)]
    if not states:
        return
    given = take_apart(last, "the tree", Role.CONSTANT)
    by_path = {leaf.path: x for leaf, x in zip(given.plan.leaves, given.leaves, strict=True)}
    for leaf in (parts.plan.leaves[position] for node in states for position in node.span):
        if leaf.kind is Kind.INTEGER and by_path.get(leaf.path, NoTangent) is not NoTangent:
            leaves[leaf.span.start] = by_path[leaf.path]


def _fixed_floats_to_map(
    parts: Parts, others: Sequence[Any], frozen: bool | None, constants: bool | None
) -> dict[int, list[Any]]:
    """For each float that does not train but is to be mapped, what each tree holds for it."""
    plan = parts.plan
    statistics, settings = _statistics_and_settings(plan)
    rows = {}
    for position, row in _fixed_floats_in_all(parts, others).items():
        if position in plan.frozen or position in statistics:
            is_frozen = position in plan.frozen
            if frozen is None and (is_frozen or (others and constants is None)):
                raise ValueError(
                    f"{parts.place(position)} is {'frozen' if is_frozen else 'a running statistic'}"
                    ", so it is unclear whether to map it. Pass frozen=True to map it too, as for "
                    "an average or a cast, or frozen=False to leave it as it is, as for a step."
                )
            # With one tree, as in a cast, a statistic stays the Variable that the model updates.
            is_mapped = not is_frozen and (constants or (frozen and bool(others)))
        else:
            may_differ = not all(same_values(row[0], other) for other in row[1:])
            is_unclear = constants is None and frozen is not False and position not in settings
            if may_differ and is_unclear:
                raise ValueError(
                    f"{parts.place(position)} is constant, but the trees may differ there, so it "
                    "is unclear whether to map it. Pass constants=True to map it too, as for a "
                    "running mean, or constants=False to keep the first tree's."
                )
            is_mapped = constants and position not in settings
        if is_mapped:
            rows[position] = row
    return rows


def _fixed_floats_in_all(parts: Parts, others: Sequence[Any]) -> dict[int, list[Any]]:
    """The frozen and constant floats for which every tree holds a float."""
    plan = parts.plan
    positions = [i for i in plan.fixed_floats if plan.leaves[i].role is Role.CONSTANT]
    rows = {position: [parts.leaves[position]] for position in positions}
    for other in others:
        if not rows:
            break
        given = take_apart(other, "the tree", Role.CONSTANT)
        pairs = zip(given.plan.leaves, given.leaves, strict=True)
        floats = {leaf.path: value for leaf, value in pairs if leaf.kind is Kind.FLOAT}
        paths = {i: plan.leaves[i].path for i in rows}
        rows = {i: [*row, floats[paths[i]]] for i, row in rows.items() if paths[i] in floats}
    return rows


def _statistics_and_settings(plan: Plan) -> tuple[set[int], set[int]]:
    """The leaves that another library declares: running statistics, and such as a dropout rate."""
    statistics: set[int] = set()
    settings: set[int] = set()
    for node in plan.branches:
        if nnx.is_statistic(node.cls) or equinox.is_state(node.cls):
            statistics.update(node.span)
        elif equinox.is_layer_with_settings(node.cls):
            settings.update(node.span)
    return statistics, settings
