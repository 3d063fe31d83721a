"""An optimizer's step on the rows that were read.

The step is traced for whole tables, so masks and sizes are those of the dense step. A table is a
buffer whose gradient is a `Rows`. `_rows/cuts.py` then runs the traced step on cuts, which hold
only the rows that were read, and the state's new rows are written back.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, dtype_of, is_stand_in, is_tracer, kind_of, shape_of
from .._declare.types import AnyLeaf, Buffer, KeyPath, PyTree, Shape
from .._jax_tools.added_derivative import plus_a_zero
from .._jax_tools.kept_rules import replaced
from .._jax_tools.program import Program
from .._jax_tools.varying import axes_of, varying_like
from .._rows.cuts import Cut, Table, refusal, run_on_cuts
from .._rows.rows import Rows, in_order, refuse_a_batch, with_values
from .._rows.slots import set_rows, take
from . import optax_facts
from .optax_facts import OptState, Update

# For each leaf of a tree, the position in the gradient of its table, or `None` if it is used whole.
Owners = list[int | None]


def update_by_rows(
    update: Update,
    key_paths: dict[KeyPath, int],
    places: list[str],
    gradient: PyTree,
    state: OptState,
    params: PyTree,
) -> tuple[PyTree, OptState]:
    """`update(gradient, state, params)`, for a gradient that has a `Rows` for some buffers.

    `key_paths` gives the number of each buffer in the free tree, and `places` its name in errors.
    """
    places = [places[number] for number in key_paths.values()]
    gradients = jax.tree.leaves(gradient, is_stand_in)
    rows: dict[int, Rows] = {}
    for position, leaf in enumerate(gradients):
        if isinstance(leaf, Rows):
            refuse_a_batch(leaf, f"the gradient for {places[position]}")
            rows[position] = in_order(leaf)
            gradients[position] = rows[position].values
    shapes = {position: table.shape for position, table in rows.items()}

    buffer_owners = [position if position in rows else None for position in range(len(gradients))]
    state_owners = _owners_in_state(state, list(key_paths), shapes, places)
    if len(optax_facts.halves(params)) > 1:
        raise refusal(places[min(rows)], "is lookahead, which moves every row")
    arguments = [
        _whole(gradient, buffer_owners, shapes),
        _whole(state, state_owners, shapes),
        _whole(params, buffer_owners, shapes),
    ]
    program = Program(update, arguments, set(shapes.values()))
    step = _Step(program, shapes, places, buffer_owners, state_owners, params is not None)

    arrays = [table.indices for table in rows.values()]
    arrays += [*gradients, *jax.tree.leaves((state, params)), *program.take_tracers_as_inputs()]
    results = step.results(arrays)
    if any(map(is_tracer, arrays)):
        results = step.with_the_slope_of_zero_rows(results, arrays)
    for position, table in rows.items():
        results[position] = with_values(table, results[position])
    steps_and_state: tuple[PyTree, OptState] = program.treedef.unflatten(results)
    return steps_and_state


@dataclasses.dataclass
class _Step:
    """A traced step. It takes the indices of each table, and then the program's inputs."""

    program: Program
    shapes: dict[int, Shape]
    places: list[str]
    buffer_owners: Owners
    state_owners: Owners
    has_params: bool

    def results(self, arrays: list[Buffer], skips_zeros: bool = True) -> list[Buffer]:
        """The step of each buffer, and then the leaves of the new state."""
        all_indices, arrays = arrays[: len(self.shapes)], arrays[len(self.shapes) :]
        tables: dict[int | None, Table] = {}
        for (position, shape), indices in zip(self.shapes.items(), all_indices, strict=True):
            place = self.places[position]
            tables[position] = Table(indices, arrays[position], shape, place, skips_zeros)
        buffer_tables = [tables.get(owner) for owner in self.buffer_owners]
        state_tables = [tables.get(owner) for owner in self.state_owners]
        start, end = len(buffer_tables), len(buffer_tables) + len(state_tables)

        inputs: list[Cut | Buffer] = []
        for table, gradient in zip(buffer_tables, arrays[:start], strict=True):
            # The other rows are known: all zero.
            inputs.append(gradient if table is None else Cut(table, table.values, True))
        # The moments of an unread row count as zero, since it takes no step.
        inputs += _cut(arrays[start:end], state_tables, knows_the_others=True)
        inputs += _cut(arrays[end:], buffer_tables if self.has_params else [], False)
        outputs = run_on_cuts(self.program, inputs, list(tables.values()))

        steps = map(_as_step, buffer_tables, outputs[:start])
        return [*steps, *map(_written_back, state_tables, arrays[start:end], outputs[start:])]

    def with_the_slope_of_zero_rows(
        self, results: list[Buffer], arrays: list[Buffer]
    ) -> list[Buffer]:
        """The same results, with a derivative by the gradient of each row that was skipped.

        A gradient may be zero just at this point, as it is at example weights of zero, and so then
        are its moments. So we add what those zeros change in a step that skips no row.
        """
        floats = [number for number, leaf in enumerate(results) if kind_of(leaf) is Kind.FLOAT]
        first = len(self.shapes)  # Each result's old value stands this much later in `arrays`.

        def change(arrays: list[Buffer]) -> list[Buffer]:
            held = self._with_zeros_held(arrays)
            moved, still = self.results(arrays, False), self.results(held, False)
            for number in range(len(self.buffer_owners), len(results)):
                if held[first + number] is not arrays[first + number]:
                    # The skipped step has passed these moments on already.
                    still[number] += arrays[first + number] - held[first + number]
            return [moved[number] - still[number] for number in floats]

        sums = plus_a_zero([results[number] for number in floats], change, arrays)
        return replaced(results, floats, sums)

    def _with_zeros_held(self, arrays: list[Buffer]) -> list[Buffer]:
        """The same values, with no derivative for the zeros of a skipped row or of its moments."""
        first = len(self.shapes)
        all_indices = dict(zip(self.shapes, arrays, strict=False))
        held = list(arrays)
        for number, owner in enumerate(self.buffer_owners + self.state_owners, first):
            if owner is None:
                continue
            indices, gradient = all_indices[owner], arrays[first + owner]
            is_skipped = jnp.all(gradient == 0, axis=range(1, gradient.ndim), keepdims=True)
            if number == first + owner:
                held[number] = jnp.where(is_skipped, 0, gradient)
            else:
                rows = take(arrays[number], indices)
                rows = jnp.where(is_skipped & (rows == 0), 0, rows)
                held[number] = set_rows(arrays[number], indices, rows)
        return held


def _owners_in_state(
    state: OptState, key_paths: list[KeyPath], shapes: dict[int, Shape], places: list[str]
) -> Owners:
    """For each leaf of the state, the table whose moments it has."""
    pairs = jax.tree.leaves_with_path(state)
    positions = {path: position for position, path in enumerate(key_paths)}
    owners = optax_facts.owners([path for path, _ in pairs], positions)
    moments = optax_facts.names_of_moments(state)

    def owner_of(path: KeyPath, leaf: AnyLeaf) -> int | None:
        if path not in owners or shapes.get(owners[path]) != shape_of(leaf):
            return None
        name = optax_facts.names(path)
        if name not in moments:
            cause = f"keeps {'.'.join(name)!r}, which must follow every row at every step"
            raise refusal(places[owners[path]], cause)
        return owners[path]

    return [owner_of(path, leaf) for path, leaf in pairs]


def _cut(
    leaves: list[Buffer], tables: list[Table | None], knows_the_others: bool
) -> list[Cut | Buffer]:
    """The leaves, of which the first are each cut to the read rows of a table if they have one."""
    cuts = list(leaves)
    for number, table in enumerate(tables):
        if table is not None:
            cuts[number] = Cut(table, take(leaves[number], table.indices), knows_the_others)
    return cuts


def _whole(tree: PyTree, owners: Owners, shapes: dict[int, Shape]) -> PyTree:
    """The tree to trace with. Its tables have no sharding, since their cut rows have none."""
    leaves, treedef = jax.tree.flatten(tree, is_stand_in)
    for number, owner in enumerate(owners[: len(leaves)]):  # `params` may be `None`
        if owner is not None:
            leaf = leaves[number]
            is_weak = getattr(leaf, "weak_type", False)
            leaves[number] = jax.ShapeDtypeStruct(shapes[owner], dtype_of(leaf), weak_type=is_weak)
            values = leaf.values if isinstance(leaf, Rows) else leaf
            if axes_of(values):  # Only a tracer can show that. The compiler drops these zeros.
                leaves[number] = varying_like(jnp.zeros(shapes[owner], dtype_of(leaf)), values)
    return jax.tree.unflatten(treedef, leaves)


def _rows_for(table: Table | None, result: Cut | Buffer) -> Buffer:
    """A result of the step as an array: its read rows if it belongs to a table, and else all."""
    if isinstance(result, Cut):
        if result.table is not table:
            raise result.table.refusal("keeps a copy of it that is not a moment")
        return result.rows
    if table is None:
        return result
    return take(result, table.indices)


def _as_step(table: Table | None, result: Cut | Buffer) -> Buffer:
    """The step of one buffer. That of a table has a row for each slot of its gradient."""
    rows = _rows_for(table, result)
    if table is None:
        return rows
    # Adding +0.0 would turn an entry of -0.0 in an unread row into +0.0.
    no_step = -jnp.zeros_like(rows)
    step = jnp.where(table.is_read, rows, no_step)
    # The last slot of a cut stands for the unread rows, and is none of the gradient's.
    return step[:-1]


def _written_back(table: Table | None, old_leaf: Buffer, result: Cut | Buffer) -> Buffer:
    """A leaf of the new state. In the moments of a table, only the read rows change."""
    rows = _rows_for(table, result)
    if table is None:
        return rows
    return set_rows(jnp.asarray(old_leaf, rows.dtype), table.indices, rows)
