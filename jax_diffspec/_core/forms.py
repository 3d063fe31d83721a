"""Opening one node of a tree, and building it again around other children."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from .._classes import errors, marks
from .._classes.attributes import assemble, stored
from .._classes.flatten import Layout
from .._classes.specs import Spec, tangent_names
from ..registry import Declaration

Shape = tuple[int, ...]
Names = tuple[str, ...]


class Role(enum.StrEnum):
    TANGENT = "tangent"
    STRUCTURE = "structure"
    CONSTANT = "constant"


class Form:
    """What nodes of one type with the same children's names and roles have in common.

    Forms are cached, and compare by identity. What differs between such nodes is their *static*
    data, which is here a treedef of one level. Subclasses serve nodes that JAX does not rebuild.
    """

    def __init__(self, cls: type, names: Names, declaration: Declaration | None = None) -> None:
        self.cls, self.names = cls, names
        self.spec = declaration.spec if declaration else None
        # Each child's role and the reason for it, where the class declares those.
        self.roles: list[tuple[Role, str]] | None = None
        self.is_tangent = [True] * len(names)

    def declare(self, tangent: Names, frozen: Names = ()) -> None:
        if not isinstance(self.spec, Spec):
            return
        declared = f"declared by {self.cls.__name__}"
        roles = dict.fromkeys(self.spec.structure, (Role.STRUCTURE, declared))
        roles |= dict.fromkeys(tangent, (Role.TANGENT, declared))
        roles |= {name: (Role.CONSTANT, "frozen") for name in tangent if name in frozen}
        self.roles = [roles.get(name, (Role.CONSTANT, f"not {declared}")) for name in self.names]
        self.is_tangent = [role is Role.TANGENT for role, _ in self.roles]

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return static.unflatten(children)

    def build_derivative(
        self, static: Any, children: Sequence[Any], lead: Shape, guard: bool
    ) -> Any:
        """`lead` is the axes that a Jacobian block has in front; `guard` asks for guards."""
        return self.build(static, children)

    def children_of(self, static: Any, other: Any) -> Sequence[Any] | None:
        """The children of another node of this type, or `None` if it does not match."""
        _, children, treedef = one_level(other)
        return children if treedef == static else None

    def describe(self, static: Any) -> str:
        """The node, for an error that sets it beside another."""
        if issubclass(self.cls, list | tuple):
            return f"a {self.cls.__name__} of length {len(self.names)}"
        aux = None if issubclass(self.cls, dict) else static.node_data()[1]
        return f"a {self.cls.__name__} of {list(self.names)}" + (f" with {aux}" if aux else "")

    @property
    def static_names(self) -> Names:
        return self.spec.static if self.spec else ()


Opened = tuple[Form, Any, Sequence[Any]]  # a node's form, static data and children


def cached(make: Callable[..., Form]) -> Callable[..., Form]:
    return functools.lru_cache(maxsize=4096)(make)


def one_level(node: Any) -> tuple[Names, list[Any], Any]:
    """The names, children and treedef of a node's top level. It never descends further."""
    verdicts = iter([False])  # the node itself is asked about first
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda _: next(verdicts, True))
    return tuple([_step(path[0]) for path, _ in pairs]), [child for _, child in pairs], treedef


def _step(key: Any) -> str:
    """A key of JAX as one step of a path."""
    for attribute in ("idx", "name", "key"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def open_pytree(node: Any) -> Opened:
    names, children, treedef = one_level(node)
    return _pytree_form(type(node), names), treedef, children


_pytree_form = cached(Form)


class FieldsForm(Form):
    """An instance of a class that `register` flattens. Its children come with no guards."""

    def __init__(
        self,
        declaration: Declaration,
        layout: Layout,
        guarded: Names,
        tangent: Names,
        ignore_marks: bool,
    ) -> None:
        assert declaration.flattener is not None
        self.flattener, self.layout = declaration.flattener, layout
        super().__init__(self.flattener.cls, layout.children, declaration)
        unknown = [name for name in tangent if name not in self.names]
        if unknown:
            raise errors.unknown_field(self.cls, unknown[0], self.names)
        self.declare(tangent, () if ignore_marks else layout.frozen)
        self.marks = marks.new_marks(layout.frozen, guarded)
        self.derivative_marks = [
            marks.new_marks(layout.frozen, names) for names in ((), self.flattener.structure)
        ]

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return self.flattener.build(self.layout, static, children, self.marks)

    def build_derivative(
        self, static: Any, children: Sequence[Any], lead: Shape, guard: bool
    ) -> Any:
        return self.flattener.build(self.layout, static, children, self.derivative_marks[guard])

    def children_of(self, static: Any, other: Any) -> Sequence[Any] | None:
        if tuple(getattr(other, name) for name in self.layout.static) != static:
            return None
        return [getattr(other, name, None) for name in self.names]

    def describe(self, static: Any) -> str:
        return f"a {self.cls.__name__} with {dict(zip(self.layout.static, static, strict=True))}"

    @property
    def static_names(self) -> Names:
        return self.layout.static


def open_fields(node: Any, declaration: Declaration, ignore_marks: bool) -> Opened:
    assert declaration.flattener is not None
    children, (layout, static) = declaration.flattener.flatten(node, guards=False)
    guarded = tuple(marked.guarded) if (marked := node.__jds_marks__) else ()
    tangent = tangent_names(declaration.spec, node)
    return _fields_form(declaration, layout, guarded, tangent, ignore_marks), static, children


_fields_form = cached(FieldsForm)


class ObjectForm(Form):
    """An instance that is no pytree, opened to reach the tracers in it."""

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return assemble(self.cls, zip(self.names, children, strict=True))


def open_object(node: Any) -> Opened:
    if isinstance(node, dict | list | tuple):
        raise TypeError(
            f"a {type(node).__name__} holds traced values, but this subclass of a container is not "
            "a pytree. Use the built-in container, or register the class with jax.tree_util."
        )
    attributes = stored(node)
    return _object_form(type(node), tuple(attributes)), None, list(attributes.values())


_object_form = cached(ObjectForm)
