"""Making a class a pytree, with named key paths and no call of its constructor."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import errors
from . import instance_marks as marks
from .attributes import assemble, declared_fields, slot_names
from .cached import stored_without_caches, watch_assignments
from .roles import FieldRoles, Role


class Layout(NamedTuple):
    """The names in a treedef. A derivative has its primal's, so the two trees match."""

    children: tuple[str, ...]
    static: tuple[str, ...]
    frozen: tuple[str, ...]


Aux = tuple[Layout, tuple[Any, ...]]
_Getter = Callable[[Any], tuple[Any, ...]]


# How to flatten an instance with the same attributes as an earlier one: the keys of its
# `__dict__`, its layout, and a getter of its children and then its static values.
_Shortcut = tuple[frozenset[str], Layout, _Getter]


class Flattener:
    """The flatten and unflatten of one class.

    Leaf order is a stored format: declared fields in their order, then other attributes by name.
    """

    def __init__(self, cls: type, roles: FieldRoles) -> None:
        """Registers the class with JAX."""
        self.cls = cls
        self.fields = declared_fields(cls) or ()
        self.slots, self.has_dict = slot_names(cls), bool(cls.__dictoffset__)
        self.declare(roles)
        jax.tree_util.register_pytree_with_keys(
            cls, self.flatten_with_keys, self.unflatten, self.flatten
        )
        marks.make_room(cls)
        if "__dataclass_fields__" in vars(cls):  # otherwise `@dataclass` may be still to come
            marks.keep_in_copies(cls)
        self.has_descriptors = watch_assignments(cls) or bool(self.slots)

    def declare(self, roles: FieldRoles) -> None:
        self.roles, self.seen_by_jax = roles, False
        self.structure = frozenset(roles.names(Role.STRUCTURE))
        self.static = frozenset(roles.names(Role.STATIC))
        self.shortcuts: dict[tuple[str, ...] | None, _Shortcut] = {}  # by the frozen names

    def flatten(self, obj: Any, by_jax: bool = True) -> tuple[Sequence[Any], Aux]:
        # `jit` flattens its arguments on every call, hence the shortcut.
        marked = obj.__jds_marks__
        frozen = marked.frozen if marked else None
        try:
            keys, layout, get_values = self.shortcuts[frozen]
            alike = not self.has_dict or obj.__dict__.keys() == keys
            values, count = get_values(obj), len(layout.children)
            children, static = values[:count], values[count:]
            hash(static)
        except (KeyError, AttributeError, TypeError):  # the last: perhaps an array in `static`
            alike = False
        if not alike:
            children, (layout, static) = self._inspect(obj, frozen)
            if by_jax and not self.seen_by_jax:
                self.seen_by_jax = True
                self._warn_of_aliases(obj, dict(zip(layout.children, children, strict=True)))
        return children, (layout, static)

    def flatten_with_keys(self, obj: Any) -> tuple[list[tuple[Any, Any]], Aux]:
        children, aux = self.flatten(obj)
        keys = map(jax.tree_util.GetAttrKey, aux[0].children)
        return list(zip(keys, children, strict=True)), aux

    def _inspect(self, obj: Any, frozen: tuple[str, ...] | None) -> tuple[tuple[Any, ...], Aux]:
        marks.keep_in_copies(self.cls)
        held = stored_without_caches(obj)
        names = [name for name in self.fields if hasattr(obj, name)]
        names += sorted(held.keys() - names)
        if unknown := (self.structure | self.static).difference(names):
            raise errors.unknown_field(self.cls, min(unknown), names)
        children = tuple(name for name in names if name not in self.static)
        static = tuple(name for name in names if name in self.static)
        for name in static:
            if holds_array(getattr(obj, name)):
                raise errors.array_in_static(self.cls, f"the static field {name!r}")
        layout = Layout(children, static, frozen or ())
        if held.keys() >= set(self.slots):
            keys = frozenset(vars(obj) if self.has_dict else ())
            self.shortcuts[frozen] = keys, layout, _getter(children + static)
        return _getter(children)(obj), (layout, _getter(static)(obj))

    def _warn_of_aliases(self, obj: Any, fields: dict[str, Any]) -> None:
        """`jit` parts an alias before any transform sees it. Every flatten would be too often."""
        reasons = {name: self.roles.of(name, self.roles.chosen(obj)) for name in fields}
        roles = {name: reason.role if reason else Role.TANGENT for name, reason in reasons.items()}
        constants = {id(x): name for name, x in fields.items() if roles[name] is Role.CONSTANT}
        tangents = {name: x for name, x in fields.items() if roles[name] is Role.TANGENT}
        if jax.tree_util.all_leaves([fields[name] for name in constants.values()]):
            return
        for path, node in jax.tree_util.tree_leaves_with_path(
            tangents, is_leaf=lambda x: id(x) in constants
        ):
            if id(node) in constants and is_alias(node):
                where = jax.tree_util.keystr(path, simple=True, separator=".")
                name = f"the field {constants[id(node)]!r} of {self.cls.__name__}"
                errors.warn_of_alias(name, where, type(node))

    def unflatten(self, aux: Aux, children: Iterable[Any]) -> Any:
        layout, static = aux
        return self.build(layout, static, children)

    def build(self, layout: Layout, static: Any, children: Iterable[Any]) -> Any:
        obj: Any
        marked = marks.Marks(layout.frozen) if layout.frozen else None
        if self.has_descriptors:
            names = layout.children + layout.static
            obj = assemble(self.cls, zip(names, (*children, *static), strict=True))
            if marked:
                object.__setattr__(obj, marks.MARKS, marked)
            return obj
        # Every transform builds each node twice, and `zip` would double the time of that.
        obj = object.__new__(self.cls)
        attributes, values = obj.__dict__, (*children, *static)
        for n, name in enumerate(layout.children + layout.static):
            attributes[name] = values[n]
        if marked:
            attributes[marks.MARKS] = marked
        return obj


def is_alias(node: Any) -> bool:
    """Whether a value that stands in two places was put there as one object with floats in it."""
    if jax.tree_util.all_leaves([node]):
        return False
    scalars = () if type(node) is tuple else (float, complex)  # Python shares equal literals
    return any(
        isinstance(leaf, scalars) or jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.inexact)
        for leaf in jax.tree.leaves(node)
    )


def holds_array(static: Any) -> bool:
    """Whether static data is an array, or a tuple, list or dict with one inside."""
    try:
        hash(static)  # no array has one
        return False
    except TypeError:
        pending, seen = [static], set()
    while pending:
        value = pending.pop()
        if isinstance(value, tuple | list | dict):
            if id(value) not in seen:
                seen.add(id(value))
                pending.extend(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, jax.Array | np.ndarray):
            return True
    return False


def _getter(names: tuple[str, ...]) -> _Getter:
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda obj: (getattr(obj, names[0]),)) if names else (lambda obj: ())
