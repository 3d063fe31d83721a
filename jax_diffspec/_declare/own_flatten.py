"""Opening one node, and finding the declared fields of a class that brings its own flatten."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from . import errors
from .attributes import assemble, stored
from .field_roles import FieldRoles, Role
from .generated_flatten import holds_array
from .leaf_kinds import Kind, kind_of, same_values, shape_of
from .nodes import one_level
from .types import Names


def own_names(node: Any, roles: FieldRoles, chosen: Names) -> Names:
    """The name of each child, once the class's flatten is known to agree with its declaration."""
    cls, constants = type(node), roles.names(Role.CONSTANT)
    buffers = chosen + roles.names(Role.TANGENT) + roles.names(Role.STRUCTURE)
    names = _find_fields(node, buffers + constants)
    if holds_array(one_level(node)[2].node_data()[1]):
        raise errors.array_in_static(cls, "the static part of the flatten")
    for name in (*chosen, *roles.named):
        if name not in names and not hasattr(node, name):
            raise errors.unknown_field(cls, name, stored(node) or names)
    for name in roles.names(Role.STATIC):
        if name in names and not roles.named[name].inherited:
            raise errors.static_is_a_child(cls, name)
    # An unnamed child is tangent in the open form, so a constant must not go unrecognised either.
    for name in (*buffers, *(x for x in constants if holds_array(getattr(node, x, None)))):
        if name not in names and getattr(node, name) is not None:
            raise ValueError(
                f"{cls.__name__} declares the field {name!r} as a buffer, but its own flatten does "
                "not give that field as a child. Make it one, or drop it from the declaration."
            )
    return names


def changes_values(treedef: Any, children: list[Any], number: int) -> bool:
    """Whether an unflatten changes one child, as it then would in a derivative."""
    child = children[number]
    try:
        if (
            kind_of(child) is not Kind.FLOAT
            or one_level(treedef.unflatten(children))[1][number] is child
        ):
            return False
        with jax.ensure_compile_time_eval():  # a copy or a conversion is another array too
            probe = jnp.resize(jnp.array([-1.5, 4.0], jnp.result_type(child)), shape_of(child))
            node = treedef.unflatten([*children[:number], probe, *children[number + 1 :]])
            return same_values(one_level(node)[1][number], probe) is False
    except Exception:  # it refuses such numbers, which is not silent
        return False


class _Tag:
    """Stands in for one child, so that two fields which hold the same array can be told apart."""

    def __init__(self, value: Any, source: str | None) -> None:
        self._value, self._source = value, source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


def _find_fields(node: Any, fields: Names) -> Names:
    given, children, treedef = one_level(node)

    def by_flattening() -> tuple[Any, list[Any]]:  # this runs no constructor
        attributes, held = stored(node), {id(child) for child in children if child is not None}
        tags = {name: _Tag(value, name) for name, value in attributes.items() if id(value) in held}
        tagged = assemble(type(node), (attributes | tags).items())
        return tagged, one_level(tagged)[1]

    def by_unflattening() -> tuple[Any, list[Any]]:
        tags = [_Tag(child, None) for child in children]
        return treedef.unflatten(tags), tags

    names = dict(enumerate(given))
    for probe in (by_flattening, by_unflattening):
        if not set(fields).issubset(names.values()):
            names |= _names_of_tags(probe, fields)
    return tuple(names[n] for n in range(len(given)))


def _names_of_tags(probe: Callable[[], tuple[Any, list[Any]]], fields: Names) -> dict[int, str]:
    """For each tagged child, the declared field that shows it, or the attribute that it was in."""
    try:
        tagged, tags = probe()
        field_of = {id(getattr(tagged, name, None)): name for name in fields}
    except Exception:  # the class cannot bear tags; the caller says which field was not found
        return {}
    found = ((n, field_of.get(id(x), x._source)) for n, x in enumerate(tags) if isinstance(x, _Tag))
    return {n: name for n, name in found if name}
