"""Registered classes that bring their own flatten: finding their fields, and rebuilding them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import jax

from .._classes import errors
from .._classes.attributes import assemble, stored
from .._classes.flatten import holds_array
from .._integrations import jax_sparse
from .forms import Level, Shape, one_level, step_of


class OwnLevel(Level):
    """Rebuilds with the class's unflatten, then undoes what its constructor did to a child."""

    def __init__(
        self, node: Any, names: list[str], storage: list[str | None], treedef: Any, static: Any
    ) -> None:
        super().__init__(type(node), names, treedef)
        self.storage = storage
        self._static = {name: getattr(node, name) for name in static}
        rest = (item for item in stored(node).items() if item[0] not in storage)
        self.rest = [(name, value) for name, value in rest if not holds_array(value)]

    def build(self, children: Sequence[Any]) -> Any:
        return self._restore(self.treedef.unflatten(children), children)

    def build_derivative(self, children: Sequence[Any], lead: Shape, guard: bool) -> Any:
        try:
            node = self.treedef.unflatten(children)
        except Exception:
            # A constructor's checks are meant for primals: a derivative has other signs and shapes.
            if None in self.storage or issubclass(self.cls, tuple):
                raise
            node = assemble(self.cls, self.rest)
        return self._restore(node, children)

    def _restore(self, node: Any, children: Sequence[Any]) -> Any:
        for name, child in zip(self.storage, children, strict=True):
            if name is not None and getattr(node, name, node) is not child:
                object.__setattr__(node, name, child)
        return node

    def static(self) -> dict[str, Any]:
        return self._static


class JaxSparseLevel(OwnLevel):
    """`BCOO` and its kin, whose treedef holds the whole shape and flags about the indices."""

    shape: Shape
    data_rank: int

    def build_derivative(self, children: Sequence[Any], lead: Shape, guard: bool) -> Any:
        block = self.build(children)
        jax_sparse.reshape_block(block, lead, self.data_rank)
        return block

    def children_of(self, other: Any) -> Sequence[Any] | None:
        fits = tuple(other.shape[len(other.shape) - len(self.shape) :]) == self.shape
        return one_level(other)[1] if fits else None


def open_own(
    node: Any, fields: Sequence[str], static: Sequence[str]
) -> tuple[Level, Sequence[Any]]:
    """Opens the node so that each of the declared `fields` is the name of its child."""
    cls = type(node)
    keys, children, treedef = one_level(node)
    if holds_array(treedef.node_data()[1]):
        raise errors.array_in_static(cls, "the static part of the flatten")
    names = [step_of(key) for key in keys]
    attributes = stored(node)
    storage = [name if name in attributes else None for name in names]
    if not set(fields).issubset(names):
        storage = _find_fields(node, fields, names, children, treedef)
    for name in (*fields, *static):
        if name not in names and not hasattr(node, name):
            raise errors.unknown_field(cls, name, attributes or names)
        if name in static and name in names:
            raise errors.static_is_a_child(cls, name)
        if name in fields and name not in names and getattr(node, name) is not None:
            raise ValueError(
                f"{cls.__name__} declares the field {name!r} as a buffer, but its own flatten "
                "does not give that field as a child. Make it one, or drop it from the declaration."
            )
    if jax_sparse.builtin_spec(cls) is None:
        return OwnLevel(node, names, storage, treedef, static), children
    level = JaxSparseLevel(node, names, storage, treedef, static)
    level.shape, level.data_rank = tuple(node.shape), len(getattr(node.data, "shape", ()))
    return level, children


class _Tag:
    """Stands in for one child, so that two fields which hold the same array can be told apart."""

    def __init__(self, value: Any, source: str | None) -> None:
        self._value, self._source = value, source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


def _find_fields(
    node: Any, fields: Sequence[str], names: list[str], children: Sequence[Any], treedef: Any
) -> list[str | None]:
    """Renames unnamed children, in place, and gives the attribute that stores each."""
    storage: list[str | None] = [None] * len(children)

    def name_fields(tagged: Any, tags: list[Any]) -> None:
        positions = {id(tag): i for i, tag in enumerate(tags) if isinstance(tag, _Tag)}
        for name in fields:
            if (position := positions.get(id(getattr(tagged, name, None)))) is not None:
                names[position] = name

    # Tag the attributes and flatten, which runs no constructor. A flatten that cannot bear the
    # tags leaves the other direction; if both fail, the caller says which field was not found.
    candidates = {id(child) for child in children if child is not None}
    with contextlib.suppress(Exception):
        items = stored(node).items()
        tagged = assemble(
            type(node), ((n, _Tag(v, n) if id(v) in candidates else v) for n, v in items)
        )
        _, tags, _ = one_level(tagged)
        for position, tag in zip(range(len(children)), tags, strict=True):
            if isinstance(tag, _Tag) and tag._source is not None:
                storage[position] = names[position] = tag._source
        name_fields(tagged, tags)
    if not set(fields).issubset(names):
        with contextlib.suppress(Exception):
            tags = [_Tag(child, None) for child in children]
            name_fields(jax.tree.unflatten(treedef, tags), tags)
    return storage
