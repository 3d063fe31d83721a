"""The plan of a tree: its nodes with their paths, and the role of each leaf.

A plan holds no buffer, so one serves all trees of the same form. `planner.py` makes it, and
`plan_cache.py` keeps it. These words are used throughout:

- The *position* of a leaf is its index in the list of the tree's leaves.
- The *span* of a node is the range of the positions of the leaves under it.
- A *point* is an instance of a class with a tangent space, such as a rotation. What is
  differentiated is not its own leaves, but those of a *zero tangent* that follow them in its span.
- A *repeat* is a later appearance of a Flax NNX object that stands in several places.
- A *mark* names a field of a node as frozen: see `marks.py`. Or it names a constant field as
  *thawed*, which then trains in that one instance.
- An *optional* leaf is a tangent that trains only if `wrt=` asks for it: one in a Variable of Flax
  NNX that is no `Param`.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

from .._declare.declarations import Declaration
from .._declare.field_roles import Role
from .._declare.frameworks import traits_of
from .._declare.leaf_kinds import Kind
from .._declare.libraries import jax_sparse
from .._declare.specs import Spec, TangentSpace
from .._declare.types import Names, PyTreeDef
from .marks import fields_doubted, fields_named, fields_thawed
from .spaces.space import Space


class Ignored(enum.Enum):
    """Which marks a plan leaves out of account."""

    NO_MARKS = enum.auto()
    FROZEN_MARKS = enum.auto()
    ALL_MARKS = enum.auto()  # Each field then has the role that its class gives it.


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    """What is known of one leaf without its value."""

    path: str
    span: range  # It has just the leaf's own position.
    role: Role
    why: str  # The reason for the role, in words for the user.
    kind: Kind
    is_fixed_by_its_dtype: bool  # It is an integer or a bool that no declaration or mark covers.
    variable_path: str | None = None  # For an optional leaf, the path of its Variable.
    tangent: ClassVar[None] = None  # Only a branch can have one, but any node may be asked.


@dataclasses.dataclass(slots=True, eq=False)
class Branch:
    """A node with children, such as a list, a dict or a module."""

    path: str
    role: Role  # If it is tangent, the node's declaration or its leaves' kinds decide the rest.
    cls: type  # The class without marks.
    # That of this one level, also without marks. It may be from an earlier tree with equal static
    # data, so it serves to compare nodes. Nodes are built from `Levels`.
    treedef: PyTreeDef
    names: Names  # One for each child.
    marks: Names
    declaration: Declaration | None
    children: list[Node] = dataclasses.field(default_factory=list)
    span: range = range(0)
    first: Branch | None = None  # For a repeat, the first appearance of the same object.
    space: Space | None = None  # For a point, the functions that move it.
    tangent: Node | None = None  # For a point, its zero tangent, which a derivative has instead.

    @property
    def frozen(self) -> list[str]:
        """The names of its frozen fields."""
        return fields_named(self.marks)

    @property
    def thawed(self) -> list[str]:
        """The names of its constant fields that train all the same."""
        return fields_thawed(self.marks)

    @property
    def doubted(self) -> list[str]:
        """The names of its marked fields that one of its methods has given new values."""
        return fields_doubted(self.marks)

    @property
    def spec(self) -> Spec | None:
        """The declared roles of its fields; `None` for a plain container or a point."""
        if self.declaration is not None and isinstance(self.declaration.spec, Spec):
            return self.declaration.spec
        return None

    @property
    def is_declared_by_user(self) -> bool:
        return self.declaration is not None and not self.declaration.is_stock_layer

    @property
    def has_own_unflatten(self) -> bool:
        """Whether the user declared its class, and that was a pytree already."""
        declaration = self.declaration
        return bool(declaration and declaration.flattens_itself and self.is_declared_by_user)

    @property
    def fields(self) -> Iterator[tuple[str, Node]]:
        """Each child, with its name."""
        return zip(self.names, self.children, strict=True)

    @property
    def structure(self) -> list[int]:
        """The positions of the leaves in its own structure fields."""
        positions: list[int] = []
        for field in self.children:
            if field.role is Role.STRUCTURE:
                positions.extend(field.span)
        return positions


Node = Leaf | Branch


class StrayMark(NamedTuple):
    """A mark that no longer fits, because its node was edited after it was frozen."""

    node: Node
    change: str  # What has happened, in words for the user.


def own_span(node: Node) -> range:
    """The positions of a node's leaves in the user's tree, without those of a zero tangent."""
    if node.tangent:
        return range(node.span.start, node.tangent.span.start)
    return node.span


def stands_for_a_buffer(node: Node) -> bool:
    """Whether a node is frozen as an array is, by a mark on the node above it.

    A mark changes the class of its node. That will not do for a `BCOO` or a point, which other code
    knows by its exact type, or for a box of Flax linen, which linen drops when it reads the array.
    """
    if isinstance(node, Leaf):
        return True
    is_point = node.declaration is not None and isinstance(node.declaration.spec, TangentSpace)
    return is_point or jax_sparse.spec(node.cls) is not None or traits_of(node.cls).is_box


class Plan:
    """The nodes of a tree, and the facts about them that each call needs.

    Attributes:
        root: the top node.
        leaves: the leaves, by position.
        branches: all other nodes, each before its children.
        faults: each node that cannot be differentiated as it stands, with the cause and the cure.
        lost_marks: the children of unmarked dicts whose keys show that they were once frozen.
        stray_marks: the marks that no longer fit what their nodes hold.
        may_hold_aliases: the classes that flatten themselves and have a subtree of floats in a
            constant field, which might be the same object as a tangent field.
        unclear: the positions of the Python floats in fields of Equinox modules with no role.
            `equinox.filter_grad` holds those fixed, and `jax.grad` trains them.
        optional: the positions of the optional leaves.
        tangent: the positions of the tangent leaves.
        structure: the positions of the structure leaves.
        not_floats: the positions of the tangent leaves that are no floats, and will be refused.
        kinds: the kinds of all leaves.
        points: the nodes that move in a tangent space.
        repeats: the later appearances of NNX objects that are shared.
        padded: JAX's sparse matrices whose padding would get a derivative unless it is masked.
        has_own_unflatten: whether a class that the user declared is rebuilt by its own code.
        has_mutables: whether the tree holds a mutable object, such as a module of NNX.
        is_plain: whether nothing of ours is in the tree, so that it may follow JAX's own rules.
    """

    def __init__(
        self,
        root: Node,
        role: Role,
        *,
        leaves: list[Leaf],
        branches: list[Branch],
        faults: list[tuple[Node, str]],
        lost_marks: list[Node],
        stray_marks: list[StrayMark],
        may_hold_aliases: set[type],
        unclear: list[int],
    ) -> None:
        """`role` is the one that was asked for the whole tree."""
        self.root = root
        self.leaves = leaves
        self.branches = branches
        self.faults = faults
        self.lost_marks = lost_marks
        self.stray_marks = stray_marks
        self.may_hold_aliases = may_hold_aliases

        self.tangent = self.positions(Role.TANGENT)
        self.unclear = unclear
        self.optional = [at for at in self.tangent if leaves[at].variable_path is not None]
        self.structure = self.positions(Role.STRUCTURE)
        self.not_floats = [at for at in self.tangent if leaves[at].kind is not Kind.FLOAT]
        self.kinds = {leaf.kind for leaf in leaves}
        self.points = [branch for branch in branches if branch.space]
        self.repeats = [branch for branch in branches if branch.first]
        self.padded = [branch for branch in branches if jax_sparse.has_live_padding(branch.cls)]
        self.has_own_unflatten = any(branch.has_own_unflatten for branch in branches)
        self.has_mutables = any(traits_of(branch.cls).is_mutable for branch in branches)
        self.is_plain = self._is_plain(role)

    def _is_plain(self, role: Role) -> bool:
        if self.faults or self.repeats or Kind.NO_TANGENT in self.kinds:
            return False
        if any(branch.declaration or branch.marks for branch in self.branches):
            return False
        return all(leaf.role is role for leaf in self.leaves if leaf.kind is Kind.FLOAT)

    def positions(self, role: Role = Role.TANGENT, under: Node | None = None) -> list[int]:
        """The positions of the leaves with a role, in the whole tree or under one node."""
        node = under or self.root
        return [position for position in node.span if self.leaves[position].role is role]

    def holds_floats(self, node: Node) -> bool:
        return any(self.leaves[position].kind is Kind.FLOAT for position in node.span)

    def first_position(self, position: int) -> int:
        """Where a leaf first stands, if it is in a shared NNX object; else its own position."""
        return self._first_positions.get(position, position)

    @functools.cached_property
    def _first_positions(self) -> dict[int, int]:
        firsts: dict[int, int] = {}
        for repeat in self.repeats:
            assert repeat.first is not None
            for position, earlier in zip(repeat.span, repeat.first.span, strict=False):
                # The earlier leaf may itself be in a repeat.
                firsts[position] = firsts.get(earlier, earlier)
        return firsts

    @functools.cached_property
    def in_spaces(self) -> set[int]:
        """The positions of the leaves of zero tangents, which are not in the user's tree."""
        positions: set[int] = set()
        for point in self.points:
            if point.tangent:
                positions.update(point.tangent.span)
        return positions

    @functools.cached_property
    def movers(self) -> list[Node]:
        """What an update moves in the user's tree: points, and tangent leaves."""
        movers: list[Node] = list(self.points)
        for position in self.tangent:
            if position not in self.in_spaces:
                movers.append(self.leaves[position])
        return movers

    @functools.cached_property
    def frozen(self) -> set[int]:
        """The positions of the leaves under a mark, even in a plan that ignores marks."""
        positions: set[int] = set()
        for branch in self.branches:
            frozen_fields = set(branch.frozen)
            if not frozen_fields:
                continue
            if branch.tangent:  # A point is frozen as a whole.
                positions.update(branch.span)
                continue
            for name, field in branch.fields:
                if name in frozen_fields:
                    positions.update(field.span)
        return positions

    @functools.cached_property
    def thawed(self) -> set[int]:
        """The positions of the leaves in thawed fields, even in a plan that ignores marks."""
        positions: set[int] = set()
        for branch in self.branches:
            for name in branch.thawed:
                positions.update(dict(branch.fields)[name].span if name in branch.names else ())
        return positions

    @functools.cached_property
    def fixed_floats(self) -> list[int]:
        """The positions of the floats that a declaration or a mark keeps from moving."""
        moving: set[int] = set()
        for node in self.movers:
            moving.update(node.span)
        moving -= self.frozen
        for repeat in self.repeats:  # Its floats count where they first stand.
            moving.update(repeat.span)
        floats = [leaf.span.start for leaf in self.leaves if leaf.kind is Kind.FLOAT]
        return [position for position in floats if position not in moving]
