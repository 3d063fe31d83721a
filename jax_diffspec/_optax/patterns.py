"""Comparing the structure of the old parameters with that of the new, such as sparse patterns."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from .._declare.field_roles import Role
from .._declare.leaf_kinds import Kind, kind_of, same_values
from .._declare.types import Buffer
from .._tree.entry_matching import sources
from .._tree.parts import Parts

AFRESH = "To start a buffer's state afresh, freeze that buffer in old; or call optimizer.init."


@dataclasses.dataclass
class Patterns:
    """How the structure has changed.

    Attributes:
        slots: by the path of each buffer whose pattern may have changed, the old slot of each
            entry, or -1.
        conditions: traced bools, all of which must hold for the other buffers to pair by slot.
    """

    slots: dict[str, jax.Array] = dataclasses.field(default_factory=dict)
    conditions: list[jax.Array] = dataclasses.field(default_factory=list)


def compare_patterns(old: Parts, new: Parts) -> Patterns:
    old_nodes = {node.path: node for node in old.plan.branches if node.role is Role.TANGENT}
    patterns = Patterns()
    for node in new.plan.branches:
        old_node = old_nodes.get(node.path)
        if old_node is None or node.spec is None or old_node.spec is None:
            continue
        trained = new.choosing(new.trained(node))
        if not trained.chosen or not old.trained(old_node):
            continue

        old_structure = old.choosing(old_node.structure).buffers
        new_structure = new.choosing(node.structure).buffers
        # An answer is neither true nor false where a buffer is traced.
        are_same = list(map(same_values, old_structure, new_structure))
        if len(old_structure) != len(new_structure):
            are_same.append(False)
        if all(are_same):
            continue

        place = new.place(node)
        if node.spec.coordinates and old_node.spec.coordinates:
            old_pattern = old_node.spec.coordinates(old.whole(old_node))
            new_pattern = node.spec.coordinates(new.whole(node))
            if old_pattern.shape[:-2] != new_pattern.shape[:-2]:
                raise ValueError(f"{place} has other batch axes than before. {AFRESH}")
            match_entries = jnp.vectorize(sources, signature="(n,k),(m,k)->(m)")
            patterns.slots |= dict.fromkeys(trained.paths, match_entries(old_pattern, new_pattern))
        elif False in are_same:
            raise ValueError(
                f"{place} has other structure than before, and its entries cannot be matched, "
                f"since {node.cls.__name__} is registered with no coordinates=. {AFRESH}"
            )
        else:
            for before, now, is_same in zip(old_structure, new_structure, are_same, strict=True):
                if is_same is None:
                    patterns.conditions.append(_are_equal(before, now))
    return patterns


def _are_equal(first: Buffer, second: Buffer) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        are_equal = first == second
    if kind_of(first) is Kind.FLOAT:
        are_equal |= jnp.isnan(first) & jnp.isnan(second)
    return jnp.all(are_equal)
