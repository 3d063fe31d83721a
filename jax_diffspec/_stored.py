"""All that opens what earlier releases stored."""

from __future__ import annotations

import functools
import importlib.abc
import importlib.machinery
import itertools
import math
import re
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ._declare import generated_flatten
from ._declare.attributes import assemble, is_namedtuple, recast
from ._declare.leaf_kinds import is_complex, shape_of
from ._declare.libraries import nnx
from ._declare.nodes import is_leaf
from ._declare.subclasses import frozen_names
from ._free import rest, unravel
from ._optax.stamps import Stamp, stamped
from ._tree import marks
from ._tree.freeze import freeze
from ._tree.parts import Parts, take_apart
from ._tree.plans import Branch, stands_for_a_buffer

# The modules that pickles of each format name. The list is closed: see `_pickled.py`.
_FORMAT_1 = """checking explanation flatten freezing jax_sparse linear marks no_tangent optimizer
    rules specs stopping updates sparse.linalg sparse.matrix sparse.superlu"""
_FORMAT_2 = """_core.declarations _core.forms _core.leaves _core.own_flatten _core.parts _core.plan
    _training.explanation _training.freezing _training.frozen_types _training.optimizer
    _training.partitioning _training.stopping _training.transfer _training.updates"""
_FORMAT_3 = """_classes _classes.errors _classes.flatten _classes.marks _classes.no_tangent
    _classes.roles _classes.specs _fitting _fitting.explanation _fitting.flat _fitting.optimizer
    _fitting.partitioning _fitting.position _fitting.rest _fitting.transfer _fitting.unravel
    _fitting.updates _freezing _freezing.freezing _freezing.frozen_types _freezing.stopping
    _integrations _integrations.jax_sparse _integrations.numpyro _rules _rules.checking
    _rules.custom _trees _trees.parts"""
_FORMAT_4 = """_constraints.base _constraints.bounds _constraints.entries _constraints.matrices
    _constraints.vectors _core _core.errors _core.flatten _core.kinds _core.marks _core.no_tangent
    _core.roles _core.specs _core.trees _interop _interop.jax_sparse _interop.numpyro _rows.rows
    _training _training.apply _training.explain _training.freeze _training.partition
    _training.ravel _training.refit _training.rest _training.state _training.ties _training.unravel
    _training.wrapper _transforms _transforms.checking _transforms.custom _transforms.stopping
    fit._least_squares fit._result fit._uncertainty sparse._assembly sparse._diagonal
    sparse._matrix sparse._product.planned sparse._solve.implicit"""
_OLD_MODULES = frozenset(f"{_FORMAT_1} {_FORMAT_2} {_FORMAT_3} {_FORMAT_4}".split())

# The names in those modules that mean one of the migrations below, and not today's object.
_MIGRATIONS = """Guard Layout Marks Unravel _FieldsWithMarks frozen_type mark marked marked_type
    with_frozen_names"""


class OldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Supplies a module of an earlier release when a pickle asks for it, and not before."""

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> Any:
        package, _, module = fullname.partition(".")
        if package != __package__ or module not in _OLD_MODULES:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(_look_up, module.__name__.partition(".")[2])


def _look_up(module: str, name: str) -> Any:
    """What a name in an old module stands for today."""
    is_of_format_4 = module in _FORMAT_4.split()
    if name in _OF_FORMAT_2 and not is_of_format_4 and module != "_fitting.rest":
        return _OF_FORMAT_2[name]
    if name in _MIGRATIONS.split() and (module, name) != ("_training.unravel", "Unravel"):
        return globals()[name]
    client = module.partition(".")[0]
    homes = [f".{client}"] if client in ("sparse", "fit") else ["._pickled", ".constraints", "."]
    for home in homes:
        found = vars(importlib.import_module(home, __package__))
        if name in found and not name.startswith("__"):
            return found[name]
    raise AttributeError(name)


# Up to format 4, a frozen mark could stand on any node above its buffers, and an optimizer's stamp
# was such a mark too.


def _is_a_stamp(base: type, names: Sequence[str]) -> bool:
    return issubclass(base, tuple | dict) and all(re.search(r"@[0-9a-f]{8}$", x) for x in names)


class _StampedNode:
    """A stamped tuple or dict in a treedef. It gives the plain one, as a checkpoint does."""


jax.tree_util.register_pytree_node(_StampedNode, lambda _: ((), None), jax.tree.unflatten)


def marked_type(base: type, names: tuple[str, ...]) -> type:
    """The class in a stored treedef, which does not show what its fields will hold."""
    if _is_a_stamp(base, names):
        return base if is_namedtuple(base) else _StampedNode
    cls = marks.class_with_marks(base, names)
    marks.CLASSES_OF_OLD_TREEDEFS.add(cls)
    return cls


def marked(node: Any, names: tuple[str, ...]) -> Any:
    """A stored node, with each mark moved down to the node that holds the buffer."""
    if not names:
        return node
    if _is_a_stamp(type(node), names):
        entries = [name.rpartition("@") for name in names]
        return stamped(node, Stamp(tuple((path, checksum) for path, _, checksum in entries)))
    if is_leaf(node):  # its class is not registered yet
        return recast(node, marked_type(type(node), names))

    as_stored = marks.with_marks(node, names)
    plan = take_apart(as_stored, "the stored tree").plan
    if not isinstance(plan.root, Branch):
        return as_stored
    fields = [field for name, field in plan.root.fields if name in names]
    if all(map(stands_for_a_buffer, fields)) or stands_for_a_buffer(plan.root):
        return as_stored
    if not plan.has_nnx:
        return freeze(as_stored, [])

    # The rest of the pickle may share NNX Variables with this node, so they must not be copied.
    moved = freeze(as_stored, [])
    olds, news = (jax.tree.leaves(tree, nnx.is_variable) for tree in (node, moved))
    for old, new in zip(olds, news, strict=True):
        if nnx.is_variable(old):
            object.__setattr__(old, "__class__", type(new))
    return marks.with_marks(node, frozen_names(type(moved)))


frozen_type, with_frozen_names = marked_type, marked


# Frozen marks, which a class that `register` flattens kept in its instances.


def _names(frozen: Iterable[str]) -> tuple[str, ...]:
    """A dot began a name that was marked on behalf of an enclosing instance."""
    return tuple(sorted({name.removeprefix(".") for name in frozen}))


def mark(obj: Any, frozen: Iterable[str], guarded: Any) -> Any:
    return marked(obj, _names(frozen))


class Layout:
    def __new__(cls, children: Any, static: Any, frozen: Iterable[str] = ()) -> Any:
        names = _names(frozen)
        return generated_flatten.Layout(children, static, _MarksInALayout(names) if names else ())


class _MarksInALayout(tuple[str, ...]):
    def __call__(self, cls: type) -> type:
        return marked_type(cls, tuple(self))


class Marks(NamedTuple):
    frozen: Any
    guarded: Any


class _FieldsWithMarks:
    """What cloudpickle stored as the `__dataclass_fields__` of such a class."""

    fields: dict[str, Any]

    def __get__(self, obj: Any, owner: type | None = None) -> dict[str, Any]:
        return self.fields


class Guard:
    """The node around each structure buffer in a gradient's treedef. It gives the buffer."""


jax.tree_util.register_pytree_node(Guard, lambda _: ((), None), lambda _, x: next(iter(x)))


class Unravel(unravel.Unravel[Any]):
    """It was stored beside a vector that is complex if any buffer is."""

    def _pieces(self, given: Any) -> list[jax.Array]:
        likes = self.__coordinates__.likes
        sizes = [math.prod(shape_of(like)) for like in likes]
        if not any(map(is_complex, likes)) or jnp.shape(given) != (sum(sizes),):
            return super()._pieces(given)
        ends = list(itertools.accumulate(sizes))[:-1]
        pairs = zip(jnp.split(jnp.asarray(given), ends), likes, strict=True)
        pieces = [x + 0j if is_complex(like) else x.real for x, like in pairs]
        return super()._pieces(jnp.concatenate(list(map(unravel.as_reals, pieces))))


# Format 2 pickled a `rest`, a `rebuild` or an `unravel` with all that was known of its tree.


class _Record:
    """Any object of that kind, with the attributes that it had."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)


def _tree(node: Any, statics: list[Any], leaves: Sequence[Any], shared: dict[int, Any]) -> Any:
    node = getattr(node, "point", node)
    if not hasattr(node, "form"):
        return leaves[node.span.start]
    children = [_tree(child, statics, leaves, shared) for child in node.children]
    form, static = getattr(node.form, "original", node.form), statics[node.number]
    if hasattr(form, "layout"):
        layout = form.layout
        attributes = zip(layout.children + layout.static, (*children, *static), strict=True)
        value = marked(assemble(form.cls, attributes), tuple(layout.frozen))
    else:
        value = getattr(static, "treedef", static).unflatten(children)
        value = marked(value, frozen_names(getattr(node.form, "subclass", object)))
    return value if node.reference is None else shared.setdefault(node.reference, value)


def _parts(plan: Any, statics: list[Any], leaves: Sequence[Any]) -> Parts:
    """A `rest` had no values for the tangent buffers."""
    given = [1.0 if x is None and i in plan.tangent else x for i, x in enumerate(leaves)]
    parts = take_apart(_tree(plan.root, statics, given, {}), "params")
    return parts.leaving_out(set(range(len(leaves))).difference(plan.tangent)).choosing(
        plan.tangent
    )


class _Parts:
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parts = _parts(state["plan"], state["statics"], state["leaves"])

    def perturbed(self, buffers: Any) -> Any:
        return self.parts.perturbed(buffers)

    @property
    def buffers(self) -> list[Any]:
        return self.parts.buffers


def _unravel(stored: _Parts, vector: Any) -> Any:
    return Unravel(stored.parts, {})(vector)


class _Rest(rest.Rest):
    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = rest.Rest  # type: ignore[assignment]
        vars(self).update(vars(rest.Rest.of(state["parts"].parts, {})))


def _rest_around(others: Any, arrays: Iterable[Any]) -> Any:
    given = dict(zip(others.arrays, arrays, strict=True))
    leaves = [given.get(i, leaf) for i, leaf in enumerate(others.leaves)]
    return rest.Rest.of(_parts(others.plan, others.statics, leaves), {})


jax.tree_util.register_pytree_node(_Rest, lambda _: ((), None), _rest_around)

_RECORDS = """Branch Chart Declaration FieldsForm Flattener Form FrozenForm JaxSparseForm Leaf
    OwnForm Plan Reference _Others _Static"""
_OF_FORMAT_2 = dict.fromkeys(_RECORDS.split(), _Record) | {
    "Parts": _Parts,
    "Rest": _Rest,
    "_unravel": _unravel,
}
