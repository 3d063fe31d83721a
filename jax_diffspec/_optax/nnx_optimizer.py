"""What `nnx.Optimizer` does to the trees that it hands to an optimizer."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from .._declare.libraries.nnx import derives_from, is_module, is_variable
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, KeyPath, PyTree
from .optax_facts import OptState, by_name, names


def is_state(tree: PyTree) -> bool:
    """Whether the tree is an `nnx.State`. This does not import Flax, which is optional."""
    return type(tree) is getattr(sys.modules.get("flax.nnx"), "State", None)


def with_variables(tree: PyTree) -> PyTree:
    """Gives a `State` back the paths that it had before `nnx.Optimizer` took its Variables out.

    A dict with the key "value" stands for each missing Variable. Other trees stay as they are.
    """
    if not is_state(tree):
        return tree

    def restored(node: PyTree) -> PyTree:
        if type(node) is dict or is_state(node):
            return type(node)({key: restored(child) for key, child in node.items()})
        return node if is_variable(node) else {"value": node}

    return restored(tree)


def without_empty_variables(tree: PyTree) -> PyTree:
    """`None` replaces each Variable with no array, on which an older `nnx.Optimizer` fails."""

    def is_empty(node: PyTree) -> bool:
        return is_variable(node) and not jax.tree.leaves(node)

    return jax.tree.map(lambda node: None if is_empty(node) else node, tree, is_leaf=is_empty)


def is_optimizer(state: OptState) -> bool:
    return derives_from(state.__class__, "Optimizer")


def state_for(optimizer: Any, model: PyTree) -> PyTree:
    """What an `nnx.Optimizer` hands on as the parameters of a model."""
    return sys.modules["flax.nnx"].state(model, optimizer.wrt, **_options(optimizer))


def _options(optimizer: Any) -> dict[str, Any]:
    """In a recent Flax, an optimizer can be told not to treat the model as a graph."""
    return {"graph": optimizer.graph} if hasattr(optimizer, "graph") else {}


def refitted(
    optimizer: Any,
    transformation: Any,
    old: PyTree,
    new: PyTree,
    transfer: Callable[[OptState, PyTree, PyTree], OptState],
) -> Any:
    """A copy of an `nnx.Optimizer` that trains the model `new` with this transformation.

    `transfer(state, old, new)` refits a plain state, for parameters as `init` gets them.
    """
    nnx = sys.modules["flax.nnx"]
    options = _options(optimizer)
    old_params, new_params = state_for(optimizer, old), state_for(optimizer, new)

    def as_init_gave_it(node: PyTree) -> PyTree:
        # The optimizer has put each bare array, such as a count, into a Variable of this class.
        return jax.tree.leaves(node)[0] if derives_from(node.__class__, "OptArray") else node

    old_state = jax.tree.map(as_init_gave_it, optimizer.opt_state, is_leaf=is_variable)
    leaves = jax.tree.leaves(transfer(old_state, old_params, new_params))
    fresh = nnx.Optimizer(new, transformation, wrt=optimizer.wrt, **options)

    result = nnx.clone(optimizer)
    result.tx = transformation
    result.opt_state = nnx.data(jax.tree.unflatten(jax.tree.structure(fresh.opt_state), leaves))
    if derives_from(optimizer.__class__, "ModelAndOptimizer"):
        result.model = new
    return result


def extra_arguments_for(params: PyTree, extra: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a line search for a `State`, if they were written for the model.

    `nnx.Optimizer` hands on a `State` as the parameters, but `grad=` as it was given. If that is a
    module, then `value_fn` takes one too, which is built from `grad=` and the parameters.
    """
    gradient = extra.get("grad")
    if not is_state(params) or not is_module(type(gradient)):
        return extra
    pairs, treedef = jax.tree.flatten_with_path(gradient, lambda node: node is NoTangent)
    slots = {names(path): slot for path, slot in pairs}

    def slot_of(path: KeyPath, _: AnyLeaf) -> AnyLeaf:
        return slots.get(names(path), NoTangent)

    extra = extra | {"grad": jax.tree.map_with_path(slot_of, params)}
    value_fn = extra.get("value_fn")
    if value_fn is None:
        return extra

    @functools.wraps(value_fn, updated=())  # a line search reads the signature
    def of_a_state(state: PyTree, *args: Any, **kwargs: Any) -> Any:
        values = by_name(state)
        missing = [name for name in slots if name not in values]
        if missing:
            raise ValueError(
                f"value_fn needs the model, but nnx.Optimizer does not hand on "
                f"{'.'.join(missing[0])!r}, which is shared or outside its wrt=. Give "
                "grad=nnx.state(gradient, nnx.Param), and a value_fn that makes the model from "
                "such a State with nnx.merge."
            )
        param = sys.modules["flax.nnx"].Param
        model = jax.tree.unflatten(treedef, [param(values[name]) for name in slots])
        return value_fn(model, *args, **kwargs)

    return extra | {"value_fn": of_a_state}
