"""Flax NNX: recognising its Variables and modules, and which of their arrays are parameters.

A class is known by its module and its name, so that Flax does not have to be imported.
"""

from __future__ import annotations

import functools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax

from ..specs import Spec
from ..types import KeyPath, PyTree, Selector

# The classes of the Variables that hold state, and not parameters.
STATE_VARIABLES = ("BatchStat", "Cache", "Intermediate", "MetricState", "RngState", "OptState")

_SPECS = dict.fromkeys(STATE_VARIABLES, Spec(tangent=None, constant=("value",)))
# A `Perturbation` derives from `Intermediate`, but `wrt=` must be able to choose it.
_SPECS["Perturbation"] = Spec(tangent=None)

A_COPY = "an nnx.clone"
NO_PYTREE = (
    "which is no pytree, so JAX does not see the parameters in it. Drop pytree=False from the "
    "module's class, and hold its layers in an nnx.List, an nnx.Dict or nnx.data(...)."
)

# Earlier releases have other base classes, by which no module would be recognised here.
OLDEST_FLAX = (0, 11, 2)


def _is_from_nnx(cls: type) -> bool:
    return str(cls.__module__).startswith("flax.nnx")


@functools.lru_cache(maxsize=1024)
def derives_from(cls: type, *names: str) -> bool:
    """Whether the class, or one of its bases, is a class of NNX with one of these names."""
    return any(base.__name__ in names and _is_from_nnx(base) for base in cls.__mro__)


def is_object(cls: type) -> bool:
    """Whether it is the class of a Variable or a module."""
    return derives_from(cls, "Variable", "Pytree")


def is_variable(obj: Any) -> bool:
    return derives_from(obj.__class__, "Variable")


def is_optional_variable(cls: type) -> bool:
    """Whether it is a class of Variables that `nnx.grad` leaves alone unless it is told not to."""
    return derives_from(cls, "Variable") and not derives_from(cls, "Param")


def is_module(cls: type) -> bool:
    return derives_from(cls, "Pytree")  # `nnx.Pytree` is the base of `nnx.Module` and `nnx.Rngs`.


def is_list(cls: type) -> bool:
    return derives_from(cls, "List")


def is_statistic(cls: type) -> bool:
    return derives_from(cls, "BatchStat")


def refuse_an_old_flax(cls: type) -> None:
    """Raises an error if the class is, or derives from, one of a Flax that is too old."""
    if not any(map(_is_from_nnx, cls.__mro__)):
        return
    version = sys.modules["flax"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < OLDEST_FLAX:
        oldest = ".".join(map(str, OLDEST_FLAX))
        raise TypeError(
            f"{cls.__name__} is from the NNX of Flax {version}, in which jax_diffspec cannot tell "
            f"parameters from running statistics. Run: pip install 'flax>={oldest}'"
        )


def spec(cls: type) -> Spec | None:
    """The declaration that the class comes with, if it has one."""
    if not _is_from_nnx(cls):
        return None
    return _SPECS.get(cls.__name__)


def why_fixed(inside: Sequence[type]) -> str | None:
    """Why a float with no declared role is constant, or `None` if it is not.

    `inside` has the classes of the nodes around the float, outermost first. Like `nnx.grad`, this
    library does not differentiate a float that a module holds outside any Variable.
    """
    for cls in reversed(inside):
        if is_object(cls):
            return "in no NNX Variable" if not derives_from(cls, "Variable") else None
    return None


def is_filter(selector: Selector) -> bool:
    """Whether it is a class of Variables, or one of Flax's filter objects."""
    if isinstance(selector, type):
        return derives_from(selector, "Variable")
    return type(selector).__module__ == "flax.nnx.filterlib"


def reads_variables(selector: Selector) -> bool:
    """Whether one of Flax's filters asks for the class or the tag of a Variable."""
    predicate: Any = as_predicate(selector)
    if hasattr(predicate, "predicates"):
        return any(map(reads_variables, predicate.predicates))
    if hasattr(predicate, "predicate"):
        return reads_variables(predicate.predicate)
    return derives_from(predicate.__class__, "OfType", "WithTag")


def as_predicate(selector: Selector) -> Callable[[KeyPath, Any], Any]:
    """One of Flax's filters, as a function of a path and a Variable."""
    filterlib = sys.modules["flax.nnx"].filterlib
    predicate: Callable[[KeyPath, Any], Any] = filterlib.to_predicate(selector)
    return predicate


def refuse_a_constraint(cls: type, name: str) -> None:
    """Raises an error if the class, whose field `name` has a constraint, is one of NNX."""
    if is_object(cls):
        raise TypeError(
            f"the field {name!r} of {cls.__name__} declares a constraint, which nnx.Optimizer "
            "would not see, since it strips the classes. Give it by path: "
            f"wrap_optimizer(optimizer, constraints={{'**.{name}': ...}})."
        )


def outermost_objects(trees: PyTree) -> list[Any]:
    """The Variables and modules in the trees that are not inside another one."""
    nodes = jax.tree.leaves(trees, is_leaf=lambda node: is_object(type(node)))
    return [node for node in nodes if is_object(type(node))]


def variables_in(tree: PyTree) -> dict[int, Any]:
    """Every Variable in the tree, at any depth, by its `id`."""
    objects = outermost_objects(tree)
    if not objects:
        return {}
    graph = sys.modules["flax.nnx"].iter_graph(objects)
    return {id(node): node for _, node in graph if is_variable(node)}


def paths_of_parameters(module: Any) -> dict[int, str]:
    """The path of each `Param` that NNX's own transforms reach in a module, by its `id`."""
    paths = {}
    for keys, node in sys.modules["flax.nnx"].iter_graph(module):
        if derives_from(node.__class__, "Param"):
            paths[id(node)] = ".".join(map(str, keys))
    return paths
