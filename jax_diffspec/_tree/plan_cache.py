"""Flattening a tree with JAX, and finding its plan in a cache.

Each eager call of a transform or an update comes through `flatten`. So the work for each leaf is
left to `map`, sets and comprehensions, which are faster than loops that call helpers.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping

import jax

from .._declare.attributes import is_namedtuple, stored
from .._declare.declarations import PLANS, declaration_of, notice_reloads
from .._declare.field_roles import FieldRoles, Role
from .._declare.frameworks import traits_of
from .._declare.generated_flatten import refuse_aliases
from .._declare.leaf_kinds import is_array_type
from .._declare.libraries import jax_sparse
from .._declare.nodes import OUR_LEAVES, is_leaf
from .._declare.subclasses import is_flattened_by_us, original_type
from .._declare.types import AnyLeaf, PyTree, PyTreeDef
from .depth import classes_in
from .frozen_keys import was_frozen
from .hidden_arrays import may_hold_arrays
from .marks import unmarked
from .planner import make_plan
from .plans import Branch, Ignored, Plan
from .unknown_leaves import kind_with_refusals

_MAX_PLANS = 128
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)


def flatten(
    tree: PyTree, label: str, role: Role, ignored: Ignored
) -> tuple[list[AnyLeaf], PyTreeDef, Plan]:
    """The leaves, the treedef and the plan of a tree. The arguments are those of `take_apart`."""
    classes = classes_in(tree, label)
    notice_reloads(classes)
    leaves, treedef = _flatten_to_our_leaves(tree, classes)
    key = treedef, _kinds_of(leaves), _beyond_the_treedef(tree, classes), role, ignored
    try:
        plan = PLANS.get(key)
    except (TypeError, ValueError):  # The static data in the treedef cannot be compared.
        return leaves, treedef, make_plan(tree, role, ignored)
    if plan is None:
        plan = make_plan(tree, role, ignored)
        _remember(key, plan)
    elif plan.may_hold_aliases:
        _refuse_aliases(tree, plan)
    return leaves, treedef, plan


def _flatten_to_our_leaves(tree: PyTree, classes: set[type]) -> tuple[list[AnyLeaf], PyTreeDef]:
    """As JAX flattens it, except that `NoTangent` and the stand-ins for arrays are leaves."""
    ours = {cls for cls in classes if issubclass(cls, OUR_LEAVES)}
    if not ours:  # JAX is faster if it need not call back into Python for each node.
        return jax.tree.flatten(tree)
    return jax.tree.flatten(tree, is_leaf=lambda node: type(node) in ours)


def _kinds_of(leaves: list[AnyLeaf]) -> tuple[object, ...]:
    """All that a plan needs of each leaf. For a concrete array, the dtype is quickest to get."""
    array_types = set(filter(is_array_type, set(map(type, leaves))))
    kinds = [
        leaf.dtype if type(leaf) in array_types else (type(leaf), kind_with_refusals(leaf))
        for leaf in leaves
    ]
    return tuple(kinds)


def _beyond_the_treedef(tree: PyTree, classes: set[type]) -> tuple[Hashable, ...]:
    """What a plan depends on, but a treedef does not show.

    That is which mutable objects are the same, which fields each `tangent=` function chooses, and
    what tells equal dict keys apart: `1` and `True` give other paths, and a key may be frozen.
    """
    mutable_classes = {cls for cls in classes if traits_of(cls).is_mutable}
    mapping_classes = set(filter(_is_mapping, classes))
    choosing_roles = _roles_with_choosers(classes)
    if not mutable_classes and not mapping_classes and not choosing_roles:
        return ()
    facts: list[Hashable] = []
    first_numbers: dict[int, int] = {}
    for number, node in enumerate(_all_nodes(tree)):
        cls = type(node)
        if cls in mutable_classes:
            facts.append(first_numbers.setdefault(id(node), number))
        elif cls in mapping_classes:
            for key in node:
                if type(key) is not str:  # Most keys are plain strings, which need no more.
                    facts.append((number, str(key), was_frozen(key)))
        if cls in choosing_roles and not is_leaf(node):
            facts.append(choosing_roles[cls].chosen(unmarked(node)))
    return tuple(facts)


@functools.lru_cache(maxsize=1024)
def _is_mapping(cls: type) -> bool:
    return issubclass(cls, Mapping)


def _roles_with_choosers(classes: set[type]) -> dict[type, FieldRoles]:
    """The roles of those of the classes that have a function for `tangent=`."""
    roles = {}
    for cls in classes:
        declaration = declaration_of(cls)
        if declaration is not None and declaration.roles.choosers:
            roles[cls] = declaration.roles
    return roles


def _all_nodes(tree: PyTree) -> list[PyTree]:
    """Every container and leaf. JAX shows each to `is_leaf`, and goes on since it gets `None`."""
    nodes: list[PyTree] = []
    jax.tree.leaves(tree, is_leaf=nodes.append)  # type: ignore[arg-type]
    return nodes


def _remember(key: Hashable, plan: Plan) -> None:
    """Caches a plan, unless that would keep an array of the user's alive, or could go stale."""
    if len(PLANS) >= _MAX_PLANS:
        PLANS.clear()
    static_data = [branch.treedef.node_data() for branch in plan.branches]
    if not any(map(_may_rename_children, plan.branches)) and not may_hold_arrays(static_data):
        PLANS[key] = plan


def _may_rename_children(branch: Branch) -> bool:
    """Whether a flatten of someone else's has static data that can be edited, such as a list.

    It may take its children's names from those, and the key would change along with an edit.
    """
    is_known = branch.cls in _DICTS or is_flattened_by_us(branch.cls) or jax_sparse.spec(branch.cls)
    if is_known:
        return False
    try:
        hash(branch.treedef.node_data())
    except TypeError:
        return True
    return False


def _refuse_aliases(tree: PyTree, plan: Plan) -> None:
    """A treedef does not show that two fields hold one object, so each tree is checked anew."""
    for node in _all_nodes(tree):
        cls = original_type(type(node))
        if cls not in plan.may_hold_aliases:
            continue
        declaration = declaration_of(cls)
        if declaration is not None:
            fields = node._asdict() if is_namedtuple(cls) else stored(node)
            refuse_aliases(node, fields, declaration.roles)
