"""One level of a tree: a node's named children, and how to rebuild it around new ones.

A level keeps no child, so it can outlive the trace in which it was made.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import jax

from .._classes import marks
from .._classes.attributes import assemble, stored
from .._classes.flatten import Aux, Flattener

Shape = tuple[int, ...]


def one_level(node: Any) -> tuple[list[Any], list[Any], Any]:
    """The keys, children and treedef of a node's top level. It never descends further."""
    verdicts = iter([False])  # the node itself is asked about first
    pairs, treedef = jax.tree_util.tree_flatten_with_path(node, lambda _: next(verdicts, True))
    return [path[0] for path, _ in pairs], [child for _, child in pairs], treedef


def step_of(key: Any) -> str:
    """A key of JAX as one step of a path."""
    for attribute in ("name", "key", "idx"):
        if hasattr(key, attribute):
            return str(getattr(key, attribute))
    return str(key)


class Level:
    """A node that JAX's own flatten takes apart."""

    __slots__ = ("cls", "frozen", "names", "treedef")

    def __init__(self, cls: type, names: Sequence[str], treedef: Any) -> None:
        self.cls, self.names, self.treedef = cls, tuple(names), treedef
        self.frozen: tuple[str, ...] = ()

    def build(self, children: Sequence[Any]) -> Any:
        return self.treedef.unflatten(children)

    def build_derivative(self, children: Sequence[Any], lead: Shape, guard: bool) -> Any:
        """`lead` is the axes that a Jacobian block has in front; `guard` asks for guards."""
        return self.build(children)

    def static(self) -> dict[str, Any]:
        """The declared static fields."""
        return {}

    def children_of(self, other: Any) -> Sequence[Any] | None:
        """The children of another node of this type, or `None` if its form differs."""
        _, children, treedef = one_level(other)
        return children if treedef == self.treedef else None

    def describe(self) -> str:
        """The form of the node, for an error that sets it beside another."""
        if issubclass(self.cls, list | tuple):
            return f"a {self.cls.__name__} of length {len(self.names)}"
        aux = None if issubclass(self.cls, dict) else self.treedef.node_data()[1]
        return f"a {self.cls.__name__} of {list(self.names)}" + (f" with {aux}" if aux else "")


def open_pytree(node: Any) -> tuple[Level, Sequence[Any]]:
    keys, children, treedef = one_level(node)
    return Level(type(node), [step_of(key) for key in keys], treedef), children


class FieldLevel(Level):
    """An instance of a class that `register` flattens. Its children come with no guards."""

    __slots__ = ("aux", "flattener", "guarded")

    def __init__(self, flattener: Flattener, aux: Aux, guarded: marks.Guarded) -> None:
        self.cls, self.names, self.frozen = flattener.cls, aux[0].children, aux[0].frozen
        self.flattener, self.aux, self.guarded = flattener, aux, guarded

    def with_frozen(self, names: Iterable[str]) -> FieldLevel:
        layout = self.aux[0]._replace(frozen=tuple(sorted(set(names))))
        return FieldLevel(self.flattener, (layout, self.aux[1]), self.guarded)

    def build(self, children: Sequence[Any]) -> Any:
        return self.flattener.build(self.aux, children, self.guarded)

    def build_derivative(self, children: Sequence[Any], lead: Shape, guard: bool) -> Any:
        return self.flattener.build(self.aux, children, self.flattener.guards if guard else {})

    def static(self) -> dict[str, Any]:
        return dict(zip(self.aux[0].static, self.aux[1], strict=True))

    def children_of(self, other: Any) -> Sequence[Any] | None:
        if tuple(getattr(other, name) for name in self.aux[0].static) != self.aux[1]:
            return None
        return [getattr(other, name, None) for name in self.names]

    def describe(self) -> str:
        return f"a {self.cls.__name__} with {self.static()}"


def open_fields(node: Any, flattener: Flattener) -> tuple[FieldLevel, Sequence[Any]]:
    children, aux = flattener.flatten(node, guards=False)
    guarded = marks.marks_of(node).guarded
    return FieldLevel(flattener, aux, guarded and dict.fromkeys(guarded)), children


class ObjectLevel(Level):
    """An instance that is no pytree, opened to reach the tracers in it."""

    def build(self, children: Sequence[Any]) -> Any:
        return assemble(self.cls, zip(self.names, children, strict=True))


def open_object(node: Any) -> tuple[Level, Sequence[Any]]:
    if isinstance(node, dict | list | tuple):
        raise TypeError(
            f"a {type(node).__name__} holds traced values, but this subclass of a container is not "
            "a pytree. Use the built-in container, or register the class with jax.tree_util."
        )
    attributes = stored(node)
    return ObjectLevel(type(node), list(attributes), None), list(attributes.values())
