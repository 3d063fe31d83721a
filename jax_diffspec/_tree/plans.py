"""The plan of a tree: its nodes with their paths, and the role of each leaf.

It is worked out once for each treedef, and holds no buffer.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from .._declare import errors
from .._declare.declarations import Declaration, declaration_of, declared_base
from .._declare.field_roles import Reason, Role
from .._declare.generated_flatten import refuse_aliases
from .._declare.leaf_kinds import Kind
from .._declare.libraries import equinox, jax_sparse, linen, nnx
from .._declare.nodes import is_leaf, one_level
from .._declare.own_flatten import changes_values, own_names
from .._declare.specs import Spec, TangentSpace
from .._declare.subclasses import frozen_names
from .._declare.types import Names
from .frozen_keys import was_frozen
from .marks import fields_named, unmarked
from .spaces.space import Chart, Space
from .unknown_leaves import kind_with_refusals, subclass_refusal

FROZEN = Reason(Role.CONSTANT, "frozen")


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    path: str
    span: range  # the positions, in the list of leaves, of the leaves under a node
    role: Role
    why: str
    kind: Kind
    tangent: ClassVar[None] = None


@dataclasses.dataclass(slots=True, eq=False)
class Branch:
    path: str
    role: Role  # tangent where the node's own declaration, or its leaves' kinds, decide
    cls: type  # without its marks, as is the treedef, which has one level
    treedef: Any
    names: Names
    marks: Names
    declaration: Declaration | None
    children: list[Node] = dataclasses.field(default_factory=list)
    span: range = range(0)
    first: Branch | None = None  # where the same NNX object stood before
    space: Space | None = None
    tangent: Node | None = None  # what a derivative has in the place of a node with a space

    @property
    def frozen(self) -> list[str]:
        """The names of its frozen fields."""
        return fields_named(self.marks)

    @property
    def spec(self) -> Spec | None:
        spec = self.declaration and self.declaration.spec
        return spec if isinstance(spec, Spec) else None

    @property
    def is_declared_by_user(self) -> bool:
        return self.declaration is not None and not self.declaration.is_stock_layer

    @property
    def fields(self) -> Iterator[tuple[str, Node]]:
        return zip(self.names, self.children, strict=True)

    @property
    def structure(self) -> list[int]:
        """The leaves of its own structure fields."""
        return [i for field in self.children if field.role is Role.STRUCTURE for i in field.span]


Node = Leaf | Branch


class StrayMark(NamedTuple):
    """What has happened to a node since it was frozen. For a wrapped buffer, who has the mark."""

    node: Node
    change: str
    marked_class: type | None


def own_span(node: Node) -> range:
    """The leaves of a node that are in the user's tree. Those of its zero tangent follow."""
    return range(node.span.start, node.tangent.span.start) if node.tangent else node.span


def stands_for_a_buffer(node: Node) -> bool:
    """Whether the node above holds its frozen mark, as for an array.

    Other code knows a `BCOO` or a point by its exact type, and takes an array out of linen's box.
    """
    if isinstance(node, Leaf):
        return True
    is_point = node.declaration is not None and isinstance(node.declaration.spec, TangentSpace)
    return is_point or jax_sparse.spec(node.cls) is not None or linen.is_box(node.cls)


class Plan:
    """The nodes of a tree.

    Attributes:
        tangent: the positions of the tangent leaves.
        structure: the positions of the structure leaves.
        points: the nodes that move in a tangent space.
        repeats: the later appearances of NNX objects that are shared.
        faults: each node that cannot be differentiated as it stands, with the cause and the cure.
        lost_marks: the children of plain dicts whose keys were frozen.
        stray_marks: the marks that no longer fit what their nodes hold.
        may_hold_aliases: the classes with a subtree in a constant field, and their own flatten.
        plain: whether nothing of ours is in the tree, so that it may follow JAX's own rules.
    """

    def __init__(self, tree: Any, role: Role, ignore_marks: bool) -> None:
        self.ignore_marks = ignore_marks
        self.leaves: list[Leaf] = []
        self.branches: list[Branch] = []
        self.faults: list[tuple[Node, str]] = []
        self.lost_marks: list[Node] = []
        self.stray_marks: list[StrayMark] = []
        self.may_hold_aliases: set[type] = set()
        self._objects: dict[int, tuple[Any, Branch]] = {}
        self.root = self._node(tree, "", Reason(role, ""), is_named=False, inside=())
        del self._objects

        self.repeats = [x for x in self.branches if x.first]
        self._train_each_shared_leaf_once()
        self.tangent, self.structure = self.positions(), self.positions(Role.STRUCTURE)
        self.kinds = {leaf.kind for leaf in self.leaves}
        self.points = [x for x in self.branches if x.space]
        self.padded = [x for x in self.branches if jax_sparse.has_live_padding(x.cls)]
        self.has_nnx = any(nnx.is_object(x.cls) for x in self.branches)
        self.not_floats = [i for i in self.tangent if self.leaves[i].kind is not Kind.FLOAT]
        declared = any(x.declaration or x.marks for x in self.branches)
        held = any(x.kind is Kind.FLOAT and x.role is not role for x in self.leaves)
        ours = declared or held or self.faults or self.repeats or Kind.NO_TANGENT in self.kinds
        self.plain = not ours

    def positions(self, role: Role = Role.TANGENT, under: Node | None = None) -> list[int]:
        return [i for i in (under or self.root).span if self.leaves[i].role is role]

    def holds_floats(self, node: Node) -> bool:
        return any(self.leaves[i].kind is Kind.FLOAT for i in node.span)

    def first_position(self, position: int) -> int:
        """Where a leaf first stands, if it is in a shared NNX object; else its own position."""
        return self._first_positions.get(position, position)

    @functools.cached_property
    def _first_positions(self) -> dict[int, int]:
        firsts: dict[int, int] = {}
        for repeat in self.repeats:
            for position, earlier in zip(repeat.span, (repeat.first or repeat).span, strict=False):
                firsts[position] = firsts.get(earlier, earlier)
        return firsts

    @functools.cached_property
    def in_spaces(self) -> set[int]:
        """The leaves of zero tangents, which are not in the user's tree."""
        return {i for point in self.points if point.tangent for i in point.tangent.span}

    @functools.cached_property
    def movers(self) -> list[Node]:
        """What an update moves in the user's tree: tangent leaves, and points."""
        return [*self.points, *(self.leaves[i] for i in self.tangent if i not in self.in_spaces)]

    @functools.cached_property
    def frozen(self) -> set[int]:
        """The leaves under a mark, even if marks are ignored."""
        positions: set[int] = set()
        for branch in self.branches:
            names = set(branch.frozen)
            if names and branch.tangent:
                positions.update(branch.span)
            elif names:
                positions.update(i for name, x in branch.fields if name in names for i in x.span)
        return positions

    @functools.cached_property
    def fixed_floats(self) -> list[int]:
        """The floats that a declaration or a mark keeps from carrying a derivative."""
        moving = {i for node in self.movers for i in node.span} - self.frozen
        moving |= {i for node in self.repeats for i in node.span}
        return [i for i, x in enumerate(self.leaves) if x.kind is Kind.FLOAT and i not in moving]

    def _node(
        self, value: Any, path: str, reason: Reason, is_named: bool, inside: tuple[type, ...]
    ) -> Node:
        """`is_named` says that it stands directly in a field that was given its role."""
        if is_leaf(value):
            return self._leaf(value, path, reason, is_named, inside)
        chart, value = (value, value.point) if type(value) is Chart else (None, value)
        branch, children, reasons = self._branch(value, path, reason.role)
        start, is_tangent = len(self.leaves), branch.role is Role.TANGENT
        if branch.space:
            reason = Reason(Role.CONSTANT, f"moved by {branch.cls.__name__}'s retract")
        inside = (*inside, branch.cls)
        for name, child, own in zip(branch.names, children, reasons, strict=True):
            its_path = f"{path}.{name}" if path else name
            is_named = is_tangent and own is not None
            its_reason = own if own and is_named else reason
            branch.children.append(self._node(child, its_path, its_reason, is_named, inside))
        if chart:
            tangent = Reason(Role.TANGENT, f"tangent space of {branch.cls.__name__}")
            branch.tangent = self._node(chart.zero, path, tangent, False, ())
        branch.span = range(start, len(self.leaves))
        if not branch.marks:
            keys = {str(key) for key in _keys(value) if was_frozen(key)}
            self.lost_marks += [field for name, field in branch.fields if name in keys]
        elif is_tangent:
            self._note_stray_marks(branch, type(value))
        if branch.is_declared_by_user and branch.declaration and branch.declaration.flattens_itself:
            subtrees = [x for x in branch.children if isinstance(x, Branch)]
            if any(x.role is Role.CONSTANT and self.holds_floats(x) for x in subtrees):
                self.may_hold_aliases.add(branch.cls)
        return branch

    def _note_stray_marks(self, branch: Branch, marked_class: type) -> None:
        fields = dict(branch.fields)
        for mark, name in zip(branch.marks, branch.frozen, strict=True):
            field = fields.get(name)
            if field is None:
                change = f"has lost its frozen buffer {name!r}, which may now train elsewhere"
                self.stray_marks.append(StrayMark(branch, change, None))
            elif isinstance(field, Branch) and name == mark and not stands_for_a_buffer(field):
                change = f"was a frozen buffer, and is now a {field.cls.__name__}"
                if self.holds_floats(field):
                    self.stray_marks.append(StrayMark(field, change, marked_class))

    def _branch(
        self, value: Any, path: str, role: Role
    ) -> tuple[Branch, list[Any], list[Reason | None]]:
        """A node, its children, and the role that its class or a mark gives each of them."""
        node, marks = unmarked(value), frozen_names(type(value))
        cls, (names, children, treedef) = type(node), one_level(node)
        declaration = declaration_of(cls)
        branch = Branch(path, role, cls, treedef, names, marks, declaration)
        self.branches.append(branch)
        if nnx.is_object(cls):
            first = self._objects.setdefault(id(value), (value, branch))[1]
            branch.first = None if first is branch else first

        reasons: list[Reason | None] = [None] * len(names)
        frozen_fields = set() if self.ignore_marks else set(branch.frozen)
        if declaration is None:
            if role is Role.TANGENT and declared_base(cls):
                self.faults.append((branch, str(subclass_refusal(cls))))
        elif isinstance(declaration.spec, TangentSpace):
            if role is Role.TANGENT and not frozen_fields:
                branch.role, branch.space = Role.CONSTANT, Space(cls.__name__, declaration.spec)
        else:
            reasons = self._declared(branch, declaration, node, children)
        for n, (name, reason) in enumerate(zip(branch.names, reasons, strict=True)):
            if name in frozen_fields and (reason is None or reason.role is Role.TANGENT):
                reasons[n] = FROZEN
        return branch, children, reasons

    def _declared(
        self, branch: Branch, declaration: Declaration, node: Any, children: list[Any]
    ) -> list[Reason | None]:
        roles, chosen = declaration.roles, declaration.roles.chosen(node)
        if not declaration.flattens_itself:
            for name in (
                *chosen,
                *roles.names(Role.TANGENT),
                *getattr(branch.spec, "constant", ()),
            ):
                if name not in branch.names:
                    raise errors.unknown_field(branch.cls, name, branch.names)
        elif branch.is_declared_by_user:
            branch.names = own_names(node, roles, chosen)
        reasons = [roles.of(name, chosen) for name in branch.names]
        if branch.role is Role.TANGENT and branch.is_declared_by_user:
            refuse_aliases(node, dict(zip(branch.names, children, strict=True)), roles)
            for n, reason in enumerate(reasons if declaration.flattens_itself else ()):
                is_tangent = reason is None or reason.role is Role.TANGENT
                if is_tangent and changes_values(branch.treedef, children, n):
                    self.faults.append((branch, _changed_by_unflatten(branch, branch.names[n])))
        return [
            x._replace(role=Role.CONSTANT) if x and x.role is Role.STATIC else x for x in reasons
        ]

    def _leaf(
        self, value: Any, path: str, reason: Reason, is_named: bool, inside: tuple[type, ...]
    ) -> Leaf:
        kind, role, why = kind_with_refusals(value), reason.role, reason.why
        if role is Role.TANGENT:
            refused = kind in (Kind.REFUSED, Kind.OTHER_JAX_TYPE)
            refused |= is_named and kind in (Kind.INTEGER, Kind.KEY)
            if kind is not Kind.FLOAT and not refused:
                role, why = Role.CONSTANT, kind.value
            elif not is_named and (
                held := equinox.why_fixed(value, inside) or nnx.why_fixed(inside)
            ):
                role, why = Role.CONSTANT, held
        position = len(self.leaves)
        self.leaves.append(Leaf(path, range(position, position + 1), role, why or kind.value, kind))
        return self.leaves[-1]

    def _train_each_shared_leaf_once(self) -> None:
        moves = [leaf.role is Role.TANGENT for leaf in self.leaves]
        for repeat in reversed(self.repeats):
            assert repeat.first is not None
            if [moves[i] for i in repeat.span] != [moves[i] for i in repeat.first.span]:
                self.faults.append((repeat, _both_fixed_and_trained(repeat.first)))
            for leaf in (self.leaves[i] for i in repeat.span if moves[i]):
                leaf.role, leaf.why = Role.CONSTANT, f"shared with {repeat.first.path}"


def _keys(node: Any) -> Any:
    return node if isinstance(node, Mapping) else ()


def _changed_by_unflatten(branch: Branch, name: str) -> str:
    return (
        f"is a {branch.cls.__name__}, whose unflatten changes the values in {name!r}, and so would "
        "change a derivative. Move that step out of the constructor, or let jax_diffspec.register "
        "flatten the class."
    )


def _both_fixed_and_trained(first: Branch) -> str:
    return (
        f"is the same {first.cls.__name__} as at {first.path!r}, but is fixed in only one of the "
        "two places. Hold it fixed in both, or put an nnx.clone of it in one."
    )
