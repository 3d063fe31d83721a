"""Putting the derivative that a custom rule returns on its primal's structure."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .._declare import errors
from .._declare.leaf_kinds import dtype_of, is_tracer, same_values, shape_of
from .._declare.no_tangent import NoTangent
from .._tree.entry_matching import groups
from .._tree.parts import Parts
from .._tree.plans import Branch
from .._tree.read_tangent import (
    align,
    check_dtypes,
    check_shapes,
    other_structure,
    unproven_structure,
)


def read_from_rule(parts: Parts, given: Any, what: str, backward: bool) -> list[Any]:
    """The buffers of a rule's result. JAX lets a backward rule return `None`, and another dtype."""
    found = align(parts, given, what, none_is_zero=backward)
    for node, positions in unproven_structure(parts, found):
        _match_structure(parts, node, positions, found, what, backward)
    return check_dtypes(parts, check_shapes(parts, found, what), what, cast=backward)


def _match_structure(
    parts: Parts, node: Branch, positions: list[int], found: list[Any], what: str, backward: bool
) -> None:
    """Leaves the node's entries of `found` on the primal's structure, or refuses them."""
    message = other_structure(parts, node, positions[0], what)
    buffers = [i for i in parts.plan.positions(under=node) if found[i] is not NoTangent]
    coordinates = node.spec.coordinates if node.spec and backward else None
    if coordinates:
        given = [i for i in node.span if found[i] is not NoTangent]
        returned = parts.choosing(given).with_buffers(found[i] for i in given)
        ours, theirs = (coordinates(tree.whole(node)) for tree in (parts, returned))
        ok = _move_entries(found, buffers, ours, theirs, message)
        message = (
            f"{errors.place(what, parts.plan.leaves[positions[0]].path)} differs from the "
            "primal's, and both repeat a coordinate, so the entries cannot be matched. Build it "
            "on the primal's own indices, or sum the duplicates."
        )
    elif any(same_values(parts.leaves[i], found[i]) is False for i in positions):
        raise ValueError(message)
    else:
        ok = jnp.stack([jnp.all(parts.leaves[i] == found[i]) for i in positions]).all()
    _refuse_unless(ok, message, found, buffers)


def _move_entries(
    found: list[Any], buffers: list[int], ours: jax.Array, theirs: jax.Array, message: str
) -> jax.Array:
    """Puts the entries at `theirs` on `ours`. False where duplicates make that ambiguous."""
    rank = ours.ndim - 2
    if theirs.ndim != ours.ndim or theirs.shape[-1] != ours.shape[-1]:
        raise ValueError(message)
    ok = jnp.asarray(True)
    for i in buffers:
        batch = shape_of(found[i])[:rank]
        if shape_of(found[i])[rank : rank + 1] != theirs.shape[-2:-1]:
            raise ValueError(message)
        move = functools.reduce(lambda f, _: jax.vmap(f), batch, _move_one)
        stacked = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (ours, theirs))
        found[i], clear = move(found[i], *stacked)
        ok &= clear.all()
    return ok


@jax.jit
def _move_one(values: jax.Array, ours: jax.Array, theirs: jax.Array) -> tuple[Any, Any]:
    count = len(ours) + len(theirs)

    def move() -> tuple[jax.Array, jax.Array]:
        wanted, held = groups(ours, theirs)
        sums = jax.ops.segment_sum(values, held, count)
        repeated = (jnp.bincount(wanted, length=count) > 1) & (jnp.bincount(held, length=count) > 1)
        return sums.at[wanted].get(mode="fill", fill_value=0), ~repeated.any()

    if ours.shape != theirs.shape:
        return move()
    same = jnp.all(ours.astype(int) == theirs.astype(int))
    moved: tuple[Any, Any] = jax.lax.cond(same, lambda: (values, same), move)
    return moved


def _refuse_unless(ok: jax.Array, message: str, found: list[Any], buffers: list[int]) -> None:
    """Raises the message. If `ok` is traced, the buffers become NaN where it is false.

    Only a host callback could raise then, and a program that has one cannot be exported.
    """
    if is_tracer(ok):
        for i in buffers:
            found[i] = found[i] * jnp.where(ok, 1.0, jnp.nan).astype(dtype_of(found[i]))
    elif not ok:
        raise ValueError(message)
