"""Finding a table's lookups in the backward pass, where each one adds rows into zeros.

The dense gradient of a table is the sum of those arrays. This walks back from it through the traced
program, and takes the indices and the rows of each lookup from the step that would add them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._declare.types import Buffer, DType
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
_BROADCASTS = {"broadcast_in_dim", "pvary"}  # the second is over the devices of a `shard_map`
_LOOPS = {"scan", "while", "cond"}
# A lookup of parts of rows is filled up to whole rows. This many added zeros are always allowed.
_MAX_SPARE_ENTRIES = 2**24


class Lookup(NamedTuple):
    """One read of a table, as the values of the backward pass from which its slots are made."""

    inputs: list[Value]
    rows: Callable[..., Slots]  # takes an array for each of those inputs
    casts: tuple[DType, ...] = ()  # the dtypes that the rows go through on their way to the table


def find_lookups(cotangent: Value, place: str) -> list[Lookup]:
    """The lookups whose derivatives add up to a table's. Any other use of it is refused."""
    lookups = []
    pending: list[tuple[Value, tuple[DType, ...]]] = [(cotangent, ())]
    while pending:
        value, casts = pending.pop()
        if _is_zero(value):
            continue
        step = value.source
        if step is None:
            raise _other_use(place, "a custom rule")
        keeps_the_shape = all(term.shape == value.shape for term in step.inputs)
        if step.name in _SUMS | _MOVES and keeps_the_shape:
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
        else:
            raise _refusal(place, step)
    return lookups


def as_rows(lookups: list[Lookup], arrays: Mapping[Value, Buffer], table: jax.Array) -> Rows:
    """The table's gradient from all its lookups. `arrays` has an array for each of their inputs."""

    def slots_of_all(inputs: list[list[jax.Array]]) -> Slots:
        all_indices = [jnp.zeros(0, jnp.int32)]
        all_values = [jnp.zeros((0, *table.shape[1:]), table.dtype)]
        for lookup, lookup_inputs in zip(lookups, inputs, strict=True):
            on_each_device = [replicated(jnp.asarray(array)) for array in lookup_inputs]
            indices, values = lookup.rows(*on_each_device)
            for dtype in (*lookup.casts, table.dtype):
                values = _cast(values, dtype)
            all_indices.append(indices)
            all_values.append(values)
        return jnp.concatenate(all_indices), jnp.concatenate(all_values)

    inputs = []
    for lookup in lookups:
        inputs.append([arrays[value] for value in lookup.inputs])
    indices, values = partitioned(slots_of_all, inputs, beside=table)
    return Rows(indices, values, table.shape)


def _cast(values: jax.Array, dtype: DType) -> jax.Array:
    if not jnp.issubdtype(dtype, jnp.complexfloating):
        values = values.real
    return values.astype(dtype)


def _is_zero(value: Value) -> bool:
    """Whether the value is a literal zero, perhaps broadcast, cast or moved."""
    while value.source and value.source.name in _BROADCASTS | _CASTS | _MOVES:
        value = value.source.inputs[0]
    return value.is_literal and not np.any(value.constant)


def _of_a_gather(step: Step, place: str) -> Lookup:
    """The lookup `table[ids]`, whose derivative is a scatter into the table.

    Each id reads a block of `height` rows. The same scatter is run into an array that has only one
    such block for each id.
    """
    table, indices, updates = step.inputs
    numbers = step.equation.params["dimension_numbers"]
    mode = step.equation.params["mode"]
    indexed_axes = numbers.scatter_dims_to_operand_dims
    size = table.shape[0]
    is_one_row = 0 in numbers.inserted_window_dims
    if 0 not in indexed_axes:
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
        indices = as_int32(indices, max(table.shape))
        column = indexed_axes.index(0)  # where an index has its row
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
    """The lookup `table[i]` for a traced `i`, whose derivative updates a slice of zeros."""
    table, update, *starts = step.inputs
    size = table.shape[0]
    height = update.shape[0]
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
    """The lookup `table[3]` or `table[:8]`, whose derivative is padded with zeros."""
    update = step.inputs[0]
    first_axis, *others = step.equation.params["padding_config"]
    before, after, between = first_axis
    if before < 0 or after < 0:
        raise _other_use(place, step.describe())
    if update.shape[0] == step.outputs[0].shape[0] > 1:
        raise _other_axis(place, step)

    def rows(update: jax.Array) -> Slots:
        values = jax.lax.pad(update, jnp.zeros((), update.dtype), [(0, 0, 0), *others])
        return int(before) + int(between + 1) * jnp.arange(len(update), dtype=jnp.int32), values

    return Lookup([update], rows)


def _refusal(place: str, step: Step) -> ValueError:
    """The error for a step that gives a table's gradient, and is no lookup."""
    if step.name in _LOOPS:
        return ValueError(
            f"{place} is chosen by rows=, but is read inside {step.describe()}. Look the rows "
            "up before that, and pass them in; or leave the table out of rows=."
        )
    if step.name.startswith("psum") or step.name == "shard_map":
        return ValueError(
            f"{place} is chosen by rows=, but its gradient is summed over devices by "
            f"{step.describe()}. Shard the batch under jit instead, or leave it out of rows=."
        )
    return _other_use(place, step.describe())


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
