"""`explain`: a table of what is differentiated in a tree, and why."""

from __future__ import annotations

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

from .._declare.leaf_kinds import dtype_of, is_array, shape_of
from .._tree.plans import own_span
from .._tree.selectors import parameters
from .coordinates import Coordinates

_WIDTH = 80


class Row(NamedTuple):
    """One leaf or static field. `shape` and `dtype` are `None` for what is no array."""

    path: str
    shape: tuple[int, ...] | None
    dtype: Any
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
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        while sum(widths) + 2 * (len(widths) - 1) > _WIDTH:
            widths[widths.index(max(widths))] -= 1
        table.insert(1, tuple("-" * width for width in widths))
        lines = [line for cells in table for line in _lines(cells, widths)]
        total = f"trainable: {self.trainable_size:,}   fixed: {self.fixed_size:,}"
        return "\n".join([*lines, total])


def explain(tree: Any, wrt: Any = None, *, constraints: Any = None) -> Explanation:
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
    parts = parameters(tree, "the tree", wrt)
    coordinates = Coordinates.at(parts, constraints)
    whys, not_free, held = [leaf.why for leaf in parts.plan.leaves], 0, 0
    roles = [leaf.role.value for leaf in parts.plan.leaves]
    for position in parts.left_out.intersection(parts.plan.tangent):
        roles[position], whys[position] = "constant", "left out by wrt"
    for n, only in coordinates.constrained.items():
        whole = shape_of(coordinates.buffer(n))
        size, free = math.prod(whole), math.prod(coordinates.likes[n].shape)
        why = repr(only) if free == size else f"{only!r}: {free:,} free"
        whys[coordinates.parts.chosen[n]] = why
        not_free += size - free
        held += size - math.prod(only.shape(whole))
    firsts = dict(coordinates.ties.copies)
    for i in coordinates.ties.followers:
        whys[i] = f"shared with {parts.plan.leaves[firsts[i]].path}" if i in firsts else "derived"
        not_free += math.prod(shape_of(parts.leaves[i]))

    rows = []
    for position, (node, leaf) in enumerate(zip(parts.plan.leaves, parts.leaves, strict=True)):
        shape, dtype = (shape_of(leaf), dtype_of(leaf)) if is_array(leaf) else (None, None)
        rows.append((position, 1, Row(node.path, shape, dtype, roles[position], whys[position])))
    for branch in parts.plan.branches:
        declared = branch.declaration
        if declared is None or not branch.is_declared_by_user:
            continue
        for name in (name for name in declared.spec.static if name not in branch.names):
            path = f"{branch.path}.{name}" if branch.path else name
            why = declared.roles.named[name].why
            rows.append((own_span(branch).stop, 0, Row(path, None, None, "static", why)))
    in_order = tuple(row for *_, row in sorted(rows, key=lambda item: item[:2]))
    return Explanation(in_order, not_free, held)


def _cells(row: Row) -> tuple[str, ...]:
    shape, dtype = ("-" if value is None else str(value) for value in (row.shape, row.dtype))
    return row.path or "(root)", shape, dtype, row.role, row.why


def _lines(cells: Sequence[str], widths: list[int]) -> Iterator[str]:
    # A long path breaks after a dot, which textwrap does only for spaces.
    path = (
        textwrap.wrap(cells[0].replace(".", ". "), widths[0]) if len(cells[0]) > widths[0] else []
    )
    columns = [[piece.replace(". ", ".") for piece in path] or [cells[0]]]
    columns += map(textwrap.wrap, cells[1:], widths[1:])
    for pieces in itertools.zip_longest(*columns, fillvalue=""):
        yield "  ".join(map(str.ljust, pieces, widths)).rstrip()
