"""Telling `jax.export` how to store the nodes of declared and marked classes.

An exported function holds the treedefs of its arguments and results. JAX stores each node as the
name of its class and the bytes of its static data, and must be told of each class beforehand, both
where it writes and where it reads. Those names and bytes are a stored format.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.export

from . import static_json
from .attributes import assemble, is_namedtuple, stored
from .field_roles import has_static_marker
from .generated_flatten import Aux, Layout
from .no_tangent import NoTangentType
from .static_json import Child
from .subclasses import Convert, is_flattened_by_us, original_type
from .types import PyTree, PyTreeDef

_known: set[type] = set()
_uses_of_names: collections.Counter[str] = collections.Counter()
# JAX quotes the name of a class that it does not know, so the name of a marked one has the cure.
_OF_A_MARKED_CLASS = " (to deserialize it, first load or freeze a tree with these marks)"


def allow(cls: type) -> None:
    """Lets a class be exported with the static data of its flatten, whoever wrote that."""
    if cls in _known:
        return
    if is_flattened_by_us(original_type(cls)):
        _register(cls, lambda aux: _with_layout(cls, aux), _as_layout)
    elif is_namedtuple(cls):
        _register(cls, lambda _: None, lambda _: None, lambda _, children: cls(*children))
    else:
        _register(cls, lambda aux: _as_own_data(cls, aux), static_json.decoded)


def allow_converted(cls: type, convert: Convert) -> None:
    """Lets a marked subclass be exported whose static data are a treedef of its base."""
    base = original_type(cls)

    def rebuilt(template: PyTree, children: Sequence[PyTree]) -> PyTree:
        def filled(value: PyTree) -> PyTree:
            return children[value.number] if isinstance(value, Child) else value

        return convert(_instance_of(base, jax.tree.map(filled, template)), cls)

    _register(cls, lambda treedef: _as_template(cls, treedef), static_json.decoded, rebuilt)


def allow_with(
    cls: type,
    name: str,
    encode: Callable[[Any], static_json.Json],
    decode: Callable[[static_json.Json], Any],
    from_children: Callable[..., PyTree] | None = None,
) -> None:
    """Lets a class of ours be exported under this name, with its own form for its static data."""
    _register(cls, encode, decode, from_children, _numbered(name))


def _register(
    cls: type,
    encode: Callable[[Any], static_json.Json],
    decode: Callable[[static_json.Json], Any],
    from_children: Callable[..., PyTree] | None = None,
    name: str | None = None,
) -> None:
    _known.add(cls)
    name = name or _name(cls)
    # If the user has told JAX of the class already, that holds.
    with contextlib.suppress(ValueError):
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=name,
            serialize_auxdata=lambda aux: json.dumps(encode(aux)).encode(),
            deserialize_auxdata=lambda data: decode(json.loads(data)),
            from_children=from_children,
        )


def _name(cls: type) -> str:
    base = original_type(cls)
    marks = cls.__name__.removeprefix(base.__name__)
    name = _numbered(f"{base.__module__}.{base.__qualname__}{marks}")
    return name if cls is base else name + _OF_A_MARKED_CLASS


def _numbered(name: str) -> str:
    """A name that no other class has. A class that is defined a second time gets a number."""
    _uses_of_names[name] += 1
    return name if _uses_of_names[name] == 1 else f"{name} #{_uses_of_names[name]}"


def _with_layout(cls: type, aux: Aux) -> static_json.Json:
    layout, values = aux
    return [layout.children, _encoded_fields(cls, dict(zip(layout.static, values, strict=True)))]


def _as_layout(data: static_json.Json) -> Aux:
    children, fields = data
    static = static_json.decoded(fields)
    return Layout(tuple(children), tuple(static)), tuple(static.values())


def _as_own_data(cls: type, aux: Any) -> static_json.Json:
    """Static data from someone else's flatten. That of a dataclass ends with its static fields."""
    if dataclasses.is_dataclass(cls) and type(aux) is tuple:
        names = [field.name for field in dataclasses.fields(cls) if has_static_marker(field)]
        _encoded_fields(cls, dict(zip(reversed(names), reversed(aux), strict=False)))
    return _encoded(cls, aux, "the static data")


def _as_template(cls: type, treedef: PyTreeDef) -> static_json.Json:
    """The items or the attributes of a node with this treedef, with a `Child` for each child."""
    node = treedef.unflatten(map(Child, range(treedef.num_leaves)))
    if isinstance(node, list | tuple):
        return static_json.encoded(list(node))
    if type(node) in (dict, collections.OrderedDict):
        return _encoded(cls, list(node.items()), "a key")
    if isinstance(node, dict):
        raise TypeError(f"a {cls.__name__} cannot be exported. Freeze a plain dict instead.")
    return _encoded_fields(cls, stored(node))


def _instance_of(base: type, contents: Any) -> PyTree:
    """Undoes `_as_template`."""
    if is_namedtuple(base):
        return tuple.__new__(base, contents)
    if issubclass(base, list | tuple | dict):
        return base(contents)
    return assemble(base, contents.items())


def _encoded_fields(cls: type, fields: Mapping[str, Any]) -> static_json.Json:
    for name, value in fields.items():
        _encoded(cls, value, f"the static field {name!r}")
    return static_json.encoded(dict(fields))


def _encoded(cls: type, value: Any, what: str) -> static_json.Json:
    try:
        return static_json.encoded(value)
    except static_json.UnstorableError as error:
        raise TypeError(
            f"{what} of {cls.__name__} holds {error}, which jax.export cannot store. Use numbers, "
            "strings, tuples, enums, dtypes, or a class or function from the top of a module."
        ) from None


_register(NoTangentType, lambda _: None, lambda _: None)
