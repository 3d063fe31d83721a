"""Running a program that was traced for whole tables on the rows that were read.

Each table-shaped array is cut down to those rows. A step that would need others is refused.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

from .._declare.types import Buffer, Shape
from .._jax_tools.program import Program, Step, Value
from .._jax_tools.varying import axes_of
from .seal import JOIN
from .slots import take

_ENTRYWISE_NAMES = """abs add and atan2 cbrt ceil clamp complex conj convert_element_type copy cos
    div eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max
    min mul ne neg not or pow pvary real reduce_precision rem round rsqrt select_n sign sin sqrt
    square stop_gradient sub tanh xor"""
_ENTRYWISE = frozenset(_ENTRYWISE_NAMES.split())
_EXTREMES = {"reduce_max", "reduce_min", "reduce_or", "reduce_and"}


class Table:
    """A buffer whose gradient is a `Rows`.

    It has the gradient's slots and one more at the end, which stands for all the unread rows.

    Attributes:
        place: how errors name the buffer.
        values: the gradient in each slot.
        indices: the row of each slot, or the table's length if that slot holds no read row.
        is_zero: whether the gradient in each slot is all zeros, in the shape of `is_read`.
        is_read: whether each slot holds a read row, in a shape that broadcasts with `values`.
    """

    def __init__(
        self, indices: jax.Array, values: jax.Array, shape: Shape, place: str, skips_zeros: bool
    ) -> None:
        """Takes the parts of a `Rows` that has one slot for each row."""
        self.place = place
        self.shape = shape
        size = self.shape[0]
        row_axes = tuple(range(1, len(self.shape)))
        self.values = jnp.pad(values, [(0, 1)] + [(0, 0)] * len(row_axes))
        looked_up = jnp.pad(indices, (0, 1), constant_values=size)
        self.is_zero = jnp.all(self.values == 0, axis=row_axes, keepdims=True)
        is_read = looked_up < size
        if skips_zeros:
            # A row whose gradient is all zeros counts as unread. Otherwise weight decay and
            # momentum would move the row of a padding id that the loss masks out.
            is_read &= ~self.is_zero.ravel()
        self.indices = jnp.where(is_read, looked_up, size)
        self.is_read = jnp.expand_dims(is_read, row_axes)

    def refusal(self, cause: str) -> ValueError:
        return refusal(self.place, cause)


def refusal(place: str, cause: str) -> ValueError:
    return ValueError(
        f"the gradient for {place} is a Rows, but the optimizer {cause}. Use sgd, adam, "
        "adamw, adagrad, rmsprop or lion, with any clip_by_global_norm first; or leave the "
        f"table out of rows=. To join microbatches, as MultiSteps would, {JOIN}."
    )


class Cut(NamedTuple):
    """The read rows of an array of a table's shape."""

    table: Table
    rows: jax.Array
    knows_the_others: bool  # whether each unread row equals the last slot


Operand: TypeAlias = Cut | Buffer


def run_on_cuts(program: Program, inputs: list[Operand], tables: list[Table]) -> list[Operand]:
    """The program's outputs. Each of them, and of the inputs, is an array or a `Cut`."""
    known = dict(zip(program.inputs, inputs, strict=True))
    for step in program.steps:
        arrays = [known.get(value, value.constant) for value in step.inputs]
        if step.name == "random_bits":
            _refuse_noise(step, tables)
        if not any(isinstance(array, Cut) for array in arrays):
            results = step.run(arrays)
        elif step.name == "cond":
            results = _cond(program.branches(step), arrays, tables)
        else:
            results = [_on_cuts(step, arrays)]
        known.update(zip(step.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in program.outputs]


def _refuse_noise(step: Step, tables: list[Table]) -> None:
    for table in tables:
        if step.outputs[0].shape == table.shape:
            raise table.refusal("adds noise to every row")


def _on_cuts(step: Step, arrays: list[Operand]) -> Operand:
    """Runs a step that has a `Cut` among its operands: entrywise, or a reduction to one number."""
    cuts = [array for array in arrays if isinstance(array, Cut)]
    table = cuts[0].table
    if step.name in _ENTRYWISE and all(cut.table is table for cut in cuts):
        operands = zip(arrays, step.inputs, strict=True)
        cuts = [_as_cut(table, array, value) for array, value in operands]
        if step.name == "sqrt":
            result = _square_root(step, cuts[0])
        elif step.name == "pvary" and axes_of(cuts[0].rows) >= set(step.equation.params["axes"]):
            result = cuts[0].rows  # They vary already, as the indices by which they were cut do.
        else:
            result = step.run_on_other_shapes([cut.rows for cut in cuts])
        return Cut(table, result, all(cut.knows_the_others for cut in cuts))
    is_reduction = step.name in ("reduce_sum", *_EXTREMES)
    if is_reduction and cuts[0].knows_the_others and not step.outputs[0].shape:
        return _reduced(step, cuts[0])
    raise table.refusal(f"needs all the rows, for {step.describe()}")


def _reduced(step: Step, cut: Cut) -> Operand:
    """One number from all the rows, of which the last slot stands for the unread."""
    table, rows, _ = cut
    unread = table.shape[0] - jnp.sum(table.is_read, dtype=jnp.int32)
    if step.name in _EXTREMES:
        # If every row was read, the spare slots repeat the first one, which is no spare.
        candidates = jnp.where(table.is_read | (unread > 0), rows, rows[:1])
        return step.run_on_other_shapes([candidates])
    with jax.numpy_dtype_promotion("standard"):
        # Half precision cannot hold the count.
        others = unread.astype(jnp.promote_types(rows.dtype, jnp.float32)) * jnp.sum(rows[-1])
    return jnp.sum(rows, where=table.is_read, dtype=rows.dtype) + others.astype(rows.dtype)


def _cond(branches: list[Program], arrays: list[Operand], tables: list[Table]) -> list[Operand]:
    """A `cond`, as in `apply_if_finite`. An output that any branch cuts is cut in all of them."""
    choice, *operands = arrays
    owners = _owners_of_outputs(branches, operands, tables)
    knows_the_others = dict.fromkeys(owners, True)

    def run(branch: Program) -> list[Operand]:
        results = run_on_cuts(branch, operands, tables)
        for number, table in owners.items():
            cut = _as_cut(table, results[number], branch.outputs[number])
            knows_the_others[number] &= cut.knows_the_others
            results[number] = cut.rows
        return results

    runs = [functools.partial(run, branch) for branch in branches]
    results = list(jax.lax.switch(choice, runs))
    for number, table in owners.items():
        results[number] = Cut(table, results[number], knows_the_others[number])
    return results


def _owners_of_outputs(
    branches: list[Program], operands: list[Operand], tables: list[Table]
) -> dict[int, Table]:
    """For each output that some branch gives as a `Cut`, its table."""
    owners: dict[int, Table] = {}

    def note_owners(branch: Program) -> None:
        for number, result in enumerate(run_on_cuts(branch, operands, tables)):
            if not isinstance(result, Cut):
                continue
            if owners.setdefault(number, result.table) is not result.table:
                raise result.table.refusal("chooses between it and another table")

    for branch in branches:
        jax.eval_shape(functools.partial(note_owners, branch))
    return owners


def _square_root(step: Step, cut: Cut) -> jax.Array:
    """It has no slope in an idle slot, where an infinite one would spread NaN to the whole step."""
    is_idle = cut.table.is_zero & (cut.rows == 0)
    return jnp.where(is_idle, 0, step.run_on_other_shapes([jnp.where(is_idle, 1, cut.rows)]))


def _as_cut(table: Table, array: Operand, value: Value) -> Cut:
    """An operand of an entrywise step. One with no rows of its own is broadcast by the step."""
    if isinstance(array, Cut):
        return array
    if value.shape[:1] != table.shape[:1]:
        return Cut(table, array, knows_the_others=True)
    if _is_one_number(value):
        rows = jnp.broadcast_to(array[:1], table.indices.shape + value.shape[1:])
        return Cut(table, rows, knows_the_others=True)
    return Cut(table, take(array, table.indices), knows_the_others=False)


def _is_one_number(value: Value) -> bool:
    """Whether all the entries of a value are known to be the same, as those of `zeros_like` are."""
    if not value.shape:
        return True
    step = value.source
    if step is None:
        return False
    keeps_entries_equal = step.name == "broadcast_in_dim" or step.name in _ENTRYWISE
    return keeps_entries_equal and all(map(_is_one_number, step.inputs))
