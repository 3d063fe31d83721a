"""The second result of `partition`: all of the parameters but their tangent buffers.

`jit` takes a `Rest` as an argument, so it is split as JAX needs it: the arrays are its leaves, and
all else is in a `Template`, which is the static data of its treedef.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex, TypeAlias

import jax
import numpy as np

from .._constraints.base import options_of
from .._constraints.only import Only
from .._declare.leaf_kinds import Kind, dtype_of, is_array, kind_of_dtype, shape_of
from .._declare.types import AnyLeaf, Buffer, Shape
from .._tree.parts import Parts
from .ties import NO_TIES, Ties

# An attribute of a constraint, such as a bound: the number of its buffer, and its name.
_OptionKey: TypeAlias = tuple[int, str]

# What a template's constraint holds in the place of a traced attribute. Pickles hold it too.
_IN_THE_LEAVES = ...


@jax.tree_util.register_pytree_with_keys_class
class Rest:
    """A pytree whose leaves are the arrays that do not train. All else is in its template."""

    def __init__(self, template: Template, arrays: Iterable[Buffer]) -> None:
        self.template = template
        self.arrays = tuple(arrays)

    @classmethod
    def of(cls, parts: Parts, constrained: Mapping[int, Only], ties: Ties = NO_TIES) -> Rest:
        # A treedef cannot hold a tracer. So a traced bound, or the determinant of a traced
        # orthogonal matrix, travels as a leaf, after the tree's own arrays.
        traced = _options(constrained, lambda option: isinstance(option, jax.core.Tracer))
        untraced = _with_options(constrained, dict.fromkeys(traced, _IN_THE_LEAVES))
        template = Template(parts, untraced, ties)
        arrays = [parts.leaves[position] for position in template.arrays]
        return cls(template, [*arrays, *traced.values()])

    def tree_flatten(self) -> tuple[Sequence[Buffer], Template]:
        return self.arrays, self.template

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Hashable, Buffer]], Template]:
        keys = map(jax.tree_util.DictKey, self.template.paths)
        return list(zip(keys, self.arrays, strict=True)), self.template

    @classmethod
    def tree_unflatten(cls, template: Template, arrays: Iterable[Buffer]) -> Rest:
        return cls(template, arrays)

    def __reduce__(self) -> tuple[Any, ...]:
        return Rest, (self.template, self.arrays)

    def __repr__(self) -> str:
        return f"Rest({', '.join(self.template.paths)})"


class Template:
    """The parameters with a blank in the place of each array.

    It compares by value, so that `jit` does not trace again for each new `partition`.

    Attributes:
        parts: the parameters, with the blanks.
        constrained: the constraint of each buffer that has one, by its index in `parts.buffers`.
        ties: how some buffers follow from the others.
        arrays: the positions of the tree's leaves that a `Rest` holds as its own first leaves.
        options: the attributes of constraints that a `Rest` holds as its other leaves.
        paths: a name for each leaf of a `Rest`.
    """

    def __init__(self, parts: Parts, constrained: Mapping[int, Only], ties: Ties = NO_TIES) -> None:
        self.constrained = constrained
        self.ties = ties
        moving = {*parts.chosen, *ties.followers}
        self.arrays = _arrays_to_keep(parts, constrained, moving)
        self.options = list(_options(constrained, lambda option: option is _IN_THE_LEAVES))
        self.paths = parts.choosing(self.arrays).paths
        self.paths += [f"{parts.paths[number]}.{name}" for number, name in self.options]

        leaves = list(parts.leaves)
        static_leaves = list(parts.leaves)
        for position in (*moving, *self.arrays):
            leaves[position] = _blank(shape_of(leaves[position]), dtype_of(leaves[position]))
            static_leaves[position] = None
        self.parts = parts.with_leaves(leaves)

        # `jit` sees the dtype of each argument, but free coordinates do not show their buffer's.
        dtypes = [leaves[parts.chosen[number]].dtype for number in constrained]
        static_values = [_comparable(leaf) for leaf in static_leaves]
        # A treedef does not show which NNX objects are shared.
        shared = [node.span for node in parts.plan.repeats]
        self._key = parts.treedef, shared, moving, static_values, constrained, dtypes, ties

    def filled(self, arrays: Sequence[Buffer]) -> tuple[Parts, Mapping[int, Only]]:
        """The parameters and their constraints, around the leaves of a `Rest`.

        A buffer that moves as a whole is still blank.
        """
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


def _arrays_to_keep(
    parts: Parts, constrained: Mapping[int, Only], moving: set[int]
) -> tuple[int, ...]:
    """The positions of the arrays that the free coordinates do not give back in full."""
    positions = set()
    for position, leaf in enumerate(parts.leaves):
        # A Python number has no dtype, and stays in the template.
        if hasattr(leaf, "dtype") and is_array(leaf) and position not in moving:
            positions.add(position)
    for number, only in constrained.items():
        if only.picks_entries:  # its other entries are fixed
            positions.add(parts.chosen[number])
    return tuple(sorted(positions))


def _options(
    constrained: Mapping[int, Only], test: Callable[[object], bool]
) -> dict[_OptionKey, object]:
    """The attributes of the constraints that pass a test."""
    passing = {}
    for number, only in constrained.items():
        for name, option in options_of(only.constraint).items():
            if test(option):
                passing[number, name] = option
    return passing


def _with_options(
    constrained: Mapping[int, Only], options: Mapping[_OptionKey, object]
) -> Mapping[int, Only]:
    """The constraints with these attributes replaced. The user's own objects do not change."""
    changed = dict(constrained)
    for (number, name), option in options.items():
        constraint = copy.copy(changed[number].constraint)
        vars(constraint)[name] = option
        changed[number] = changed[number].within(constraint)
    return changed


class _Blank(np.ndarray[Any, Any]):
    """An array that a class's unflatten can read, but that takes no memory, in a pickle either."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return _blank, (self.shape, self.dtype)


@functools.lru_cache(maxsize=1024)
def _blank(shape: Shape, dtype: np.dtype[Any]) -> Buffer:
    """What stands for an array in a template. NumPy has no random keys or symbolic sizes."""
    is_numeric = kind_of_dtype(dtype) in (Kind.FLOAT, Kind.INTEGER)
    has_known_size = all(isinstance(size, int) for size in shape)
    if not is_numeric or not has_known_size:
        return jax.ShapeDtypeStruct(shape, dtype)
    return np.broadcast_to(np.ones((), dtype), shape).view(_Blank)


def _comparable(leaf: AnyLeaf) -> object:
    """A key that is equal for two static leaves only if one trace serves both."""
    if isinstance(leaf, float | complex | np.generic):
        # As text, NaN equals itself, and -0.0 differs from 0.0.
        return type(leaf), repr(leaf)
    try:
        hash(leaf)
    except TypeError:
        return id(leaf)
    return type(leaf), leaf
