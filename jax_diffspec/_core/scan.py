"""The one walk over a user's tree, which gives each leaf its role."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from .._classes import errors
from .._classes.no_tangent import NoTangent
from .._classes.specs import Spec, TangentSpace, tangent_names
from ..registry import flattener_of, spec_of
from .forms import Level, open_fields, open_object, open_pytree
from .leaves import Kind, hides, is_array_type, is_placeholder, is_tracer, kind_of, refusal
from .own_flatten import open_own
from .plan import Branch, Chart, Leaf, Node, Role, Skeleton

# The walk and the rebuilds use one Python frame a level, and JAX's flatten uses one more.
MAX_DEPTH = 256

_Names = tuple[str, ...]


def walk(tree: Any, label: str, role: Role, thaw: bool = False) -> tuple[Skeleton, list[Any]]:
    """The skeleton and the leaves of a tree.

    With the constant role no declaration is applied, and objects that hide tracers are opened.
    `thaw` overlooks frozen marks.
    """
    walker = _Walker(label, thaw, opens_objects=role is Role.CONSTANT)
    root = walker.visit(tree, "", role, "")
    return Skeleton(label, root, walker.slots, walker.charts, walker.plain), walker.leaves


def is_leaf(value: Any) -> bool:
    return value is NoTangent or jax.tree_util.all_leaves((value,))


def open_node(
    node: Any, spec: Spec | TangentSpace | None, tangent: tuple[str, ...] = ()
) -> tuple[Level, Sequence[Any]]:
    """The top level of a node that is no leaf, given its class's declaration."""
    if spec is None:
        return open_pytree(node)
    if flattener := flattener_of(type(node)):
        return open_fields(node, flattener)
    return open_own(node, tangent + (spec.structure if isinstance(spec, Spec) else ()), spec.static)


@functools.lru_cache(maxsize=1024)
def _roles_of_fields(
    cls: type, names: _Names, tangent: _Names, structure: _Names, frozen: _Names
) -> list[tuple[Role, str]]:
    for name in set(tangent).difference(names) if flattener_of(cls) else ():
        raise errors.unknown_field(cls, name, names)
    declared = f"declared by {cls.__name__}"
    roles = dict.fromkeys(structure, (Role.STRUCTURE, declared))
    roles |= {
        n: (Role.CONSTANT, "frozen") if n in frozen else (Role.TANGENT, declared) for n in tangent
    }
    return [roles.get(name, (Role.CONSTANT, f"not {declared}")) for name in names]


class _Walker:
    def __init__(self, label: str, thaw: bool, opens_objects: bool) -> None:
        self.label, self.thaw, self.opens_objects = label, thaw, opens_objects
        self.leaves: list[Any] = []
        self.slots: list[Leaf] = []
        self.charts: list[Chart] = []
        self.plain = True
        self.ancestors: set[int] = set()

    def visit(self, value: Any, path: str, role: Role, why: str, declared: bool = False) -> Node:
        """`declared` says that the value stands directly in a field of a registered class."""
        cls: type = type(value)
        leaf = is_array_type(cls) or is_leaf(value)
        if leaf and ((kind := kind_of(value)) is not Kind.NOT_JAX_TYPE or not self._opens(value)):
            return self._leaf(value, kind, path, role, why, declared)

        spec = spec_of(cls)
        self.plain &= spec is None
        fields = spec if isinstance(spec, Spec) else None
        tangent = tangent_names(fields, value) if fields else ()
        level, children = open_object(value) if leaf else open_node(value, spec, tangent)
        roles: Iterable[tuple[Role, str]] = itertools.repeat((role, why))
        space = None
        if role is Role.TANGENT:
            if spec is None:
                self._refuse_subclass(cls, path)
            elif isinstance(spec, Spec):
                frozen = () if self.thaw else level.frozen
                roles = _roles_of_fields(cls, level.names, tangent, spec.structure, frozen)
            else:
                space, role = spec, Role.CONSTANT
                roles = itertools.repeat((role, f"moved by {cls.__name__}'s retract"))

        if children:
            self._enter(value, path)
        start, nodes, prefix = len(self.leaves), [], path and path + "."
        for name, child, (its_role, reason) in zip(level.names, children, roles):  # noqa: B905
            nodes.append(self.visit(child, prefix + name, its_role, reason, fields is not None))
        node = Branch(path, range(start, len(self.leaves)), role, level, nodes, fields)
        chart = self._chart(value, node, space) if space else None
        self.ancestors.discard(id(value))
        return chart or node

    def _leaf(
        self, value: Any, kind: Kind, path: str, role: Role, why: str, declared: bool
    ) -> Leaf:
        self.plain &= value is not NoTangent
        problem = None
        if role is Role.TANGENT and kind is not Kind.FLOAT:
            if kind not in (Kind.INTEGER, Kind.KEY):
                self._refuse_subclass(type(value), path)
                problem = refusal(value, kind)
            elif declared and not is_placeholder(value):
                problem = (
                    f"is a tangent field, {why}, but holds "
                    f"{getattr(value, 'dtype', type(value).__name__)} ({kind.value}). Convert it "
                    "to a float dtype, or declare the field as structure or leave it constant."
                )
            if problem is None:
                role, why = Role.CONSTANT, "no tangent" if value is NoTangent else kind.value
        position = len(self.leaves)
        slot = Leaf(path, range(position, position + 1), role, why or kind.value, kind, problem)
        self.leaves.append(value)
        self.slots.append(slot)
        return slot

    def _chart(self, value: Any, point: Branch, space: TangentSpace) -> Chart:
        name, zero = type(value).__name__, space.zero(value)
        charts, tangent = len(self.charts), None
        if type(zero) is not type(value):
            tangent = self.visit(zero, point.path, Role.TANGENT, f"tangent space of {name}")
        slots = self.slots[point.span.stop :]
        floats = any(slot.kind is Kind.FLOAT for slot in slots)
        if not isinstance(tangent, Leaf | Branch) or len(self.charts) > charts or not floats:
            raise TypeError(
                f"{errors.place(self.label, point.path)}: zero= of {name} returned a "
                f"{type(zero).__name__} that cannot be a tangent. Return a pytree of float or "
                "complex arrays, with no class in it that has a tangent space."
            )
        chart = Chart(point.path, range(point.span.start, len(self.leaves)), space, point, tangent)
        self.charts.append(chart)
        return chart

    def _opens(self, value: Any) -> bool:
        return self.opens_objects and not callable(value) and hides(value, is_tracer)

    def _enter(self, value: Any, path: str) -> None:
        if id(value) in self.ancestors:
            raise ValueError(
                f"{errors.place(self.label, path)} is a {type(value).__name__} that contains "
                "itself. A pytree cannot have a cycle: remove the reference back, or keep it "
                "outside the tree."
            )
        if len(self.ancestors) >= MAX_DEPTH:
            raise ValueError(
                f"{errors.place(self.label, path[:40] + '...')} is nested deeper than the limit of "
                f"{MAX_DEPTH} levels. Flatten the chain into a list, or stack it into arrays."
            )
        self.ancestors.add(id(value))

    def _refuse_subclass(self, cls: type, path: str) -> None:
        for base in cls.__mro__[1:-1]:
            if spec_of(base) is not None:
                raise TypeError(
                    f"{errors.place(self.label, path)} is a {cls.__name__}, an unregistered "
                    f"subclass of the registered class {base.__name__}. Declarations are not "
                    f"inherited: call jax_diffspec.register on {cls.__name__} too."
                )
