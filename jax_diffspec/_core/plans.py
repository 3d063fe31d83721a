"""The plan of a tree: its nodes with their paths, and the role of each leaf.

It is worked out once for each treedef, and holds no buffer.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from .._interop import equinox, jax_sparse, nnx
from .._spaces.space import Chart, Space
from . import errors
from .declaring import Declaration, declaration_of, declared_base
from .fields import Names, changes_values, is_leaf, one_level, own_names
from .flatten import refuse_aliases
from .kinds import Kind
from .marks import FROZEN_KEYS, frozen_names, unmarked
from .refusals import kind_with_refusals, subclass_refusal
from .roles import Reason, Role
from .specs import Spec, TangentSpace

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
    frozen: Names
    declaration: Declaration | None
    children: list[Node] = dataclasses.field(default_factory=list)
    span: range = range(0)
    first: Branch | None = None  # where the same NNX object stood before
    space: Space | None = None
    tangent: Node | None = None  # what a derivative has in the place of a node with a space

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


def own_span(node: Node) -> range:
    """The leaves of a node that are in the user's tree. Those of its zero tangent follow."""
    return range(node.span.start, node.tangent.span.start) if node.tangent else node.span


class Plan:
    """The nodes of a tree.

    Attributes:
        tangent: the positions of the tangent leaves.
        structure: the positions of the structure leaves.
        points: the nodes that move in a tangent space.
        repeats: the later appearances of NNX objects that are shared.
        faults: each node that cannot be differentiated as it stands, with the cause and the cure.
        lost_marks: the children of plain dicts whose keys were frozen.
        plain: whether nothing of ours is in the tree, so that it may follow JAX's own rules.
    """

    def __init__(self, tree: Any, role: Role, ignore_marks: bool) -> None:
        self.ignore_marks = ignore_marks
        self.leaves: list[Leaf] = []
        self.branches: list[Branch] = []
        self.faults: list[tuple[Node, str]] = []
        self.lost_marks: list[Node] = []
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
        declared = any(x.declaration or x.frozen for x in self.branches)
        held = any(x.kind is Kind.FLOAT and x.role is not role for x in self.leaves)
        ours = declared or held or self.faults or self.repeats or Kind.NO_TANGENT in self.kinds
        self.plain = not ours

    def positions(self, role: Role = Role.TANGENT, under: Node | None = None) -> list[int]:
        return [i for i in (under or self.root).span if self.leaves[i].role is role]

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
        marked = [x for x in self.branches if x.frozen]
        fields = [field for x in marked for name, field in x.fields if name in x.frozen]
        return {i for node in (*fields, *(x for x in marked if x.tangent)) for i in node.span}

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
        if not branch.frozen:
            keys = {str(key) for key in _keys(value) if type(key) in FROZEN_KEYS}
            self.lost_marks += [field for name, field in branch.fields if name in keys]
        return branch

    def _branch(
        self, value: Any, path: str, role: Role
    ) -> tuple[Branch, list[Any], list[Reason | None]]:
        """A node, its children, and the role that its class or a mark gives each of them."""
        node, frozen = unmarked(value), frozen_names(type(value))
        cls, (names, children, treedef) = type(node), one_level(node)
        declaration = declaration_of(cls)
        branch = Branch(path, role, cls, treedef, names, frozen, declaration)
        self.branches.append(branch)
        if nnx.is_object(cls):
            first = self._objects.setdefault(id(value), (value, branch))[1]
            branch.first = None if first is branch else first

        reasons: list[Reason | None] = [None] * len(names)
        frozen = () if self.ignore_marks else frozen
        if declaration is None:
            if role is Role.TANGENT and declared_base(cls):
                self.faults.append((branch, str(subclass_refusal(cls))))
        elif isinstance(declaration.spec, TangentSpace):
            if role is Role.TANGENT and not frozen:
                branch.role, branch.space = Role.CONSTANT, Space(cls.__name__, declaration.spec)
        else:
            reasons = self._declared(branch, declaration, node, children)
        for n, (name, reason) in enumerate(zip(branch.names, reasons, strict=True)):
            if name in frozen and (reason is None or reason.role is Role.TANGENT):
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
