"""`grad` and `value_and_grad` with `rows=`. JAX's backward pass runs, but for the tables."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._ad.call import Call, Mode, is_several, take_arguments_apart
from .._ad.nnx_changes import refuse_diff_state
from .._declare.leaf_kinds import shape_of
from .._jax_tools.program import Program
from .._tree.parts import Parts
from .._tree.selectors import select
from .lookups import as_rows, find_lookups

_MAX_ROWS = 2**31 - 2


def transform_by_rows(
    rows: Any,
    jax_transform: Callable[..., Callable[..., Any]],
    mode: Mode,
    fun: Callable[..., Any],
    argnums: Any,
    has_aux: bool,
    keep_structure: bool,
    wrt: Any,
    options: dict[str, Any],
) -> Callable[..., Any]:
    """As `transform_of`, with a `Rows` for each buffer that `rows` chooses."""
    refuse_diff_state(argnums)

    @functools.wraps(jax_transform(fun, argnums, has_aux=has_aux, **options), updated=())
    def transformed(*args: Any, **kwargs: Any) -> Any:
        inputs = take_arguments_apart(args, argnums, wrt)
        call = Call(args, kwargs, inputs, mode, has_aux, may_pass=False)
        check = functools.partial(_check_as_jax_does, call.for_jax, argnums, options)
        if len(inputs) < (len(argnums) if is_several(argnums) else 1):
            check(0.0)
        places = _places_of_tables(inputs.values(), rows, is_several(argnums))
        wrapped = call.wrap(fun)

        def of_inputs(buffers: list[Any]) -> Any:
            given = dict(zip(inputs, buffers, strict=True))
            result = wrapped(*map(given.get, range(len(args))))
            return result if call.has_extras else (result, None)

        with call.changes.watching():
            buffers = [call.for_jax[i] for i in inputs]
            value, pullback, extras = jax.vjp(of_inputs, buffers, has_aux=True)
            check(value)
            # Under `shard_map` it must vary as the value does, which `ones_like` may not.
            one = jnp.where(True, 1, jax.lax.stop_gradient(value))
            gradients = _pull_back(pullback, one, buffers, places)
            gradient = tuple(gradients) if is_several(argnums) else gradients[0]
            if jax_transform is jax.value_and_grad:
                result = ((value, extras) if call.has_extras else value), gradient
            else:
                result = (gradient, extras) if call.has_extras else gradient
            return call.put_back(result, keep_structure)

    return transformed


def _check_as_jax_does(args: list[Any], argnums: Any, options: dict[str, Any], value: Any) -> None:
    jax.eval_shape(jax.grad(lambda *_: value, argnums, **options), *args)


def _places_of_tables(inputs: Iterable[Parts], rows: Any, several: bool) -> dict[int, str]:
    """How errors name each chosen buffer, by its number among the buffers of all the inputs."""
    trees = list(inputs)
    # Two arguments of one form share a plan, so each is asked about its own choice.
    buffers = []
    for parts, chosen in zip(trees, select(trees, [rows], "rows", several), strict=True):
        buffers += [(parts, i, parts.plan.leaves[i] in chosen) for i in parts.chosen]
    places = {}
    for number, (parts, position, is_table) in enumerate(buffers):
        if not is_table:
            continue
        places[number] = parts.place(position)
        shape = shape_of(parts.leaves[position])
        if not shape or shape[0] > _MAX_ROWS:
            raise ValueError(
                f"{places[number]} is chosen by rows=, but has shape {shape}. A table has a "
                f"first axis, of at most {_MAX_ROWS:,} rows. Leave it out of rows=."
            )
    if not places:
        raise ValueError(
            f"rows={rows!r} chooses no buffer that is differentiated. Unfreeze the table, include "
            "it in wrt=, or drop rows=."
        )
    return places


def _pull_back(pullback: Any, one: jax.Array, buffers: Any, places: dict[int, str]) -> Any:
    tables = {n: jnp.asarray(x) for n, x in enumerate(jax.tree.leaves(buffers)) if n in places}
    program = Program(lambda: pullback(one), [], {table.shape for table in tables.values()})
    lookups = {n: find_lookups(program.outputs[n], place) for n, place in places.items()}
    wanted = [value for n, value in enumerate(program.outputs) if n not in places]
    wanted += [value for found in lookups.values() for x in found for value in x.inputs]
    arrays = program.evaluate(wanted)
    leaves = [
        as_rows(lookups[n], arrays, tables[n]) if n in places else jnp.asarray(arrays[value])
        for n, value in enumerate(program.outputs)
    ]
    return program.treedef.unflatten(leaves)[0]
