"""Flax NNX: which arrays are parameters, and keeping what a function changes in a module."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..specs import Spec

_STATE = ("BatchStat", "Cache", "Intermediate", "MetricState", "RngState", "OptState")
_SPECS = dict.fromkeys(_STATE, Spec(None, constant=("value",)))
_SPECS["Perturbation"] = Spec(None)  # an `Intermediate` whose only purpose is its gradient


def _is_theirs(cls: type) -> bool:
    return str(cls.__module__).startswith("flax.nnx")


@functools.lru_cache(maxsize=1024)
def _derives_from(cls: Any, *names: str) -> bool:
    return any(base.__name__ in names and _is_theirs(base) for base in cls.__mro__)


def is_object(cls: type) -> bool:
    """Whether it is the class of a Variable or a module."""
    return _derives_from(cls, "Variable", "Pytree")


def is_variable(obj: Any) -> bool:
    return _derives_from(obj.__class__, "Variable")


def spec(cls: type) -> Spec | None:
    return _SPECS.get(cls.__name__) if _is_theirs(cls) else None


def why_fixed(inside: Sequence[type]) -> str | None:
    """For a float with no declared role, in nodes of these classes. `nnx.grad` leaves it too."""
    holder = next(filter(is_object, reversed(inside)), None)
    return "in no NNX Variable" if holder and not _derives_from(holder, "Variable") else None


def is_module(cls: type) -> bool:
    return _derives_from(cls, "Pytree")


def is_list(cls: type) -> bool:
    return _derives_from(cls, "List")


def is_statistic(cls: type) -> bool:
    return _derives_from(cls, "BatchStat")


def is_filter(selector: Any) -> bool:
    """Whether it is a class of Variables, or one of Flax's filter objects."""
    if isinstance(selector, type):
        return _derives_from(selector, "Variable")
    return type(selector).__module__ == "flax.nnx.filterlib"


def as_predicate(selector: Any) -> Callable[[tuple[Any, ...], Any], Any]:
    return sys.modules["flax.nnx"].filterlib.to_predicate(selector)  # type: ignore[no-any-return]


def refuse_a_constraint(cls: type, name: str) -> None:
    if is_object(cls):
        raise TypeError(
            f"the field {name!r} of {cls.__name__} declares a constraint, which nnx.Optimizer "
            "would not see, since it strips the classes. Give it by path: "
            f"wrap_optimizer(optimizer, constraints={{'**.{name}': ...}})."
        )


def _objects(trees: Any) -> list[Any]:
    """The outermost Variables and modules."""
    nodes = jax.tree.leaves(trees, lambda node: is_object(type(node)))
    return [node for node in nodes if is_object(type(node))]


def variables_in(tree: Any) -> dict[int, Any]:
    nodes = sys.modules["flax.nnx"].iter_graph(objects) if (objects := _objects(tree)) else ()
    return {id(node): node for _, node in nodes if is_variable(node)}
