"""Putting the derivative that a custom rule returns on its primal's structure.

A backward rule may return a sparse cotangent whose entries stand at other coordinates, or in
another order, than the primal's. If the class declares its `coordinates`, the entries are moved to
the primal's. In every other case the two structures must be equal.

Throughout, `returned` has what the rule returned for each leaf of the primal, and is changed in
place.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from .._declare import errors
from .._declare.leaf_kinds import is_tracer, same_values, shape_of
from .._declare.no_tangent import NoTangent
from .._declare.types import AnyLeaf, Buffer, PyTree
from .._jax_tools.varying import axes_of, varying_like
from .._tree.entry_matching import groups
from .._tree.parts import Parts
from .._tree.plans import Branch
from .._tree.read_tangent import (
    align,
    check_dtypes,
    check_shapes,
    other_structure,
    refuse_unless,
    unproven_structure,
)


def read_from_rule(primal: Parts, derivative: PyTree, what: str, backward: bool) -> list[Buffer]:
    """The buffers of a derivative that a rule returned. Errors call that derivative `what`.

    As in JAX, a backward rule may return `None` for zero, and another dtype than the primal's.
    """
    returned = align(primal, derivative, what, none_is_zero=backward)
    for node, positions in unproven_structure(primal, returned):
        _match_structure(primal, node, positions, returned, what, backward)
    buffers = check_shapes(primal, returned, what)
    buffers = check_dtypes(primal, buffers, what, cast=backward)
    return _on_the_primals_axes(primal, buffers, what)


def _on_the_primals_axes(primal: Parts, buffers: list[Buffer], what: str) -> list[Buffer]:
    """Under `shard_map`, lets each constant vary over the mesh as its primal does.

    A traced result that varies otherwise may hold a sum over the devices already, or lack one. JAX
    refuses it, but would not see it in the tangent of a point.
    """
    results = []
    for path, like, buffer in zip(primal.paths, primal.buffers, buffers, strict=True):
        if not is_tracer(buffer):
            buffer = buffer if buffer is NoTangent else varying_like(buffer, like)
        elif primal.plan.points and axes_of(buffer) != axes_of(like):
            raise TypeError(
                f"{errors.place(what, path)} varies over other mesh axes than its primal. Cast "
                "each argument that the devices share with jax.lax.pcast, before the call."
            )
        results.append(buffer)
    return results


def _match_structure(
    primal: Parts,
    node: Branch,
    structure: list[int],
    returned: list[AnyLeaf],
    what: str,
    backward: bool,
) -> None:
    """Leaves the node's buffers in `returned` on the primal's structure, or refuses them.

    `structure` has the positions of the structure leaves that may differ from the primal's.
    """
    mismatch = other_structure(primal, node, structure[0], what)
    buffers = [i for i in primal.plan.positions(under=node) if returned[i] is not NoTangent]
    can_move_entries = backward and node.spec and node.spec.coordinates
    if not can_move_entries:
        if any(same_values(primal.leaves[i], returned[i]) is False for i in structure):
            raise ValueError(mismatch)
        are_equal = [jnp.all(primal.leaves[i] == returned[i]) for i in structure]
        refuse_unless(jnp.stack(are_equal).all(), mismatch, returned, buffers)
        return

    wanted, held = _coordinates(primal, node, returned)
    is_unambiguous = _move_entries(returned, buffers, wanted, held, mismatch)
    ambiguity = (
        f"{errors.place(what, primal.plan.leaves[structure[0]].path)} differs from the "
        "primal's, and both repeat a coordinate, so the entries cannot be matched. Build it "
        "on the primal's own indices, or sum the duplicates."
    )
    refuse_unless(is_unambiguous, ambiguity, returned, buffers)


def _coordinates(
    primal: Parts, node: Branch, returned: list[AnyLeaf]
) -> tuple[jax.Array, jax.Array]:
    """The coordinates of a node's entries in the primal, and in what the rule returned."""
    assert node.spec is not None and node.spec.coordinates is not None
    present = [position for position in node.span if returned[position] is not NoTangent]
    cotangent = primal.choosing(present).with_buffers(returned[position] for position in present)
    coordinates = node.spec.coordinates
    return coordinates(primal.whole(node)), coordinates(cotangent.whole(node))


def _move_entries(
    returned: list[AnyLeaf], buffers: list[int], wanted: jax.Array, held: jax.Array, mismatch: str
) -> jax.Array:
    """Moves the entries of each buffer from the coordinates `held` to the coordinates `wanted`.

    Both have the shape `(*batch, entries, axes)`. The result is false if the move is ambiguous.
    """
    batch_rank = wanted.ndim - 2
    if held.ndim != wanted.ndim or held.shape[-1] != wanted.shape[-1]:
        raise ValueError(mismatch)
    is_unambiguous = jnp.asarray(True)
    for position in buffers:
        shape = shape_of(returned[position])
        batch = shape[:batch_rank]
        has_one_value_for_each_entry = shape[batch_rank:][:1] == held.shape[-2:-1]
        if not has_one_value_for_each_entry:
            raise ValueError(mismatch)
        move: Callable[..., tuple[jax.Array, jax.Array]] = _move_one
        for _ in batch:
            move = jax.vmap(move)
        all_wanted = jnp.broadcast_to(wanted, batch + wanted.shape[-2:])
        all_held = jnp.broadcast_to(held, batch + held.shape[-2:])
        returned[position], each_is_unambiguous = move(returned[position], all_wanted, all_held)
        is_unambiguous &= each_is_unambiguous.all()
    return is_unambiguous


@jax.jit
def _move_one(values: jax.Array, wanted: jax.Array, held: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`_move_entries` with no batch. It is ambiguous if both sides repeat the same coordinate."""
    count = len(wanted) + len(held)

    def move() -> tuple[jax.Array, jax.Array]:
        # Entries with equal coordinates get the same group number, which is less than `count`.
        wanted_groups, held_groups = groups(wanted, held)
        sums = jax.ops.segment_sum(values, held_groups, count)
        repeats_in_wanted = jnp.bincount(wanted_groups, length=count) > 1
        repeats_in_held = jnp.bincount(held_groups, length=count) > 1
        repeats_in_both = repeats_in_wanted & repeats_in_held
        moved = sums.at[wanted_groups].get(mode="fill", fill_value=0)
        return moved, ~repeats_in_both.any()

    if wanted.shape != held.shape:
        return move()
    are_equal = jnp.all(wanted.astype(int) == held.astype(int))
    result: tuple[jax.Array, jax.Array] = jax.lax.cond(are_equal, lambda: (values, are_equal), move)
    return result
