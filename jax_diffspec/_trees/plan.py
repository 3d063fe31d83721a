"""The plan of a tree: its nodes, with their paths, and the role of each leaf.

It is worked out from the tree's outline alone, once, so it holds no value of the user's.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

from .._classes.roles import Role
from .._classes.specs import Spec, TangentSpace
from .declarations import declared_base
from .forms import Form, Reference
from .leaves import Kind

Entry = Form | Kind | Reference
Outline = tuple[Entry, ...]


@dataclasses.dataclass(slots=True, eq=False)
class Leaf:
    path: str
    span: range  # the positions, in the list of leaves, of the leaves under a node
    role: Role
    why: str
    kind: Kind


@dataclasses.dataclass(slots=True, eq=False)
class Branch:
    path: str
    span: range
    role: Role  # tangent where the node's own declaration, or its leaves' kinds, decide
    form: Form
    number: int  # its position in the list of static data
    children: list[Node]
    only_leaves: bool
    reference: int | None

    @property
    def spec(self) -> Spec | None:
        return self.form.spec if isinstance(self.form.spec, Spec) else None


@dataclasses.dataclass(slots=True, eq=False)
class Chart:
    """An instance of a class with a tangent space, and the zero tangent that stands in for it."""

    path: str
    span: range
    space: TangentSpace
    point: Branch
    tangent: Leaf | Branch


Node = Leaf | Branch | Chart


class Plan:
    """`left_out` is the positions of the leaves that `wrt=` excludes, if it was given."""

    def __init__(self, outline: Outline, role: Role, left_out: frozenset[int] | None) -> None:
        self.outline, self.role, self.left_out = outline, role, left_out
        self.leaves: list[Leaf] = []
        self.branches: list[Branch] = []
        self.charts: list[Chart] = []
        self.constant_fields: list[tuple[Branch, Branch]] = []  # an owner, and a subtree in one
        self.references: list[Branch] = []  # where each first appears
        self.root = self._node(iter(outline), "", role, "", in_field=False)

        self.tangent, self.structure = self.positions(), self.positions(Role.STRUCTURE)
        self.stand_ins = {i for chart in self.charts for i in chart.tangent.span}
        self.kinds = {leaf.kind for leaf in self.leaves}
        undeclared = [
            b for b in self.branches if b.role is Role.TANGENT and _lacks_declaration(b.form)
        ]
        # With no declaration, `NoTangent` or `wrt=` in it, a tree may follow JAX's own rules.
        declared = any(branch.form.spec or branch.form.frozen for branch in self.branches)
        self.plain = not (declared or undeclared or Kind.NO_TANGENT in self.kinds)
        self.shares = sum(x.reference is not None for x in self.branches) > len(self.references)
        self.plain &= left_out is None and not self.shares
        # What cannot be differentiated as it stands, and must not pass for a constant.
        self.refused: list[Leaf | Branch] = [
            *undeclared,
            *(self.leaves[i] for i in self.tangent if self.leaves[i].kind is not Kind.FLOAT),
        ]

    def narrowed(self, left_out: frozenset[int]) -> Plan:
        return plan_of(self.outline, self.role, left_out)

    def positions(self, role: Role = Role.TANGENT, under: Node | None = None) -> list[int]:
        return [i for i in (under or self.root).span if self.leaves[i].role is role]

    @functools.cached_property
    def frozen(self) -> set[int]:
        """The leaves under a mark, even if the scan was told to ignore marks."""
        fields = (
            child
            for branch in self.branches
            for name, child in zip(branch.form.names, branch.children, strict=True)
            if name in branch.form.frozen
        )
        return {i for child in fields for i in child.span}

    @functools.cached_property
    def held_by_libraries(self) -> set[Leaf]:
        """The floats in the classes of other libraries that come declared."""
        layers = (
            x for x in self.branches if x.form.declaration and x.form.declaration.is_stock_layer
        )
        inside = (self.leaves[i] for layer in layers for i in layer.span)
        return {leaf for leaf in inside if leaf.kind is Kind.FLOAT}

    @functools.cached_property
    def fixed_floats(self) -> list[int]:
        """The floats that a declaration or a mark keeps from carrying a derivative."""
        firsts = set(self.references)
        repeats = (x for x in self.branches if x.reference is not None and x not in firsts)
        moving = {i for chart in self.charts for i in chart.span}.union(self.tangent) - self.frozen
        moving |= {i for branch in repeats for i in branch.span}
        return [i for i, x in enumerate(self.leaves) if x.kind is Kind.FLOAT and i not in moving]

    def _node(
        self, entries: Iterator[Entry], path: str, role: Role, why: str, in_field: bool
    ) -> Node:
        """`in_field` says that the node stands directly in a field that was given a role."""
        form, reference = next(entries), None
        if isinstance(form, Kind):
            return self._leaf(form, path, role, why, in_field)
        if isinstance(form, Reference):
            reference, form = form, next(entries)
        assert isinstance(form, Form)

        if reference and reference.is_repeat and role is Role.TANGENT:
            role, why = Role.CONSTANT, f"shared with {self.references[reference.number].path}"
        space = form.space if role is Role.TANGENT else None
        if space:
            role, why = Role.CONSTANT, f"moved by {form.cls.__name__}'s retract"
        start = len(self.leaves)
        branch = Branch(path, range(0), role, form, len(self.branches), [], False, None)
        self.branches.append(branch)
        if reference:
            branch.reference = reference.number
            self.references += [] if reference.is_repeat else [branch]
        for name, reason in zip(form.names, form.reasons, strict=True):
            its_path = f"{path}.{name}" if path else name
            if reason is None or role is not Role.TANGENT:
                child = self._node(entries, its_path, role, why, in_field=False)
            else:
                its_role = Role.CONSTANT if reason.role is Role.STATIC else reason.role
                child = self._node(entries, its_path, its_role, reason.why, in_field=True)
                if its_role is Role.CONSTANT and isinstance(child, Branch) and child.span:
                    self.constant_fields += [] if name in form.frozen else [(branch, child)]
            branch.children.append(child)
        branch.span = range(start, len(self.leaves))
        branch.only_leaves = all(isinstance(child, Leaf) for child in branch.children)
        if not space:
            return branch

        why = f"tangent space of {form.cls.__name__}"
        tangent = self._node(entries, path, Role.TANGENT, why, in_field=False)
        assert not isinstance(tangent, Chart)
        self.charts.append(Chart(path, range(start, len(self.leaves)), space, branch, tangent))
        return self.charts[-1]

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


def _lacks_declaration(form: Form) -> bool:
    return form.spec is None and declared_base(form.cls) is not None
