"""Making sure that a given derivative lies on its primal's structure."""

from __future__ import annotations

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._classes import errors
from .._classes.no_tangent import NoTangent
from .given import align, check_dtypes, check_shapes
from .leaves import is_tracer, same_values, shape_of
from .parts import Parts, build_derivative
from .plan import Branch, Role


class Pattern(enum.Enum):
    """What to do about structure that is not the primal's own buffer."""

    CHECK_CONCRETE = enum.auto()  # refuse what differs while tracing; add no operation
    CHECK = enum.auto()  # check traced structure too, when the program runs
    MATCH = enum.auto()  # as CHECK, but move entries by coordinate where the class gives those


def read_derivative(
    parts: Parts, given: Any, what: str, pattern: Pattern = Pattern.CHECK_CONCRETE
) -> list[Any]:
    """The buffers of a tangent or cotangent, checked in structure, shape and dtype."""
    backward_rule = pattern is Pattern.MATCH  # JAX lets one return `None`, and another dtype
    found = align(parts, given, what, none_is_zero=backward_rule)
    for node in parts.skeleton.nodes():
        if isinstance(node, Branch) and node.spec and node.role is Role.TANGENT:
            _settle(parts, node, found, what, pattern)
    return check_dtypes(parts, check_shapes(parts, found, what), what, cast=backward_rule)


def _settle(parts: Parts, node: Branch, found: list[Any], what: str, pattern: Pattern) -> None:
    """Leaves the node's entries of `found` on the primal's structure, or refuses them."""
    own = [child for child in node.children if getattr(child, "role", None) is Role.STRUCTURE]
    given = [i for child in own for i in child.span if found[i] is not NoTangent]
    verdicts = {i: same_values(parts.leaves[i], found[i]) for i in given}
    if all(verdicts.values()):
        return
    buffers = [i for i in parts.skeleton.positions(under=node) if found[i] is not NoTangent]
    differs = False in verdicts.values()
    suspect = next(i for i in given if verdicts[i] is (False if differs else None))
    where = errors.place(what, parts.skeleton.slots[suspect].path)
    message = (
        f"{where} differs from the structure of the primal {node.level.cls.__name__}, so its "
        "entries would land in the wrong places. Build it on the primal's own structure buffers, "
        "and do arithmetic on derivatives with jax_diffspec.tree.map."
    )
    coordinates = node.spec.coordinates if node.spec and pattern is Pattern.MATCH else None
    if differs and not coordinates:
        raise ValueError(message)
    if pattern is Pattern.CHECK_CONCRETE:
        return
    if coordinates:
        mixed = {i: parts.leaves[i] if found[i] is NoTangent else found[i] for i in node.span}
        ours = coordinates(build_derivative(node, parts.leaves))
        theirs = coordinates(build_derivative(node, mixed))
        ok = _move_entries(found, buffers, ours, theirs, message)
        message = (
            f"{where} differs from the primal's, and both repeat a coordinate, so the entries "
            "cannot be matched. Build it on the primal's own indices, or sum the duplicates."
        )
    else:
        ok = jnp.stack([jnp.all(parts.leaves[i] == found[i]) for i in given]).all()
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
    both = jnp.concatenate([ours.astype(int), theirs.astype(int)])
    count, split = len(both), len(ours)

    def move() -> tuple[jax.Array, jax.Array]:
        order = jnp.lexsort(both.T) if both.shape[1] else jnp.arange(count)
        starts = jnp.any(both[order] != jnp.roll(both[order], 1, axis=0), axis=1)
        group = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts.at[:1].set(False)))
        group = jnp.where(jnp.all(both >= 0, axis=1), group, count)  # padding joins no group
        wanted, held = group[:split], group[split:]
        sums = jax.ops.segment_sum(values, held, count)
        repeated = (jnp.bincount(wanted, length=count) > 1) & (jnp.bincount(held, length=count) > 1)
        return sums.at[wanted].get(mode="fill", fill_value=0), ~repeated.any()

    if ours.shape != theirs.shape:
        return move()
    same = jnp.all(both[:split] == both[split:])
    moved: tuple[Any, Any] = jax.lax.cond(same, lambda: (values, same), move)
    return moved


def _refuse_unless(ok: jax.Array, message: str, found: list[Any], buffers: list[int]) -> None:
    """Raises the message: at once if `ok` is concrete, or else when the program runs."""

    def check(ok: Any) -> Any:
        if not np.all(ok):
            raise ValueError(message)
        return ok

    if not is_tracer(ok):
        check(ok)
        return
    flag = jax.ShapeDtypeStruct((), bool)
    passed = jax.lax.cond(
        ok, lambda: ok, lambda: ok & jax.pure_callback(check, flag, ok, vmap_method="expand_dims")
    )
    for i in buffers:  # the result must depend on the check, or XLA would drop it
        found[i] = found[i] * jnp.where(passed, 1.0, jnp.nan).astype(found[i].dtype)
