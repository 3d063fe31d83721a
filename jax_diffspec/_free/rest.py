"""The second result of `partition`: all of the parameters but their tangent buffers."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .._constraints.only import Only
from .._declare.leaf_kinds import Kind, dtype_of, is_array, kind_of_dtype, shape_of
from .._tree.parts import Parts
from .ties import NO_TIES, Ties


@jax.tree_util.register_pytree_with_keys_class
class Rest:
    """A pytree whose leaves are the arrays that do not train. All else is in its template."""

    def __init__(self, template: Template, arrays: Iterable[Any]) -> None:
        self.template, self.arrays = template, tuple(arrays)

    @classmethod
    def of(cls, parts: Parts, constrained: Mapping[int, Only], ties: Ties = NO_TIES) -> Rest:
        # A traced bound, or the determinant of a traced start, must travel as a leaf.
        traced = _options(constrained, lambda x: isinstance(x, jax.core.Tracer))
        template = Template(parts, _with_options(constrained, dict.fromkeys(traced, ...)), ties)
        return cls(template, [*(parts.leaves[i] for i in template.arrays), *traced.values()])

    def tree_flatten(self) -> tuple[Sequence[Any], Template]:
        return self.arrays, self.template

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Template]:
        keys = map(jax.tree_util.DictKey, self.template.paths)
        return list(zip(keys, self.arrays, strict=True)), self.template

    @classmethod
    def tree_unflatten(cls, template: Template, arrays: Iterable[Any]) -> Rest:
        return cls(template, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rest, (self.template, self.arrays)

    def __repr__(self) -> str:
        return f"Rest({', '.join(self.template.paths)})"


class Template:
    """The parameters with a blank in the place of each array.

    It compares by value, so that `jit` does not trace again for each new `partition`.
    """

    def __init__(self, parts: Parts, constrained: Mapping[int, Only], ties: Ties = NO_TIES) -> None:
        chosen, self.constrained, self.ties = {*parts.chosen, *ties.followers}, constrained, ties
        arrays = {i for i, x in enumerate(parts.leaves) if hasattr(x, "dtype") and is_array(x)}
        partly_fixed = {parts.chosen[n] for n, only in constrained.items() if only.index}
        self.arrays = tuple(sorted((arrays - chosen) | partly_fixed))
        self.options = list(_options(constrained, lambda x: x is ...))
        self.paths = parts.choosing(self.arrays).paths
        self.paths += [f"{parts.paths[n]}.{name}" for n, name in self.options]

        leaves, others = list(parts.leaves), list(parts.leaves)
        for i in (*chosen, *self.arrays):
            leaves[i], others[i] = _blank(shape_of(leaves[i]), dtype_of(leaves[i])), None
        self.parts = parts.with_leaves(leaves)
        # Free coordinates do not show the dtype of their buffer.
        dtypes = [leaves[parts.chosen[n]].dtype for n in constrained]
        values = list(map(_comparable, others))
        shared = [node.span for node in parts.plan.repeats]
        self._key = parts.treedef, shared, chosen, values, constrained, dtypes, ties

    def filled(self, arrays: Sequence[Any]) -> tuple[Parts, Mapping[int, Only]]:
        """The parameters and their constraints. A buffer that moves as a whole is still blank."""
        count = len(self.arrays)
        parts = self.parts.choosing(self.arrays).with_buffers(arrays[:count])
        options = dict(zip(self.options, arrays[count:], strict=True))
        return parts.choosing(self.parts.chosen), _with_options(self.constrained, options)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self.arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Template, (self.parts, self.constrained, self.ties)


def _options(
    constrained: Mapping[int, Only], test: Callable[[Any], bool]
) -> dict[tuple[int, str], Any]:
    """The attributes of the constraints that pass a test, by buffer and name."""
    every = ((n, getattr(only.constraint, "__dict__", {})) for n, only in constrained.items())
    return {(n, name): x for n, options in every for name, x in options.items() if test(x)}


def _with_options(
    constrained: Mapping[int, Only], options: Mapping[tuple[int, str], Any]
) -> Mapping[int, Only]:
    changed = dict(constrained)
    for (n, name), value in options.items():
        changed[n] = changed[n].within(copy.copy(changed[n].constraint))
        vars(changed[n].constraint)[name] = value
    return changed


class _Blank(np.ndarray[Any, Any]):
    """An array that a class's unflatten can read, but that takes no memory, in a pickle either."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self.shape, self.dtype)


@functools.lru_cache(maxsize=1024)
def _blank(shape: tuple[Any, ...], dtype: Any) -> Any:
    is_numeric = kind_of_dtype(dtype) in (Kind.FLOAT, Kind.INTEGER)
    if not is_numeric or not all(isinstance(size, int) for size in shape):
        return jax.ShapeDtypeStruct(shape, dtype)
    return np.broadcast_to(np.ones((), dtype), shape).view(_Blank)


def _comparable(leaf: Any) -> Any:
    if isinstance(leaf, float | complex | np.generic):
        return type(leaf), repr(leaf)  # NaN equals itself, and -0.0 is not 0.0
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf
