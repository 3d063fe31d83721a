"""Opening what earlier releases stored. Formats 1 to 5 are those of releases 0.1.0 to 0.5.0.

A pickle names each class and function by its module. Up to format 4, those were the files of the
day. `OldModules` supplies each that no longer exists, and `_look_up` says what each name in it
stands for: today's object, or one in this file that converts the old data. From format 5 on, the
names are fixed, by `_pickled.py`. What an old optimizer state did not record is for `_optax/` to
handle, since it shows only at the next step.

Pickles hold the names in this file, private ones too, so none of them may change.
The classes that are registered with `lambda _: ((), None)` are only ever unflattened.
"""

from __future__ import annotations

import copy
import dataclasses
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

from ._declare import generated_flatten, subclasses
from ._declare.attributes import assemble, is_namedtuple, stored
from ._declare.field_roles import Role
from ._declare.leaf_kinds import Kind, is_complex, kind_of, shape_of
from ._declare.libraries import nnx
from ._declare.nodes import is_leaf, one_level
from ._declare.subclasses import FROZEN_NAMES, frozen_names, picklable_metaclass
from ._declare.types import AnyLeaf, Buffer, PyTree, PyTreeDef
from ._free import rest, unravel
from ._optax.stamps import Stamp, stamped
from ._optax.state import ConstrainedState
from ._tree import marks
from ._tree.freeze import freeze
from ._tree.marked_classes import marked_class, namespace_for, with_marks
from ._tree.parts import Parts, take_apart
from ._tree.plans import Branch, stands_for_a_buffer

# The modules that pickles of each format name. The list is closed: see `_pickled.py`. Some of them
# still exist, and Python finds those first.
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

    def find_spec(
        self,
        fullname: str,
        path: Sequence[str] | None = None,
        target: types.ModuleType | None = None,
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, module = fullname.partition(".")
        if package != __package__ or module not in _OLD_MODULES:
            return None
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: types.ModuleType) -> None:
        _, _, name_in_package = module.__name__.partition(".")
        vars(module)["__getattr__"] = functools.partial(_look_up, name_in_package)


def _look_up(module: str, name: str) -> Any:
    """What a name in an old module stands for today."""
    # Later formats use some of format 2's names, such as `Rest`, for today's objects.
    has_todays_objects = module in _FORMAT_4.split() or module == "_fitting.rest"
    if name in _OF_FORMAT_2 and not has_todays_objects:
        return _OF_FORMAT_2[name]

    if (module, name) == ("_fitting.position", "ConstrainedState"):
        return _OutdatedState

    is_todays_unravel = module == "_training.unravel" and name == "Unravel"
    if name in _MIGRATIONS.split() and not is_todays_unravel:
        return globals()[name]

    folder, _, _ = module.partition(".")
    is_a_client = folder in ("sparse", "fit")
    homes = [f".{folder}"] if is_a_client else ["._pickled", ".constraints", "."]
    for home in homes:
        namespace = vars(importlib.import_module(home, __package__))
        if name in namespace and not name.startswith("__"):
            return namespace[name]
    raise AttributeError(name)


@functools.cache
def class_of_a_treedef(base: type, names: tuple[str, ...]) -> type:
    """The class for a marked node in a treedef of format 5 or earlier.

    Those releases derived it in the usual way. So JAX took it for a namedtuple, or the base's own
    hooks registered it, and the stored static data have the form that this gave.
    """
    todays = marked_class(base, names)
    if not is_namedtuple(base) and not subclasses.has_unknown_hooks(base):
        return todays
    if subclasses.is_flattened_by_us(base):
        return todays

    def new_instance(cls: type, /, *args: Any, **kwargs: Any) -> PyTree:
        return marks.copy_as(base(*args, **kwargs), todays)

    def convert(node: PyTree, wanted: type) -> PyTree:
        return marks.copy_as(node, base if wanted is base else todays)

    metaclass = picklable_metaclass("FrozenType", type(base), __call__=new_instance)
    namespace = namespace_for(base, names) | {"__jds_reduce__": (class_of_a_treedef, (base, names))}
    cls: type = metaclass(todays.__name__, (base,), namespace)
    if not is_namedtuple(base):
        with subclasses.LOCK:
            subclasses.register_as_pytree(cls, convert)
    return cls


# Up to format 4, a frozen mark could stand on any node above its buffers, and an optimizer's stamp
# was such a mark too.


def _is_a_stamp(base: type, names: Sequence[str]) -> bool:
    """Whether these marks were an optimizer's stamp, each name of which was "path@checksum"."""
    if not issubclass(base, tuple | dict):
        return False
    return all(re.search(r"@[0-9a-f]{8}$", name) for name in names)


class _StampedNode:
    """A stamped tuple or dict in a treedef. It gives the plain one, as a checkpoint does."""


# Its static data are the treedef of the plain node.
jax.tree_util.register_pytree_node(_StampedNode, lambda _: ((), None), jax.tree.unflatten)


def marked_type(base: type, names: tuple[str, ...]) -> type:
    """The class for a marked node in a treedef of format 4 or earlier."""
    if _is_a_stamp(base, names):
        return base if is_namedtuple(base) else _StampedNode
    return _stand_in(base, names)


_StandInType = picklable_metaclass("_StandInType")


@functools.cache
def _stand_in(base: type, names: tuple[str, ...]) -> type:
    """A class that only stored treedefs hold. It unflattens to a node with today's marks.

    Those marks tell a frozen subtree from a frozen buffer, which shows only in the children.
    """
    cls = class_of_a_treedef(base, names)

    def new_instance(_: type, /, *args: Any, **kwargs: Any) -> PyTree:
        return _with_old_marks(base(*args, **kwargs), names)  # as JAX builds a namedtuple

    def unflatten(static: Any, children: Iterable[PyTree]) -> PyTree:
        return _with_old_marks(_unflatten(cls, static, list(children)), names)

    namespace = {"__new__": new_instance, "__jds_reduce__": (marked_type, (base, names))}
    stand_in: type = _StandInType(cls.__name__, (), namespace | {FROZEN_NAMES: names})
    jax.tree_util.register_pytree_node(stand_in, lambda _: ((), None), unflatten)
    return stand_in


@dataclasses.dataclass
class _AnyNode:
    children: list[PyTree]
    static: Any


jax.tree_util.register_pytree_node(
    _AnyNode, lambda node: (node.children, node.static), lambda _, children: children
)


def _unflatten(cls: type, static: Any, children: list[PyTree]) -> PyTree:
    """Runs the unflatten that JAX has for a class."""
    # JAX 0.6 cannot make a treedef from a class and its static data, but it can copy one. The memo
    # of `deepcopy` puts the class in its place, and leaves the static data as they are.
    treedef: PyTreeDef = jax.tree.structure(_AnyNode([0] * len(children), static))
    memo = {id(_AnyNode): cls, id(static): static}
    return copy.deepcopy(treedef, memo).unflatten(children)


def _with_old_marks(node: PyTree, names: tuple[str, ...]) -> PyTree:
    """A node with marks that did not say whether they froze a buffer or a subtree.

    They stay on this node, since the leaves that a treedef is given need not be arrays.
    """
    plain = marks.unmarked(node)
    subtrees = _fields_with_subtrees(plain)
    todays = [name + marks.WHOLE_FIELD if name in subtrees else name for name in names]
    return with_marks(plain, tuple(sorted(todays)))


def _fields_with_subtrees(node: PyTree) -> list[str]:
    if is_leaf(node):  # Its class is not registered yet, and those of its fields may not be.
        fields = stored(node).items()
        return [name for name, value in fields if kind_of(value) is Kind.NOT_JAX_TYPE]
    _, children, _ = one_level(node)
    if all(map(is_leaf, children)):
        return []
    root = take_apart(node, "the stored tree", Role.CONSTANT).plan.root
    assert isinstance(root, Branch)
    return [name for name, field in root.fields if field.span and not stands_for_a_buffer(field)]


def marked(node: PyTree, names: tuple[str, ...]) -> PyTree:
    """A stored node, with each mark moved down to the node that holds the buffer."""
    if not names:
        return node
    if _is_a_stamp(type(node), names):
        entries = []
        for name in names:
            path, _, checksum = name.rpartition("@")
            entries.append((path, checksum))
        return stamped(node, Stamp(tuple(entries), groups=None))
    if is_leaf(node):  # its class is not registered yet
        return _with_old_marks(node, names)

    as_stored = with_marks(node, names)
    plan = take_apart(as_stored, "the stored tree").plan
    if not isinstance(plan.root, Branch):
        return as_stored
    fields = [field for name, field in plan.root.fields if name in names]
    if all(map(stands_for_a_buffer, fields)) or stands_for_a_buffer(plan.root):
        return as_stored

    # Freezing nothing more writes the marks that the tree has afresh, each in its proper place.
    moved = freeze(as_stored, [])
    if not plan.has_mutables:
        return moved

    # `moved` is a copy, but the rest of the pickle may share NNX Variables with this node. So the
    # node's own Variables take over the classes of their copies, which carry the marks.
    own_leaves = jax.tree.leaves(node, nnx.is_variable)
    moved_leaves = jax.tree.leaves(moved, nnx.is_variable)
    for own, copied in zip(own_leaves, moved_leaves, strict=True):
        if nnx.is_variable(own):
            object.__setattr__(own, "__class__", type(copied))
    return with_marks(node, frozen_names(type(moved)))


class _OutdatedState:
    """The `ConstrainedState` of format 3, when a square orthogonal matrix had other coordinates."""

    def __new__(cls, inner: PyTree, free_coordinates: PyTree) -> Any:
        state = ConstrainedState(inner, free_coordinates)
        return stamped(state, Stamp(is_known=False, is_outdated=True))


# Other names under which pickles hold `marked_type` and `marked`.
frozen_type = marked_type
with_frozen_names = marked


# A class whose flatten `register` writes once kept its frozen marks in its instances.


def _names(frozen: Iterable[str]) -> tuple[str, ...]:
    """The marked names, without the dot that began one marked for an enclosing instance."""
    return tuple(sorted({name.removeprefix(".") for name in frozen}))


def mark(obj: PyTree, frozen: Iterable[str], guarded: object) -> PyTree:
    """An instance that was stored with its marks. `guarded` has no meaning today."""
    return marked(obj, _names(frozen))


class Layout:
    """The layout in a stored treedef, which had a place for frozen names."""

    def __new__(cls, children: Any, static: Any, frozen: Iterable[str] = ()) -> Any:
        names = _names(frozen)
        if names:
            return _MarkedLayout(children, static, names)
        return generated_flatten.Layout(children, static)


class _MarkedLayout(NamedTuple):
    """Serves as today's layout does, and marks each instance that is built with it."""

    children: tuple[str, ...]
    static: tuple[str, ...]
    frozen: tuple[str, ...]

    def finish(self, obj: PyTree) -> PyTree:
        return _with_old_marks(obj, self.frozen)


class _MarksInALayout(tuple[str, ...]):
    """The frozen names of such a layout, where a later release has stored it again."""


class Marks(NamedTuple):
    """The record of marks that such an instance held."""

    frozen: Any
    guarded: Any


class _FieldsWithMarks:
    """What cloudpickle stored as the `__dataclass_fields__` of such a class."""

    fields: dict[str, Any]

    def __get__(self, obj: Any, owner: type | None = None) -> dict[str, Any]:
        return self.fields


class Guard:
    """The node around each structure buffer in a gradient's treedef. It gives the buffer."""


jax.tree_util.register_pytree_node(
    Guard, lambda _: ((), None), lambda _, children: next(iter(children))
)


class Unravel(unravel.Unravel[Any]):
    """An `unravel` that also takes the vector that was stored beside it.

    That vector was complex if any buffer was. Today's has two reals for each complex entry.
    """

    def _pieces(self, given: Buffer) -> list[jax.Array]:
        likes = self.__coordinates__.free_shapes
        sizes = [math.prod(shape_of(like)) for like in likes]
        is_old_vector = any(map(is_complex, likes)) and jnp.shape(given) == (sum(sizes),)
        if not is_old_vector:
            return super()._pieces(given)

        ends = list(itertools.accumulate(sizes))[:-1]
        old_pieces = jnp.split(jnp.asarray(given), ends)
        real_pieces = []
        for piece, like in zip(old_pieces, likes, strict=True):
            in_own_kind = piece + 0j if is_complex(like) else piece.real
            real_pieces.append(unravel.as_reals(in_own_kind))
        return super()._pieces(jnp.concatenate(real_pieces))


# Format 2 pickled a `rest`, a `rebuild` or an `unravel` with all that was known of its tree: a plan
# of nodes, their static data and the leaves. From those, the tree is built and taken apart afresh.


class _Record:
    """Stands for any of the classes in `_RECORDS`, and only holds the stored attributes."""

    def __new__(cls, *_: Any) -> Any:
        return super().__new__(cls)


def _tree(
    node: Any, statics: list[Any], leaves: Sequence[AnyLeaf], shared: dict[int, PyTree]
) -> PyTree:
    """The tree under a node of a stored plan. `shared` collects the nodes with several places."""
    node = getattr(node, "point", node)  # a node with a tangent space stood around its point
    if not hasattr(node, "form"):  # it is a leaf
        return leaves[node.span.start]

    children = [_tree(child, statics, leaves, shared) for child in node.children]
    form = getattr(node.form, "original", node.form)  # a frozen form stood around the original
    static = statics[node.number]
    if hasattr(form, "layout"):  # a class whose flatten `register` writes
        layout = form.layout
        attributes = zip(layout.children + layout.static, (*children, *static), strict=True)
        tree = marked(assemble(form.cls, attributes), getattr(layout, "frozen", ()))
    else:
        treedef = getattr(static, "treedef", static)
        class_with_marks = getattr(node.form, "subclass", object)
        tree = marked(treedef.unflatten(children), frozen_names(class_with_marks))

    if node.reference is None:
        return tree
    return shared.setdefault(node.reference, tree)


def _parts(plan: Any, statics: list[Any], leaves: Sequence[AnyLeaf]) -> Parts:
    """Today's `Parts` for a stored plan, with the same buffers chosen."""
    # A `rest` had no values for the tangent buffers. Any float makes them leaves again.
    filled = list(leaves)
    for position in plan.tangent:
        if filled[position] is None:
            filled[position] = 1.0
    parts = take_apart(_tree(plan.root, statics, filled, {}), "params")
    left_out = set(range(len(leaves))).difference(plan.tangent)
    return parts.leaving_out(left_out).choosing(plan.tangent)


class _Parts:
    """The `Parts` of format 2, with the methods that its `rebuild` and `unravel` call."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.parts = _parts(state["plan"], state["statics"], state["leaves"])

    def perturbed(self, buffers: Sequence[Buffer]) -> PyTree:
        return self.parts.perturbed(buffers)

    @property
    def buffers(self) -> list[Buffer]:
        return self.parts.buffers


def _unravel(old: _Parts, vector: Buffer) -> PyTree:
    return Unravel(old.parts, {})(vector)


class _Rest(rest.Rest):
    """The `Rest` of format 2. It turns into today's as it is loaded."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__class__ = rest.Rest  # type: ignore[assignment]
        converted = rest.Rest.of(state["parts"].parts, {})
        vars(self).update(vars(converted))


def _rest_around(others: Any, arrays: Iterable[Buffer]) -> PyTree:
    """Unflattens the treedef of such a `Rest`. `others` has all of it but the arrays."""
    leaves = list(others.leaves)
    for position, array in zip(others.arrays, arrays, strict=True):
        leaves[position] = array
    return rest.Rest.of(_parts(others.plan, others.statics, leaves), {})


jax.tree_util.register_pytree_node(_Rest, lambda _: ((), None), _rest_around)

_RECORDS = """Branch Chart Declaration FieldsForm Flattener Form FrozenForm JaxSparseForm Leaf
    OwnForm Plan Reference _Others _Static"""
_OF_FORMAT_2 = dict.fromkeys(_RECORDS.split(), _Record) | {
    "Parts": _Parts,
    "Rest": _Rest,
    "_unravel": _unravel,
}
