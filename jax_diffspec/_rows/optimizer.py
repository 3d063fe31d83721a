"""An optimizer's step on the rows that were read.

The step is traced for whole tables, so masks and sizes are those of the dense step. Then it runs
with each table-shaped array cut down to those rows. An operation that would need others is refused.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core.kinds import is_stand_in, shape_and_dtype, shape_of
from .._core.program import Program, Step, Value
from .._interop import optax
from .rows import Rows, refuse_a_batch, take, with_values

_ENTRYWISE_NAMES = """abs add and atan2 cbrt ceil clamp complex conj convert_element_type copy cos
    div eq erf exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max
    min mul ne neg not or pow real reduce_precision rem round rsqrt select_n sign sin sqrt square
    stop_gradient sub tanh xor"""
_ENTRYWISE = frozenset(_ENTRYWISE_NAMES.split())
_EXTREMES = {"reduce_max", "reduce_min", "reduce_or", "reduce_and"}


class Table:
    """A buffer whose gradient is a `Rows`. One more spare slot stands for each unread row."""

    def __init__(self, gradient: Rows, place: str) -> None:
        refuse_a_batch(gradient, f"the gradient for {place}")
        self.gradient, self.place, self.shape = gradient, place, gradient.shape
        self.indices = jnp.append(gradient.indices, jnp.int32(self.shape[0]))
        is_read = self.indices < self.shape[0]
        self.is_read = jnp.expand_dims(is_read, tuple(range(1, len(self.shape))))

    def refusal(self, cause: str) -> ValueError:
        return ValueError(
            f"the gradient for {self.place} is a Rows, but the optimizer {cause}. Use sgd, adam, "
            "adamw, adagrad, rmsprop or lion, with any clip_by_global_norm first; or leave the "
            "table out of rows=."
        )


class Cut(NamedTuple):
    """The read rows of an array of a table's shape."""

    table: Table
    rows: jax.Array
    knows_the_others: bool  # whether each unread row is as the last slot


def update_by_rows(
    update: Callable[..., Any], key_paths: dict[Any, int], places: list[str], *args: Any
) -> tuple[Any, Any]:
    """`update(gradient, state, params)`. `key_paths` gives the number of each buffer."""
    gradient, state, params = args
    numbers = list(key_paths.values())
    buffers = dict(zip(numbers, jax.tree.leaves(gradient, is_stand_in), strict=True))
    tables = {n: Table(x, places[n]) for n, x in buffers.items() if isinstance(x, Rows)}
    of_buffers = [tables.get(n) for n in numbers]
    of_state = _tables_in_state(state, key_paths, tables)
    if len(optax.halves(params)) > 1:
        raise next(iter(tables.values())).refusal("is lookahead, which moves every row")

    inputs = [_cut_gradient(tables[n]) if n in tables else buffers[n] for n in numbers]
    inputs += map(functools.partial(_cut, True), of_state, jax.tree.leaves(state))
    inputs += map(functools.partial(_cut, False), of_buffers, jax.tree.leaves(params))
    whole = jax.tree.map(shape_and_dtype, gradient, is_leaf=is_stand_in)
    program = Program(update, [whole, state, params], {x.shape for x in tables.values()})
    results = _run(program, inputs, list(tables.values()))

    steps = list(map(_as_step, of_buffers, results[: len(numbers)]))
    entries = zip(of_state, jax.tree.leaves(state), results[len(numbers) :], strict=True)
    return program.treedef.unflatten(steps + [_stored(*entry) for entry in entries])  # type: ignore[no-any-return]


def _tables_in_state(
    state: Any, key_paths: dict[Any, int], tables: dict[int, Table]
) -> list[Table | None]:
    """For each leaf of the state, the table whose moments it has."""
    pairs = jax.tree.leaves_with_path(state)
    owners = optax.owners([path for path, _ in pairs], key_paths)
    moments = optax.names_of_moments(state)
    found: list[Table | None] = []
    for path, leaf in pairs:
        table = tables.get(owners.get(path, -1))
        found.append(table if table and shape_of(leaf) == table.shape else None)
        if table and found[-1] and optax.names(path) not in moments:
            where = ".".join(optax.names(path))
            raise table.refusal(f"keeps {where!r}, which must follow every row at every step")
    return found


def _cut_gradient(table: Table) -> Cut:
    values = table.gradient.values
    return Cut(table, jnp.pad(values, [(0, 1)] + [(0, 0)] * (values.ndim - 1)), True)


def _cut(is_state: bool, table: Table | None, array: Any) -> Any:
    """The moments of an unread row count as zero, since it takes no step."""
    return Cut(table, take(array, table.indices), is_state) if table else array


def _run(program: Program, inputs: list[Any], tables: list[Table]) -> list[Any]:
    known = dict(zip(program.inputs, inputs, strict=True))
    for step in program.steps:
        arrays = [known.get(value, value.constant) for value in step.inputs]
        for table in tables if step.name == "random_bits" else ():
            if step.outputs[0].shape == table.shape:
                raise table.refusal("adds noise to every row")
        is_cut = any(isinstance(array, Cut) for array in arrays)
        results = [_on_cuts(step, arrays)] if is_cut else step.run(arrays)
        known.update(zip(step.outputs, results, strict=True))
    return [known.get(value, value.constant) for value in program.outputs]


def _on_cuts(step: Step, arrays: list[Any]) -> Any:
    cuts = [array for array in arrays if isinstance(array, Cut)]
    table, rows, knows_the_others = cuts[0]
    if step.name in _ENTRYWISE and all(cut.table is table for cut in cuts):
        cuts = [_beside(table, x, value) for x, value in zip(arrays, step.inputs, strict=True)]
        (result,) = step.run([cut.rows for cut in cuts])
        return Cut(table, result, all(cut.knows_the_others for cut in cuts))
    if knows_the_others and step.name in ("reduce_sum", *_EXTREMES) and not step.outputs[0].shape:
        unread = table.shape[0] - jnp.sum(table.is_read, dtype=jnp.int32)
        if step.name in _EXTREMES:
            return step.run([jnp.where(table.is_read | (unread > 0), rows, rows[:1])])[0]
        # Half precision cannot hold the count.
        others = unread.astype(jnp.promote_types(rows.dtype, jnp.float32)) * jnp.sum(rows[-1])
        return jnp.sum(rows, where=table.is_read, dtype=rows.dtype) + others.astype(rows.dtype)
    raise table.refusal(f"needs all the rows, for {step.describe()}")


def _beside(table: Table, array: Any, value: Value) -> Cut:
    """An operand of an entrywise step. One with no rows of its own is broadcast by the step."""
    if isinstance(array, Cut):
        return array
    if value.shape[:1] != table.shape[:1]:
        return Cut(table, array, True)
    if _is_one_number(value):
        return Cut(table, jnp.broadcast_to(array[:1], table.indices.shape + value.shape[1:]), True)
    return Cut(table, take(array, table.indices), False)


def _is_one_number(value: Value) -> bool:
    """Whether all its entries are the same, as those of `zeros_like` are."""
    step = value.source
    spreads = step and (step.name == "broadcast_in_dim" or step.name in _ENTRYWISE)
    return not value.shape or bool(step and spreads and all(map(_is_one_number, step.inputs)))


def _rows_for(table: Table | None, result: Any) -> Any:
    if not isinstance(result, Cut):
        return take(result, table.indices) if table else result
    if result.table is not table:
        raise result.table.refusal("keeps a copy of it that is not a moment")
    return result.rows


def _as_step(table: Table | None, result: Any) -> Any:
    rows = _rows_for(table, result)
    return with_values(table.gradient, jnp.where(table.is_read, rows, 0)[:-1]) if table else rows


def _stored(table: Table | None, before: Any, result: Any) -> Any:
    rows = _rows_for(table, result)
    if table is None:
        return rows
    moments = jnp.asarray(before, rows.dtype)
    return moments.at[table.indices].set(rows, mode="drop", indices_are_sorted=True)
