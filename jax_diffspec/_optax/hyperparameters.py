"""What `transfer_state` does with the numbers that `optax.inject_hyperparams` keeps in a state.

Where the old state and the new optimizer differ, either the state was set by hand or the optimizer
is another one. Only the optimizer that made the state tells which, and that one change is kept.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._declare.leaf_kinds import Kind, is_tracer, kind_of, shape_of
from .._declare.types import Buffer
from .optax_facts import StatePath

Leaves = dict[StatePath, Buffer]


def reconciled(
    old: Leaves, fresh: Leaves, as_made: Callable[[], Leaves]
) -> tuple[Leaves, list[jax.Array]]:
    """The values that differ from the fresh ones, and the traced conditions on which they hold.

    Args:
        old: all the leaves of the old state.
        fresh: the new optimizer's hyperparameters that follow no schedule.
        as_made: gives the leaves that the old state began with, or none if that is unknown.
    """
    values: Leaves = {}
    conditions = []
    for name, new in fresh.items():
        if name not in old or _was_scheduled(name, old):
            continue
        current = old[name]
        is_clear = _is_same(current, new)
        if not is_tracer(is_clear) and is_clear:
            continue
        first = as_made().get(name)
        if first is not None:
            is_untouched = _is_same(current, first)
            is_clear |= is_untouched | _is_same(first, new)
            values[name] = _chosen(is_untouched, new, current)
        if is_tracer(is_clear):
            conditions.append(is_clear)
        elif not is_clear:
            raise _unclear(name, current, new, first)
    if conditions and not any(kind_of(value) is Kind.FLOAT for value in (fresh | values).values()):
        raise TypeError(
            f"the state at {'.'.join(min(fresh))!r} is a traced integer, which may have been set "
            "by hand, and cannot become NaN to show that. Call transfer_state outside jit."
        )
    return values, conditions


def _was_scheduled(name: StatePath, old: Leaves) -> bool:
    """Whether a schedule wrote that leaf at each step, so that no value set by hand counted."""
    of_its_schedule = (*name[:-2], "hyperparams_states", name[-1])
    return any(other[: len(name)] == of_its_schedule for other in old)


def _is_same(first: Buffer, second: Buffer) -> jax.Array:
    """Compares floats in the coarser dtype, since optax rounds them to that of the parameters."""
    if shape_of(first) != shape_of(second):
        return jnp.array(False)
    dtypes = [jnp.result_type(first), jnp.result_type(second)]
    if all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        coarser = min(dtypes, key=lambda dtype: dtype.itemsize)
        return jnp.array_equal(jnp.asarray(first, coarser), jnp.asarray(second, coarser))
    return jnp.array_equal(first, second)


def _chosen(is_untouched: jax.Array, new: Buffer, current: Buffer) -> Buffer:
    if jnp.issubdtype(new.dtype, jnp.floating):
        current = jnp.asarray(current, new.dtype)
    if is_tracer(is_untouched):
        return jnp.where(is_untouched, new, current)
    return new if is_untouched else current


def _unclear(name: StatePath, current: Buffer, new: Buffer, first: Buffer | None) -> ValueError:
    facts = f"the state at {'.'.join(name)!r} is {current!s}, and the optimizer has {new!s}"
    if first is None:
        return ValueError(
            f"{facts}, so either it was set by hand or the optimizer has changed. Give the "
            "optimizer that trained old as made_by=, which is optimizer itself if that has not "
            "changed."
        )
    return ValueError(
        f"{facts}. Both have changed from {first!s}, so it is unclear which should hold. Set it in "
        "the state to the optimizer's value, or make the optimizer with the state's."
    )
