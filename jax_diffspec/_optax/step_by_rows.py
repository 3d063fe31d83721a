"""An optimizer's step on the rows that were read.

The step is traced for whole tables, so masks and sizes are those of the dense step. A table is a
buffer whose gradient is a `Rows`. `_rows/cuts.py` then runs the traced step on cuts, which hold
only the rows that were read, and the state's new rows are written back.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import dtype_of, is_stand_in, shape_of
from .._declare.types import AnyLeaf, Buffer, KeyPath, PyTree
from .._jax_tools.program import Program
from .._rows.cuts import Cut, Table, run_on_cuts
from .._rows.rows import Rows, with_values
from .._rows.slots import set_rows, take
from . import optax_facts
from .optax_facts import OptState, Update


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
    numbers = list(key_paths.values())
    gradients = dict(zip(numbers, jax.tree.leaves(gradient, is_stand_in), strict=True))
    tables: dict[int, Table] = {}
    for number, leaf in gradients.items():
        if isinstance(leaf, Rows):
            tables[number] = Table(leaf, places[number])
    all_tables = list(tables.values())

    # For each leaf of the free tree and of the state, its table, or `None` if it is used whole.
    buffer_tables = [tables.get(number) for number in numbers]
    state_tables = _tables_in_state(state, key_paths, tables)
    if len(optax_facts.halves(params)) > 1:
        raise all_tables[0].refusal("is lookahead, which moves every row")

    inputs: list[Cut | Buffer] = []
    for number, table in zip(numbers, buffer_tables, strict=True):
        if table is None:
            inputs.append(gradients[number])
        else:
            inputs.append(Cut(table, table.values, True))  # the other rows are known: all zero
    # The moments of an unread row count as zero, since it takes no step.
    inputs += _cut(state, state_tables, knows_the_others=True)
    inputs += _cut(params, buffer_tables, knows_the_others=False)

    arguments = [
        _whole(gradient, buffer_tables),
        _whole(state, state_tables),
        _whole(params, buffer_tables),
    ]
    program = Program(update, arguments, {table.shape for table in all_tables})
    results = run_on_cuts(program, inputs, all_tables)

    # The results are the leaves of the step, and then those of the new state.
    leaves = list(map(_as_step, buffer_tables, results[: len(numbers)]))
    state_results = results[len(numbers) :]
    for table, old, result in zip(state_tables, jax.tree.leaves(state), state_results, strict=True):
        leaves.append(_written_back(table, old, result))
    steps_and_state: tuple[PyTree, OptState] = program.treedef.unflatten(leaves)
    return steps_and_state


def _tables_in_state(
    state: OptState, key_paths: dict[KeyPath, int], tables: dict[int, Table]
) -> list[Table | None]:
    """For each leaf of the state, the table whose moments it has, or `None`."""
    pairs = jax.tree.leaves_with_path(state)
    owners = optax_facts.owners([path for path, _ in pairs], key_paths)
    moments = optax_facts.names_of_moments(state)

    def table_of(path: KeyPath, leaf: AnyLeaf) -> Table | None:
        if path not in owners:
            return None
        table = tables.get(owners[path])
        if table is None or shape_of(leaf) != table.shape:
            return None
        name = optax_facts.names(path)
        if name not in moments:
            where = ".".join(name)
            raise table.refusal(f"keeps {where!r}, which must follow every row at every step")
        return table

    return [table_of(path, leaf) for path, leaf in pairs]


def _cut(tree: PyTree, tables: list[Table | None], knows_the_others: bool) -> list[Cut | Buffer]:
    """The leaves, each cut to the read rows of its table if it has one."""
    leaves = jax.tree.leaves(tree)
    for number, table in enumerate(tables[: len(leaves)]):  # `params` may be `None`
        if table is not None:
            rows = take(leaves[number], table.indices)
            leaves[number] = Cut(table, rows, knows_the_others)
    return leaves


def _whole(tree: PyTree, tables: list[Table | None]) -> PyTree:
    """The tree to trace with. Its tables have no sharding, since their cut rows have none."""
    leaves, treedef = jax.tree.flatten(tree, is_stand_in)
    for number, table in enumerate(tables[: len(leaves)]):
        if table is not None:
            leaf = leaves[number]
            is_weak = getattr(leaf, "weak_type", False)
            leaves[number] = jax.ShapeDtypeStruct(table.shape, dtype_of(leaf), weak_type=is_weak)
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


def _as_step(table: Table | None, result: Cut | Buffer) -> Rows | Buffer:
    """The step of one buffer. That of a table is a `Rows`, as its gradient is."""
    rows = _rows_for(table, result)
    if table is None:
        return rows
    # Adding +0.0 would turn an entry of -0.0 in an unread row into +0.0.
    no_step = -jnp.zeros_like(rows)
    step = jnp.where(table.is_read, rows, no_step)
    # The last slot of a cut stands for the unread rows, and is none of the gradient's.
    return with_values(table.gradient, step[:-1])


def _written_back(table: Table | None, old_leaf: Buffer, result: Cut | Buffer) -> Buffer:
    """A leaf of the new state. In the moments of a table, only the read rows change."""
    rows = _rows_for(table, result)
    if table is None:
        return rows
    return set_rows(jnp.asarray(old_leaf, rows.dtype), table.indices, rows)
