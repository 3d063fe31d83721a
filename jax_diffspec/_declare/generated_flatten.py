"""The flatten and unflatten that `register` gives to a class that is not yet a pytree.

Key paths hold the names of the fields, and unflattening never calls the class's constructor.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from . import errors, subclasses
from .attributes import assemble, slot_names, stored
from .cached_properties import note_assignments, refuse_assigned_values
from .field_roles import FieldRoles, Role
from .no_tangent import NoTangent
from .specs import Instance
from .types import Names, PyTree


class Layout(NamedTuple):
    """The names of an instance's fields, as its treedef holds them.

    A derivative has the layout of the instance that was differentiated, so the two trees match.
    """

    children: Names
    static: Names

    def finish(self, obj: Instance) -> Instance:
        """The last step of an unflatten. A layout that `_stored.py` supplies has more to do."""
        return obj


Aux: TypeAlias = tuple[Layout, tuple[Any, ...]]
"""What a treedef holds of one instance: its layout, and the values of its static fields."""


class Flattener:
    """The flatten and unflatten of one class, and of its subclasses that carry frozen marks.

    Checkpoints depend on the order of the leaves, so it must never change: declared fields come in
    their order, and then other attributes by name.
    """

    def __init__(self, cls: type, find_roles: Callable[[], FieldRoles]) -> None:
        self.cls = cls
        self.fields: Names = ()  # `declarations.py` sets them.
        self.has_dict = bool(cls.__dictoffset__)
        self.slots = slot_names(cls)
        self._find_roles = find_roles
        self.reset()
        self.register(cls)
        subclasses.flatten_with(cls, self.register)
        note_assignments(cls)

    def register(self, cls: type) -> None:
        """Tells JAX that the class, or one of its marked subclasses, is a pytree."""
        unflatten = functools.partial(self.unflatten, cls)
        jax.tree_util.register_pytree_with_keys(
            cls, self.flatten_with_keys, unflatten, self.flatten
        )

    @functools.cached_property
    def roles(self) -> FieldRoles:
        """They are found on first use, since a class that is being unpickled has no fields yet."""
        return self._find_roles()

    def reset(self) -> None:
        """JAX takes only one flatten for a class, so a new declaration changes this one."""
        vars(self).pop("roles", None)
        self.shortcut: Any = None  # `_make_shortcut` says what this holds.

    def flatten(self, obj: Instance) -> tuple[Sequence[PyTree], Aux]:
        # `jit` flattens its arguments on every call, so this is written for speed. Most instances
        # have the attributes of the one before, and then its layout serves again.
        try:
            attributes, layout, child_count, get_values, get_constants = self.shortcut
            if not self.has_dict or obj.__dict__.keys() == attributes:
                values = get_values(obj)
                static = values[child_count:]
                hash(static)  # This raises if a static field holds an array.
                if get_constants is None or _cannot_be_aliases(get_constants(obj)):
                    return values[:child_count], (layout, static)
        except (AttributeError, TypeError):
            pass  # There is no shortcut yet, a slot is empty, or a static value has no hash.
        return self._flatten_with_checks(obj)

    def flatten_with_keys(self, obj: Instance) -> tuple[list[tuple[Any, PyTree]], Aux]:
        children, aux = self.flatten(obj)
        layout, _ = aux
        keys = map(jax.tree_util.GetAttrKey, layout.children)
        return list(zip(keys, children, strict=True)), aux

    def unflatten(self, cls: type, aux: Aux, children: Iterable[PyTree]) -> Instance:
        # This too runs on every call of a jitted function, and is written for speed.
        layout, static = aux
        names = layout.children + layout.static
        values = (*children, *static)
        if self.slots:
            return layout.finish(assemble(cls, zip(names, values, strict=True)))
        obj: Instance = object.__new__(cls)
        if not names:
            return obj  # A class with empty `__slots__` has no `__dict__`.
        attributes = obj.__dict__
        for position, name in enumerate(names):  # A `zip` here would double the time.
            attributes[name] = values[position]
        return layout.finish(obj)

    def _flatten_with_checks(self, obj: Instance) -> tuple[Sequence[PyTree], Aux]:
        """Works out the layout of an instance, checks its fields, and prepares the shortcut."""
        refuse_assigned_values(obj)
        attributes = stored(obj)
        layout = self._layout_of(obj, attributes)
        for name in layout.static:
            if holds_array(getattr(obj, name)):
                raise errors.array_in_static(self.cls, f"the static field {name!r}")
        # Inside `jit`, two fields that held one object hold two. A transform in there could no
        # longer see the alias, so the flatten has to look for it.
        children = {name: getattr(obj, name) for name in layout.children}
        refuse_aliases(obj, children, self.roles)
        # The shortcut would overlook a slot that is empty now and filled in a later instance.
        if attributes.keys() >= set(self.slots):
            self.shortcut = self._make_shortcut(obj, layout)
        static = _getter(layout.static)(obj)
        return tuple(children.values()), (layout, static)

    def _layout_of(self, obj: Instance, attributes: Mapping[str, object]) -> Layout:
        names = [name for name in self.fields if hasattr(obj, name)]
        names += sorted(attributes.keys() - names)

        declared_static = self.roles.names(Role.STATIC)
        required = {*self.roles.names(Role.STRUCTURE), *declared_static}
        missing = required.difference(names)
        if missing:
            raise errors.unknown_field(self.cls, min(missing), names)

        children = tuple(name for name in names if name not in declared_static)
        static = tuple(name for name in names if name in declared_static)
        return Layout(children, static)

    def _make_shortcut(self, obj: Instance, layout: Layout) -> tuple[Any, ...]:
        """What `flatten` needs for another instance with the same attributes as this one.

        It is a plain tuple, since a named one is slower to unpack.
        """
        attributes = frozenset(vars(obj)) if self.has_dict else frozenset()
        get_values = _getter(layout.children + layout.static)
        # With no chosen fields, each field that a `tangent=` function may leave out is constant.
        constants = []
        for name in layout.children:
            if _role_of(name, self.roles, chosen=()) is Role.CONSTANT:
                constants.append(name)
        get_constants = _getter(tuple(constants)) if constants else None
        return attributes, layout, len(layout.children), get_values, get_constants


def _cannot_be_aliases(constants: Sequence[PyTree]) -> bool:
    """Whether each is a leaf or empty, as in a derivative. `refuse_aliases` passes all those."""
    if jax.tree_util.all_leaves(constants):
        return True
    filled = [value for value in constants if value is not None and value is not NoTangent]
    return jax.tree_util.all_leaves(filled)


def refuse_aliases(obj: Instance, fields: Mapping[str, PyTree], roles: FieldRoles) -> None:
    """Raises an error if a constant field and a tangent one share a container of floats."""
    chosen = roles.chosen(obj)
    tangents = {}
    constant_name_by_id = {}
    for name, value in fields.items():
        role = _role_of(name, roles, chosen)
        if role is Role.TANGENT:
            tangents[name] = value
        elif role is Role.CONSTANT:
            constant_name_by_id[id(value)] = name

    constants = [fields[name] for name in constant_name_by_id.values()]
    if jax.tree_util.all_leaves(constants):
        return

    def is_constant(node: PyTree) -> bool:
        return id(node) in constant_name_by_id

    for path, node in jax.tree.leaves_with_path(tangents, is_leaf=is_constant):
        if is_constant(node) and _is_container_of_floats(node):
            name = constant_name_by_id[id(node)]
            where = jax.tree_util.keystr(path, simple=True, separator=".")
            raise ValueError(
                f"the field {name!r} of {type(obj).__name__} is constant, but holds "
                f"the same {type(node).__name__} as the tangent {where!r}. A transform parts the "
                "two, so what reads the constant would add nothing to the derivative. Make it a "
                "property; or, if it is meant to stay fixed, store a copy."
            )


def _role_of(name: str, roles: FieldRoles, chosen: Names) -> Role:
    """A field with no declared role counts as tangent, since the floats in it are."""
    reason = roles.of(name, chosen)
    return Role.TANGENT if reason is None else reason.role


def _is_container_of_floats(node: PyTree) -> bool:
    if jax.tree_util.all_leaves([node]):
        return False
    # Python makes one object of two equal literals such as `(1.0, 2.0)`. A shared tuple of Python
    # numbers is therefore no sign that the user meant an alias.
    counts_python_numbers = type(node) is not tuple
    for leaf in jax.tree.leaves(node):
        if counts_python_numbers and isinstance(leaf, float | complex):
            return True
        if jnp.issubdtype(getattr(leaf, "dtype", bool), jnp.inexact):
            return True
    return False


def holds_array(static: object) -> bool:
    """Whether static data is an array, or a tuple, list or dict with one inside."""
    try:
        hash(static)
    except TypeError:
        pass
    else:
        return False  # An array has no hash, and neither has a tuple that holds one.

    pending = [static]
    seen: set[int] = set()  # A list or a dict can contain itself.
    while pending:
        value = pending.pop()
        if isinstance(value, tuple | list | dict):
            if id(value) not in seen:
                seen.add(id(value))
                contents = value.values() if isinstance(value, dict) else value
                pending.extend(contents)
        elif isinstance(value, jax.Array | np.ndarray):
            return True
    return False


def _getter(names: Names) -> Callable[[Instance], tuple[Any, ...]]:
    """Like `operator.attrgetter`, but it gives a tuple for one name or for none too."""
    if not names:
        return lambda obj: ()
    if len(names) == 1:
        (name,) = names
        return lambda obj: (getattr(obj, name),)
    return operator.attrgetter(*names)
