"""Buffers that follow from others: `shared` and `derived`.

A follower has no free coordinates. It is either a copy of the first buffer in its `shared` group,
or the result of a `derived` formula. `find_ties` checks the ties and orders the formulas. `Ties`
then carries values and updates on to the followers, and their gradients back.
"""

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
    is_stand_in,
    is_tracer,
    shape_and_dtype,
    shape_of,
)
from .._declare.types import AnyLeaf, Buffer, PyTree
from .._jax_tools.program import Program, needed_for
from .._jax_tools.varying import varying_like
from .._tree.parts import Parts
from .exact_update import ExactUpdate


@dataclasses.dataclass(frozen=True)
class Shared:
    """What `constraints.shared` returns. Its constraint is checked where it meets a buffer."""

    constraint: Any


@dataclasses.dataclass(frozen=True)
class Derived:
    """What `constraints.derived` returns."""

    fn: Callable[[PyTree], Buffer]


class Formula(NamedTuple):
    """The leaf at `position` is `fn(params)`, which depends on the leaves at `reads`."""

    position: int
    fn: Callable[[PyTree], Buffer]
    reads: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Ties:
    """The ties of one tree. A buffer goes by its position among the tree's leaves.

    Attributes:
        copies: a pair for each shared buffer but the first of its group: itself, and that first.
        formulas: one for each derived buffer. No formula reads the buffer of a later one.
    """

    copies: tuple[tuple[int, int], ...] = ()
    formulas: tuple[Formula, ...] = ()

    @functools.cached_property
    def followers(self) -> frozenset[int]:
        """The positions of the copies and of the derived buffers."""
        copied = frozenset(position for position, _ in self.copies)
        return copied.union(formula.position for formula in self.formulas)

    def descriptions(self, parts: Parts) -> dict[int, str]:
        """How each follower is tied, in words for the user, by position in the tree's order."""
        first_of = dict(self.copies)
        descriptions = {}
        for position in sorted(self.followers):
            if position in first_of:
                first = parts.plan.leaves[first_of[position]]
                descriptions[position] = f"shared with {first.path}"
            else:
                descriptions[position] = "derived"
        return descriptions

    def without_followers(self, parts: Parts) -> Parts:
        if not self.followers:
            return parts
        return parts.leaving_out(parts.left_out | self.followers)

    def with_followers(self, parts: Parts) -> Parts:
        if not self.followers:
            return parts
        return parts.leaving_out(parts.left_out - self.followers)

    @functools.cached_property
    def _rounds(self) -> list[list[Formula]]:
        """The formulas in batches, each of which reads only the batches before it.

        A formula takes the whole tree, which is then built once for a batch.
        """
        rounds: list[list[Formula]] = []
        round_of: dict[int, int] = {}
        for formula in self.formulas:
            rounds_read = [round_of[source] for source in formula.reads if source in round_of]
            own_round = max(rounds_read, default=-1) + 1
            round_of[formula.position] = own_round
            if own_round == len(rounds):
                rounds.append([])
            rounds[own_round].append(formula)
        return rounds

    def filled(self, parts: Parts, buffers: Sequence[Buffer]) -> Parts:
        """From the buffers that move by themselves, parts that have the followers too."""
        moved = self._with_copies(parts, buffers)
        self._derive_in_place(moved)
        return moved

    def _with_copies(self, parts: Parts, buffers: Sequence[Buffer]) -> Parts:
        """As `filled`, but each derived buffer still has its old value."""
        moved = self.with_followers(parts.with_buffers(buffers))
        for position, first in self.copies:
            moved.leaves[position] = moved.leaves[first]
        return moved

    def _derive_in_place(self, parts: Parts) -> None:
        """Overwrites each derived leaf of `parts` with the result of its formula."""
        # `tangents` shares its list of leaves with `parts`, so each round sees those before it.
        # Only the tangents of tangent spaces must be given again, so that they move their points.
        in_spaces = parts.plan.in_spaces
        tangents = parts.choosing([position for position in parts.chosen if position in in_spaces])
        for formulas in self._rounds:
            params = tangents.perturbed(tangents.buffers)
            for formula in formulas:
                value = formula.fn(params)
                parts.leaves[formula.position] = _checked_value(parts, formula.position, value)

    def gathered(self, parts: Parts, gradient: list[Buffer]) -> list[Buffer]:
        """From a gradient for every buffer, the gradient for those that move by themselves."""
        point = self._with_copies(parts, parts.buffers)
        totals = dict(zip(point.chosen, gradient, strict=True))
        # A formula may read a copy, so the copies hand on their gradients last.
        if self.formulas:
            for position, slope in self._through_formulas(point, totals).items():
                totals[position] = totals[position] + slope
        for position, first in self.copies:
            totals[first] = totals[first] + totals[position]
        return [totals[position] for position in parts.chosen]

    def _through_formulas(self, point: Parts, gradient: Mapping[int, Buffer]) -> dict[int, Buffer]:
        """What the gradients of the derived buffers add to those of the buffers that they read."""
        derived = [formula.position for formula in self.formulas]
        all_reads: set[int] = set()
        for formula in self.formulas:
            all_reads.update(formula.reads)
        sources = point.choosing(sorted(all_reads.difference(derived)))

        _refuse_what_formulas_cannot_take(point, gradient, derived, sources.chosen)

        def derived_values(arrays: list[jax.Array]) -> list[Buffer]:
            moved = point.with_leaves(sources.with_buffers(arrays).leaves)
            self._derive_in_place(moved)
            return moved.choosing(derived).buffers

        arrays = [jnp.asarray(buffer, dtype_of(buffer)) for buffer in sources.buffers]
        given = [jnp.asarray(gradient[position]) for position in derived]
        # Each device may have its own gradient, which the pullback must not sum with the others'.
        arrays = [varying_like(array, *given, *point.leaves) for array in arrays]
        values, pull_back = jax.vjp(derived_values, arrays)
        scale = _scale_for_half_precision(given, values)
        cotangents = []
        for cotangent, value in zip(given, values, strict=True):
            scaled = cotangent if scale is None else cotangent / scale
            cotangents.append(varying_like(scaled.astype(value.dtype), value))
        has_one_per_example = cotangents[0].ndim > values[0].ndim
        if has_one_per_example:
            pull_back = jax.vmap(pull_back)
        (slopes,) = pull_back(cotangents)
        if scale is not None:
            slopes = [slope * scale for slope in slopes]
        return dict(zip(sources.chosen, slopes, strict=True))

    def updates(self, parts: Parts, steps: list[Buffer]) -> list[Buffer]:
        """From the steps of the buffers that move by themselves, an update for every buffer."""
        updates = dict(zip(parts.chosen, self.checked(parts, steps), strict=True))
        for position, first in self.copies:
            updates[position] = updates[first]
        if self.formulas:
            moved = []
            for position, buffer in zip(parts.chosen, parts.buffers, strict=True):
                total = jnp.asarray(buffer) + updates[position]
                moved.append(total.astype(dtype_of(buffer)))
            after = self.filled(parts, moved)
            for position, _, _ in self.formulas:
                updates[position] = ExactUpdate.between(
                    parts.leaves[position], after.leaves[position]
                )
        return [updates[position] for position in self.with_followers(parts).chosen]

    def checked(self, parts: Parts, values: list[Buffer]) -> list[Buffer]:
        """Returns `values`, one for each buffer of `parts`, if the shared buffers are all equal.

        Shared buffers that differ are an error. Traced ones cannot be compared here, so the value
        of their group turns into NaN where they differ.
        """
        values = list(values)
        if not self.copies:
            return values
        number_of = {position: number for number, position in enumerate(parts.chosen)}
        for position, first in self.copies:
            original = parts.leaves[first]
            copy = parts.leaves[position]
            number = number_of[first]
            if is_tracer(original) or is_tracer(copy):
                one_or_nan = jnp.where(jnp.all(original == copy), 1.0, jnp.nan)
                values[number] = values[number] * one_or_nan
            elif not np.array_equal(_as_stored(original), _as_stored(copy), equal_nan=True):
                raise ValueError(
                    f"{parts.place(position)} is shared with {parts.plan.leaves[first].path!r}, "
                    "but holds another value. Start them equal."
                )
        return values


NO_TIES = Ties()


def _refuse_what_formulas_cannot_take(
    point: Parts, gradient: Mapping[int, Buffer], derived: list[int], sources: Sequence[int]
) -> None:
    for position in derived:
        if is_complex(point.leaves[position]):
            raise TypeError(
                f"{point.place(position)} is derived and complex, and an optimizer cannot tell "
                "whether its gradient has been conjugated. Derive its real and imaginary parts as "
                "two buffers, or compute it inside the loss."
            )
    for position in (*derived, *sources):
        if is_stand_in(gradient[position]):
            raise ValueError(
                f"{point.place(position)} takes part in a derived tie, which would move all its "
                "rows, but its gradient is a Rows. Leave it out of rows=, or compute the derived "
                "value inside the loss."
            )


def _scale_for_half_precision(gradients: list[jax.Array], values: list[Buffer]) -> jax.Array | None:
    """A power of 2 that brings the gradients of float16 buffers near 1, if they come wider.

    After a loss scale has been taken out, float16 could not hold them on their way back.
    """
    largest = []
    for gradient, value in zip(gradients, values, strict=True):
        if value.dtype == jnp.float16 and gradient.dtype != jnp.float16:
            largest.append(jnp.max(jnp.abs(gradient), initial=0).astype(jnp.float32))
    if not largest:
        return None
    _, exponent = jnp.frexp(jnp.max(jnp.stack(largest)))
    return jnp.ldexp(jnp.float32(1), exponent)


def find_ties(parts: Parts, groups: Sequence[list[int]], derived: Mapping[int, Derived]) -> Ties:
    """The ties for these `shared` groups and `derived` buffers, once they are checked.

    A tie among buffers that are all held fixed has no effect, as any constraint on those has none.
    """
    moving = set(parts.chosen)
    copies = []
    for group in groups:
        if moving.isdisjoint(group):
            continue
        first, *others = group
        for other in others:
            _refuse_unlike(parts, first, other, moving)
            copies.append((other, first))
    return Ties(tuple(copies), _ordered_formulas(parts, derived, moving))


def _refuse_unlike(parts: Parts, first: int, other: int, moving: set[int]) -> None:
    """Refuses two shared buffers that could not keep one value."""
    start = f"{parts.place(other)} is shared with {parts.plan.leaves[first].path!r}, but"
    if (first in moving) != (other in moving):
        raise ValueError(
            f"{start} only one of the two is held fixed. Hold both or neither, or narrow the "
            "pattern."
        )
    other_type = _array_type(parts.leaves[other])
    first_type = _array_type(parts.leaves[first])
    if other_type != first_type:
        raise ValueError(
            f"{start} they are {other_type} and {first_type}. Give them one shape and dtype, or "
            "narrow the pattern."
        )


def _ordered_formulas(
    parts: Parts, derived: Mapping[int, Derived], moving: set[int]
) -> tuple[Formula, ...]:
    """A formula for each derived buffer that moves, after those of the buffers that it reads."""
    if not derived:
        return ()
    reads = _reads(parts, derived)
    for position in derived.keys() - moving:
        moving_sources = reads.pop(position)
        if moving_sources:
            raise ValueError(
                f"{parts.place(position)} is held fixed, but is derived from buffers that move. "
                "Let it move too, or lift the constraint there with None."
            )
    try:
        order = list(graphlib.TopologicalSorter(reads).static_order())
    except graphlib.CycleError as error:
        # The error lists each buffer before one that reads it, and ends where it began.
        start, *others = reversed(error.args[1])
        paths = ", which reads ".join(repr(parts.plan.leaves[other].path) for other in others)
        raise ValueError(
            f"{parts.place(start)} is derived in a circle: it reads {paths}. Let one of them "
            "move by itself."
        ) from None

    formulas = []
    for position in order:
        if position in reads:
            sources = tuple(sorted(reads[position]))
            formulas.append(Formula(position, derived[position].fn, sources))
    return tuple(formulas)


def _reads(parts: Parts, derived: Mapping[int, Derived]) -> dict[int, set[int]]:
    """For each derived buffer, the positions of the moving buffers from which it is computed.

    One trace of all the formulas shows that.
    """

    def derived_values(buffers: list[Buffer]) -> list[jax.Array]:
        params = parts.perturbed(buffers)
        values = []
        for position, tie in derived.items():
            values.append(_checked_value(parts, position, tie.fn(params)))
        return values

    likes = [shape_and_dtype(buffer) for buffer in parts.buffers]
    program = Program(derived_values, [likes])
    position_of = dict(zip(program.inputs, parts.chosen, strict=True))
    reads = {}
    for position, output in zip(derived, program.outputs, strict=True):
        needed = needed_for([output])
        reads[position] = {position_of[value] for value in needed if value in position_of}
    return reads


def _checked_value(parts: Parts, position: int, value: AnyLeaf) -> jax.Array:
    """What a formula gave, in the dtype of the derived buffer. It must fit that buffer."""
    buffer = parts.leaves[position]
    has_its_shape = is_array(value) and shape_of(value) == shape_of(buffer)
    if not has_its_shape or (is_complex(value) and not is_complex(buffer)):
        result = _array_type(value) if is_array(value) else repr(value)
        raise ValueError(
            f"{parts.place(position)} is {_array_type(buffer)}, but derived gives {result}. Return "
            "an array like the buffer."
        )
    return jnp.asarray(value, dtype_of(buffer))


def _as_stored(buffer: Buffer) -> np.ndarray:
    """A buffer in NumPy, rounded to the dtype that JAX gives it."""
    return np.asarray(buffer, dtype_of(buffer))


def _array_type(buffer: Buffer) -> str:
    """The dtype and the shape, such as `float32[2, 3]`."""
    return f"{dtype_of(buffer)}{list(shape_of(buffer))}"
