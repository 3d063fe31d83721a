"""Classes that bring their own flatten: which child is which field, and does it fit the roles?

Such a flatten is any code at all, and often gives its children no names. JAX has no way to ask
about it, so the only way to learn what it does is to run it on made-up values. Each such probe
says what follows when the class cannot bear those values.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from . import errors
from .attributes import assemble, known_fields, stored
from .field_roles import FieldRoles, Role
from .generated_flatten import holds_array
from .nodes import one_level
from .specs import Instance
from .types import Names, PyTree


def own_names(node: Instance, roles: FieldRoles, chosen: Names) -> Names:
    """The name of each child. It raises an error if the flatten disagrees with the declaration."""
    cls = type(node)
    buffers = chosen + roles.names(Role.TANGENT) + roles.names(Role.STRUCTURE)
    constants = roles.names(Role.CONSTANT)
    names = _name_children(node, buffers + constants)

    _, _, treedef = one_level(node)
    _, aux_data = treedef.node_data()
    if holds_array(aux_data):
        raise errors.array_in_static(cls, "the static part of the flatten")
    for name in (*chosen, *roles.named):
        if name not in names and not hasattr(node, name):
            raise errors.unknown_field(cls, name, stored(node) or names)
    for name in roles.names(Role.STATIC):
        if name in names and not roles.named[name].inherited:
            raise errors.static_is_a_child(cls, name)

    # A constant array must be found among the children too. If it were there under no name, a
    # declaration without `tangent=` would differentiate it.
    constant_arrays = [name for name in constants if holds_array(getattr(node, name, None))]
    for name in (*buffers, *constant_arrays):
        if name not in names and getattr(node, name) is not None:
            raise ValueError(
                f"{cls.__name__} declares the field {name!r} as a buffer, but its own flatten does "
                "not give that field as a child. Make it one, or drop it from the declaration."
            )
    return names


def gives_as_child(cls: type, name: str) -> bool:
    """Whether the class's own flatten gives this field as a child.

    There is no instance yet, so this flattens one in which each field holds its own name.
    """
    try:
        fields = known_fields(cls) or ()
        probe: Instance = assemble(cls, [(field, field) for field in fields])
        return name in jax.tree.leaves(probe)
    except Exception:
        return False  # The flatten needs real values, so the class has the benefit of the doubt.


class _Tag:
    """Stands in for one child, so that two fields which hold the same array can be told apart.

    It passes on the child's attributes, such as `shape`. Its own begin with an underscore, so that
    they hide none of those.
    """

    def __init__(self, child: PyTree, attribute: str | None) -> None:
        self._value = child
        self._source = attribute  # The attribute that held the child, if that is known.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


_Probe: TypeAlias = Callable[[], tuple[Instance, list[PyTree]]]
"""Makes a copy of a node that holds tags, and gives that copy and its children."""


def _name_children(node: Instance, fields: Names) -> Names:
    """The name of each child: its key in the flatten, unless that leaves one of `fields` out.

    In that case tags are sent through the flatten, and then if need be through the unflatten.
    """
    keys, children, treedef = one_level(node)

    def tag_attributes() -> tuple[Instance, list[PyTree]]:
        child_ids = {id(child) for child in children if child is not None}
        attributes = stored(node)
        for name, value in attributes.items():
            if id(value) in child_ids:
                attributes[name] = _Tag(value, name)
        tagged = assemble(type(node), attributes.items())
        _, tagged_children, _ = one_level(tagged)
        return tagged, tagged_children

    def tag_children() -> tuple[Instance, list[PyTree]]:
        tags = [_Tag(child, None) for child in children]
        return treedef.unflatten(tags), tags

    name_at = dict(enumerate(keys))
    for probe in (tag_attributes, tag_children):  # The first is safer: it runs no constructor.
        if set(fields).issubset(name_at.values()):
            break
        name_at |= _names_of_tags(probe, fields)
    return tuple(name_at[position] for position in range(len(keys)))


def _names_of_tags(probe: _Probe, fields: Names) -> dict[int, str]:
    """By position, the declared field that shows each tag, or else the attribute that it was in."""
    try:
        tagged, children = probe()
        field_by_id = {id(getattr(tagged, name, None)): name for name in fields}
    except Exception:
        # The class cannot bear tags. `own_names` then raises for the field that was not found.
        return {}

    name_at = {}
    for position, child in enumerate(children):
        if not isinstance(child, _Tag):
            continue
        name = field_by_id.get(id(child), child._source)
        if name:
            name_at[position] = name
    return name_at
