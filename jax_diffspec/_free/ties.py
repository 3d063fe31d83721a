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

from .._declare.leaf_kinds import (
    dtype_of,
    is_array,
    is_complex,
    is_tracer,
    shape_and_dtype,
    shape_of,
)
from .._jax_tools.program import Program
from .._tree.parts import Parts
from .exact_update import ExactUpdate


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
        return parts.leaving_out(parts.left_out | self.followers) if self.followers else parts

    def with_followers(self, parts: Parts) -> Parts:
        return parts.leaving_out(parts.left_out - self.followers) if self.followers else parts

    @functools.cached_property
    def _rounds(self) -> list[list[Formula]]:
        """The formulas in batches, each of which reads only those before it."""
        rounds: list[list[Formula]] = []
        round_of: dict[int, int] = {}
        for formula in self.formulas:
            number = 1 + max((round_of.get(i, -1) for i in formula.reads), default=-1)
            round_of[formula.position] = number
            if number == len(rounds):
                rounds.append([])
            rounds[number].append(formula)
        return rounds

    def filled(self, parts: Parts, buffers: Sequence[Any]) -> Parts:
        """From the buffers that move by themselves, parts that have the followers too."""
        moved = self._with_copies(parts, buffers)
        self._derive_in_place(moved)
        return moved

    def _with_copies(self, parts: Parts, buffers: Sequence[Any]) -> Parts:
        moved = self.with_followers(parts.with_buffers(buffers))
        for position, first in self.copies:
            moved.leaves[position] = moved.leaves[first]
        return moved

    def _derive_in_place(self, parts: Parts) -> None:
        # The leaves are in place already, so only the tangents of points need to be given again.
        tangents = parts.choosing([i for i in parts.chosen if i in parts.plan.in_spaces])
        for formulas in self._rounds:
            tree = tangents.perturbed(tangents.buffers)
            for position, fn, _ in formulas:
                parts.leaves[position] = _checked_value(parts, position, fn(tree))

    def gathered(self, parts: Parts, gradient: list[Any]) -> list[Any]:
        """From a gradient for every buffer, that for the ones which move by themselves."""
        point = self._with_copies(parts, parts.buffers)
        found = dict(zip(point.chosen, gradient, strict=True))
        if self.formulas:
            for position, slope in self._through_formulas(point, found).items():
                found[position] = found[position] + slope
        for position, first in self.copies:
            found[first] = found[first] + found[position]
        return [found[i] for i in parts.chosen]

    def _through_formulas(self, point: Parts, gradient: Mapping[int, Any]) -> dict[int, Any]:
        """What the gradients of the derived buffers add to those of the buffers that they read."""
        derived = [formula.position for formula in self.formulas]
        sources = sorted({i for formula in self.formulas for i in formula.reads} - set(derived))

        def derived_values(arrays: list[jax.Array]) -> list[Any]:
            moved = point.with_leaves(point.choosing(sources).with_buffers(arrays).leaves)
            self._derive_in_place(moved)
            return moved.choosing(derived).buffers

        arrays = [jnp.asarray(x, dtype_of(x)) for x in point.choosing(sources).buffers]
        values, pull_back = jax.vjp(derived_values, arrays)
        slopes = [jnp.asarray(gradient[i], x.dtype) for i, x in zip(derived, values, strict=True)]
        if slopes[0].ndim > values[0].ndim:  # there is one gradient for each example
            pull_back = jax.vmap(pull_back)
        return dict(zip(sources, pull_back(slopes)[0], strict=True))

    def updates(self, parts: Parts, steps: list[Any]) -> list[Any]:
        """From the steps of the buffers that move by themselves, one for every buffer."""
        found = dict(zip(parts.chosen, self.checked(parts, steps), strict=True))
        found |= {position: found[first] for position, first in self.copies}
        if self.formulas:
            moved = [
                (jnp.asarray(buffer) + found[i]).astype(dtype_of(buffer))
                for i, buffer in zip(parts.chosen, parts.buffers, strict=True)
            ]
            after = self.filled(parts, moved)
            for i, _, _ in self.formulas:
                found[i] = ExactUpdate.between(parts.leaves[i], after.leaves[i])
        return [found[i] for i in self.with_followers(parts).chosen]

    def checked(self, parts: Parts, values: list[Any]) -> list[Any]:
        """One value for each buffer. Shared ones that differ are an error, or NaN if traced."""
        values = list(values)
        numbers = {i: n for n, i in enumerate(parts.chosen)} if self.copies else {}
        for position, first in self.copies:
            one, other, n = parts.leaves[first], parts.leaves[position], numbers[first]
            if is_tracer(one) or is_tracer(other):
                values[n] = values[n] * jnp.where(jnp.all(one == other), 1.0, jnp.nan)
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
    reads = _reads(parts, derived) if derived else {}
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


def _reads(parts: Parts, derived: Mapping[int, Derived]) -> dict[int, set[int]]:
    """For each derived buffer, those from which it is computed. One trace serves them all."""

    def values(buffers: list[Any]) -> list[Any]:
        tree = parts.perturbed(buffers)
        return [_checked_value(parts, position, tie.fn(tree)) for position, tie in derived.items()]

    program = Program(values, [[shape_and_dtype(buffer) for buffer in parts.buffers]])
    position_of = dict(zip(program.inputs, parts.chosen, strict=True))
    reads = {}
    for position, output in zip(derived, program.outputs, strict=True):
        needed, pending = {output}, [output]
        while pending:
            source = pending.pop().source
            new = set(source.inputs) - needed if source else set()
            needed |= new
            pending += new
        reads[position] = {position_of[value] for value in needed if value in position_of}
    return reads


def _stored(buffer: Any) -> np.ndarray:
    return np.asarray(buffer, dtype_of(buffer))


def _checked_value(parts: Parts, position: int, value: Any) -> jax.Array:
    """What a formula gave, as the derived buffer stores it."""
    buffer = parts.leaves[position]
    fits = is_array(value) and shape_of(value) == shape_of(buffer)
    if not fits or (is_complex(value) and not is_complex(buffer)):
        given = f"{dtype_of(value)}{list(shape_of(value))}" if is_array(value) else repr(value)
        raise ValueError(
            f"{parts.place(position)} is {dtype_of(buffer)}{list(shape_of(buffer))}, but derived "
            f"gives {given}. Return an array like the buffer."
        )
    return jnp.asarray(value, dtype_of(buffer))
