"""An optimizer's step on the rows that were read.

The step is traced for whole tables, so masks and sizes are those of the dense step. Then `cuts.py`
runs it on those rows, and the state's new rows are written back.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import dtype_of, is_stand_in, shape_of
from .._jax_tools.program import Program
from .._rows.cuts import Cut, Table, run_on_cuts
from .._rows.rows import Rows, with_values
from .._rows.slots import set_rows, take
from . import optax_facts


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
    if len(optax_facts.halves(params)) > 1:
        raise next(iter(tables.values())).refusal("is lookahead, which moves every row")

    inputs = [
        Cut(tables[n], tables[n].values, True) if n in tables else buffers[n] for n in numbers
    ]
    # The moments of an unread row count as zero, since it takes no step.
    inputs += _cut(state, of_state, knows_the_others=True)
    inputs += _cut(params, of_buffers, knows_the_others=False)
    whole = [_whole(gradient, of_buffers), _whole(state, of_state), _whole(params, of_buffers)]
    program = Program(update, whole, {table.shape for table in tables.values()})
    results = run_on_cuts(program, inputs, list(tables.values()))

    steps = list(map(_as_step, of_buffers, results[: len(numbers)]))
    entries = zip(of_state, jax.tree.leaves(state), results[len(numbers) :], strict=True)
    return program.treedef.unflatten(steps + [_stored(*entry) for entry in entries])  # type: ignore[no-any-return]


def _tables_in_state(
    state: Any, key_paths: dict[Any, int], tables: dict[int, Table]
) -> list[Table | None]:
    """For each leaf of the state, the table whose moments it has."""
    pairs = jax.tree.leaves_with_path(state)
    owners = optax_facts.owners([path for path, _ in pairs], key_paths)
    moments = optax_facts.names_of_moments(state)
    found: list[Table | None] = []
    for path, leaf in pairs:
        table = tables.get(owners.get(path, -1))
        found.append(table if table and shape_of(leaf) == table.shape else None)
        if table and found[-1] and optax_facts.names(path) not in moments:
            where = ".".join(optax_facts.names(path))
            raise table.refusal(f"keeps {where!r}, which must follow every row at every step")
    return found


def _cut(tree: Any, tables: list[Table | None], knows_the_others: bool) -> list[Any]:
    """The leaves, each cut to the read rows of its table if it has one."""
    leaves = jax.tree.leaves(tree)
    for number, table in enumerate(tables[: len(leaves)]):  # `params` may be `None`
        if table:
            leaves[number] = Cut(table, take(leaves[number], table.indices), knows_the_others)
    return leaves


def _whole(tree: Any, tables: list[Table | None]) -> Any:
    """The tree to trace with. Its tables have no sharding, since their cut rows have none."""
    leaves, treedef = jax.tree.flatten(tree, is_stand_in)
    for number, table in enumerate(tables[: len(leaves)]):
        if table:
            leaf = leaves[number]
            is_weak = getattr(leaf, "weak_type", False)
            leaves[number] = jax.ShapeDtypeStruct(table.shape, dtype_of(leaf), weak_type=is_weak)
    return jax.tree.unflatten(treedef, leaves)


def _rows_for(table: Table | None, result: Any) -> Any:
    if not isinstance(result, Cut):
        return take(result, table.indices) if table else result
    if result.table is not table:
        raise result.table.refusal("keeps a copy of it that is not a moment")
    return result.rows


def _as_step(table: Table | None, result: Any) -> Any:
    rows = _rows_for(table, result)
    if table is None:
        return rows
    # Adding +0.0 would turn an entry of -0.0 in an unread row into +0.0.
    no_step = -jnp.zeros_like(rows)
    return with_values(table.gradient, jnp.where(table.is_read, rows, no_step)[:-1])


def _stored(table: Table | None, before: Any, result: Any) -> Any:
    rows = _rows_for(table, result)
    if table is None:
        return rows
    return set_rows(jnp.asarray(before, rows.dtype), table.indices, rows)
