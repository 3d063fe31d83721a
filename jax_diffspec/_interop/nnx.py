"""Flax NNX: which arrays are parameters, and keeping what a function changes in a module."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax

from .._core.specs import Spec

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


def refuse_diff_state(argnums: Any) -> None:
    for number in argnums if isinstance(argnums, list | tuple) else [argnums]:
        if _derives_from(number.__class__, "DiffState"):
            raise TypeError(
                "argnums takes no nnx.DiffState. Give its two parts apart: "
                f"argnums={number.argnum}, wrt={getattr(number.filter, '__name__', number.filter)}."
            )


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
        return is_variable(node) and not jax.tree.leaves(node)

    return jax.tree.map(lambda node: None if is_empty(node) else node, tree, is_leaf=is_empty)


def _objects(trees: Any) -> list[Any]:
    """The outermost Variables and modules."""
    nodes = jax.tree.leaves(trees, lambda node: is_object(type(node)))
    return [node for node in nodes if is_object(type(node))]


def variables_in(tree: Any) -> dict[int, Any]:
    nodes = sys.modules["flax.nnx"].iter_graph(objects) if (objects := _objects(tree)) else ()
    return {id(node): node for _, node in nodes if is_variable(node)}


def with_read_only_state(tree: Any) -> Any:
    """Inside a transform, makes it an error to change a Variable that holds state.

    The tree has just been built from a `rest`, to which no change can get back.
    """
    if "flax.nnx" not in sys.modules or not _objects(tree):
        return tree
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        for variable in variables_in(tree).values():
            if not _derives_from(variable.__class__, "Param"):
                # Each change asks this object whether it may happen. Flax has no public hook for
                # that which stays out of the treedef.
                object.__setattr__(variable, "_trace_state", _ReadOnly(type(variable).__name__))
    return tree


def sharing_state(original: Any, copy: Any) -> Any:
    """Inside a transform, gives a copy of a tree the original's own Variables of state.

    What dropout or BatchNorm changes in the copy then reaches the caller. A Variable that was given
    a new value stays the copy's.
    """
    if "flax.nnx" not in sys.modules or not _objects(original):
        return copy
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(original)):
        return copy

    def chosen(old: Any, new: Any) -> Any:
        if not _derives_from(old.__class__, *_STATE) or type(old) is not type(new):
            return new
        is_unchanged = all(map(operator.is_, jax.tree.leaves(old), jax.tree.leaves(new)))
        return old if is_unchanged else new

    news, treedef = jax.tree.flatten(copy, is_variable)
    return jax.tree.unflatten(treedef, map(chosen, jax.tree.leaves(original, is_variable), news))


def stop_statistics(tree: Any) -> None:
    """Stops derivatives at running statistics in place, so that a copy can share them."""
    variables = variables_in(tree).values() if "flax.nnx" in sys.modules else ()
    for variable in variables:
        is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(variable))
        if is_traced and is_statistic(type(variable)):
            variable.copy_from(jax.tree.map(jax.lax.stop_gradient, variable))


class _ReadOnly:
    def __init__(self, kind: str) -> None:
        self._kind = kind

    def is_valid(self) -> bool:
        raise ValueError(
            f"the function changes a {self._kind} of an NNX model that was rebuilt from its free "
            "buffers, where the change would be lost: dropout would draw one mask for ever. Pass "
            "the whole model to jax_diffspec.grad under nnx.jit; or call model.eval() before it is "
            "taken apart; or change an nnx.clone of it, and return that."
        )


def _split(objects: list[Any], tag: Any = None) -> tuple[Any, Any]:
    with sys.modules["flax.nnx"].split_context(tag) as context:
        return context.split(objects)  # type: ignore[no-any-return]


def _merge(graph: Any, state: Any, tag: Any, is_inner: bool) -> Any:
    with sys.modules["flax.nnx"].merge_context(tag, is_inner) as context:
        return context.merge(graph, state)


class Snapshot:
    """What the Variables and modules in some trees hold."""

    def __init__(self, trees: Any) -> None:
        self.objects = _objects(trees)
        self.before = self._content() if self.objects else None

    def _content(self) -> tuple[Any, list[Any]]:
        graph, state = _split(self.objects)
        return graph, jax.tree.leaves(state)

    def has_changed(self) -> bool:
        if self.before is None:
            return False
        graph, arrays = self._content()
        old_graph, old_arrays = self.before
        if graph != old_graph or len(arrays) != len(old_arrays):  # `sow` adds to a tuple
            return True
        return any(map(operator.is_not, arrays, old_arrays))


class Changes:
    """Keeps what a function changes in its arguments, as NNX's own transforms do.

    `arguments` has those that hold NNX objects, by position or keyword. Inside the transform, call
    `enter` and then `leave`; outside, `keep` what that gave. All of it runs within `watching`.
    """

    def __init__(self, arguments: Mapping[Any, Any]) -> None:
        self.arguments = arguments

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        if not self.arguments:
            yield
            return
        with sys.modules["flax.nnx"].update_context(self):
            self._graph, self._state = _split(_objects([*self.arguments.values()]), self)
            yield

    def enter(self, given: Mapping[Any, Any]) -> dict[Any, Any]:
        """The arguments with the values that the transform gave them, as new objects."""
        if not self.arguments:
            return {}
        nnx, trees = sys.modules["flax.nnx"], [given[key] for key in self.arguments]
        values = dict(nnx.to_flat_state(_split(_objects(trees))[1]))
        state = nnx.from_flat_state({x: values[x] for x, _ in nnx.to_flat_state(self._state)})
        copies = _merge(self._graph, jax.tree.map(lambda x: x, state), self, is_inner=True)
        self._snapshot, remaining = Snapshot(copies), iter(copies)

        def replaced(node: Any) -> Any:
            return next(remaining) if is_object(type(node)) else node

        trees = jax.tree.map(replaced, trees, is_leaf=lambda node: is_object(type(node)))
        return dict(zip(self.arguments, trees, strict=True))

    def leave(self) -> Any:
        """The new state, or `None` if nothing has changed."""
        snapshot = vars(self).pop("_snapshot", None)
        if snapshot is None or not snapshot.has_changed():
            return None
        self._graph, state = _split(snapshot.objects, self)
        return state

    def keep(self, state: Any) -> None:
        if state is not None:
            # This refuses what an outer `jit` closed over, before `merge` could damage it.
            for variable in variables_in([*self.arguments.values()]).values():
                variable.copy_from(variable.copy())
            _merge(self._graph, state, self, is_inner=False)


def refuse_shared_parameters(arguments: Mapping[Any, Any], differentiated: Any) -> None:
    holders: dict[int, Any] = {}
    for key, tree in arguments.items() if len(arguments) > 1 else ():
        for address, variable in variables_in(tree).items():
            first = holders.setdefault(address, key)
            trains = not _derives_from(variable.__class__, *_STATE)
            if first != key and trains and (first in differentiated or key in differentiated):
                raise ValueError(
                    f"arguments {first} and {key} share a {type(variable).__name__}, so its "
                    "derivative has no one place. Pass one argument that holds both, or an "
                    "nnx.clone of the one that is fixed."
                )
