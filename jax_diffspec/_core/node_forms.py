"""Opening one node of a tree, and building it again around other children."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from . import errors
from . import instance_marks as marks
from .attributes import assemble, recast, stored
from .declaring import Declaration
from .flatten import Layout
from .node_kinds import StandIn, ask
from .roles import Reason, Role

Shape = tuple[int, ...]
Names = tuple[str, ...]

_FROZEN = Reason(Role.CONSTANT, "frozen")


class Form:
    """What nodes of one type with the same children's names and roles have in common.

    Forms are cached, and compare by identity. What differs between such nodes is their *static*
    data, which is here a treedef of one level. Subclasses serve nodes that JAX does not rebuild.
    """

    def __init__(self, cls: type, names: Names, declaration: Declaration | None = None) -> None:
        self.cls, self.names, self.declaration = cls, names, declaration
        self.spec = spec = declaration.spec if declaration else None
        self.stand_in: StandIn | None = ask(lambda kind: spec and kind.stand_in(cls, spec))
        self.keeps_identity = bool(ask(lambda kind: kind.keeps_identity(cls)))
        self.fixes_numbers = bool(ask(lambda kind: kind.holds_python_numbers_fixed(cls)))
        self.frozen: Names = ()
        # The role of each child, where the class or a mark gives it one.
        self.reasons: list[Reason | None] = [None] * len(names)
        self.is_tangent = [True] * len(names)

    def declare(self, chosen: Names) -> None:
        if self.declaration and not self.stand_in:
            self._set_reasons([self.declaration.roles.of(name, chosen) for name in self.names])

    def freeze(self, frozen: Names, ignore_marks: bool) -> None:
        self.frozen = frozen
        if frozen and not ignore_marks:
            self.stand_in = None
            reasons = list(self.reasons)
            for n, name in enumerate(self.names):
                if name in frozen and self.is_tangent[n]:
                    reasons[n] = _FROZEN
            self._set_reasons(reasons)

    def _set_reasons(self, reasons: list[Reason | None]) -> None:
        self.reasons = reasons
        self.is_tangent = [reason is None or reason.role is Role.TANGENT for reason in reasons]

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return static.unflatten(children)

    def build_derivative(self, static: Any, children: Sequence[Any], lead: Shape) -> Any:
        """`lead` is the axes that a Jacobian block has in front."""
        return self.build(static, children)

    def match(self, static: Any, other: Any) -> Sequence[Any] | None:
        """The children of another node, frozen or not; `None` if it is not like this one."""
        if type(other) is not self.cls:
            if marks.original_type(type(other)) is not self.cls:
                return None
            other = recast(other, self.cls)
        return self.children_of(static, other)

    def children_of(self, static: Any, other: Any) -> Sequence[Any] | None:
        _, children, treedef = one_level(other)
        return children if treedef == static else None

    def describe(self, static: Any) -> str:
        """The node, for an error that sets it beside another."""
        if issubclass(self.cls, list | tuple):
            return f"a {self.cls.__name__} of length {len(self.names)}"
        aux = None if issubclass(self.cls, dict) else static.node_data()[1]
        return f"a {self.cls.__name__} of {list(self.names)}" + (f" with {aux}" if aux else "")

    @property
    def is_stock_layer(self) -> bool:
        return self.declaration is not None and self.declaration.is_stock_layer

    @property
    def static_names(self) -> Names:
        if self.declaration is None or self.is_stock_layer:
            return ()
        return tuple(x for x in self.declaration.spec.static if x not in self.names)


Opened = tuple[Form, Any, Sequence[Any]]  # a node's form, static data and children


def cached(make: Callable[..., Form]) -> Callable[..., Form]:
    return functools.lru_cache(maxsize=4096)(make)


def one_level(node: Any) -> tuple[Names, list[Any], Any]:
    """The names, children and treedef of a node's top level. It never descends further."""
    cls: type = type(node)
    if cls is list or cls is tuple:
        names, treedef = _sequence(cls, len(node))
        return names, list(node), treedef
    verdicts = iter([False])  # the node itself is asked about first
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda _: next(verdicts, True))
    return tuple([_step(path[0]) for path, _ in pairs]), [child for _, child in pairs], treedef


@functools.lru_cache(maxsize=64)
def _sequence(cls: type, length: int) -> tuple[Names, Any]:
    return tuple(map(str, range(length))), jax.tree.structure(cls(range(length)))


def _step(key: Any) -> str:
    """A key of JAX as one step of a path."""
    for attribute in ("idx", "name", "key"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


def open_pytree(node: Any, declaration: Declaration | None) -> Opened:
    names, children, treedef = one_level(node)
    return _pytree_form(type(node), names, declaration), treedef, children


@cached
def _pytree_form(cls: type, names: Names, declaration: Declaration | None) -> Form:
    form = Form(cls, names, declaration)
    form.declare(())
    return form


class FieldsForm(Form):
    """An instance of a class that `register` flattens."""

    def __init__(
        self,
        declaration: Declaration,
        layout: Layout,
        chosen: Names,
        ignore_marks: bool,
    ) -> None:
        assert declaration.flattener is not None
        self.flattener, self.layout = declaration.flattener, layout
        super().__init__(self.flattener.cls, layout.children, declaration)
        named = (
            *chosen,
            *declaration.roles.names(Role.TANGENT),
            *getattr(self.spec, "constant", ()),
        )
        unknown = [name for name in named if name not in self.names]
        if unknown:
            raise errors.unknown_field(self.cls, unknown[0], self.names)
        self.declare(chosen)
        self.freeze(tuple(x.removeprefix(marks.FROM_ABOVE) for x in layout.frozen), ignore_marks)

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return self.flattener.build(self.layout, static, children)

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
    children, (layout, static) = declaration.flattener.flatten(node, by_jax=False)
    chosen = declaration.roles.chosen(node) if declaration.roles.choosers else ()
    return _fields_form(declaration, layout, chosen, ignore_marks), static, children


_fields_form = cached(FieldsForm)


class FrozenForm(Form):
    """An instance of a frozen subclass. It is opened and rebuilt as its original type is."""

    def __init__(self, original: Form, subclass: type, ignore_marks: bool) -> None:
        super().__init__(original.cls, original.names, original.declaration)
        self.original, self.subclass = original, subclass
        self._set_reasons(original.reasons)
        self.freeze(getattr(subclass, marks.FROZEN_NAMES), ignore_marks)

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return recast(self.original.build(static, children), self.subclass)

    def build_derivative(self, static: Any, children: Sequence[Any], lead: Shape) -> Any:
        return recast(self.original.build_derivative(static, children, lead), self.subclass)

    def children_of(self, static: Any, other: Any) -> Sequence[Any] | None:
        return self.original.children_of(static, other)

    def describe(self, static: Any) -> str:
        return self.original.describe(static)


frozen_form = cached(FrozenForm)


def unmarked(form: Form) -> Form:
    return form.original if isinstance(form, FrozenForm) else form


class ObjectForm(Form):
    """An instance that is no pytree, opened to reach the tracers in it."""

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return assemble(self.cls, zip(self.names, children, strict=True))


def open_object(node: Any) -> Opened:
    if isinstance(node, dict | list | tuple | collections.deque):
        raise TypeError(
            f"a {type(node).__name__} holds traced values, but this kind of container is not a "
            "pytree. Use a list, tuple or dict, or register the class with jax.tree_util."
        )
    attributes = stored(node)
    return _object_form(type(node), tuple(attributes)), None, list(attributes.values())


_object_form = cached(ObjectForm)
