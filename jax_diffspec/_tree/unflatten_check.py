"""Refusing a class whose own unflatten changes values, as a constructor that clips them does.

A derivative is built with the same unflatten, so its values would be changed too. The planner reads
that from a trace of the unflatten. No trace shows what it does to concrete arrays alone, so each
derivative is also compared with the arrays that went into it.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, kind_of, same_values, shape_and_dtype
from .._declare.nodes import one_level
from .._declare.types import AnyLeaf, Buffer, PyTree, PyTreeDef
from .._jax_tools.program import Program, Value

# The steps that are known to hand on every entry as it is, if shape and precision stay.
_COPIES = {
    "convert_element_type",
    "copy",
    "device_put",
    "reshape",
    "sharding_constraint",
    "stop_gradient",
}


def changed_children(treedef: PyTreeDef, children: list[PyTree]) -> list[int]:
    """The indices of the children in which the unflatten of one node changes a float."""

    def round_trip(children: list[PyTree]) -> list[PyTree]:
        return one_level(treedef.unflatten(children))[1]

    try:
        is_untouched = all(map(operator.is_, round_trip(children), children))
        # A constructor may pass over Python's and NumPy's floats, and still change a derivative.
        if is_untouched and not any(map(_is_foreign_float, children)):
            return []
        return _changed_in_a_trace(treedef, children)
    except Exception:
        return []  # An unflatten that refuses tracers raises in every transform too.


def _is_foreign_float(child: PyTree) -> bool:
    return not isinstance(child, jax.Array) and kind_of(child) is Kind.FLOAT


def _changed_in_a_trace(treedef: PyTreeDef, children: list[PyTree]) -> list[int]:
    pairs, form = jax.tree.flatten_with_path(children)
    floats = [number for number, (_, leaf) in enumerate(pairs) if kind_of(leaf) is Kind.FLOAT]

    def round_trip(tracers: list[Buffer]) -> list[Buffer]:
        leaves = [leaf for _, leaf in pairs]
        for number, tracer in zip(floats, tracers, strict=True):
            leaves[number] = tracer
        new_leaves = jax.tree.leaves(treedef.unflatten(jax.tree.unflatten(form, leaves)))
        return [new_leaves[number] for number in floats]

    program = Program(round_trip, [[shape_and_dtype(pairs[number][1]) for number in floats]])
    changed = []
    for number, given, result in zip(floats, program.inputs, program.outputs, strict=True):
        if not _is_a_copy(result, given):
            path, _ = pairs[number]
            changed.append(path[0].idx)
    return changed


def _is_a_copy(result: Value, given: Value) -> bool:
    while result is not given:
        step = result.source
        if step is None or step.name not in _COPIES or result.shape != given.shape:
            return False
        if not jnp.can_cast(given.dtype, result.dtype):
            return False
        result = step.inputs[step.outputs.index(result)]
    return True


def first_changed_leaf(leaves: Sequence[AnyLeaf], tree: PyTree) -> int | None:
    """The position of a concrete float among the leaves that differs in the tree built of them."""
    built = iter(jax.tree.leaves(tree))
    for position, leaf in enumerate(leaves):
        for given in jax.tree.leaves(leaf):
            result = next(built, given)
            if result is given or kind_of(given) is not Kind.FLOAT:
                continue
            if same_values(given, result) is False:
                return position
    return None
