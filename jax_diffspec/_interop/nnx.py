"""Flax NNX: which Variables are constant, and how one is changed in place."""

import sys
from typing import Any

import jax

from .._core.node_kinds import NodeKind
from .._core.specs import Spec

_STATE = ("BatchStat", "Cache", "Intermediate", "MetricState", "RngState", "OptState")
_SPECS = dict.fromkeys(_STATE, Spec(None, constant=("value",)))
_SPECS["Perturbation"] = Spec(None)  # an `Intermediate` whose only purpose is its gradient


def _is_theirs(cls: type) -> bool:
    return str(cls.__module__).startswith("flax.nnx")


def is_object(cls: type) -> bool:
    """Whether it is the class of a Variable or a module."""
    return any(x.__name__ in ("Variable", "Pytree") and _is_theirs(x) for x in cls.__mro__)


class NnxObjects(NodeKind):
    def spec(self, cls: type) -> Spec | None:
        return _SPECS.get(cls.__name__) if _is_theirs(cls) else None

    def keeps_identity(self, cls: type) -> bool:
        return is_object(cls)


def is_variable(obj: Any) -> bool:
    return isinstance(obj, sys.modules["flax.nnx"].Variable)


def assign(variable: Any, value: Any) -> bool:
    """Sets the value, with no hook run. False if the Variable belongs to an enclosing trace."""
    try:
        if hasattr(type(variable), "set_raw_value"):
            variable.set_raw_value(value)
        else:
            variable.raw_value = value
    except sys.modules["flax.errors"].TraceContextError:
        return False
    return True


def is_state(tree: Any) -> bool:
    return type(tree) is getattr(sys.modules.get("flax.nnx"), "State", None)


def with_variables(tree: Any) -> Any:
    """A `State` from which `nnx.Optimizer` took the Variables, with the paths that it had."""

    def restored(node: Any) -> Any:
        if type(node) is dict or is_state(node):
            return type(node)({key: restored(child) for key, child in node.items()})
        return node if is_variable(node) else {"value": node}

    return restored(tree) if is_state(tree) else tree


def refuse_a_constraint(cls: type, name: str) -> None:
    if is_object(cls):
        raise TypeError(
            f"the field {name!r} of {cls.__name__} declares a constraint, which nnx.Optimizer "
            "would not see, since it strips the classes. Give it by path: "
            f"wrap_optimizer(optimizer, constraints={{'**.{name}': ...}})."
        )


def without_empty_variables(tree: Any) -> Any:
    """`None` replaces each Variable with no array, on which an older `nnx.Optimizer` fails."""

    def is_empty(node: Any) -> bool:
        return "flax.nnx" in sys.modules and is_variable(node) and not jax.tree.leaves(node)

    return jax.tree.map(lambda node: None if is_empty(node) else node, tree, is_leaf=is_empty)
