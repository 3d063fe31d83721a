"""Keeping what a function changes in the Flax NNX objects among its arguments.

NNX modules and Variables are mutable: a batch norm updates its statistics as it runs. Inside a
transform the function works on copies, so its changes must be carried out and written back. NNX
*splits* objects into a graph and a state of arrays, and *merges* those into objects again.
"""

from __future__ import annotations

import contextlib
import operator
import sys
import types
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

import jax

from ..types import Buffer, PyTree
from .nnx import (
    STATE_VARIABLES,
    derives_from,
    is_object,
    outermost_objects,
    variables_in,
)

Arguments: TypeAlias = dict[Any, PyTree]  # by position, an int, or by keyword, a str
Graph: TypeAlias = Any  # an `nnx.GraphDef`
State: TypeAlias = Any  # an `nnx.State`
NnxObject: TypeAlias = Any  # a module or a Variable


def _nnx() -> types.ModuleType:
    """Flax is optional, but whoever made an NNX object has imported it."""
    return sys.modules["flax.nnx"]


def _split(objects: list[NnxObject], tag: Changes | None = None) -> tuple[Graph, State]:
    """With a tag, NNX remembers the objects, so that a merge with that tag can update them."""
    with _nnx().split_context(tag) as context:
        graph, state = context.split(objects)
    return graph, state


def _merge(graph: Graph, state: State, tag: Changes, is_inner: bool) -> list[NnxObject]:
    """Inside a transform this makes new objects. Outside, it updates those that were split."""
    with _nnx().merge_context(tag, is_inner) as context:
        objects: list[NnxObject] = context.merge(graph, state)
    return objects


class Snapshot:
    """What the Variables and modules in some trees hold now, to tell later whether that changed."""

    def __init__(self, trees: PyTree) -> None:
        self.objects = outermost_objects(trees)
        self.before = self._content() if self.objects else None

    def _content(self) -> tuple[Graph, list[Buffer]]:
        graph, state = _split(self.objects)
        return graph, jax.tree.leaves(state)

    def has_changed(self) -> bool:
        if self.before is None:
            return False
        graph, arrays = self._content()
        old_graph, old_arrays = self.before
        # `sow` appends to a tuple in a Variable, which adds an array and leaves the graph as it is.
        if graph != old_graph or len(arrays) != len(old_arrays):
            return True
        return any(map(operator.is_not, arrays, old_arrays))

    def refuse_changes(self, by: str) -> None:
        if self.has_changed():
            raise ValueError(
                f"{by} changed an NNX Variable or module, which it cannot keep. Return the new "
                "value, and assign it outside."
            )


class Changes:
    """Keeps what a function changes in its arguments, as NNX's own transforms do.

    Inside the transform, call `enter` before the function and `leave` after it. Outside, call
    `keep` with what `leave` gave. All three run within `watching`.

    Attributes:
        arguments: the arguments that hold NNX objects. If it is empty, the methods do nothing.
    """

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self._snapshot: Snapshot | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The context in which NNX links the function's copies to the caller's objects."""
        if not self.arguments:
            yield
            return
        with _nnx().update_context(self):
            originals = outermost_objects(list(self.arguments.values()))
            self._graph, self._state = _split(originals, self)
            yield

    def enter(self, traced: Arguments) -> Arguments:
        """The arguments that hold NNX objects, with copies that the function is free to change.

        `traced` has the arguments as the transform gave them, and the copies take its values.
        """
        if not self.arguments:
            return {}
        trees = [traced[key] for key in self.arguments]
        copies = _merge(self._graph, self._state_from(trees), self, is_inner=True)
        self._snapshot = Snapshot(copies)
        remaining = iter(copies)

        def is_nnx(node: PyTree) -> bool:
            return is_object(type(node))

        def replaced(node: PyTree) -> PyTree:
            return next(remaining) if is_nnx(node) else node

        trees = jax.tree.map(replaced, trees, is_leaf=is_nnx)
        return dict(zip(self.arguments, trees, strict=True))

    def _state_from(self, trees: list[PyTree]) -> State:
        """A state with the paths of the caller's objects, and the values that `trees` has there."""
        nnx = _nnx()
        _, traced_state = _split(outermost_objects(trees))
        value_by_path = dict(nnx.to_flat_state(traced_state))
        paths = [path for path, _ in nnx.to_flat_state(self._state)]
        state = nnx.from_flat_state({path: value_by_path[path] for path in paths})
        # Mapping over the state makes new Variables, which share nothing with those in `trees`.
        return jax.tree.map(lambda leaf: leaf, state)

    def leave(self) -> State | None:
        """The new state of the copies, or `None` if the function has changed nothing."""
        snapshot = self._snapshot
        self._snapshot = None  # it holds tracers, which must not outlive the transform
        if snapshot is None or not snapshot.has_changed():
            return None
        self._graph, state = _split(snapshot.objects, self)
        return state

    def keep(self, state: State | None) -> None:
        """Writes a state from `leave` into the caller's objects."""
        if state is None:
            return
        # NNX refuses to assign to a Variable that an outer `jit` closed over. Assigning each one to
        # itself raises that error now, before `_merge` could damage the Variable.
        for variable in variables_in(list(self.arguments.values())).values():
            variable.copy_from(variable.copy())
        _merge(self._graph, state, self, is_inner=False)


def refuse_diff_state(argnums: Any) -> None:
    """Refuses an `nnx.DiffState`, which NNX's own `grad` takes in `argnums`."""
    numbers = argnums if isinstance(argnums, list | tuple) else [argnums]
    for number in numbers:
        if derives_from(number.__class__, "DiffState"):
            raise TypeError(
                "argnums takes no nnx.DiffState. Give its two parts apart: "
                f"argnums={number.argnum}, wrt={getattr(number.filter, '__name__', number.filter)}."
            )


def refuse_shared_parameters(arguments: Arguments, differentiated: Container[int | str]) -> None:
    """Refuses a trainable Variable that a differentiated argument shares with another argument."""
    if len(arguments) < 2:
        return
    first_holders: dict[int, int | str] = {}
    for key, tree in arguments.items():
        for variable_id, variable in variables_in(tree).items():
            first = first_holders.setdefault(variable_id, key)
            trains = not derives_from(variable.__class__, *STATE_VARIABLES)
            if first != key and trains and (first in differentiated or key in differentiated):
                raise ValueError(
                    f"arguments {first} and {key} share a {type(variable).__name__}, so its "
                    "derivative has no one place. Pass one argument that holds both, or an "
                    "nnx.clone of the one that is fixed."
                )
