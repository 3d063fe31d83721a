"""Finding a table's lookups in the backward pass, where each one adds rows into zeros."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax_tools.devices import partitioned, replicated
from .._jax_tools.program import Step, Value
from .rows import Rows
from .slots import Slots, as_int32

# The steps that are known to be safe between a lookup and the table's gradient. Any other is
# refused. These hand on their inputs' entries as they are; `add` is for a custom rule.
_SUMS = {"add_any", "add"}
_MOVES = {"copy", "sharding_constraint", "reshard", "mesh_cast"}
# These change each entry, so they are repeated on the rows. A cast to real drops a part.
_CASTS = {"convert_element_type", "real"}
_LOOPS = {"scan", "while", "cond"}
_MAX_SPARE_ENTRIES = 2**24


class Lookup(NamedTuple):
    inputs: list[Value]
    rows: Callable[..., Slots]  # of the arrays for those inputs
    casts: tuple[Any, ...] = ()  # the dtypes that the rows go through on their way to the table


def find_lookups(cotangent: Value, place: str) -> list[Lookup]:
    """The lookups whose derivatives add up to a table's. Any other use of it is refused."""
    lookups = []
    pending: list[tuple[Value, tuple[Any, ...]]] = [(cotangent, ())]
    while pending:
        value, casts = pending.pop()
        if _is_zero(value):
            continue
        step = value.source
        if step is None:
            raise _other_use(place, "a custom rule")
        if step.name in _SUMS | _MOVES and all(x.shape == value.shape for x in step.inputs):
            pending += [(term, casts) for term in step.inputs]
        elif step.name in _CASTS and jnp.issubdtype(step.inputs[0].dtype, jnp.inexact):
            pending.append((step.inputs[0], (value.dtype, *casts)))
        elif step.name == "scatter-add":
            lookups.append(_of_a_gather(step, place)._replace(casts=casts))
            pending.append((step.inputs[0], casts))
        elif step.name == "dynamic_update_slice" and _is_zero(step.inputs[0]):
            lookups.append(_of_a_dynamic_slice(step, place)._replace(casts=casts))
        elif step.name == "pad" and _is_zero(step.inputs[1]):
            lookups.append(_of_a_slice(step, place)._replace(casts=casts))
        elif step.name in _LOOPS:
            raise ValueError(
                f"{place} is chosen by rows=, but is read inside {step.describe()}. Look the rows "
                "up before that, and pass them in; or leave the table out of rows=."
            )
        elif step.name.startswith("psum") or step.name == "shard_map":
            raise ValueError(
                f"{place} is chosen by rows=, but its gradient is summed over devices by "
                f"{step.describe()}. Shard the batch under jit instead, or leave it out of rows=."
            )
        else:
            raise _other_use(place, step.describe())
    return lookups


def as_rows(lookups: list[Lookup], arrays: Mapping[Value, Any], table: jax.Array) -> Rows:
    def slots_of_all(inputs: list[list[jax.Array]]) -> Slots:
        all_indices = [jnp.zeros(0, jnp.int32)]
        all_values = [jnp.zeros((0, *table.shape[1:]), table.dtype)]
        for lookup, its_inputs in zip(lookups, inputs, strict=True):
            indices, values = lookup.rows(*(replicated(jnp.asarray(x)) for x in its_inputs))
            for dtype in (*lookup.casts, table.dtype):
                values = _cast(values, dtype)
            all_indices.append(indices)
            all_values.append(values)
        return jnp.concatenate(all_indices), jnp.concatenate(all_values)

    inputs = [[arrays[value] for value in lookup.inputs] for lookup in lookups]
    indices, values = partitioned(slots_of_all, inputs, beside=table)
    return Rows(indices, values, table.shape)


def _cast(values: jax.Array, dtype: Any) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        values = values.real
    return values.astype(dtype)


def _is_zero(value: Value) -> bool:
    while value.source and value.source.name in {"broadcast_in_dim"} | _CASTS | _MOVES:
        value = value.source.inputs[0]
    return value.is_literal and not np.any(value.constant)


def _of_a_gather(step: Step, place: str) -> Lookup:
    """`table[ids]`. The same scatter goes into one block of rows for each id."""
    table, indices, updates = step.inputs
    numbers, mode = step.equation.params["dimension_numbers"], step.equation.params["mode"]
    axes, size = numbers.scatter_dims_to_operand_dims, table.shape[0]
    is_one_row = 0 in numbers.inserted_window_dims
    if 0 not in axes:
        raise _other_axis(place, step)
    height = 1 if is_one_row else updates.shape[numbers.update_window_dims[0]]
    if height == size > 1:
        raise _other_axis(place, step)
    count = math.prod(indices.shape[:-1])
    shape = (count * height, *table.shape[1:])
    spare = math.prod(shape) - math.prod(updates.shape)
    if spare > max(math.prod(table.shape), _MAX_SPARE_ENTRIES):
        raise ValueError(
            f"{place} is chosen by rows=, but {step.describe()} reads single entries of long rows, "
            "so its rows would be larger than the table. Store it with one row for each lookup."
        )

    def rows(indices: jax.Array, updates: jax.Array) -> Slots:
        indices, column = as_int32(indices, max(table.shape)), axes.index(0)
        starts = indices[..., column].ravel()
        if mode == jax.lax.GatherScatterMode.CLIP:
            starts = jnp.clip(starts, 0, size - height)
        blocks = height * jnp.arange(count, dtype=jnp.int32).reshape(indices.shape[:-1])
        values = jnp.zeros(shape, updates.dtype)
        if count:
            moved = indices.at[..., column].set(blocks)
            values = jax.lax.scatter_add(values, moved, updates, numbers, mode=mode)
        read = starts[:, None] + jnp.arange(height, dtype=jnp.int32)[None, :]
        fits = (starts >= 0) & (starts <= size - height)
        return jnp.where(fits[:, None], read, size).ravel(), values

    return Lookup([indices, updates], rows)


def _of_a_dynamic_slice(step: Step, place: str) -> Lookup:
    """`table[i]`, for a traced `i`."""
    table, update, *starts = step.inputs
    size, height = table.shape[0], update.shape[0]
    if height == size > 1:
        raise _other_axis(place, step)

    def rows(update: jax.Array, *starts: jax.Array) -> Slots:
        # The primitive clamps a negative start, which `lax.dynamic_update_slice` would count from
        # the end.
        clamped = []
        for start, length, window in zip(starts, table.shape, update.shape, strict=True):
            clamped.append(jnp.clip(as_int32(start, length), 0, length - window))
        first, *others = clamped
        zeros = jnp.zeros((height, *table.shape[1:]), update.dtype)
        values = jax.lax.dynamic_update_slice(zeros, update, (jnp.zeros_like(first), *others))
        return first + jnp.arange(height, dtype=jnp.int32), values

    return Lookup([update, *starts], rows)


def _of_a_slice(step: Step, place: str) -> Lookup:
    """`table[3]` or `table[:8]`."""
    update, (first_axis, *others) = step.inputs[0], step.equation.params["padding_config"]
    before, after, between = first_axis
    if before < 0 or after < 0:
        raise _other_use(place, step.describe())
    if update.shape[0] == step.outputs[0].shape[0] > 1:
        raise _other_axis(place, step)

    def rows(update: jax.Array) -> Slots:
        values = jax.lax.pad(update, jnp.zeros((), update.dtype), [(0, 0, 0), *others])
        return int(before) + int(between + 1) * jnp.arange(len(update), dtype=jnp.int32), values

    return Lookup([update], rows)


def _other_use(place: str, use: str) -> ValueError:
    return ValueError(
        f"{place} is chosen by rows=, but is used as a whole, as by a tied output layer or a "
        f"penalty: its gradient comes from {use}, which is not known to keep the rows apart. "
        "Compute only with the rows that you look up, or leave it out of rows=."
    )


def _other_axis(place: str, step: Step) -> ValueError:
    return ValueError(
        f"{place} is chosen by rows=, but is looked up along another axis than its first: its "
        f"gradient comes from {step.describe()}. Store it with that axis first, or leave it out of "
        "rows=."
    )
