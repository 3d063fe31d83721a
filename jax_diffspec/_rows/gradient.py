"""`grad` and `value_and_grad` with `rows=`.

The forward pass is JAX's own. Its backward pass is traced, and run without the steps that would
build the dense gradient of a table. What those steps would have added up becomes a `Rows`.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from .._ad.call import (
    Argnums,
    Buffers,
    Call,
    Function,
    JaxTransform,
    Mode,
    Options,
    is_several,
    like_jaxs_own,
    take_arguments_apart,
)
from .._declare.leaf_kinds import shape_of
from .._declare.types import PyTree, Selector
from .._jax_tools.program import Program
from .._tree.parts import Parts
from .._tree.selectors import select
from .lookups import as_rows, find_lookups

_MAX_ROWS = 2**31 - 2  # the indices are int32, and must also hold one out of range at each end
# These options only say which inputs and outputs JAX accepts.
_CHECKING_OPTIONS = ("holomorphic", "allow_int", "reduce_axes")


def transform_by_rows(
    rows: Selector,
    jax_transform: JaxTransform,
    mode: Mode,
    fun: Function,
    argnums: Argnums,
    has_aux: bool,
    keep_structure: bool,
    wrt: Selector | None,
    options: Options,
) -> Function:
    """As `transform_of` in `_ad/call.py`, with a `Rows` for each buffer that `rows` chooses."""
    with_jaxs_name = like_jaxs_own(jax_transform, fun, argnums, has_aux, options)
    _refuse_unknown_options(jax_transform, options)

    @with_jaxs_name
    def transformed(*args: PyTree, **kwargs: PyTree) -> PyTree:
        inputs = take_arguments_apart(args, argnums, wrt)
        call = Call(args, kwargs, inputs, mode, has_aux, may_pass_as_is=False)
        several = is_several(argnums)
        named_count = len(argnums) if is_several(argnums) else 1
        if len(inputs) < named_count:  # a number is out of range, which JAX refuses
            _check_as_jax_does(call, argnums, options, value=0.0)
        places = _places_of_tables(inputs.values(), rows, several)
        wrapped = call.wrap(fun)

        def of_inputs(buffers: list[Buffers]) -> PyTree:
            for_jax: list[Buffers | None] = [None] * len(args)
            for position, buffers_of_input in zip(inputs, buffers, strict=True):
                for_jax[position] = buffers_of_input
            result = wrapped(*for_jax)
            return result if call.has_extras else (result, None)

        with call.changes.watching():
            buffers = [call.for_jax[position] for position in inputs]
            value, pullback, extras = jax.vjp(of_inputs, buffers, has_aux=True)
            _check_as_jax_does(call, argnums, options, value)
            # Under `shard_map` the cotangent must vary over devices as the value does, which
            # `ones_like` may not.
            one = jnp.where(True, 1, jax.lax.stop_gradient(value))
            gradients = _pull_back(pullback, one, buffers, places)
            gradient = tuple(gradients) if several else gradients[0]
            # `put_back` takes the result in the form that `jax_transform` would give it.
            result: PyTree
            if jax_transform is jax.value_and_grad:
                output = (value, extras) if call.has_extras else value
                result = (output, gradient)
            else:
                result = (gradient, extras) if call.has_extras else gradient
            return call.put_back(result, keep_structure)

    return transformed


def _refuse_unknown_options(jax_transform: JaxTransform, options: Options) -> None:
    """JAX's transform is not run here, so any option that would change its result is refused."""
    parameters = inspect.signature(jax_transform).parameters
    for name, value in options.items():
        has_its_default = name in parameters and value is parameters[name].default
        if name not in _CHECKING_OPTIONS and not has_its_default:
            raise TypeError(
                f"{name}= does not work with rows=, whose backward pass is not JAX's own. Drop one "
                "of the two."
            )


def _check_as_jax_does(call: Call, argnums: Argnums, options: Options, value: PyTree) -> None:
    """Raises what `jax.grad` would for these arguments and a function that returns `value`."""
    gradient = jax.grad(lambda *_: value, argnums, **options)
    jax.eval_shape(gradient, *call.for_jax)


def _places_of_tables(inputs: Iterable[Parts], rows: Selector, several: bool) -> dict[int, str]:
    """How errors name each table, by the table's number among the buffers of all the inputs."""
    trees = list(inputs)
    # Two arguments of one form share a plan and its leaves, so each has a choice of its own.
    choices = select(trees, [rows], "rows", several)
    places = {}
    start = 0
    for parts, tables in zip(trees, choices, strict=True):
        for number, position in enumerate(parts.chosen, start):
            if parts.plan.leaves[position] in tables:
                _check_shape_of_table(parts, position)
                places[number] = parts.place(position)
        start += len(parts.chosen)
    if not places:
        raise ValueError(
            f"rows={rows!r} chooses no buffer that is differentiated. Unfreeze the table, include "
            "it in wrt=, or drop rows=."
        )
    return places


def _check_shape_of_table(parts: Parts, position: int) -> None:
    shape = shape_of(parts.leaves[position])
    if not shape or shape[0] > _MAX_ROWS:
        raise ValueError(
            f"{parts.place(position)} is chosen by rows=, but has shape {shape}. A table has a "
            f"first axis, of at most {_MAX_ROWS:,} rows. Leave it out of rows=."
        )


def _pull_back(
    pullback: Function, one: jax.Array, buffers: list[Buffers], places: dict[int, str]
) -> list[Buffers]:
    """Each input's gradient, as `pullback(one)` gives it, but with a `Rows` for each table."""
    primals = jax.tree.leaves(buffers)
    tables = {number: jnp.asarray(primals[number]) for number in places}
    table_shapes = {table.shape for table in tables.values()}
    program = Program(lambda: pullback(one), [], table_shapes)

    # The program has one output for each buffer. For a table, only its lookups' inputs are run.
    wanted = [value for number, value in enumerate(program.outputs) if number not in places]
    lookups = {}
    for number, place in places.items():
        lookups[number] = find_lookups(program.outputs[number], place)
        for lookup in lookups[number]:
            wanted += lookup.inputs
    arrays = program.evaluate(wanted)

    leaves: list[PyTree] = []
    for number, value in enumerate(program.outputs):
        if number in places:
            leaves.append(as_rows(lookups[number], arrays, tables[number]))
        else:
            leaves.append(jnp.asarray(arrays[value]))
    gradients: list[Buffers] = program.treedef.unflatten(leaves)[0]
    return gradients
