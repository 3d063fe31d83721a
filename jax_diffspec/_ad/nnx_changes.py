"""Keeping what a function changes in the Flax NNX objects among its arguments."""

from __future__ import annotations

import contextlib
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from .._declare.libraries.nnx import _STATE, _derives_from, _objects, is_object, variables_in


def refuse_diff_state(argnums: Any) -> None:
    for number in argnums if isinstance(argnums, list | tuple) else [argnums]:
        if _derives_from(number.__class__, "DiffState"):
            raise TypeError(
                "argnums takes no nnx.DiffState. Give its two parts apart: "
                f"argnums={number.argnum}, wrt={getattr(number.filter, '__name__', number.filter)}."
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
