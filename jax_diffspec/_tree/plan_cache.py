"""JAX's own flatten, made safe against cycles, with the tree's plan from a cache."""

from __future__ import annotations

import builtins
import functools
import gc
import sys
import types
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from .._declare import errors
from .._declare.attributes import is_namedtuple, stored
from .._declare.declarations import PLANS, declaration_of
from .._declare.field_roles import Role
from .._declare.generated_flatten import refuse_aliases
from .._declare.leaf_kinds import is_array_type
from .._declare.libraries import nnx
from .._declare.nodes import OUR_LEAVES, is_leaf, one_level
from .._declare.subclasses import original_type
from .frozen_keys import was_frozen
from .plans import Plan
from .unknown_leaves import kind_with_refusals

MAX_DEPTH = 256  # planning uses one Python frame a level, and JAX's flatten uses one more
_MAX_PLANS = 128


def flatten(tree: Any, label: str, role: Role, ignore_marks: bool) -> tuple[list[Any], Any, Plan]:
    classes = _classes_in(tree, label)
    ours = {cls for cls in classes if issubclass(cls, OUR_LEAVES)}
    leaves, treedef = jax.tree.flatten(tree, (lambda node: type(node) in ours) if ours else None)
    arrays = set(filter(is_array_type, set(map(type, leaves))))
    kinds = [x.dtype if type(x) in arrays else (type(x), kind_with_refusals(x)) for x in leaves]
    key = treedef, tuple(kinds), _beyond_the_treedef(tree, classes), role, ignore_marks
    try:
        plan = PLANS.get(key)
    except (TypeError, ValueError):  # its static data cannot be compared
        return leaves, treedef, Plan(tree, role, ignore_marks)
    if plan is None:
        plan = Plan(tree, role, ignore_marks)
        if len(PLANS) >= _MAX_PLANS:
            PLANS.clear()
        if not _may_hold_arrays([branch.treedef.node_data() for branch in plan.branches]):
            PLANS[key] = plan
    elif plan.may_hold_aliases:
        _refuse_aliases(tree, plan)
    return leaves, treedef, plan


def _may_hold_arrays(static: list[Any]) -> bool:
    """As a closure in a static field may. The cache must not keep those alive.

    Only the garbage collector can say what any object refers to. If that is too much to search,
    the tree is planned on each call, which is slower and no less right.
    """
    seen: dict[int, Any] = {}
    limit = 10_000 + 100 * len(static)
    while static:
        thing = static.pop()
        if id(thing) in seen or _lives_on_anyway(thing):
            continue
        seen[id(thing)] = thing
        if isinstance(thing, jax.Array | np.ndarray) or len(seen) > limit:
            return True
        referents = gc.get_referents(thing)
        if isinstance(thing, types.FunctionType):
            referents = [x for x in referents if x is not thing.__globals__]
        static += referents
    return False


def _lives_on_anyway(thing: Any) -> bool:
    """Whether it is a class, a module, or a function that a module holds by its name."""
    if isinstance(thing, type | types.ModuleType | str | int | float):
        return True
    if thing is vars(builtins):
        return True
    if not callable(thing):
        return False
    module = sys.modules.get(str(getattr(thing, "__module__", None)))
    return getattr(module, "__dict__", {}).get(str(getattr(thing, "__name__", None))) is thing


def _beyond_the_treedef(tree: Any, classes: set[type]) -> tuple[Any, ...]:
    """Which NNX objects are the same one, and which keys remember that they were frozen."""
    objects, mappings = set(filter(nnx.is_object, classes)), set(filter(_is_plain_mapping, classes))
    if not objects and not mappings:
        return ()
    found: list[Any] = []
    firsts: dict[int, int] = {}
    for number, node in enumerate(_nodes(tree)):
        if type(node) in objects:
            found.append(firsts.setdefault(id(node), number))
        elif type(node) in mappings:
            found += [(number, key) for key in node if type(key) is not str and was_frozen(key)]
    return tuple(found)


def _nodes(tree: Any) -> list[Any]:
    nodes: list[Any] = []
    jax.tree.leaves(tree, is_leaf=nodes.append)  # type: ignore[arg-type]
    return nodes


def _refuse_aliases(tree: Any, plan: Plan) -> None:
    """A treedef does not show that two fields hold one object, so each tree is checked anew."""
    for node in _nodes(tree):
        cls = original_type(type(node))
        if cls in plan.may_hold_aliases and (declaration := declaration_of(cls)):
            fields = node._asdict() if is_namedtuple(cls) else stored(node)
            refuse_aliases(node, fields, declaration.roles)


@functools.lru_cache(maxsize=1024)
def _is_plain_mapping(cls: type) -> bool:
    return issubclass(cls, Mapping) and original_type(cls) is cls


def _classes_in(tree: Any, label: str) -> set[type]:
    """A level at a time. On a cycle, JAX's flatten uses up the recursion allowance for good."""
    level, open_node = [tree], jax.tree_util.default_registry.flatten_one_level
    classes: set[type] = set()
    for _ in range(MAX_DEPTH + 1):
        classes.update(map(type, level))
        if jax.tree_util.all_leaves(level):
            return classes
        distinct = dict(zip(map(id, level), level, strict=True)).values()
        level = [child for opened in map(open_node, distinct) if opened for child in opened[0]]
    if not level:
        return classes
    raise ValueError(_descend(tree, label, [], {}))


def _descend(node: Any, label: str, steps: list[str], above: dict[int, Any]) -> str | None:
    """Why the tree is too deep."""
    if id(node) in above:
        return (
            f"{errors.place(label, '.'.join(steps))} is a {type(node).__name__} that contains "
            "itself. A pytree cannot have a cycle: remove the reference back, or keep it outside "
            "the tree."
        )
    if len(steps) > MAX_DEPTH:
        return (
            f"{errors.place(label, '.'.join(steps)[:40] + '...')} is nested deeper than the limit "
            f"of {MAX_DEPTH} levels. Flatten the chain into a list, or stack it into arrays."
        )
    names, children, _ = ((), [], None) if is_leaf(node) else one_level(node)
    for name, child in zip(names, children, strict=True):
        if cause := _descend(child, label, [*steps, name], above | {id(node): node}):
            return cause
    return None
