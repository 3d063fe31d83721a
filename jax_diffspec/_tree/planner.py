"""Making the plan of a tree: one walk from the root, which gives each leaf its role.

A role passes down the tree. Only a node that is tangent can give a field another role, by its
declaration or by a mark. A leaf that is reached as tangent stays so if it is a float.
`plans.py` explains the words position, span, point and repeat.
"""

from __future__ import annotations

from collections.abc import Mapping

from .._declare import errors, frameworks
from .._declare.declarations import Declaration, declaration_of, declared_base
from .._declare.field_roles import Reason, Role
from .._declare.frameworks import traits_of
from .._declare.generated_flatten import refuse_aliases
from .._declare.leaf_kinds import Kind
from .._declare.nodes import is_leaf, one_level
from .._declare.own_flatten import own_names
from .._declare.specs import TangentSpace
from .._declare.subclasses import frozen_names
from .._declare.types import AnyLeaf, Names, PyTree
from .frozen_keys import was_frozen
from .marks import WHOLE_FIELD, unmarked
from .plans import Branch, Ignored, Leaf, Node, Plan, StrayMark, stands_for_a_buffer
from .spaces.space import Chart, Space
from .unflatten_check import changed_children
from .unknown_leaves import kind_with_refusals, subclass_refusal

_FROZEN = Reason(Role.CONSTANT, "frozen")
_THAWED = Reason(Role.TANGENT, "unfrozen in this instance")


def make_plan(tree: PyTree, role: Role, ignored: Ignored) -> Plan:
    """The plan of a tree whose root has this role."""
    walk = _Walk(ignored)
    root = walk.visit(tree, "", Reason(role, ""), is_named=False, inside=())
    walk.train_each_shared_leaf_once()
    return Plan(
        root,
        role,
        leaves=walk.leaves,
        branches=walk.branches,
        faults=walk.faults,
        lost_marks=walk.lost_marks,
        stray_marks=walk.stray_marks,
        may_hold_aliases=walk.may_hold_aliases,
        unclear=walk.unclear,
    )


class _Walk:
    """Collects what becomes the attributes of the same names in a `Plan`."""

    def __init__(self, ignored: Ignored) -> None:
        self.ignored = ignored
        self.leaves: list[Leaf] = []
        self.branches: list[Branch] = []
        self.faults: list[tuple[Node, str]] = []
        self.lost_marks: list[Node] = []
        self.stray_marks: list[StrayMark] = []
        self.may_hold_aliases: set[type] = set()
        self.unclear: list[int] = []
        # Each mutable object by its id, with its first node. Holding it keeps that id its own.
        self._mutable_objects: dict[int, tuple[object, Branch]] = {}

    def visit(
        self, value: PyTree, path: str, reason: Reason, is_named: bool, inside: tuple[type, ...]
    ) -> Node:
        """The node for a value, with all nodes under it.

        It calls itself directly, so that a deep tree takes only one Python frame for each level.

        Args:
            value: a subtree or a leaf.
            path: where it stands.
            reason: the role that it gets from above, and why.
            is_named: whether it stands directly in a field that was given that role.
            inside: the classes of the nodes above it, from the root down.
        """
        if is_leaf(value):
            return self._add_leaf(value, path, reason, is_named, inside)
        chart = None
        if type(value) is Chart:  # `take_apart` has paired a point with its zero tangent.
            chart = value
            value = chart.point

        branch, children, field_reasons = self._add_branch(value, path, reason.role)
        if branch.space:
            reason = Reason(Role.CONSTANT, f"moved by {branch.cls.__name__}'s retract")
        start = len(self.leaves)
        inside = (*inside, branch.cls)
        for name, child, field_reason in zip(branch.names, children, field_reasons, strict=True):
            child_path = f"{path}.{name}" if path else name
            if branch.role is Role.TANGENT and field_reason is not None:
                node = self.visit(child, child_path, field_reason, is_named=True, inside=inside)
            else:
                node = self.visit(child, child_path, reason, is_named=False, inside=inside)
            branch.children.append(node)
        if chart:
            in_space = Reason(Role.TANGENT, f"tangent space of {branch.cls.__name__}")
            branch.tangent = self.visit(chart.zero, path, in_space, is_named=False, inside=())
        branch.span = range(start, len(self.leaves))

        if not branch.marks:
            self._note_lost_marks(branch, value)
        elif branch.role is Role.TANGENT:
            self._note_stray_marks(branch)
        self._note_possible_aliases(branch)
        if branch.role is Role.TANGENT and traits_of(branch.cls).is_mutable:
            self._note_optional_leaves(branch, is_named)
            if not any(traits_of(cls).is_mutable_module for cls in inside[:-1]):
                self._note_unseen_parameters(branch, value)
        return branch

    def _add_leaf(
        self, value: AnyLeaf, path: str, reason: Reason, is_named: bool, inside: tuple[type, ...]
    ) -> Leaf:
        kind = kind_with_refusals(value)
        role = reason.role
        why = reason.why  # It is empty where nothing but the leaf's kind explains the role.
        if role is Role.TANGENT and _is_constant_by_kind(kind, is_named):
            role = Role.CONSTANT
            why = ""
        elif role is Role.TANGENT and not is_named:
            why_its_library_fixes_it = frameworks.why_fixed(value, inside)
            if why_its_library_fixes_it:
                role = Role.CONSTANT
                why = why_its_library_fixes_it

        position = len(self.leaves)
        is_a_bare_number = type(value) in (float, complex) and why != _THAWED.why
        if role is Role.TANGENT and is_a_bare_number and _trains_only_arrays(inside):
            self.unclear.append(position)
            why = "Python float: freeze it, or give wrt="
        span = range(position, position + 1)
        is_fixed_by_its_dtype = kind is Kind.INTEGER and not why
        leaf = Leaf(path, span, role, why or kind.value, kind, is_fixed_by_its_dtype)
        self.leaves.append(leaf)
        return leaf

    def _add_branch(
        self, value: PyTree, path: str, role: Role
    ) -> tuple[Branch, list[PyTree], list[Reason | None]]:
        """A node, the values of its fields, and the role that its class or a mark gives each."""
        plain = unmarked(value)
        cls = type(plain)
        names, children, treedef = one_level(plain)
        declaration = declaration_of(cls)
        branch = Branch(path, role, cls, treedef, names, frozen_names(type(value)), declaration)
        self.branches.append(branch)
        if traits_of(cls).is_mutable:
            _, first = self._mutable_objects.setdefault(id(value), (value, branch))
            if first is not branch:
                branch.first = first

        frozen_fields = set(branch.frozen) if self.ignored is Ignored.NO_MARKS else set()
        thawed_fields = [] if self.ignored is Ignored.ALL_MARKS else branch.thawed
        reasons: list[Reason | None] = [None] * len(names)
        if declaration is None:
            if role is Role.TANGENT and declared_base(cls):
                self.faults.append((branch, str(subclass_refusal(cls))))
        elif isinstance(declaration.spec, TangentSpace):
            if role is Role.TANGENT and not frozen_fields:
                # The point's own leaves are constant. Its zero tangent is differentiated instead.
                branch.role = Role.CONSTANT
                branch.space = Space(cls.__name__, declaration.spec)
        else:
            reasons = self._declared_reasons(branch, declaration, plain, children)

        for index, (name, reason) in enumerate(zip(branch.names, reasons, strict=True)):
            if name in frozen_fields and (_may_be_tangent(reason) or name in thawed_fields):
                reasons[index] = _FROZEN
            elif name in thawed_fields:
                reasons[index] = _THAWED
        return branch, children, reasons

    def _declared_reasons(
        self, branch: Branch, declaration: Declaration, value: PyTree, children: list[PyTree]
    ) -> list[Reason | None]:
        """The role that a declaration gives each field, or `None` where it gives none."""
        roles = declaration.roles
        chosen = roles.chosen(value)
        if not declaration.flattens_itself:
            constant = branch.spec.constant if branch.spec else ()
            _require_fields(branch, (*chosen, *roles.names(Role.TANGENT), *constant))
        elif branch.is_declared_by_user:
            # The class's own flatten may only number its children, but roles go by name.
            branch.names = own_names(value, roles, chosen)
        reasons = [roles.of(name, chosen) for name in branch.names]

        if branch.role is Role.TANGENT and branch.is_declared_by_user:
            refuse_aliases(value, dict(zip(branch.names, children, strict=True)), roles)
            if declaration.flattens_itself:
                self._note_changes_by_unflatten(branch, children, reasons)
        return [_static_as_constant(reason) for reason in reasons]

    def _note_changes_by_unflatten(
        self, branch: Branch, children: list[PyTree], reasons: list[Reason | None]
    ) -> None:
        for index in changed_children(branch.treedef, children):
            if _may_be_tangent(reasons[index]):
                self.faults.append((branch, _changed_by_unflatten(branch, branch.names[index])))

    def _note_lost_marks(self, branch: Branch, value: PyTree) -> None:
        """A dict that is built anew from a marked one has no mark, but has its frozen keys."""
        if not isinstance(value, Mapping):
            return
        once_frozen = {str(key) for key in value if was_frozen(key)}
        for name, field in branch.fields:
            if name in once_frozen:
                self.lost_marks.append(field)

    def _note_stray_marks(self, branch: Branch) -> None:
        """Finds the frozen buffers that were removed, or replaced by a subtree or by a method."""
        for name in branch.doubted:
            change = (
                f"may be a copy or a new {branch.cls.__name__}: a method made it by "
                f"type(self)(...), with another value in the marked field {name!r}"
            )
            self.stray_marks.append(StrayMark(branch, change))
        fields = dict(branch.fields)
        for name in branch.frozen:
            field = fields.get(name)
            if field is None:
                change = f"has lost its frozen buffer {name!r}, which may now train elsewhere"
                self.stray_marks.append(StrayMark(branch, change))
                continue
            was_a_buffer = name + WHOLE_FIELD not in branch.marks
            if not was_a_buffer or isinstance(field, Leaf) or stands_for_a_buffer(field):
                continue
            if self._holds_floats(field):
                change = f"was a frozen buffer, and is now a {field.cls.__name__}"
                self.stray_marks.append(StrayMark(field, change))

    def _note_possible_aliases(self, branch: Branch) -> None:
        """Finds the classes to check again on each call, since a treedef shows no alias."""
        if not branch.has_own_unflatten:
            return
        for child in branch.children:
            is_constant_subtree = isinstance(child, Branch) and child.role is Role.CONSTANT
            if is_constant_subtree and self._holds_floats(child):
                self.may_hold_aliases.add(branch.cls)

    def _note_optional_leaves(self, branch: Branch, is_named: bool) -> None:
        """Finds the leaves of a Variable that is no `Param`, unless it was said to train."""
        is_said_to_train = is_named or branch.is_declared_by_user or branch.thawed
        if is_said_to_train or not traits_of(branch.cls).is_optional:
            return
        for leaf in self.leaves[branch.span.start : branch.span.stop]:
            if leaf.role is Role.TANGENT:
                leaf.variable_path = branch.path
                leaf.why = "no Param, so only wrt= trains it"

    def _note_unseen_parameters(self, branch: Branch, module: PyTree) -> None:
        """Finds a `Param` that a module reaches through an attribute which JAX takes for static."""
        if not traits_of(branch.cls).is_mutable_module:
            return
        for key, path in frameworks.paths_of_parameters(module).items():
            if key not in self._mutable_objects:
                cause = f"holds the Param {path!r} in an object {frameworks.NO_PYTREE}"
                self.faults.append((branch, cause))
                return

    def _holds_floats(self, node: Node) -> bool:
        return any(self.leaves[position].kind is Kind.FLOAT for position in node.span)

    def train_each_shared_leaf_once(self) -> None:
        """Makes the leaves of each repeat constant, so that they train where they first stand."""
        was_tangent = [leaf.role is Role.TANGENT for leaf in self.leaves]
        for repeat in reversed(self.branches):
            first = repeat.first
            if first is None:
                continue
            tangent_here = [was_tangent[position] for position in repeat.span]
            tangent_there = [was_tangent[position] for position in first.span]
            if tangent_here != tangent_there:
                self.faults.append((repeat, _both_fixed_and_trained(first)))
            for position in repeat.span:
                if was_tangent[position]:
                    self.leaves[position].role = Role.CONSTANT
                    self.leaves[position].why = f"shared with {first.path}"


def _trains_only_arrays(inside: tuple[type, ...]) -> bool:
    """Whether a class with that trait is nearer to a leaf than any that the user declared."""
    for cls in reversed(inside):
        declaration = declaration_of(cls)
        if declaration is not None and not declaration.is_stock_layer:
            return False
        if traits_of(cls).trains_only_arrays:
            return True
    return False


def _is_constant_by_kind(kind: Kind, is_named: bool) -> bool:
    """Whether a leaf in a tangent's place passes as a constant without an error.

    Any other that is no float stays tangent, so that `Parts.checked` refuses it unless `wrt=`
    leaves it out.
    """
    if kind in (Kind.FLOAT, Kind.REFUSED, Kind.OTHER_JAX_TYPE):
        return False
    if kind in (Kind.INTEGER, Kind.KEY):
        return not is_named
    return True


def _may_be_tangent(reason: Reason | None) -> bool:
    return reason is None or reason.role is Role.TANGENT


def _static_as_constant(reason: Reason | None) -> Reason | None:
    """A static field that a class's own flatten gives as a child has leaves, which are constant."""
    if reason is not None and reason.role is Role.STATIC:
        return reason._replace(role=Role.CONSTANT)
    return reason


def _require_fields(branch: Branch, declared: Names) -> None:
    unknown = [name for name in declared if name not in branch.names]
    if unknown:
        raise errors.unknown_field(branch.cls, unknown[0], branch.names)


def _changed_by_unflatten(branch: Branch, name: str) -> str:
    return (
        f"is a {branch.cls.__name__}, whose unflatten changes the values in {name!r}, and so would "
        "change a derivative. Move that step out of the constructor, or let jax_diffspec.register "
        "flatten the class."
    )


def _both_fixed_and_trained(first: Branch) -> str:
    return (
        f"is the same {first.cls.__name__} as at {first.path!r}, but is fixed in only one of the "
        f"two places. Hold it fixed in both, or put {frameworks.A_COPY} of it in one."
    )
