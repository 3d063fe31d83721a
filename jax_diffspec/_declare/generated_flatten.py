"""Making a class a pytree, with named key paths and no call of its constructor."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from . import errors, subclasses
from .attributes import assemble, declared_fields, slot_names, stored
from .field_roles import FieldRoles, Role


class Layout(NamedTuple):
    """The names in a treedef. A derivative has its primal's, so the two trees match."""

    children: tuple[str, ...]
    static: tuple[str, ...]
    # Only in a treedef of an early release: from the plain class to the one with its frozen marks.
    frozen: Callable[[type], type] | tuple[()] = ()


Aux = tuple[Layout, tuple[Any, ...]]


class Flattener:
    """The flatten and unflatten of one class, and of its marked subclasses.

    Leaf order is a stored format: declared fields in their order, then other attributes by name.
    """

    def __init__(self, cls: type, roles: FieldRoles) -> None:
        self.cls, self.fields = cls, declared_fields(cls) or ()
        self.slots, self.has_dict = slot_names(cls), bool(cls.__dictoffset__)
        self.declare(roles)
        self.register(cls)
        subclasses.flatten_with(cls, self.register)

    def register(self, cls: type) -> None:
        unflatten = functools.partial(self.unflatten, cls)
        jax.tree_util.register_pytree_with_keys(
            cls, self.flatten_with_keys, unflatten, self.flatten
        )

    def declare(self, roles: FieldRoles) -> None:
        self.roles = roles
        # The attributes of the latest instance, its layout, how many children that has, a getter
        # of all its values, and one of those that may be constant.
        self.latest: Any = None

    def flatten(self, obj: Any) -> tuple[Sequence[Any], Aux]:
        try:  # `jit` flattens its arguments on every call, and most are like the one before
            attributes, layout, count, get_values, get_constants = self.latest
            if not self.has_dict or obj.__dict__.keys() == attributes:
                values = get_values(obj)
                hash(static := values[count:])  # no array has a hash
                if get_constants is None or jax.tree_util.all_leaves(get_constants(obj)):
                    return values[:count], (layout, static)
        except (AttributeError, TypeError):
            pass
        return self._inspect(obj)

    def flatten_with_keys(self, obj: Any) -> tuple[list[tuple[Any, Any]], Aux]:
        children, aux = self.flatten(obj)
        keys = map(jax.tree_util.GetAttrKey, aux[0].children)
        return list(zip(keys, children, strict=True)), aux

    def _inspect(self, obj: Any) -> tuple[tuple[Any, ...], Aux]:
        held, declared_static = stored(obj), self.roles.names(Role.STATIC)
        names = [name for name in self.fields if hasattr(obj, name)]
        names += sorted(held.keys() - names)
        if unknown := {*self.roles.names(Role.STRUCTURE), *declared_static}.difference(names):
            raise errors.unknown_field(self.cls, min(unknown), names)
        children = tuple(name for name in names if name not in declared_static)
        static = tuple(name for name in names if name in declared_static)
        for name in static:
            if holds_array(getattr(obj, name)):
                raise errors.array_in_static(self.cls, f"the static field {name!r}")
        # `jit` parts an alias before any transform can see it.
        refuse_aliases(obj, {name: getattr(obj, name) for name in children}, self.roles)
        layout = Layout(children, static)
        if held.keys() >= set(self.slots):
            attributes = frozenset(vars(obj) if self.has_dict else ())
            reasons = {name: self.roles.of(name, ()) for name in children}
            constants = tuple(x for x, why in reasons.items() if why and why.role is Role.CONSTANT)
            get_constants = _getter(constants) if constants else None
            get_values = _getter(children + static)
            self.latest = attributes, layout, len(children), get_values, get_constants
        return _getter(children)(obj), (layout, _getter(static)(obj))

    def unflatten(self, cls: type, aux: Aux, children: Iterable[Any]) -> Any:
        (names, static_names, frozen), static = aux
        if frozen:
            cls = frozen(cls)
        names, values = names + static_names, (*children, *static)
        if self.slots:
            return assemble(cls, zip(names, values, strict=True))
        obj: Any = object.__new__(cls)
        attributes = obj.__dict__ if names else {}
        for n, name in enumerate(names):  # `zip` would double the time
            attributes[name] = values[n]
        return obj


def refuse_aliases(obj: Any, fields: Mapping[str, Any], roles: FieldRoles) -> None:
    """Of one object with floats in it, in both a constant field and a tangent one."""
    chosen = roles.chosen(obj)
    role = {x: reason.role if (reason := roles.of(x, chosen)) else Role.TANGENT for x in fields}
    constants = {id(x): name for name, x in fields.items() if role[name] is Role.CONSTANT}
    if jax.tree_util.all_leaves([fields[name] for name in constants.values()]):
        return
    tangents = {name: x for name, x in fields.items() if role[name] is Role.TANGENT}
    for path, node in jax.tree.leaves_with_path(tangents, lambda x: id(x) in constants):
        if id(node) in constants and _holds_floats_by_reference(node):
            where = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(
                f"the field {constants[id(node)]!r} of {type(obj).__name__} is constant, but holds "
                f"the same {type(node).__name__} as the tangent {where!r}. A transform parts the "
                "two, so what reads the constant would add nothing to the derivative. Make it a "
                "property; or, if it is meant to stay fixed, store a copy."
            )


def _holds_floats_by_reference(node: Any) -> bool:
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


def _getter(names: tuple[str, ...]) -> Callable[[Any], tuple[Any, ...]]:
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda obj: (getattr(obj, names[0]),)) if names else (lambda obj: ())
