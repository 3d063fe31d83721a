"""`explain`: a table of what is differentiated in a tree, and why."""

from __future__ import annotations

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, overload

import numpy as np

from .._declare.leaf_kinds import dtype_of, is_array, shape_of
from .._declare.types import Constraints, PyTree, Selector, Shape
from .._tree.parts import Parts
from .._tree.plans import Branch, own_span
from .._tree.training import all_tangents, parameters, without_optional
from .coordinates import Coordinates

_WIDTH = 80  # of the printed table, in characters
_GAP = "  "  # between two columns


class Row(NamedTuple):
    """One leaf or static field. `shape` and `dtype` are `None` for what is no array."""

    path: str
    shape: Shape | None
    dtype: np.dtype[Any] | None
    role: str  # "tangent", "structure", "constant" or "static"
    why: str

    @property
    def size(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape)


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Sequence[Row]):
    """A sequence of rows with `path`, `shape`, `dtype`, `role` and `why`, which prints as a table.

    Examples:
        >>> [(row.path, row.role) for row in jds.explain({"steps": 3, "w": 1.0})]
        [('steps', 'constant'), ('w', 'tangent')]
    """

    rows: tuple[Row, ...]
    _not_free: int = 0  # how many fewer coordinates than numbers the constraints leave
    _held: int = 0  # how many entries of tangent buffers `only` holds fixed

    @property
    def trainable_size(self) -> int:
        """How many numbers move: the free coordinates, where a buffer has a constraint."""
        return sum(row.size for row in self.rows if row.role == "tangent") - self._not_free

    @property
    def fixed_size(self) -> int:
        """How many numbers are structure or constant, or are held by `only`."""
        return sum(row.size for row in self.rows if row.role != "tangent") + self._held

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | Sequence[Row]:
        return self.rows[index]

    def __repr__(self) -> str:
        table = [Row._fields, *map(_cells, self.rows)]
        widths = _column_widths(table)
        table.insert(1, tuple("-" * width for width in widths))
        lines: list[str] = []
        for cells in table:
            lines.extend(_lines(cells, widths))
        total = f"trainable: {self.trainable_size:,}   fixed: {self.fixed_size:,}"
        return "\n".join([*lines, total])


def explain(
    tree: PyTree,
    wrt: Selector | None = None,
    *,
    constraints: Constraints | Literal[False] | None = None,
) -> Explanation:
    """Shows what is differentiated in a tree, and why.

    Args:
        tree: the parameters.
        wrt: as for `grad`.
        constraints: as for `wrap_optimizer`. A buffer's constraint stands in its `why`.

    Returns:
        An `Explanation`, with a row for every leaf and static field.

    Examples:
        >>> jds.explain({"steps": 3, "w": jnp.ones(2)})
        path   shape  dtype    role      why
        -----  -----  -------  --------  ----------------
        steps  ()     int32    constant  integer or bool
        w      (2,)   float32  tangent   float or complex
        trainable: 2   fixed: 1
    """
    if wrt is None:  # A Python float in an Equinox module is listed here, and not refused.
        parts = without_optional(all_tangents(tree, "the tree"))
    else:
        parts = parameters(tree, "the tree", wrt)
    coordinates = Coordinates.at(parts, constraints)
    rows = _with_static_fields(parts, _rows_of_leaves(parts, coordinates))

    not_free = 0
    held = 0
    for number, only in coordinates.constrained.items():
        shape = shape_of(coordinates.buffer(number))
        not_free += math.prod(shape) - math.prod(coordinates.free_shapes[number].shape)
        held += math.prod(shape) - math.prod(only.shape(shape))
    for position in coordinates.ties.followers:
        not_free += math.prod(shape_of(parts.leaves[position]))
    return Explanation(tuple(rows), not_free, held)


def _rows_of_leaves(parts: Parts, coordinates: Coordinates) -> list[Row]:
    """A row for each leaf. The plan gives its reason, unless `wrt=` or a constraint gives one."""
    roles = [leaf.role.value for leaf in parts.plan.leaves]
    whys = [leaf.why for leaf in parts.plan.leaves]
    for position in parts.left_out.intersection(parts.plan.tangent):
        roles[position] = "constant"
        if position not in parts.plan.optional:
            whys[position] = "left out by wrt"
    for number in coordinates.constrained:
        position = coordinates.parts.chosen[number]
        whys[position] = _describe_constraint(coordinates, number)
    for position, description in coordinates.ties.descriptions(parts).items():
        whys[position] = description

    rows = []
    for node, leaf, role, why in zip(parts.plan.leaves, parts.leaves, roles, whys, strict=True):
        if is_array(leaf):
            rows.append(Row(node.path, shape_of(leaf), dtype_of(leaf), role, why))
        else:
            rows.append(Row(node.path, None, None, role, why))
    return rows


def _describe_constraint(coordinates: Coordinates, number: int) -> str:
    """A buffer's constraint, with the count of its free coordinates if that is not its size."""
    only = coordinates.constrained[number]
    size = math.prod(shape_of(coordinates.buffer(number)))
    free_size = math.prod(coordinates.free_shapes[number].shape)
    if free_size == size:
        return repr(only)
    return f"{only!r}: {free_size:,} free"


def _with_static_fields(parts: Parts, leaf_rows: list[Row]) -> list[Row]:
    """All the rows. Those of an object's static fields come right after those of its leaves."""
    before_leaf: dict[int, list[Row]] = {}
    for branch in parts.plan.branches:
        next_position = own_span(branch).stop
        before_leaf.setdefault(next_position, []).extend(_rows_of_static_fields(branch))

    rows = []
    for position, leaf_row in enumerate(leaf_rows):
        rows.extend(before_leaf.get(position, []))
        rows.append(leaf_row)
    after_the_last = before_leaf.get(len(leaf_rows), [])
    return rows + after_the_last


def _rows_of_static_fields(branch: Branch) -> list[Row]:
    declaration = branch.declaration
    if declaration is None or not branch.is_declared_by_user:
        return []
    rows = []
    for name in declaration.spec.static:
        if name in branch.names:
            continue  # the class flattens this field as a child, so its leaves have rows
        path = f"{branch.path}.{name}" if branch.path else name
        rows.append(Row(path, None, None, "static", declaration.roles.named[name].why))
    return rows


def _cells(row: Row) -> tuple[str, ...]:
    shape = "-" if row.shape is None else str(row.shape)
    dtype = "-" if row.dtype is None else str(row.dtype)
    return row.path or "(root)", shape, dtype, row.role, row.why


def _column_widths(table: Sequence[Sequence[str]]) -> list[int]:
    """The width of each column's longest cell, with the widest cut down until the table fits."""
    columns = zip(*table, strict=True)
    widths = [max(map(len, column)) for column in columns]
    gaps = len(_GAP) * (len(widths) - 1)
    while sum(widths) + gaps > _WIDTH:
        widest = widths.index(max(widths))
        widths[widest] -= 1
    return widths


def _lines(cells: Sequence[str], widths: list[int]) -> Iterator[str]:
    """The printed lines of one row: several, if a cell is wider than its column."""
    columns = [_wrap_path(cells[0], widths[0])]
    for cell, width in zip(cells[1:], widths[1:], strict=True):
        columns.append(textwrap.wrap(cell, width))
    for pieces in itertools.zip_longest(*columns, fillvalue=""):
        padded = map(str.ljust, pieces, widths)
        yield _GAP.join(padded).rstrip()


def _wrap_path(path: str, width: int) -> list[str]:
    """Breaks a long path after a dot."""
    if len(path) <= width:
        return [path]
    # `textwrap` breaks at spaces, so each dot gets one for the time being.
    pieces = textwrap.wrap(path.replace(".", ". "), width)
    if not pieces:
        return [path]
    return [piece.replace(". ", ".") for piece in pieces]
