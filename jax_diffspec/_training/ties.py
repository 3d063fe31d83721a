"""Buffers that follow from others: `shared` and `derived`."""

from __future__ import annotations

import dataclasses
import functools
import graphlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.kinds import dtype_of, is_array, is_complex, is_tracer, shape_and_dtype, shape_of
from .._core.program import Program
from .._core.trees import Parts


@dataclasses.dataclass(frozen=True)
class Shared:
    constraint: Any


@dataclasses.dataclass(frozen=True)
class Derived:
    fn: Callable[[Any], Any]


class Formula(NamedTuple):
    position: int
    fn: Callable[[Any], Any]
    reads: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Ties:
    """Both fields go by the positions of leaves.

    Attributes:
        copies: for each shared buffer but the first of its group, that first.
        formulas: one for each derived buffer. None reads one that comes later.
    """

    copies: tuple[tuple[int, int], ...] = ()
    formulas: tuple[Formula, ...] = ()

    @functools.cached_property
    def followers(self) -> frozenset[int]:
        return frozenset(dict(self.copies)).union(formula.position for formula in self.formulas)

    def without_followers(self, parts: Parts) -> Parts:
        return parts.narrowed(parts.left_out | self.followers) if self.followers else parts

    def with_followers(self, parts: Parts) -> Parts:
        return parts.narrowed(parts.left_out - self.followers) if self.followers else parts

    def filled(self, parts: Parts, buffers: Sequence[Any]) -> Parts:
        """From the buffers that move by themselves, parts that have the followers too."""
        moved = self.with_followers(parts.with_buffers(buffers))
        for position, first in self.copies:
            moved.leaves[position] = moved.leaves[first]
        for position, fn, _ in self.formulas:
            moved.leaves[position] = _derive(moved, position, fn, moved.buffers)
        return moved

    def gathered(self, parts: Parts, gradient: list[Any]) -> list[Any]:
        """From a gradient for every buffer, that for the ones which move by themselves."""
        point = self.filled(parts, parts.buffers)
        found = dict(zip(point.chosen, gradient, strict=True))
        for position, fn, reads in reversed(self.formulas):
            read = point.choosing(reads)
            arrays = [jnp.asarray(x, dtype_of(x)) for x in read.buffers]
            value, pull = jax.vjp(functools.partial(_derive, read, position, fn), arrays)
            slope = jnp.asarray(found[position], value.dtype)
            by_example = slope.ndim > value.ndim
            (slopes,) = (jax.vmap(pull) if by_example else pull)(slope)
            found |= {i: found[i] + x for i, x in zip(reads, slopes, strict=True)}
        for position, first in self.copies:
            found[first] = found[first] + found[position]
        return [found[i] for i in parts.chosen]

    def updates(self, parts: Parts, steps: list[Any]) -> list[Any]:
        """From the steps of the buffers that move by themselves, one for every buffer."""
        found = dict(zip(parts.chosen, self.checked(parts, steps), strict=True))
        found |= {position: found[first] for position, first in self.copies}
        moved = parts.buffers
        for n, i in enumerate(parts.chosen if self.formulas else ()):
            moved[n] = (jnp.asarray(moved[n]) + found[i]).astype(dtype_of(moved[n]))
        after = self.filled(parts, moved)
        found |= {i: after.leaves[i] - parts.leaves[i] for i, _, _ in self.formulas}
        return [found[i] for i in after.chosen]

    def checked(self, parts: Parts, values: list[Any]) -> list[Any]:
        """One value for each buffer. Shared ones that differ are an error, or NaN if traced."""
        values = list(values)
        numbers = {i: n for n, i in enumerate(parts.chosen)} if self.copies else {}
        for position, first in self.copies:
            one, other, n = parts.leaves[first], parts.leaves[position], numbers[first]
            if is_tracer(one) or is_tracer(other):
                values[n] = values[n] * jnp.where(jnp.all(one == other), 1, jnp.nan)
            elif not np.array_equal(_stored(one), _stored(other), equal_nan=True):
                raise ValueError(
                    f"{parts.place(position)} is shared with {parts.plan.leaves[first].path!r}, "
                    "but holds another value. Start them equal."
                )
        return values


NO_TIES = Ties()


def find_ties(parts: Parts, groups: Sequence[list[int]], derived: Mapping[int, Derived]) -> Ties:
    """A tie among buffers that are all held fixed is idle, as any constraint on those is."""
    moving, copies = set(parts.chosen), []
    for first, *others in (group for group in groups if not moving.isdisjoint(group)):
        for other in others:
            _refuse_unlike(parts, first, other, moving)
            copies.append((other, first))
    reads = {position: _reads(parts, position, tie.fn) for position, tie in derived.items()}
    for position in derived.keys() - moving:
        if reads.pop(position):
            raise ValueError(
                f"{parts.place(position)} is held fixed, but is derived from buffers that move. "
                "Let it move too, or lift the constraint there with None."
            )
    try:
        order = [i for i in graphlib.TopologicalSorter(reads).static_order() if i in reads]
    except graphlib.CycleError as error:
        circle = error.args[1][::-1]
        paths = ", which reads ".join(repr(parts.plan.leaves[i].path) for i in circle[1:])
        raise ValueError(
            f"{parts.place(circle[0])} is derived in a circle: it reads {paths}. Let one of them "
            "move by itself."
        ) from None
    formulas = (Formula(i, derived[i].fn, tuple(sorted(reads[i]))) for i in order)
    return Ties(tuple(copies), tuple(formulas))


def _refuse_unlike(parts: Parts, first: int, other: int, moving: set[int]) -> None:
    start = f"{parts.place(other)} is shared with {parts.plan.leaves[first].path!r}, but"
    if (first in moving) != (other in moving):
        raise ValueError(
            f"{start} only one of the two is held fixed. Hold both or neither, or narrow the "
            "pattern."
        )
    forms = [f"{dtype_of(x)}{list(shape_of(x))}" for x in parts.choosing([other, first]).buffers]
    if forms[0] != forms[1]:
        raise ValueError(
            f"{start} they are {forms[0]} and {forms[1]}. Give them one shape and dtype, or narrow "
            "the pattern."
        )


def _reads(parts: Parts, position: int, fn: Callable[[Any], Any]) -> set[int]:
    """The buffers from which a derived one is computed."""
    likes = [shape_and_dtype(buffer) for buffer in parts.buffers]
    program = Program(functools.partial(_derive, parts, position, fn), [likes])
    needed = set(program.outputs)
    for step in reversed(program.steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(step.inputs)
    return {i for i, value in zip(parts.chosen, program.inputs, strict=True) if value in needed}


def _stored(buffer: Any) -> np.ndarray:
    return np.asarray(buffer, dtype_of(buffer))


def _derive(parts: Parts, position: int, fn: Callable[[Any], Any], buffers: list[Any]) -> Any:
    value, buffer = fn(parts.perturbed(buffers)), parts.leaves[position]
    fits = is_array(value) and shape_of(value) == shape_of(buffer)
    if not fits or (is_complex(value) and not is_complex(buffer)):
        given = f"{dtype_of(value)}{list(shape_of(value))}" if is_array(value) else repr(value)
        raise ValueError(
            f"{parts.place(position)} is {dtype_of(buffer)}{list(shape_of(buffer))}, but derived "
            f"gives {given}. Return an array like the buffer."
        )
    return jnp.asarray(value, dtype_of(buffer))
