"""The plan of a tree: its nodes, with their paths, and the role of each leaf.

It is worked out from the tree's outline alone, once, so it holds no value of the user's.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar

from .declaring import declared_base
from .kinds import Kind
from .node_forms import Form
from .roles import Role
from .scan import Entry, Repeat
from .specs import Spec


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    path: str
    span: range  # the positions, in the list of leaves, of the leaves under a node
    role: Role
    why: str
    kind: Kind
    stand_in: ClassVar[None] = None


@dataclasses.dataclass(slots=True, eq=False)
class Branch:
    path: str
    role: Role  # tangent where the node's own declaration, or its leaves' kinds, decide
    form: Form
    number: int  # its position in the list of static data
    first: int  # the same, or for a repeat the number of the node that it repeats
    children: list[Node] = dataclasses.field(default_factory=list)
    only_leaves: slice | None = None  # where its children are, if all are leaves
    stand_in: Node | None = None  # what a derivative has in its place, if not its own form
    span: range = range(0)

    @property
    def spec(self) -> Spec | None:
        return self.form.spec if isinstance(self.form.spec, Spec) else None

    @property
    def fields(self) -> Iterator[tuple[str, Node]]:
        return zip(self.form.names, self.children, strict=True)

    @property
    def structure(self) -> list[int]:
        """The leaves of its own structure fields."""
        return [i for field in self.children if field.role is Role.STRUCTURE for i in field.span]


Node = Leaf | Branch


def own_span(node: Node) -> range:
    """The leaves of a node that are in the user's tree, and not in its stand-in."""
    return range(node.span.start, node.stand_in.span.start) if node.stand_in else node.span


class Plan:
    """The nodes of a tree.

    Attributes:
        left_out: the positions of the leaves that `wrt=` excludes, if it was given.
        tangent: the positions of the tangent leaves.
        structure: the positions of the structure leaves.
        with_stand_ins: the nodes that have a stand-in.
        identities: the nodes that keep their identity, where each first appears.
        repeats: their later appearances.
        refused: what cannot be differentiated as it stands, and must not pass for a constant.
        plain: whether nothing of ours is in the tree, so that it may follow JAX's own rules.
    """

    def __init__(
        self, outline: tuple[Entry, ...], role: Role, left_out: frozenset[int] | None
    ) -> None:
        self.outline, self.role, self.left_out = outline, role, left_out
        self.leaves: list[Leaf] = []
        self.branches: list[Branch] = []
        self.root = self._node(iter(outline), "", role, "", in_field=False)

        self.tangent, self.structure = self.positions(), self.positions(Role.STRUCTURE)
        self.kinds = {leaf.kind for leaf in self.leaves}
        self.with_stand_ins = [x for x in self.branches if x.stand_in]
        self.padded = [x for x in self.branches if hasattr(x.form, "perturbed") and x.only_leaves]
        self.repeats = [x for x in self.branches if x.first != x.number]
        firsts = [x for x in self.branches if x.first == x.number]
        self.identities = [x for x in firsts if x.form.keeps_identity]

        undeclared = [x for x in self.branches if _lacks_declaration(x)]
        not_floats = [self.leaves[i] for i in self.tangent if self.leaves[i].kind is not Kind.FLOAT]
        self.refused: list[Node] = [*undeclared, *not_floats]
        declared = any(x.form.spec or x.form.frozen for x in self.branches)
        ours = declared or undeclared or self.repeats or Kind.NO_TANGENT in self.kinds
        self.plain = not ours and left_out is None

    def narrowed(self, left_out: frozenset[int]) -> Plan:
        return plan_of(self.outline, self.role, left_out)

    def positions(self, role: Role = Role.TANGENT, under: Node | None = None) -> list[int]:
        return [i for i in (under or self.root).span if self.leaves[i].role is role]

    @functools.cached_property
    def in_stand_ins(self) -> set[int]:
        """The leaves that are not in the user's tree."""
        return {i for x in self.branches if x.stand_in for i in x.stand_in.span}

    @functools.cached_property
    def movers(self) -> list[Node]:
        """What an update moves in the user's tree: tangent leaves, and nodes with a stand-in."""
        leaves = [self.leaves[i] for i in self.tangent if i not in self.in_stand_ins]
        return [*self.with_stand_ins, *leaves]

    @functools.cached_property
    def frozen(self) -> set[int]:
        """The leaves under a mark, even if the scan was told to ignore marks."""
        frozen: set[int] = set()
        for branch in self.branches:
            for name, field in branch.fields:
                if name in branch.form.frozen:
                    frozen.update(field.span)
        return frozen

    @functools.cached_property
    def fixed_floats(self) -> list[int]:
        """The floats that a declaration or a mark keeps from carrying a derivative."""
        moving = {i for node in self.movers for i in node.span} - self.frozen
        moving |= {i for node in self.repeats for i in node.span}
        return [i for i, x in enumerate(self.leaves) if x.kind is Kind.FLOAT and i not in moving]

    @functools.cached_property
    def stock_layers(self) -> list[Branch]:
        """The instances of other libraries' classes that come declared."""
        return [x for x in self.branches if x.form.is_stock_layer]

    @functools.cached_property
    def constant_subtrees(self) -> list[tuple[Branch, Branch]]:
        """Each node that is declared constant, after the instance whose field it is."""
        found = []
        for owner in self.branches:
            for (name, field), reason in zip(owner.fields, owner.form.reasons, strict=True):
                if owner.role is not Role.TANGENT or name in owner.form.frozen:
                    continue
                is_constant = reason and reason.role in (Role.CONSTANT, Role.STATIC)
                if is_constant and isinstance(field, Branch) and field.span:
                    found.append((owner, field))
        return found

    def _node(
        self, entries: Iterator[Entry], path: str, role: Role, why: str, in_field: bool
    ) -> Node:
        """`in_field` says that the node stands directly in a field that was given a role."""
        form, first = next(entries), len(self.branches)
        if isinstance(form, Kind):
            return self._leaf(form, path, role, why, in_field)
        if isinstance(form, Repeat):
            first, form = form.first, next(entries)
            if role is Role.TANGENT:
                role, why = Role.CONSTANT, f"shared with {self.branches[first].path}"
        assert isinstance(form, Form)
        stand_in = form.stand_in if role is Role.TANGENT else None
        if stand_in:
            role, why = Role.CONSTANT, stand_in.why_constant

        branch, start = Branch(path, role, form, len(self.branches), first), len(self.leaves)
        self.branches.append(branch)
        for name, reason in zip(form.names, form.reasons, strict=True):
            its_path = f"{path}.{name}" if path else name
            if reason is None or role is not Role.TANGENT:
                child = self._node(entries, its_path, role, why, in_field=False)
            else:
                its_role = Role.CONSTANT if reason.role is Role.STATIC else reason.role
                child = self._node(entries, its_path, its_role, reason.why, in_field=True)
            branch.children.append(child)
        if stand_in:
            branch.stand_in = self._node(entries, path, Role.TANGENT, stand_in.why_tangent, False)
        branch.span = range(start, len(self.leaves))
        if all(isinstance(child, Leaf) for child in branch.children):
            branch.only_leaves = slice(start, start + len(branch.children))
        return branch

    def _leaf(self, kind: Kind, path: str, role: Role, why: str, in_field: bool) -> Leaf:
        position = len(self.leaves)
        if role is Role.TANGENT:
            refused = kind in (Kind.REFUSED, Kind.OTHER_JAX_TYPE)
            refused |= in_field and kind in (Kind.INTEGER, Kind.KEY)
            if kind is not Kind.FLOAT and not refused:
                role, why = Role.CONSTANT, kind.value
            elif self.left_out and position in self.left_out:
                role, why = Role.CONSTANT, "left out by wrt"
        self.leaves.append(Leaf(path, range(position, position + 1), role, why or kind.value, kind))
        return self.leaves[-1]


plan_of = functools.lru_cache(maxsize=64)(Plan)


def _lacks_declaration(branch: Branch) -> bool:
    """Whether it is an unregistered subclass of a registered class, in a tangent's place."""
    if branch.role is not Role.TANGENT or branch.form.spec:
        return False
    return declared_base(branch.form.cls) is not None
