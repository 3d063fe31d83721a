"""Declared classes that bring their own flatten: finding their fields, and rebuilding them."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from . import errors
from .attributes import assemble, stored
from .cached import stored_without_caches
from .declaring import Declaration
from .flatten import holds_array
from .kinds import Kind, is_tracer, kind_of, same_values
from .node_forms import Form, Names, Opened, Shape, one_level
from .node_kinds import ask
from .roles import Role

_MAX_FORMS = 4096


@dataclasses.dataclass(slots=True)
class OwnStatic:
    treedef: Any
    # Those that hold no child, to build with if the unflatten fails.
    attributes: dict[str, Any] = dataclasses.field(compare=False)


class OwnForm(Form):
    """Rebuilds with the class's unflatten, then undoes what its constructor did to a child."""

    def __init__(self, node: Any, declaration: Declaration, chosen: Names) -> None:
        cls, roles = type(node), declaration.roles
        buffers = chosen + roles.names(Role.TANGENT) + roles.names(Role.STRUCTURE)
        constants = roles.names(Role.CONSTANT)
        names, storage = _find_fields(node, buffers + constants)
        super().__init__(cls, names, declaration)
        self.declare(chosen)
        self.storage = storage  # the attribute that holds each child, where one does
        self.absent = [name for name in buffers if name not in names]
        # An unnamed child is tangent in the open form, so one that is meant to be constant must
        # not go unrecognised.
        self.absent += [x for x in constants if x not in names and holds_array(getattr(node, x, 0))]
        for name in (*chosen, *roles.named):
            if name not in names and not hasattr(node, name):
                raise errors.unknown_field(cls, name, stored(node) or names)
        for name in roles.names(Role.STATIC):
            if name in names and not roles.named[name].inherited:
                raise errors.static_is_a_child(cls, name)

    def static_of(self, node: Any, treedef: Any) -> OwnStatic:
        for name in self.absent:
            if getattr(node, name) is not None:
                raise ValueError(
                    f"{self.cls.__name__} declares the field {name!r} as a buffer, but its own "
                    "flatten does not give that field as a child. Make it one, or drop it from "
                    "the declaration."
                )
        others = {}
        for name, value in stored_without_caches(node).items():
            if name not in self.storage and not holds_array(value):
                others[name] = value
        return OwnStatic(treedef, others)

    def build(self, static: Any, children: Sequence[Any]) -> Any:
        return self._restore(static.treedef.unflatten(children), children)

    def build_derivative(self, static: Any, children: Sequence[Any], lead: Shape) -> Any:
        try:
            node = static.treedef.unflatten(children)
        except Exception:
            # A constructor's checks are meant for primals: a derivative has other signs and shapes.
            if None in self.storage or issubclass(self.cls, tuple):
                raise
            node = assemble(self.cls, static.attributes.items())
        else:
            self._warn_if_unflatten_alters(static, node, children)
        return self._restore(node, children)

    def _warn_if_unflatten_alters(self, static: Any, node: Any, children: Sequence[Any]) -> None:
        """JAX unflattens a traced derivative again as it leaves `jit` or `vmap`."""
        for name, child in zip(self.storage, children):  # noqa: B905 (strict is slow)
            if name is None or getattr(node, name, child) is child or not is_tracer(child):
                continue
            if _alters_values(static.treedef, children, name, child):
                errors.warn(
                    f"the unflatten of {self.cls.__name__} changes the values in {name!r}, so jit, "
                    "vmap and jax.tree.map will change a derivative. Move that step out of the "
                    "constructor, or let jax_diffspec.register flatten the class."
                )

    def _restore(self, node: Any, children: Sequence[Any]) -> Any:
        for name, child in zip(self.storage, children):  # noqa: B905 (strict is slow)
            if name is not None and getattr(node, name, node) is not child:
                object.__setattr__(node, name, child)
        return node

    def children_of(self, static: Any, other: Any) -> Sequence[Any] | None:
        return super().children_of(static.treedef, other)

    def describe(self, static: Any) -> str:
        return super().describe(static.treedef)


def _alters_values(treedef: Any, children: Sequence[Any], name: str, child: Any) -> bool:
    """Tries known numbers, since a copy or a conversion also gives another tracer."""
    if kind_of(child) is not Kind.FLOAT:
        return False
    try:
        with jax.ensure_compile_time_eval():
            probe = jnp.resize(jnp.array([-1.5, 4.0], child.dtype), child.shape)
            node = treedef.unflatten([probe if x is child else x for x in children])
            return same_values(getattr(node, name), probe) is False
    except Exception:  # it refuses such numbers, which is not silent
        return False


_forms: collections.OrderedDict[Any, OwnForm] = collections.OrderedDict()


def open_own(node: Any, declaration: Declaration) -> Opened:
    names, children, treedef = one_level(node)
    chosen = declaration.roles.chosen(node)
    # As text, the treedef keeps no static value alive, and its hash tells those values apart.
    unnamed = names[:1] == ("0",)
    empty = tuple([child is None for child in children])  # such a child cannot be told by its value
    key = declaration, names, chosen, (str(treedef), empty) if unnamed else None
    form = _forms.get(key)
    if (form is None or not unnamed) and holds_array(treedef.node_data()[1]):
        raise errors.array_in_static(type(node), "the static part of the flatten")
    if form is None:
        make = ask(lambda kind: kind.form_type(type(node))) or OwnForm
        form = _forms[key] = make(node, declaration, chosen)
        if len(_forms) > _MAX_FORMS:
            _forms.popitem(last=False)
    return form, form.static_of(node, treedef), children


class _Tag:
    """Stands in for one child, so that two fields which hold the same array can be told apart."""

    def __init__(self, value: Any, source: str | None) -> None:
        self._value, self._source = value, source

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


def _find_fields(node: Any, fields: Names) -> tuple[Names, list[str | None]]:
    """The name of each child, so that `fields` are among them, and the attribute that holds it."""
    given_names, children, treedef = one_level(node)
    names, attributes = list(given_names), stored_without_caches(node)
    if set(fields).issubset(names):
        return given_names, [name if name in attributes else None for name in names]

    def by_flattening() -> tuple[Any, list[Any]]:  # this runs no constructor
        held = {id(child) for child in children if child is not None}
        tags = {name: _Tag(value, name) for name, value in attributes.items() if id(value) in held}
        tagged = assemble(type(node), (attributes | tags).items())
        return tagged, one_level(tagged)[1]

    def by_unflattening() -> tuple[Any, list[Any]]:
        tags = [_Tag(child, None) for child in children]
        return treedef.unflatten(tags), tags

    storage: list[str | None] = [None] * len(children)
    for probe in (by_flattening, by_unflattening):
        for position, (field, source) in _run_probe(probe, fields, len(children)).items():
            names[position] = field or source or names[position]
            storage[position] = source or storage[position]
        if set(fields).issubset(names):
            break
    return tuple(names), storage


def _run_probe(
    probe: Callable[[], tuple[Any, list[Any]]], fields: Names, count: int
) -> dict[int, tuple[str | None, str | None]]:
    """For each tagged child, the declared field that shows it and the attribute that it was in."""
    try:
        tagged, tags = probe()
        field_of = {id(getattr(tagged, name, None)): name for name in fields}
    except Exception:  # the class cannot bear tags; the caller says which field was not found
        return {}
    pairs = zip(range(count), tags, strict=False)
    return {i: (field_of.get(id(tag)), tag._source) for i, tag in pairs if isinstance(tag, _Tag)}
